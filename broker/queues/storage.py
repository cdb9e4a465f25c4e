"""One queue's messages in the two stores.

A queue has a lane for each priority, and a log for each lane. An entry's index has its lane in the
top bits, so that an entry whose body is on disk still tells where it belongs. Under the lane is
the epoch of the leader that took it, which is 0 unless the queue is replicated.
"""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Final, Protocol

from broker.bounds import BOUNDS
from broker.capabilities import Capability
from broker.definitions.records import Queue
from broker.ipc.store_protocol import INDEX_RANGE, ToStore, log_id
from broker.native.batch import ALL, IN_PERSISTENT, IN_TRANSIENT, PERSISTENT, Batch
from broker.queues.context import QueueContext
from broker.queues.links import Receipt
from broker.queues.store_client import Loaded, LogSummary, StoreClient
from broker.scheduling import Future, spawn

log = logging.getLogger("leveret.queue")

LANE_SHIFT: Final = 55
EPOCH_SHIFT: Final = 32
MARK_LANE: Final = 255  # It holds the delivered mark, unless the queue has that many priorities.
NO_SENDER: Final = 0
OUTSIDE_ANY_LOG: Final = 1 << 63  # As an index, and any above it.
CHANGED_AT_ONCE_MAX: Final = 16_384  # Entries in one change, since the store handles it in one piece.
RETURNS_PAUSE_S: Final = 0.002  # Between pieces, in which the store serves others.


class Writer(Protocol):
    """A store, or the replication in front of one."""

    safe_sequence: int

    def change(self, operation: ToStore, subject: int, content: Batch | bytes = b"") -> int: ...

    def when_safe(self, sequence: int, callback: Callable[[bool], object]) -> None: ...

    def sync(self) -> Future[bool]: ...


class Replication(Writer, Protocol):
    epoch: int
    stalled: bool
    is_deposed: bool
    senders: dict[int, int]

    def note_sender(self, sender: int, count: int) -> None: ...


def by_lane(entries: Batch) -> Iterator[tuple[int, Batch]]:
    """Empties `entries` into one sorted batch for each lane."""
    ordered = Batch()
    entries.merge_into(ordered)
    while ordered:
        lane = ordered.entry().log_index >> LANE_SHIFT
        yield lane, ordered.take(ordered.count_below((lane + 1) << LANE_SHIFT))


