"""Changes to etcd's definitions that membership commands make, with no application running."""

import contextlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import TypeVar

import trio

from broker.cluster import keys, layout, placement
from broker.cluster.etcd import requests
from broker.cluster.etcd.client import Etcd
from broker.cluster.etcd.errors import Unavailable
from broker.cluster.history import STAMPS
from broker.cluster.shared_catalog import Made, SharedCatalog
from broker.cluster.state_writer import swap
from broker.definitions import topology
from broker.definitions.catalog import Catalog
from broker.definitions.edit import Edit, Placement
from broker.definitions.records import Change, Queue, Record
from broker.definitions.storage import SqliteStorage

R = TypeVar("R")


class _Unplaced(Placement):
    def place(self, queue: Queue) -> Queue:
        return queue

    def count(self, queue: Queue, change: int) -> None:
        pass


def _read_sqlite(path: Path) -> list[Record]:
    with contextlib.closing(SqliteStorage(path)) as storage:
        return storage.snapshot().records


def _step(change: Change, holder: str) -> layout.Step:
    queue = change.record
    state = placement.lone_state(queue, holder) if isinstance(queue, Queue) and not change.removed else None
    return layout.step_for(change, state)


async def _write(etcd: Etcd, head: int, transactions: Iterable[layout.Transaction]) -> bool:
    """False if another node changed a definition meanwhile."""
    for transaction in transactions:
        outcome = await etcd.transact([requests.unchanged(layout.HEAD, head)], transaction.operations())
        if not outcome.succeeded:
            return False
        head = outcome.revision
    return True


async def import_definitions(etcd: Etcd, sqlite_path: Path, node_id: str) -> None:
    """For a cluster in which no application has run yet. It may be repeated.

    Queues keep their ids, and so their messages. Raises EtcdError, StorageError or PreconditionFailed.
    """
    records = await trio.to_thread.run_sync(_read_sqlite, sqlite_path) if sqlite_path.exists() else []
    await import_records(etcd, records, node_id)


async def import_records(etcd: Etcd, records: Iterable[Record], node_id: str) -> None:
    """For a cluster that has no definitions yet. It may be repeated."""
    steps = [_step(Change(record), node_id) for record in records]
    while True:
        head = await etcd.get(layout.HEAD)
        if await _write(etcd, head.revision if head else 0, layout.transactions(steps)):
            return


async def forget_node(etcd: Etcd, node_id: str) -> list[str]:
    """Takes a node that is no longer a member out of every queue's state, and says what was lost.

    It may be repeated. Raises EtcdError.
    """
    lost: dict[int, str] = {}
    while True:
        entries = (await etcd.range(keys.ROOT)).entries
        head = next((entry.revision for entry in entries if entry.key == layout.HEAD), 0)
        if staged := {entry.key: entry.value for entry in entries if entry.key.startswith(layout.STAGED)}:
            await _write(etcd, head, layout.finishing(staged))  # It may put queues on that node.
            continue
        states = [layout.decode_state(entry) for entry in entries if entry.key.startswith(keys.STATES)]
        if not (held := [state for state in states if state.is_held_by(node_id)]):
            await etcd.transact([], [requests.delete(one + node_id) for one in (layout.STOPPED, STAMPS)])
            return sorted(lost.values())
        catalog = _catalog(
            layout.decode_record(one.value) for one in entries if one.key.startswith(keys.DEFINITIONS)
        )
        remaining = {state.queue_id: placement.without(state, node_id) for state in held}
        led = {state.queue_id for state in held if state.leader == node_id}
        for state in await swap(etcd, list(filter(None, remaining.values()))):
            if state.queue_id in catalog.queues_by_id and state.queue_id in led and not state.in_sync:
                lost[state.queue_id] = (
                    f"{catalog.queues_by_id[state.queue_id]} goes on from a replica that was not in sync, "
                    "and may lack messages"
                )
        members = [keys.decode_node(entry.value) for entry in entries if entry.key.startswith(keys.NODES)]
        heir = min((one.node_id for one in members if not one.witness and one.node_id != node_id), default="")
        doomed = [queue_id for queue_id, state in remaining.items() if not state]
        await _write(etcd, head, layout.transactions(_delete_queues(catalog, doomed, heir, lost)))


async def restore_queues(
    etcd: Etcd, rule: Callable[[Edit], R], node_id: str, replicated: Collection[int]
) -> R:
    """`rule` puts queues whose messages this node has. Raises EtcdError."""
    while True:
        entries = (await etcd.range(keys.ROOT)).entries
        head = next((entry.revision for entry in entries if entry.key == layout.HEAD), 0)
        if any(entry.key.startswith(layout.STAGED) for entry in entries):
            raise Unavailable("a large change of definitions is under way")
        records = (layout.decode_record(one.value) for one in entries if one.key.startswith(keys.DEFINITIONS))
        outcome, steps = rule(edit := Edit(_catalog(records), _Unplaced(0))), []
        for change in edit.changes:
            queue = change.record
            assert isinstance(queue, Queue)
            state = placement.lone_state(queue, node_id)
            steps.append(
                layout.step_for(
                    change, placement.promoted_by_force(state, node_id) if queue.id in replicated else state
                )
            )
        if await _write(etcd, head, layout.transactions(steps)):
            return outcome


async def describe_sole_copies(etcd: Etcd, node_id: str) -> list[str]:
    """What becomes of the queues whose messages only this node had, now that it has lost them."""
    states = map(layout.decode_state, (await etcd.range(keys.STATES)).entries)
    sole = {one.queue_id: one for one in states if {one.leader, *one.in_sync} == {node_id}}
    entries = (await etcd.range(keys.DEFINITIONS)).entries if sole else []
    return sorted(
        f"{queue} had no other replica in sync, and waits for force_promote_queue"
        if sole[queue.id].in_sync
        else f"{queue} was only on this node, and starts empty"
        for queue in (layout.decode_record(entry.value) for entry in entries)
        if isinstance(queue, Queue) and queue.stored and queue.id in sole
    )


def _catalog(records: Iterable[Record]) -> Catalog:
    catalog = Catalog()
    SharedCatalog(catalog, "").take_stored(map(Change, sorted(records, key=layout.rank)), Made())
    return catalog


def _delete_queues(catalog: Catalog, ids: list[int], heir: str, lost: dict[int, str]) -> list[layout.Step]:
    edit = Edit(catalog, _Unplaced(0))
    for queue in filter(None, map(catalog.queues_by_id.get, ids)):
        if queue.kind.is_hidden:
            lost[queue.id] = f"the messages that waited in {queue} are gone"
            if heir:
                edit.put(Queue(queue.vhost, queue.name, type=queue.type, durable=queue.durable))
        else:
            if queue.stored:
                lost[queue.id] = f"{queue} is deleted, with its messages"
            topology.delete_queue(edit, queue.id)
    steps = [_step(change, heir) for change in layout.unbinding_first(edit.changes)]
    removed = {change.record.id for change in edit.changes if isinstance(change.record, Queue)}
    return steps + [layout.Step({layout.state_key(one): None}) for one in ids if one not in removed]
