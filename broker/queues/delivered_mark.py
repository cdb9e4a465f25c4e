"""The delivered mark: an entry in a queue's log that says from where on each lane has never been delivered.

Without one, all that a crash leaves counts as delivered. So a queue whose consumers keep up has none, and
pays nothing. One with a backlog keeps its mark a little ahead of its deliveries, and never passes it.
"""

import math
from typing import Final

from broker.capabilities import Capability
from broker.definitions.records import Queue
from broker.ipc.store_protocol import INDEX_RANGE, ToStore, log_id
from broker.native.batch import Batch
from broker.queues.backlog import Backlog, top_lane
from broker.queues.context import QueueContext
from broker.queues.lane import Lane
from broker.queues.storage import LANE_SHIFT, MARK_LANE, OUTSIDE_ANY_LOG
from broker.queues.store_client import LogSummary, StoreClient
from broker.scheduling import Timer

AHEAD_MIN: Final = 64
AHEAD_MAX: Final = 1 << 20
AHEAD_STEP: Final = 4
RENEWED_SOON_S: Final = 0.05  # A mark that is used up this quickly was not far enough ahead.
CHECK_S: Final = 0.25  # Messages that wait this long are a backlog, and a mark that lasts this long is far.
PAUSE_S: Final = 1.0  # After a mark was removed, so that a client that gets what it publishes writes few.

Marks = dict[int, int]  # An index by lane. A lane that is not named has delivered nothing.


def erase_mark(store: StoreClient, record: Queue, max_priority: int) -> None:
    """For a replica that is made to lead though it is behind, and whose mark may be so too."""
    if top_lane(record, max_priority) < MARK_LANE:
        whole_lane = INDEX_RANGE.pack(MARK_LANE << LANE_SHIFT, OUTSIDE_ANY_LOG)
        store.change(ToStore.SETTLE, log_id(record.id, MARK_LANE), whole_lane)


