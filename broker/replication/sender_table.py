"""How many of each sender's batches one replica's log has, so that a resent one is recognised.

A count that is too high loses messages, and one that is too low doubles them. So a count is exact or it is
forgotten, and a sender that is not known is told that what it had on its way is in doubt.
"""

from collections import defaultdict, deque
from typing import Final

from broker.native.batch import Batch
from broker.queues.storage import LANE_SHIFT
from broker.replication import ranges
from broker.scheduling import Scheduler

SENDERS_MAX: Final = 4096


class SenderTable:
    def __init__(self) -> None:
        self.counts: dict[int, int] = {}  # The one that was noted last comes last. 0 stands for unknown.
        self.lacks_a_count = False  # A follower has had entries, and not the count that comes after them.
        # Its replica has served as the leader, so it has seen every entry that is not committed.
        self.knows_uncommitted = False
        self.uncommitted: deque[tuple[int, int, int]] = deque()  # sequence, first index, end index

    def note(self, sender: int, count: int) -> None:
        self.counts.pop(sender, None)
        self.counts[sender] = count
        if len(self.counts) > SENDERS_MAX:
            del self.counts[next(iter(self.counts))]

    def note_appended(self, sequence: int, entries: Batch) -> None:
        first = entries.entry().log_index
        self.uncommitted.append((sequence, first, first + len(entries)))

    def note_committed(self, sequence: int) -> None:
        while self.uncommitted and self.uncommitted[0][0] <= sequence:
            self.uncommitted.popleft()

    def forget_all(self) -> None:
        self.counts.clear()
        self.uncommitted.clear()
        self.lacks_a_count = False

    async def check(self, inventory: bytes, scheduler: Scheduler) -> None:
        """A member has what was committed. Of the rest, the store may have lost the only copy."""
        held, wanted = await ranges.by_lane(inventory, scheduler), defaultdict[int, ranges.Ranges](list)
        for _, first, end in self.uncommitted:
            wanted[first >> LANE_SHIFT].append((first, end))
        for lane, of_lane in wanted.items():
            if await ranges.subtract(sorted(of_lane), held[lane], scheduler):
                self.forget_all()
