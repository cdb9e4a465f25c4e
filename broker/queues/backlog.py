"""A queue's ready messages: a lane for each priority in use, and what goes to disk."""

from collections.abc import Callable
from typing import Final

from broker.bounds import BOUNDS
from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Queue
from broker.ipc.store_protocol import LANE_BITS, log_id
from broker.native.batch import ALL, EXPIRES, HAS_PRIORITY, NEVER, PERSISTENT, REDELIVERED, Batch
from broker.queues.context import QueueContext
from broker.queues.deduplication import Deduplication
from broker.queues.lane import Lane
from broker.queues.parking import Parking
from broker.queues.storage import LANE_SHIFT, QueueStorage
from broker.queues.store_client import LogSummary
from broker.scheduling import Future, spawn

# A quorum queue has two priorities, and serves this many high messages for each normal one.
QUORUM_HIGH_PRIORITY: Final = 5
QUORUM_HIGH_SHARE: Final = 2
READS_BESIDE_THE_HEAD: Final = 4  # What other lanes may have read ahead, above a queue's allowance.
# A commit that is quicker than this does not count against a message's TTL.
UNCOUNTED_COMMIT_MAX_MS: Final = 1000

Run = tuple[Lane, Batch, int]  # Where the next messages are, and how many may go now.


def top_lane(record: Queue, max_priority: int) -> int:
    return 1 if record.kind.has_two_priorities else max_priority


