"""A leader's view of one follower: making it equal, keeping it so, and what it has made safe.

An entry's index holds the epoch that made it, so no two leaders ever use the same one. A replica is
therefore just a set of indexes, and two are made equal by sending one what it lacks and settling what
the leader does not have. That is only ever something acked, or something never confirmed: a
leader that may have lost entries first fetches what the members have and it lacks.
"""

import itertools
from collections import defaultdict, deque
from typing import Final, Protocol

from broker.bounds import BOUNDS
from broker.ipc.store_protocol import INDEX_RANGE, RecordSink, ToStore, log_id
from broker.native.batch import ALL, Batch
from broker.queues.store_client import Loaded
from broker.replication import ranges, wire
from broker.replication.context import ReplicaContext
from broker.replication.sender_table import SenderTable
from broker.scheduling import Future, slices

_numbers: Final = itertools.count(1)
_outgoing: Final = Batch()


class Leading(Protocol):
    """What a session needs of its `Leader`."""

    context: ReplicaContext
    queue_id: int
    epoch: int
    sequence: int
    sender_table: SenderTable
    whole: Future[None]

    def is_member(self, session: "Session") -> bool: ...

    def note_fetched(self, session: "Session", *, is_damaged: bool) -> None: ...

    def give_up(self) -> None: ...

    def review(self) -> None: ...