class DeliveredMark:
    __slots__ = (
        *("is_set", "is_watching", "_context", "_backlog", "_storage", "_next_index", "_ahead", "_timer"),
        *("_limits", "_free_below", "_wanted", "_writing", "_is_stale", "_changed_at_s"),
    )

    def __init__(self, context: QueueContext, backlog: Backlog) -> None:
        self._context, self._backlog, self._storage = context, backlog, backlog.storage
        self.is_set = False
        self.is_watching = False  # For a backlog. `review` has nothing to do meanwhile.
        self._next_index = self._storage.first_index(MARK_LANE)
        self._ahead = AHEAD_MIN
        self._timer: Timer | None = None
        self._limits: Marks = {}  # What any mark that a crash could leave allows.
        self._free_below: Marks = {}  # From here on the next mark is due.
        self._wanted: Marks = {}
        self._writing: object | None = None  # Stands for the write that is under way.
        self._is_stale = False
        self._changed_at_s = -math.inf

    async def recover(self, summary: LogSummary) -> Marks | None:
        """Only the newest counts: an earlier one may be behind."""
        end = summary.end_index
        self._next_index = max(self._next_index, end)
        if not summary.messages:
            return None
        # It may be far above indexes that are now used anew.
        self.is_set = self._is_stale = True
        entries, _ = await self._storage.read(self._context.persistent, end - 1, end)
        if not entries or self._context.persistent.has_met_damage:  # A later one may be what is lost.
            return None
        self._limits = dict(INDEX_RANGE.iter_unpack(entries.body()))
        return self._limits

    @property
    def _is_possible(self) -> bool:
        """An older leader would deliver the mark as a message."""
        context = self._context
        is_known = self._backlog.top_lane < MARK_LANE and context.capabilities.all_have(Capability.RECLAIM)
        return is_known and not (context.persistent.failing or self._storage.is_closed)

    def allow(self, lane: Lane, count: int) -> int:
        """How many of the first `count` fresh ones may be delivered now. Only while it is set."""
        number = lane.number
        if lane.fresh.count_below(self._free_below.get(number, 0)) >= count:
            return count
        if not self._is_possible:
            self.remove()
            return count
        if not self._writing:
            if self._context.scheduler.elapsed_s - self._changed_at_s < RENEWED_SOON_S and self._wanted:
                self._ahead = min(AHEAD_MAX, self._ahead * AHEAD_STEP)
            self._wanted = {number: lane.fresh.entry(count - 1).log_index + 1}
            self._write_soon()
        return min(count, lane.fresh.count_below(self._limits.get(number, 0)))

    def review(self) -> None:
        """After the consumers have had their turn."""
        backlog = self._backlog
        if self._writing:
            return
        if self.is_set:
            if backlog.is_empty:
                self.remove()
            elif self._is_stale:
                self._write_soon()
        elif self._context.persistent in self._storage.in_use and not backlog.is_empty and self._is_possible:
            if backlog.consumed or self._context.scheduler.elapsed_s - self._changed_at_s < PAUSE_S:
                self._watch(backlog.lane_ends())
            else:
                self._write_soon()

    def _watch(self, ends: Marks) -> None:
        def check() -> None:
            self.is_watching = False
            if any(index < ends.get(lane, 0) for lane, index in self._backlog.first_undelivered().items()):
                self._write_soon()
            elif not self._backlog.is_empty:
                self._backlog.wake()

        self._set_timer(self._context.scheduler.later(CHECK_S, check))
        self.is_watching = True

    def _set_timer(self, timer: Timer | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self.is_watching = timer, False

    def _write_soon(self) -> None:
        """Never in the midst of a sender's batch, which a follower would then take for whole."""
        writing = self._writing = object()
        self._context.scheduler.soon(lambda: self._renew(writing))

    def _renew(self, writing: object) -> None:
        if self._writing is not writing:
            return None
        if not self._is_possible:
            self.remove()
            return self._backlog.wake()
        ahead = self._ahead if self._wanted or self._backlog.consumed else 0
        marks = {
            lane: max(index, self._wanted.get(lane, 0)) + ahead
            for lane, index in self._backlog.delivered_below().items()
        }
        if self.is_set:
            self._limits = {lane: min(index, self._limits.get(lane, 0)) for lane, index in marks.items()}
        else:
            self._limits = marks
        self._free_below, self.is_set, self._is_stale = self._limits, True, False
        self._set_timer(None)
        self._storage.when_marked(self._write(marks), lambda safe: self._on_written(writing, marks, safe))

    def _write(self, marks: Marks) -> int:
        entry = Batch()
        entry.add(b"", b"", b"\0\0", b"".join(INDEX_RANGE.pack(*mark) for mark in marks.items()))
        entry.stamp(self._next_index, self._storage.epoch, 0)
        self._next_index += 1
        return self._storage.write_mark(entry)

    def _on_written(self, writing: object, marks: Marks, safe: bool) -> None:
        if self._writing is not writing:
            return
        self._writing, self._changed_at_s = None, self._context.scheduler.elapsed_s
        if not safe:
            self.remove()
        else:
            self._limits = marks
            self._free_below = {lane: max(0, index - self._ahead // 2) for lane, index in marks.items()}
            if self._ahead > AHEAD_MIN:
                self._set_timer(self._context.scheduler.later(CHECK_S, self._draw_back))
        self._backlog.wake()

    def _draw_back(self) -> None:
        if not self._writing:
            self._ahead = max(AHEAD_MIN, self._ahead // AHEAD_STEP)
            self._write_soon()

    def remove(self) -> None:
        """Whatever is written after this can be delivered at once."""
        if self.is_set:
            self._storage.remove_marks(self._next_index)
            self._changed_at_s = self._context.scheduler.elapsed_s
        self.is_set, self._writing, self._wanted = False, None, {}
        self._set_timer(None)

    def stop(self, *, hands_over: bool) -> None:
        """A successor is told exactly."""
        self._writing = None
        self._set_timer(None)
        if hands_over and self._is_possible and not self._backlog.is_empty:
            self._write(self._backlog.delivered_below())