class QueueStorage:
    __slots__ = (
        *("in_use", "single_lane", "replication", "epoch", "commits_first", "read_count", "written_count"),
        *("_context", "_queue", "_durable", "_kept_flags", "_last_appends", "_page_outs"),
        *("has_lost", "is_closed", "_hidden", "_returns"),
    )

    def __init__(self, context: QueueContext, queue: Queue, replication: Replication | None = None) -> None:
        self._context = context
        self._queue = queue
        self.replication = replication
        self._durable: Writer = replication or context.persistent
        self.epoch = replication.epoch if replication else 0
        # It keeps every message, and delivers none before it is safe.
        self.commits_first = queue.kind.commits_first or replication is not None
        # A message must have these to outlive a restart. None: nothing does.
        self._kept_flags = 0 if self.commits_first else PERSISTENT if queue.stored else None
        self._last_appends: dict[Writer, int] = {}  # Sequence numbers.
        self._page_outs = 0
        self.in_use: tuple[StoreClient, ...] = ()
        self.single_lane = True
        self._returns: deque[tuple[int, bytes]] | None = None  # By lane, while they are being written.
        self.has_lost = self.is_closed = False
        self._hidden: set[int] | None = None  # Indexes that are in the log for a restart alone.
        self.read_count = self.written_count = 0  # Messages. A read counts if it is for delivery.

    def _writer(self, store: StoreClient) -> Writer:
        return self._durable if store is self._context.persistent else store

    def first_index(self, lane: int) -> int:
        """Of this epoch."""
        return lane << LANE_SHIFT | self.epoch << EPOCH_SHIFT

    def store_with(self, entry_flags: int) -> StoreClient:
        return self._context.persistent if entry_flags & IN_PERSISTENT else self._context.transient

    async def open(self) -> list[LogSummary]:
        summaries = await self._context.persistent.open(self._queue.id)
        if summaries:
            self._use(self._context.persistent)
        return summaries

    def _use(self, store: StoreClient) -> None:
        if store not in self.in_use:
            self.in_use += (store,)

    def keeps_any(self, message_flags: int) -> bool:
        return self._kept_flags is not None and message_flags & self._kept_flags == self._kept_flags

    def keep(self, lane: int, entries: Batch) -> None:
        """Writes those that must outlive a restart."""
        assert self._kept_flags is not None
        copies = Batch()
        if entries.copy_unstored(copies, self._kept_flags, IN_PERSISTENT):
            self._append(self._context.persistent, lane, copies)

    def keep_hidden(self, message: Batch, index: int) -> None:
        """Writes a message that no read shows."""
        message.stamp(index, self.epoch, self._context.scheduler.unix_ms)
        self.keep(index >> LANE_SHIFT, message)
        self._hidden = self._hidden or set()
        self._hidden.add(index)

    def settle_hidden(self, indexes: list[int]) -> None:
        for lane, of_lane in itertools.groupby(sorted(indexes), lambda index: index >> LANE_SHIFT):
            ranges = b"".join(INDEX_RANGE.pack(index, index + 1) for index in of_lane)
            self._durable.change(ToStore.SETTLE, log_id(self._queue.id, lane), ranges)

        def unhide(safe: bool) -> None:
            if safe and self._hidden:  # Until now, a read that still had them could be on its way.
                self._hidden.difference_update(indexes)

        if indexes:
            self._durable.when_safe(self._context.persistent.sequence, unhide)

    def write_mark(self, mark: Batch) -> int:
        """In place of the last one. Returns the change's sequence number, which no confirm waits for."""
        self._use(self._context.persistent)
        index = mark.entry().log_index
        sequence = self._durable.change(ToStore.APPEND, log_id(self._queue.id, MARK_LANE), mark)
        if self.replication:
            self.replication.note_sender(NO_SENDER, 0)  # Or followers would miss this entry's count.
        self.remove_marks(index)
        return sequence

    def when_marked(self, sequence: int, callback: Callable[[bool], object]) -> None:
        """It may call back twice: a leader goes on waiting when its own store fails."""
        self._durable.when_safe(sequence, callback)
        if self.replication:
            self._context.persistent.when_safe(sequence, lambda safe: safe or callback(False))

    def remove_marks(self, end: int) -> None:
        self.settle_range(self._context.persistent, MARK_LANE, MARK_LANE << LANE_SHIFT, end)

    @property
    def parking_store(self) -> StoreClient:
        return self._context.transient if self._kept_flags is None else self._context.persistent

    @property
    def may_park(self) -> bool:
        """An older leader would deliver parked letters to the queue's own consumers."""
        is_known = not self.replication or self._context.capabilities.all_have(Capability.PARKED_LETTERS)
        return is_known and not self.parking_store.failing

    def park(self, lane: int, letters: Batch) -> None:
        self._append(self.parking_store, lane, letters)

    def spill(self, entries: Batch) -> None:
        """Writes those that no store has yet, so that their bodies can leave memory."""
        copies = Batch()
        entries.copy_unstored(copies, 0, IN_TRANSIENT)
        for lane, part in by_lane(copies):
            self._append(self._context.transient, lane, part)

    def page_out(self, entries: Batch) -> None:
        """Lets go of the bodies of entries that were delivered."""
        before = self._context.transient.sequence
        self.spill(entries)
        self._page_outs += self._context.transient.sequence != before
        entries.strip()

    def _append(self, store: StoreClient, lane: int, entries: Batch) -> None:
        self._use(store)
        self.written_count += len(entries)
        writer = self._writer(store)
        self._last_appends[writer] = writer.change(ToStore.APPEND, log_id(self._queue.id, lane), entries)

    def withholds_credit(self, messages: Batch, receipt: Receipt) -> bool:
        """While a store fails. Without confirms there is no nack, so a publisher's messages are kept, and the
        receipt that it asks for with an empty batch waits until they are written."""
        for store in () if messages else self.in_use:
            if store.failing and self._last_appends.get(store, 0) > store.safe_sequence:
                store.resumed.then(lambda: self.confirm(receipt))
                return True
        return False

    def when_committed(self, callback: Callable[[bool], object]) -> None:
        """For all that was kept so far. Callbacks come in order."""
        self._durable.when_safe(self._last_appends.get(self._durable, 0), callback)

    async def keep_all(self, in_memory: Batch, lane_ends: dict[int, int]) -> None:
        """Copies to the persistent store whatever it lacks of these, and all that was paged out."""
        context, copies = self._context, Batch()
        in_memory.copy_unstored(copies, 0, IN_PERSISTENT)
        for lane, part in by_lane(copies):
            self._append(context.persistent, lane, part)
        for lane, end in lane_ends.items() if context.transient in self.in_use else ():
            at = lane << LANE_SHIFT
            while at < end:
                entries, at = await self.read(context.transient, at, end)
                if entries:
                    self._append(context.persistent, lane, entries)
                    await context.persistent.sync()

    def confirm(self, receipt: Receipt, refused_tags: Sequence[int] = ()) -> None:
        """Answers once the stores have all that was written so far, which is also what gives credit."""
        for store, sequence in self._last_appends.items():
            if sequence > store.safe_sequence:
                return self._confirm_after(receipt, refused_tags, list(self._last_appends.items()))
        return receipt.part_done(True, refused_tags)

    def _confirm_after(
        self, receipt: Receipt, refused_tags: Sequence[int], waits: list[tuple[Writer, int]]
    ) -> None:
        store, sequence = waits.pop()

        def on_answer(safe: bool) -> None:
            if safe and waits:
                self._confirm_after(receipt, refused_tags, waits)
            else:
                receipt.part_done(safe, refused_tags)

        store.when_safe(sequence, on_answer)

    def settle(self, entries: Batch) -> None:
        """Empties `entries`, for good."""
        for lane, part in ((0, entries),) if self.single_lane else by_lane(entries):
            self.settle_lane(lane, part)

    def settle_lane(self, lane: int, entries: Batch) -> None:
        for store in self.in_use:
            if ranges := entries.ranges(store.flag):
                step, lane_log = CHANGED_AT_ONCE_MAX * INDEX_RANGE.size, log_id(self._queue.id, lane)
                for at in range(0, len(ranges), step):
                    self._writer(store).change(ToStore.SETTLE, lane_log, ranges[at : at + step])
        entries.drop()

    def settle_range(self, store: StoreClient, lane: int, first: int, end: int) -> None:
        self._writer(store).change(ToStore.SETTLE, log_id(self._queue.id, lane), INDEX_RANGE.pack(first, end))

    def record_returns(self, lane: int, entries: Batch) -> None:
        """Many at once are written a piece in each turn. Later counts must follow them."""
        if self._returns is None and len(entries) <= CHANGED_AT_ONCE_MAX:
            return self._write_returns(lane, entries.returns())
        is_writing, self._returns = self._returns is not None, self._returns or deque()
        for at in range(0, len(entries), CHANGED_AT_ONCE_MAX):
            self._returns.append((lane, entries.returns(at, CHANGED_AT_ONCE_MAX)))
        if not is_writing:
            spawn(self._keep_writing_returns())
        return None

    def _write_returns(self, lane: int, counts: bytes) -> None:
        self._durable.change(ToStore.RETURNS, log_id(self._queue.id, lane), counts)

    async def _keep_writing_returns(self) -> None:
        self._context.jobs.begin()
        while self._returns and not self.is_closed:
            self._write_returns(*self._returns.popleft())
            await self._context.scheduler.sleep(RETURNS_PAUSE_S)
        self._returns = None
        self._context.jobs.finish()

    def read(self, store: StoreClient, first: int, end: int, count_max: int = ALL) -> Future[Loaded]:
        lane_log = log_id(self._queue.id, first >> LANE_SHIFT)
        reading = store.read(lane_log, first, end, count_max, BOUNDS.read_size)
        return spawn(self._without_hidden(reading)) if self._hidden else reading

    async def _without_hidden(self, reading: Future[Loaded]) -> Loaded:
        entries, next_index = await reading
        hidden = self._hidden or ()
        shown = (at for at in range(len(entries)) if entries.entry(at).log_index not in hidden)
        return Loaded(entries.copy_of(shown), next_index)

    async def restore(self, entries: Batch) -> None:
        """Gives bodies back to the front of a sorted batch of one lane, which may change meanwhile."""
        front = entries.entry()
        store = self.store_with(front.flags)
        end = entries.entry(len(entries) - 1).log_index + 1
        page_outs = self._page_outs
        loaded, next_index = await self.read(store, front.log_index, end)
        self.read_count += len(loaded)
        if page_outs != self._page_outs:
            next_index = front.log_index + 1  # What was written after the read would pass for lost.
        self.report_lost(entries.fill(loaded, store.flag, front.log_index, next_index))

    async def scan(self, summary: LogSummary, visit: Callable[[Batch], None], count_max: int = ALL) -> None:
        """Shows all of a recovered log, a piece at a time."""
        at = summary.log % 256 << LANE_SHIFT
        while at < summary.end_index:
            entries, at = await self.read(self._context.persistent, at, summary.end_index, count_max)
            if self.is_closed:
                return
            visit(entries)

    def report_lost(self, count: int) -> None:
        """Once it is closed, a read finds nothing because the log is gone."""
        if count and not self.is_closed:
            self.has_lost = True
            log.error("%s lost %d messages that were damaged on disk", self._queue, count)

    async def sync(self) -> bool:
        return self._context.persistent not in self.in_use or await self._durable.sync()

    def close(self, *, delete: bool) -> None:
        """What was only paged out goes in any case."""
        for store in self.in_use:
            if delete or store is self._context.transient:
                store.change(ToStore.DELETE, self._queue.id)
        self.in_use, self.is_closed = (), True