class Backlog:
    __slots__ = (
        *("lanes", "storage", "deduplication", "ttl_ms", "may_expire", "consumed", "uncommitted"),
        *("known_empty", "_context", "_record", "wake", "_lowest_lane", "top_lane", "_lazy"),
        *("_high_streak", "parking", "finding_keys", "_recalls"),
    )

    def __init__(
        self,
        context: QueueContext,
        record: Queue,
        storage: QueueStorage,
        max_priority: int,
        wake: Callable[[], None],
    ) -> None:
        self._context = context
        self._record = record
        self.wake = wake
        self.top_lane = top_lane(record, max_priority)
        self._lazy = False
        self._high_streak = self._recalls = 0
        self.storage = storage
        self._lowest_lane = Lane(0, self.storage, wake)
        self.lanes = [self._lowest_lane]  # The highest priority first.
        self.deduplication: Deduplication | None = None
        self.finding_keys: Future[None] | None = None  # After a start. Nothing may come or go meanwhile.
        self.parking: Parking | None = None
        self.ttl_ms = NEVER
        self.may_expire = False
        self.consumed = False
        self.known_empty = False  # Set only with one lane. It may be empty without this.
        self.uncommitted: list[Batch] = []  # Written, and not to be delivered until that is safe.

    def configure(self, settings: QueueSettings) -> None:
        self._lazy = settings.queue_mode == "lazy"
        self.ttl_ms = NEVER if settings.message_ttl is None else settings.message_ttl
        self.may_expire |= self.ttl_ms != NEVER
        if settings.message_deduplication:
            self.deduplication = self.deduplication or Deduplication(self.storage, self._context.pageable)
        elif self.deduplication and not (self.deduplication.backups or self.finding_keys):
            self.deduplication.close()
            self.deduplication = None
        for lane in self.lanes:
            lane.unloaded_deadline_ms = 0
        if self._lazy:
            self.page_out()

    async def recover(self, logs: list[LogSummary], delivered_below: Callable[[int], int]) -> None:
        """`delivered_below` gives the mark of a lane."""
        ready = []
        for summary in logs:
            if (number := summary.log % (1 << LANE_BITS)) > self.top_lane:
                self.open_parking().recover(summary)
                continue
            self.lane(number).recover(self._context.persistent, summary, delivered_below(number))
            self.may_expire |= summary.messages > 0
            ready.append(summary)
        for lane in self.lanes:
            self._enter_epoch(lane)
        if self.deduplication and self.count:
            # Only this queue waits for it. A replicated one is not served until we return.
            self.finding_keys = finding = Future[None]()
            spawn(self._find_keys(self.deduplication, ready, finding))
            if self.storage.replication:
                await finding

    async def _find_keys(self, keys: Deduplication, logs: list[LogSummary], finding: Future[None]) -> None:
        self._context.jobs.begin()  # Publishes wait for it.
        for summary in logs:
            await self.storage.scan(summary, keys.remember)
        self.finding_keys = None
        finding.resolve(None)
        self._context.jobs.finish()
        self.wake()

    def open_parking(self) -> Parking:
        self.parking = self.parking or Parking(self.storage, self.top_lane + 1)
        return self.parking

    def _enter_epoch(self, lane: Lane) -> Lane:
        lane.next_index = max(lane.next_index, self.storage.first_index(lane.number))
        return lane

    def first_undelivered(self) -> dict[int, int]:
        """By lane."""
        firsts = {lane.number: lane.first_undelivered for lane in self.lanes}
        for index in (entries.entry().log_index for entries in self.uncommitted):
            firsts[index >> LANE_SHIFT] = min(firsts[index >> LANE_SHIFT], index)
        return firsts

    def delivered_below(self) -> dict[int, int]:
        """By lane. Earlier leaders count too."""
        firsts = self.first_undelivered()
        return {lane.number: max(lane.redelivered_below, firsts[lane.number]) for lane in self.lanes}

    def delivered_marks(self) -> dict[int, int]:
        """By log."""
        below = self.delivered_below()
        return {log_id(self._record.id, lane.number): below[lane.number] for lane in self.lanes if lane.count}

    async def recall(self, ends: list[int]) -> None:
        self._recalls += 1
        for lane in self.lanes:
            for end in ends:
                if end >> LANE_SHIFT == lane.number:
                    await lane.recall(end)
        self._recalls -= 1

    @property
    def is_recalling(self) -> bool:
        return self._recalls > 0

    @property
    def is_empty(self) -> bool:
        if self.uncommitted or self.known_empty:
            return not self.uncommitted
        for lane in self.lanes:  # noqa: SIM110 (a generator would cost each turn more than the test)
            if lane.spills or lane.fresh or lane.returned:
                return False
        return True

    def lane(self, number: int) -> Lane:
        for lane in self.lanes:
            if lane.number == number:
                return lane
        lane = Lane(number, self.storage, self.wake)
        self.lanes = sorted([*self.lanes, lane], key=lambda one: -one.number)
        self.storage.single_lane = False
        return lane

    @property
    def count(self) -> int:
        return sum(lane.count for lane in self.lanes)

    @property
    def body_size(self) -> int:
        return sum(lane.body_size for lane in self.lanes)

    def next_run(self) -> Run | None:
        """None if the next is not in memory, in which case it is being read."""
        lane, count = (self._lowest_lane, ALL) if self.storage.single_lane else self._next_lane()
        if lane is None:
            return None
        source = lane.returned
        if not (available := len(source)):
            source = lane.fresh
            available = len(source)
        if not available or (source is lane.returned and not source.count_within(1, ALL)):
            if available or lane.spills:
                lane.load()
            return None
        return lane, source, available if available < count else count

    def _next_lane(self) -> tuple[Lane | None, int]:
        """The lane whose turn it is, and how many it may give."""
        lanes = [lane for lane in self.lanes if lane.fresh or lane.returned or lane.spills]
        if len(lanes) < 2 or not self._record.kind.has_two_priorities:
            return (lanes[0] if lanes else None), ALL
        left = QUORUM_HIGH_SHARE - self._high_streak
        return (lanes[0], left) if left > 0 else (lanes[1], 1)

    def note_taken(self, lane: Lane, count: int) -> None:
        self._high_streak = self._high_streak + count if lane.number else 0

    def is_blocked_by_disk(self, messages: Batch) -> bool:
        """Whether these would have to go to a store whose writes fail."""
        if self._context.persistent.failing and self.storage.keeps_any(messages.stamp(0, 0, 0)):
            return True
        return self._context.transient.failing and any(self._is_full(lane) for lane in self.lanes)

    def add(self, messages: Batch, count: int, repeated: bool = False) -> None:
        """Empties `messages`."""
        lane, now_ms = self._lowest_lane, self._context.scheduler.unix_ms
        flags = messages.stamp(lane.next_index, self.storage.epoch, now_ms)
        if flags & EXPIRES:
            self.may_expire = True
        if not (self.top_lane and flags & HAS_PRIORITY):
            return self._add_to(lane, messages, count, flags, repeated)
        part = Batch()
        while messages:
            number, lowest = self._lane_of(messages.top_priority(0))
            messages.move_priorities(part, lowest, 255, 0)
            lane = self._enter_epoch(self.lane(number))
            self._add_to(
                lane, part, len(part), part.stamp(lane.next_index, self.storage.epoch, now_ms), repeated
            )
        return None

    def admit_passing(self, message: Batch) -> bool:
        """Like `add` when empty, but the caller keeps the message. False if it needs a place in a lane."""
        storage, lane = self.storage, self._lowest_lane
        if storage.commits_first or self.may_expire:
            return False
        flags = message.stamp(lane.next_index, storage.epoch, self._context.scheduler.unix_ms)
        if flags & EXPIRES or (self.top_lane and flags & HAS_PRIORITY):
            return False
        self._admit(lane, message, 1, flags)
        return True

    def _lane_of(self, priority: int) -> tuple[int, int]:
        """Its lane, and the lowest priority in that lane."""
        if self._record.kind.has_two_priorities:
            return (1, QUORUM_HIGH_PRIORITY) if priority >= QUORUM_HIGH_PRIORITY else (0, 0)
        return min(priority, self.top_lane), min(priority, self.top_lane)

    def _admit(self, lane: Lane, entries: Batch, count: int, flags: int) -> None:
        lane.next_index += count
        if (flags & PERSISTENT or self.storage.commits_first) and self.storage.keeps_any(flags):
            self.storage.keep(lane.number, entries)
        if self.deduplication:
            self.deduplication.remember(entries)

    def _add_to(self, lane: Lane, entries: Batch, count: int, flags: int, repeated: bool) -> None:
        if repeated:
            entries.mark(REDELIVERED)
            lane.redelivered_below = lane.next_index + count
        self._admit(lane, entries, count, flags)
        if self.storage.commits_first:
            self.uncommitted.append(entries.take())
            self.storage.when_committed(lambda _: self._on_committed(lane))
        else:
            self._place(lane, entries)

    def _on_committed(self, lane: Lane) -> None:
        """Also if a write failed: the store still holds them then, and their publisher is nacked."""
        if self.uncommitted:
            entries = self.uncommitted.pop(0)
            if self.may_expire:
                self._restart_clocks(entries)
            self._place(lane, entries)
            self.wake()

    def _restart_clocks(self, entries: Batch) -> None:
        """Or a message with a TTL of 0 could never reach a consumer that is waiting for it."""
        first, now_ms = entries.entry(), self._context.scheduler.unix_ms
        if now_ms - first.enqueued_ms < UNCOUNTED_COMMIT_MAX_MS:
            flags = first.flags
            entries.stamp(first.log_index, self.storage.epoch, now_ms)
            entries.mark(flags)

    def committed(self) -> Future[None]:
        """Resolves once what was added so far can be delivered."""
        done: Future[None] = Future()
        self.storage.when_committed(lambda _: done.resolve(None))
        return done

    def _place(self, lane: Lane, entries: Batch) -> None:
        if not (self.known_empty and self.consumed) and self._is_full(lane):
            lane.spill(entries, self.ttl_ms)
        else:
            entries.move_to(lane.fresh)
        self.known_empty = False

    def take_back(self, lane: int, entries: Batch) -> None:
        self.known_empty = False
        self.lane(lane).take_back(entries)

    def _allowance(self) -> int:
        """How much of the ready messages stays in memory."""
        if self._lazy or self._context.short_of_memory:
            return BOUNDS.read_size if self.consumed else 0
        return BOUNDS.head_size_consumed if self.consumed else BOUNDS.head_size_unconsumed

    def _is_full(self, lane: Lane) -> bool:
        return bool(lane.spills) or lane.fresh.size >= self._allowance()

    def trim(self) -> None:
        """All lanes share one allowance, and the lowest give way."""
        filled = [(lane, size) for lane in self.lanes if (size := lane.fresh.size)]
        excess = (
            sum(size for _, size in filled) - self._allowance() - READS_BESIDE_THE_HEAD * BOUNDS.read_size
        )
        while excess > 0 and len(filled) > 1 and not self._context.transient.failing:
            lane, size = filled.pop()
            lane.page_out(self.ttl_ms)
            excess -= size

    def read_ahead(self, lane: Lane) -> None:
        if lane.fresh.size < (1 if self._context.short_of_memory else 2 * BOUNDS.read_size):
            lane.load()

    def retire(self, entries: Batch) -> None:
        """Empties `entries`, which leave the queue for good."""
        if self.deduplication:
            self.deduplication.forget(entries)
        self.storage.settle(entries)

    def purge(self) -> int:
        count = self.count
        for lane in self.lanes:
            if self.deduplication and lane.spills:
                first = min(spill.next_index for spill in lane.spills.values())
                self.deduplication.forget_range(first, (lane.number + 1) << LANE_SHIFT)
            self.retire(lane.purge())
        return count

    def lane_ends(self) -> dict[int, int]:
        parked = self.parking.lanes.values() if self.parking else ()
        return {lane.number: lane.next_index for lanes in (self.lanes, parked) for lane in lanes}

    def page_out(self) -> None:
        if not self._context.transient.failing:
            for lane in self.lanes:
                lane.page_out(self.ttl_ms)
