"""What an operator can do about the stored messages of queues that are not defined."""

import contextlib
import functools
import logging
from pathlib import Path

import trio
from msgspec.structs import replace

from broker.calls import store_calls
from broker.calls.operations import Failed
from broker.cluster import placement
from broker.definitions.catalog import Catalog
from broker.definitions.edit import Edit, Placement
from broker.definitions.storage import SqliteStorage, StorageError
from broker.definitions.topology import NAME_SIZE_MAX
from broker.node import unknown_queues
from broker.node.application import Application
from broker.node.supervisor import Supervisor
from broker.node.unknown_queues import UnknownQueue
from broker.operations.table import Row, node_operation, operation
from broker.process.errors import StartError

log = logging.getLogger("leveret.store")


@operation
async def list_unknown_queues(app: Application) -> list[Row]:
    return [
        {
            "id": f"{one.id:x}",
            "vhost": one.queue and one.queue.vhost,
            "name": one.queue and one.queue.name,
            "type": one.queue and one.queue.type,
            "messages": one.messages,
        }
        for one in app.unknown_queues.kept.values()
    ]


@operation
async def delete_unknown_queues(app: Application) -> Row:
    if not (control := app.stores[0].control):
        raise Failed(f"{app.stores[0].name} is being restarted; try again")
    doomed = dict(app.unknown_queues.kept)
    await control.ask(store_calls.DeleteQueues(unknown_queues.stored_ids(doomed)))
    await app.unknown_queues.forget(doomed)
    for one in doomed.values():
        log.warning("Deleted by the operator: %s", one)
    return {"notes": [f"Deleted {one}" for one in doomed.values()] or ["No queue is unknown"], "warnings": []}


@node_operation
async def restore_unknown_queues(node: Supervisor) -> Row:
    """It needs `stop_app`, since only a start reads a queue's messages from the store."""
    async with node.stopped():
        try:
            unknown = unknown_queues.load(node.directory.unknown_queues)
            rule = functools.partial(_declare_again, unknown)
            if not unknown:
                return {"notes": ["No queue is unknown"], "warnings": []}
            if not node.has_membership:
                return await trio.to_thread.run_sync(_change_in_sqlite, node.directory.definitions, rule)
        except (StartError, StorageError) as error:
            raise Failed(str(error)) from None
        from broker.cluster import definitions

        local, replicated = node.clustering.local, {one.id for one in unknown if one.was_replicated}
        await local.connect()
        await local.confirm()
        return await local.patiently(
            lambda: definitions.restore_queues(local.etcd, rule, local.node.node_id, replicated)
        )


def _change_in_sqlite(path: Path, rule: functools.partial[Row]) -> Row:
    with contextlib.closing(SqliteStorage(path)) as storage:
        revision, records = storage.snapshot()
        outcome = rule(edit := Edit(Catalog(records), Placement(1)))
        storage.compare_and_swap(revision, edit.changes)
    return outcome


def _declare_again(unknown: list[UnknownQueue], edit: Edit) -> Row:
    notes, warnings = [], []
    for one in unknown:
        if one.id in edit.catalog.queues_by_id:
            continue
        if obstacle := _obstacle(one, edit.catalog):
            warnings.append(f"{one} stays unknown: {obstacle}")
            continue
        assert one.queue
        name = one.queue.name
        if name in edit.catalog.vhosts[one.queue.vhost].queues:
            suffix = f".restored-{one.id:x}"
            name = name.encode()[: NAME_SIZE_MAX - len(suffix)].decode(errors="ignore") + suffix
        edit.put(replace(one.queue, name=name))
        notes.append(f"Restored {one}" + f" as '{name}', since its name is taken" * (name != one.queue.name))
    return {"notes": notes, "warnings": warnings}


def _obstacle(unknown: UnknownQueue, catalog: Catalog) -> str | None:
    if not (queue := unknown.queue) or queue.kind.is_hidden:
        return "only definitions that have it can bring it back"
    if not (vhost := catalog.vhosts.get(queue.vhost)):
        return "add its vhost first"
    policy = placement.policy_of(vhost, queue)
    if "always" in (policy.get("ha-promote-on-failure"), policy.get("ha-promote-on-shutdown")):
        return "its policy would promote an empty mirror while this node is stopped"
    return None
