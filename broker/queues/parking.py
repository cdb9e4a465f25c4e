"""Dead letters and delayed messages that cannot go yet.

They wait in their queue's own storage, and take no memory. Each target that has any waiting gets a lane
above the queue's priorities, and so does "no route". An entry there is the message as it left the queue,
with its `Note` in the fields that only a ready message needs.
"""

import itertools
from typing import Final, NamedTuple

from broker.ipc.store_protocol import LANE_BITS
from broker.native.batch import Batch
from broker.queues.storage import LANE_SHIFT, MARK_LANE, QueueStorage
from broker.queues.store_client import Loaded, LogSummary
from broker.scheduling import Future

# Stored by their position.
REASONS: Final = ("rejected", "expired", "maxlen", "delivery_limit", "delayed")
NO_ROUTE: Final = 0  # As a target.


class Note(NamedTuple):
    reason: str
    target: int = NO_ROUTE  # The id of the queue that it waits for.
    is_covered: bool = False  # Another target has the message, or another copy of it waits too.

    @classmethod
    def of(cls, entries: Batch, position: int) -> "Note":
        entry = entries.entry(position)
        return cls(REASONS[entry.returns >> 1], entry.enqueued_ms, bool(entry.returns & 1))


class ParkedLane:
    __slots__ = ("body_size", "count", "is_tended", "next_index", "number", "obstacle", "target")

    def __init__(self, number: int, next_index: int) -> None:
        self.number, self.next_index = number, next_index
        self.count = self.body_size = 0
        self.target: int | None = None  # Unknown after a start, until its first letter is read.
        self.obstacle = ""
        self.is_tended = False

    @property
    def first_index(self) -> int:
        return self.number << LANE_SHIFT


class Parking:
    def __init__(self, storage: QueueStorage, lowest_lane: int) -> None:
        self._storage, self._lowest_lane = storage, lowest_lane
        self.lanes: dict[int, ParkedLane] = {}  # By number.

    @property
    def count(self) -> int:
        return sum(lane.count for lane in self.lanes.values())

    @property
    def body_size(self) -> int:
        return sum(lane.body_size for lane in self.lanes.values())

    def recover(self, summary: LogSummary) -> None:
        lane = self._lane(summary.log % (1 << LANE_BITS))
        lane.next_index = max(lane.next_index, summary.end_index)
        lane.count, lane.body_size = summary.messages, summary.body_size

    def _lane(self, number: int) -> ParkedLane:
        if number not in self.lanes:
            self.lanes[number] = ParkedLane(number, self._storage.first_index(number))
        return self.lanes[number]

    def in_use(self) -> dict[int | None, ParkedLane]:
        """By target."""
        return {lane.target: lane for lane in self.lanes.values() if lane.count}

    def add(self, letters: Batch, notes: list[Note]) -> ParkedLane | None:
        """Empties `letters`, which have one target, unless every lane is taken."""
        target = notes[0].target
        if not (lane := self.in_use().get(target) or self._free_lane()):
            return None
        lane.target, noted = target, Batch()
        lane.count, lane.body_size = lane.count + len(letters), lane.body_size + letters.body_size
        for note, alike in itertools.groupby(notes):
            part = letters.take(len(list(alike)))
            part.stamp(lane.next_index, self._storage.epoch, target)
            part.mark(0, returns=REASONS.index(note.reason) << 1 | note.is_covered)
            lane.next_index += len(part)
            part.move_to(noted)
        self._storage.park(lane.number, noted)
        return lane

    def _free_lane(self) -> ParkedLane | None:
        lanes = map(self._lane, range(self._lowest_lane, MARK_LANE))
        return next((lane for lane in lanes if not (lane.count or lane.is_tended)), None)

    def read(self, first: int, end: int, count_max: int) -> Future[Loaded]:
        return self._storage.read(self._storage.parking_store, first, end, count_max)

    def remove(self, lane: ParkedLane, letters: Batch) -> None:
        lane.count, lane.body_size = lane.count - len(letters), lane.body_size - letters.body_size
        self._storage.settle_lane(lane.number, letters)

    def write_off(self, lane: ParkedLane) -> None:
        """The store has none of those that are counted."""
        self._storage.report_lost(lane.count)
        lane.count = lane.body_size = 0
