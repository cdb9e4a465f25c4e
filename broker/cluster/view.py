"""This node's copy of what etcd holds, kept up to date by one watch."""

import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Final

import trio

from broker.calls.queue_states import QueueState
from broker.capabilities import Capabilities, Capability
from broker.cluster import keys, layout
from broker.cluster.etcd.answers import Entry, Event, Snapshot
from broker.cluster.etcd.client import Etcd
from broker.cluster.etcd.errors import EtcdError
from broker.cluster.history import History
from broker.cluster.keys import NodeRecord
from broker.cluster.layout import Live
from broker.cluster.placement import QUORUM_GROUP_SIZE, Nodes
from broker.cluster.signals import Signal
from broker.definitions.records import Change, Queue, Record

log = logging.getLogger("leveret.cluster")

PROBE_INTERVAL_S: Final = 1.0
PROBE_RETRY_S: Final = 0.2
PROBE_TIMEOUT_S: Final = 2.0
SILENCE_MAX_S: Final = 5.0  # Longer than etcd needs to elect a leader.


@dataclass
class Update:
    changes: list[Change] = field(default_factory=list)
    states: list[QueueState] = field(default_factory=list)
    nodes_changed: bool = False


class View:
    def __init__(
        self, etcd: Etcd, quorum_size: int = QUORUM_GROUP_SIZE, history: History | None = None
    ) -> None:
        self.etcd, self._quorum_size, self._history = etcd, quorum_size, history
        self.capabilities = Capabilities()
        self.members: dict[str, NodeRecord] = {}
        self.live: dict[str, Live] = {}
        self.live_revision = 0  # At which the last of them was written.
        self.stopped: set[str] = set()
        self.records: dict[str, Record] = {}  # By key.
        self.states: dict[int, QueueState] = {}
        self.staged: dict[str, bytes] = {}  # By key.
        self.head = 0  # The revision of the last change of definitions.
        self.awaited_tokens: dict[bytes, int] = {}  # The revision at which each appeared in the head, or 0.
        self.revision = 0  # Everything up to it has been acted on.
        self.has_majority = True
        self.silent_s = (
            0.0  # How long etcd has been asked in vain. Time that this process was busy is left out.
        )
        self.changed = Signal()
        self._loads = Nodes({}, ())
        self._held: list[Event] = []  # The parts of a staged change come into force together.

    def nodes(self) -> Nodes:
        return Nodes(
            {node: member.name for node, member in self.members.items() if not member.witness},
            {node for node, live in self.live.items() if not live.draining},
            self._loads.leading.copy(),
            self._loads.holding.copy(),
            self._quorum_size if self.capabilities.all_have(Capability.QUORUM_SIZE) else QUORUM_GROUP_SIZE,
            frozenset(filter(self.capabilities.all_have, Capability)),
        )

    def name_of(self, node: str) -> str:
        return self.members[node].name if node in self.members else node

    async def reach(self, revision: int) -> bool:
        """`revision` wrote one of our keys. False if the majority is lost first."""
        await self.changed.until(lambda: self.revision >= revision or not self.has_majority)
        return self.revision >= revision

    async def run(self, lock: trio.Lock, act: Callable[[Update], Awaitable[None]]) -> None:
        """`lock` is held from the first change of this object until `act` has returned."""

        async def take(events: Iterable[Event], revision: int, *, in_order: bool) -> None:
            async with lock:
                update = Update()
                for event in self._released(events) if in_order else events:
                    self._note(event.entry, event.deleted, update)
                if not in_order:
                    update.changes.sort(key=_safe_order)
                if history := self._history:
                    # A restore must be noticed once a new queue may have confirmed a message.
                    has_changes = bool(update.changes or update.states)
                    is_urgent = any(map(_puts_stored_queue, update.changes))
                    await history.note(revision, self.head, has_changes=has_changes, is_urgent=is_urgent)
                await act(update)
                self.revision = revision
            self.changed.send()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_probing)
            await self.etcd.follow(
                keys.ROOT,
                lambda snapshot: take(self._differences(snapshot), snapshot.revision, in_order=False),
                lambda events: take(events, events[-1].entry.revision, in_order=True),
            )

    def _released(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            if layout.COMMITTED in self.staged and event.entry.key.startswith(keys.DEFINITIONS):
                self._held.append(event)
                continue
            yield event
            if event.entry.key == layout.COMMITTED:
                yield from self._held
                self._held = []

    def _differences(self, snapshot: Snapshot) -> list[Event]:
        self._held = []
        known = {*self.records, *self.staged, *map(layout.state_key, self.states)}
        for prefix, nodes in (
            (keys.NODES, self.members),
            (keys.LIVE, self.live),
            (layout.STOPPED, self.stopped),
        ):
            known.update(prefix + node for node in nodes)
        gone = known - {entry.key for entry in snapshot.entries}
        # All records are put again: one that is unchanged may belong to a vhost that was made anew.
        entries = sorted(snapshot.entries, key=lambda entry: entry.revision)
        return [*(Event(Entry(key.encode()), "DELETE") for key in gone), *map(Event, entries)]

    def _note(self, entry: Entry, deleted: bool, update: Update) -> None:
        key = entry.key
        name = key.rpartition("/")[2]
        if key.startswith(keys.STATES):
            self._note_state(int(name), None if deleted else layout.decode_state(entry), update)
        elif key.startswith(keys.DEFINITIONS):
            if not deleted:
                self.records[key] = layout.decode_record(entry.value)
                update.changes.append(Change(self.records[key]))
            elif record := self.records.pop(key, None):
                update.changes.append(Change(record, removed=True))
        elif key == layout.HEAD:
            self.head = entry.revision
            if entry.value in self.awaited_tokens:
                self.awaited_tokens[entry.value] = entry.revision
        elif key.startswith(layout.STAGED):
            if deleted:
                self.staged.pop(key, None)
            else:
                self.staged[key] = entry.value
        elif key.startswith(layout.STOPPED):
            (self.stopped.discard if deleted else self.stopped.add)(name)
        elif key.startswith((keys.NODES, keys.LIVE)):
            update.nodes_changed = True
            if deleted:
                (self.live if key.startswith(keys.LIVE) else self.members).pop(name, None)
            elif key.startswith(keys.LIVE):
                self.live[name], self.live_revision = layout.decode_live(entry.value), entry.revision
            else:
                self.members[name] = keys.decode_node(entry.value)

    def _note_state(self, queue_id: int, state: QueueState | None, update: Update) -> None:
        if (before := self.states.get(queue_id)) == state:
            return
        if before:
            self._loads.count(self.states.pop(queue_id), -1)
        if state:
            self.states[queue_id] = state
            self._loads.count(state, 1)
            update.states.append(state)

    async def _keep_probing(self) -> None:
        while True:
            began_s, cause = trio.current_time(), ""
            try:
                with trio.fail_after(PROBE_TIMEOUT_S):
                    await self.etcd.get(keys.CLUSTER)
                self.silent_s = 0
            except (EtcdError, trio.TooSlowError) as error:
                cause = str(error) or "etcd does not answer"
                self.silent_s += min(trio.current_time() - began_s, PROBE_TIMEOUT_S) + PROBE_RETRY_S
            if self.has_majority != (self.silent_s <= SILENCE_MAX_S):
                self.has_majority = not self.has_majority
                if self.has_majority:
                    log.warning("A majority of etcd answers again")
                else:
                    log.warning("Definitions cannot change for now: %s", cause)
                self.changed.send()
            await trio.sleep(PROBE_RETRY_S if cause else PROBE_INTERVAL_S)


def _puts_stored_queue(change: Change) -> bool:
    return isinstance(change.record, Queue) and change.record.stored and not change.removed


def _safe_order(change: Change) -> int:
    return -1 - layout.rank(change.record) if change.removed else layout.rank(change.record)
