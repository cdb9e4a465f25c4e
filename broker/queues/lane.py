"""The ready messages of one priority, in order, in memory and on disk.

    | returned | fresh | spills |
Returned messages were delivered once; their bodies may be only on disk (beta and gamma). Fresh ones
are whole in memory (alpha). Spills (delta) are ranges of a store's log, and cost constant memory.
Once a lane has spilled, new messages go behind the spill until it has been read back.
"""

from collections.abc import Callable, Coroutine
from typing import Any

from broker.native.batch import ALL, NEVER, REDELIVERED, Batch, Totals
from broker.queues.storage import LANE_SHIFT, QueueStorage
from broker.queues.store_client import LogSummary, StoreClient
from broker.scheduling import Future, spawn


class _Spill:
    """One store's share of what is only on disk: its live entries in [next_index, end_index)."""

    __slots__ = ("body_size", "count", "end_index", "loaded", "next_index")

    def __init__(self, next_index: int) -> None:
        self.next_index = self.end_index = next_index
        self.count = self.body_size = 0
        self.loaded = Batch()  # Read, but the other store may still hold earlier ones.


class Lane:
    __slots__ = (
        *("number", "next_index", "returned", "fresh", "spills", "unloaded_deadline_ms"),
        *("_storage", "_on_loaded", "redelivered_below", "_reading", "_rewinds"),
    )

    def __init__(self, number: int, storage: QueueStorage, on_loaded: Callable[[], None]) -> None:
        self.number = number
        self.next_index = number << LANE_SHIFT
        self.returned = Batch()
        self.fresh = Batch()
        self.spills: dict[StoreClient, _Spill] = {}
        # When the first message expires, while it is on disk. 0: not known.
        self.unloaded_deadline_ms = 0
        self._storage = storage
        self._on_loaded = on_loaded
        self.redelivered_below = 0
        self._reading: Future[None] | None = None
        self._rewinds = 0

    def recover(self, store: StoreClient, summary: LogSummary, delivered_below: int) -> None:
        if summary.messages:
            spill = self.spills[store] = _Spill(self.next_index)
            spill.end_index, spill.count = summary.end_index, summary.messages
            spill.body_size = summary.body_size
        self.next_index = max(self.next_index, summary.end_index)
        self.redelivered_below = min(delivered_below, summary.end_index)

    @property
    def count(self) -> int:
        on_disk = sum(spill.count + len(spill.loaded) for spill in self.spills.values()) if self.spills else 0
        return len(self.returned) + len(self.fresh) + on_disk

    @property
    def body_size(self) -> int:
        on_disk = sum(spill.body_size + spill.loaded.body_size for spill in self.spills.values())
        return self.returned.body_size + self.fresh.body_size + on_disk

    def spilled_in(self, store_flag: int) -> Totals:
        spills = [spill for store, spill in self.spills.items() if store.flag == store_flag]
        count = sum(spill.count + len(spill.loaded) for spill in spills)
        return Totals(count, 0, sum(spill.body_size + spill.loaded.body_size for spill in spills))

    @property
    def first_undelivered(self) -> int:
        """By this leader, since its start."""
        starts = [spill.next_index for spill in self.spills.values()]
        starts += [batch.entry().log_index for batch in self._undelivered() if batch]
        return min(starts, default=self.next_index)

    def _undelivered(self) -> list[Batch]:
        return [self.fresh, *(spill.loaded for spill in self.spills.values())]

    def spill(self, entries: Batch, ttl_ms: int) -> None:
        """Leaves entries that have never been delivered to the stores, and empties the batch."""
        if not (self.returned or self.fresh or self.spills):
            self.unloaded_deadline_ms = entries.first_deadline(ttl_ms)
        self._storage.spill(entries)
        first, last = entries.entry().log_index, entries.entry(len(entries) - 1).log_index
        for store in self._storage.in_use:
            count, _, body_size = entries.measure(store.flag)
            if count:
                spill = self.spills.get(store) or self.spills.setdefault(store, _Spill(first))
                spill.next_index = min(spill.next_index, first)
                spill.end_index = max(spill.end_index, last + 1)
                spill.count += count
                spill.body_size += body_size
        entries.drop()

    def page_out(self, ttl_ms: int) -> None:
        front = self.returned or self.fresh
        deadline_ms = (
            front.first_deadline(ttl_ms) if front.count_within(1, ALL) else self.unloaded_deadline_ms
        )
        self._storage.page_out(self.returned)
        leaving = Batch()
        for batch in self._undelivered():
            batch.merge_into(leaving)
        if leaving:
            self._rewinds += 1
            self.spill(leaving, ttl_ms)
        self.unloaded_deadline_ms = deadline_ms

    def take_back(self, entries: Batch) -> None:
        entries.merge_later_into(self.returned)
        self.unloaded_deadline_ms = 0

    def purge(self) -> Batch:
        """Returns what was in memory, for the caller to settle."""
        purged = self.returned.take()
        for batch in self._undelivered():
            batch.move_to(purged)
        for store, spill in self.spills.items():
            self._storage.settle_range(store, self.number, spill.next_index, spill.end_index)
        self.spills = {}
        self._rewinds += 1
        return purged

    def first_deadline_ms(self, ttl_ms: int) -> int:
        front = self.returned or self.fresh
        if front.count_within(1, ALL):
            return front.first_deadline(ttl_ms)
        return self.unloaded_deadline_ms if front or self.spills else NEVER

    def load(self, count_max: int = ALL) -> None:
        """Begins to read what comes next, unless that has begun."""
        bodiless = bool(self.returned) and not self.returned.count_within(1, ALL)
        if not self._reading and (bodiless or self.spills):
            self._begin_reading(self._storage.restore(self.returned) if bodiless else self._read(count_max))

    def _begin_reading(self, reading: Coroutine[Future[Any], None, None]) -> Future[None]:
        done = self._reading = spawn(reading)
        done.then(self._loaded)
        return done

    def _loaded(self) -> None:
        self._reading = None
        self._on_loaded()

    async def recall(self, end: int) -> None:
        """Makes returned ones of all below an index that an earlier leader has reached."""
        while not self._storage.is_closed:
            recalled = self.fresh.take(self.fresh.count_below(end))
            recalled.strip()
            self.take_back(recalled)
            if self.fresh or not self.spills or self.first_undelivered >= end:
                return
            await (self._reading or self._begin_reading(self._read(ALL)))

    async def _read(self, count_max: int) -> None:
        unread = [item for item in self.spills.items() if item[1].next_index < item[1].end_index]
        store, spill = min(unread, key=lambda item: item[1].next_index)
        rewinds = self._rewinds
        entries, next_index = await self._storage.read(store, spill.next_index, spill.end_index, count_max)
        self._storage.read_count += len(entries)
        if rewinds != self._rewinds:
            return
        entries.mark(REDELIVERED, below_index=self.redelivered_below)
        spill.next_index = next_index
        spill.count = max(0, spill.count - len(entries))
        spill.body_size = max(0, spill.body_size - entries.body_size)
        entries.move_to(spill.loaded)
        if next_index >= spill.end_index:
            self._storage.report_lost(spill.count)
            spill.count = spill.body_size = 0
        self._promote()

    def _promote(self) -> None:
        """Moves to `fresh` whatever no unread entry can come before."""
        unread = [spill.next_index for spill in self.spills.values() if spill.next_index < spill.end_index]
        frontier = min(unread, default=ALL)
        promoted = Batch()
        for store, spill in list(self.spills.items()):
            spill.loaded.take(spill.loaded.count_below(frontier)).merge_into(promoted)
            if not spill.loaded and spill.next_index >= spill.end_index:
                del self.spills[store]
        promoted.move_to(self.fresh)
        self.unloaded_deadline_ms = 0