class Session:
    def __init__(self, leader: Leading, node: str, sink: RecordSink) -> None:
        self._leader, self._queue_id, self._scheduler = leader, leader.queue_id, leader.context.scheduler
        self.node, self.sink = node, sink
        self.number = next(_numbers)
        self.replica_id = 0  # Until it answers. From then on it gets every change.
        self.closed = False
        self.ended = Future[None]()
        self.lacks = 0  # Entries still to be sent.
        # It has been sent all that the leader had, and every commit waits for it.
        self.is_awaited = False
        # It has safely all of the leader's changes up to this sequence number. None: not even the first.
        self.safe_sequence: int | None = None
        self.unacknowledged_size = 0
        self._heard_at_s = leader.context.scheduler.elapsed_s
        self._sent = 0
        self._unacknowledged: deque[tuple[int, int, int | None]] = deque()  # count, size, sequence
        self._paced: tuple[int, Future[None]] | None = None
        self.found = Batch()
        self._fetching: Future[int] | None = None
        self._settled_while_reading: list[tuple[int, bytes]] | None = None
        sink.send(wire.HELLO, self._queue_id, self.number, leader.epoch)

    @property
    def owes_since_s(self) -> float | None:
        return self._heard_at_s if self._unacknowledged or self._fetching or not self.replica_id else None

    def close(self) -> None:
        self.closed = True
        if self._paced:
            self._paced[1].resolve(None)
        self.on_found_until(0)
        self.ended.resolve(None)

    def send(
        self, operation: ToStore, lane: int, content: Batch | bytes, sequence: int | None = None
    ) -> None:
        if isinstance(content, bytes):
            size = len(content)
            self.sink.send(wire.CHANGE, self._queue_id, lane, operation, 0, content)
            if operation == ToStore.SETTLE and self._settled_while_reading is not None:
                self._settled_while_reading.append((lane, content))
        else:
            size = content.copy_to(_outgoing)
            self.sink.send_entries(wire.APPEND, self._queue_id, lane, _outgoing)
        if not self._unacknowledged:
            self._heard_at_s = self._scheduler.elapsed_s
        self._sent += 1
        self.unacknowledged_size += size
        self._unacknowledged.append((self._sent, size, sequence if self.is_awaited else None))

    def on_acknowledge(self, count: int) -> None:
        self._heard_at_s = self._scheduler.elapsed_s
        while self._unacknowledged and self._unacknowledged[0][0] <= count:
            _, size, sequence = self._unacknowledged.popleft()
            self.unacknowledged_size -= size
            if sequence is not None:
                self.safe_sequence = sequence
        if self._paced and self._paced[0] <= count:
            (_, acknowledged), self._paced = self._paced, None
            acknowledged.resolve(None)

    def on_found_until(self, next_index: int) -> None:
        if fetching := self._fetching:
            self._fetching = None
            fetching.resolve(next_index)

    async def begin(self, replica_id: int, inventory: bytes, *, is_damaged: bool) -> None:
        self.replica_id, leader = replica_id, self._leader
        theirs = await ranges.by_lane(inventory, self._scheduler)
        if self._may_fetch and leader.is_member(self):
            ours = await self._own_inventory()
            for lane, held in theirs.items():
                await self._fetch_ranges(
                    lane, deque(await ranges.subtract(held, ours[lane], self._scheduler))
                )
            if self._may_fetch:
                leader.note_fetched(self, is_damaged=is_damaged)
        await leader.whole
        if not self.closed:
            await self._make_equal(theirs)

    async def _own_inventory(self) -> defaultdict[int, ranges.Ranges]:
        return await ranges.by_lane(
            await self._leader.context.store.inventory(self._queue_id), self._scheduler
        )

    @property
    def _may_fetch(self) -> bool:
        """Once the leader is whole a queue is made from its store, and nothing may be slipped in."""
        return not (self.closed or self._leader.whole.done)

    async def _fetch_ranges(self, lane: int, lacked: deque[tuple[int, int]]) -> None:
        store = self._leader.context.store
        while lacked and self._may_fetch:
            self._heard_at_s, self._fetching = self._scheduler.elapsed_s, Future()
            wanted = INDEX_RANGE.pack(lacked[0][0], lacked[-1][1])
            self.sink.send(wire.FETCH, self._queue_id, lane, 0, 0, wanted)
            next_index = await self._fetching
            entries = _take_lacked(Loaded(self.found.take(), next_index), lacked)
            if entries and self._may_fetch:
                self._leader.sender_table.forget_all()  # Entries do not say whose they are.
                store.change(ToStore.APPEND, log_id(self._queue_id, lane), entries)
                if not await store.sync() and not self.closed:
                    self._leader.give_up()

    async def _make_equal(self, theirs: defaultdict[int, ranges.Ranges]) -> None:
        """New changes flow meanwhile, so this never holds the queue up."""
        ours = await self._own_inventory()
        missing = {
            lane: await ranges.subtract(held, theirs[lane], self._scheduler) for lane, held in ours.items()
        }
        self.lacks = sum(end - first for lacked in missing.values() for first, end in lacked)
        for lane, held in theirs.items():
            await self._settle_ranges(lane, await ranges.subtract(held, ours[lane], self._scheduler))
        for lane, lacked in missing.items():
            await self._send_ranges(lane, deque(lacked))
        if not self.closed:
            self.is_awaited, self.lacks = True, 0
            for sender, count in self._leader.sender_table.counts.items():
                self.sink.send(wire.SENDER, self._queue_id, sender, count)
            self._leader.context.restate(self._queue_id)
            self.sink.send(wire.EQUAL, self._queue_id)
            self.send(ToStore.BARRIER, 0, b"", self._leader.sequence)
            self._leader.review()

    async def _settle_ranges(self, lane: int, extra: ranges.Ranges) -> None:
        def settle(some: ranges.Ranges) -> None:
            if not self.closed:
                self.send(ToStore.SETTLE, lane, b"".join(INDEX_RANGE.pack(*one) for one in some))

        await self._scheduler.in_turns(slices(extra, BOUNDS.slice_count), 1, settle)

    async def _send_ranges(self, lane: int, lacked: deque[tuple[int, int]]) -> None:
        """One read at a time, each once the last is safe there, which is what limits the rate."""
        store, log = self._leader.context.store, log_id(self._queue_id, lane)
        while lacked and not self.closed:
            self._settled_while_reading = []
            loaded = await store.read(log, lacked[0][0], lacked[-1][1], ALL, BOUNDS.read_size)
            settled, self._settled_while_reading = self._settled_while_reading, None
            entries = _take_lacked(loaded, lacked)
            self.lacks -= len(entries)
            if self.closed or not entries:
                continue
            self.send(ToStore.APPEND, lane, entries)
            # These went ahead of the entries that they may be about.
            for settled_lane, payload in settled:
                self.send(ToStore.SETTLE, settled_lane, payload)
            self._paced = (self._sent, Future())
            await self._paced[1]


def _take_lacked(loaded: Loaded, lacked: deque[tuple[int, int]]) -> Batch:
    """Also removes from `lacked` all that the read has covered."""
    entries = Batch()
    while lacked and lacked[0][0] < loaded.next_index:
        first, end = lacked.popleft()
        loaded.entries.take_indexes(entries, first, end)
        if end > loaded.next_index:
            lacked.appendleft((loaded.next_index, end))
    return entries
