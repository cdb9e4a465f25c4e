"""What a worker's links to the queues of a cluster share."""

import logging
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from broker.capabilities import Capabilities
from broker.definitions.records import Queue
from broker.queues.links import QueueLink
from broker.scheduling import Scheduler

log = logging.getLogger("leveret.mirroring")

GATHERING_S: Final = 0.5
REPORT_PAUSE_S: Final = 10.0


class Whereabouts(NamedTuple):
    link: QueueLink | None  # None while its leader cannot be reached.
    replicated: bool
    worth_waiting_for: bool  # It has another replica, or its node has yet to be found dead.
    leader: str = ""
    is_serviceable: Callable[[str], bool] = lambda node: False  # That node is live, and in sync.
    dies_with_its_node: bool = False

    def is_handed_over_by(self, node: str) -> bool:
        """Such a leader still answers what it was sent, and then says itself that it has ended."""
        return node != self.leader and self.is_serviceable(node)


class LinkContext:
    def __init__(
        self,
        scheduler: Scheduler,
        ids: Iterator[int],
        capabilities: Capabilities,
        locate: Callable[[int], Whereabouts | None],
    ) -> None:
        """`locate` gives None for a queue that has been deleted."""
        self.scheduler, self.ids, self.capabilities, self.locate = scheduler, ids, capabilities, locate
        self._undelivered: dict[
            int, tuple[Queue, int]
        ] = {}  # Messages that have yet to be logged, by queue id.
        self._report_at_s = 0.0

    def note_given_up(self, queue: Queue, count: int) -> None:
        """One line stands for all the queues, since thousands can fail together."""
        if not self._undelivered:
            self.scheduler.later(max(GATHERING_S, self._report_at_s - self.scheduler.elapsed_s), self._report)
        self._undelivered[queue.id] = (queue, count + self._undelivered.get(queue.id, (queue, 0))[1])

    def _report(self) -> None:
        (first, *others), self._undelivered = self._undelivered.values(), {}
        self._report_at_s = self.scheduler.elapsed_s + REPORT_PAUSE_S
        log.warning(
            "%s%s cannot be reached: %d messages are nacked, or dropped if their publisher uses no confirms",
            first[0],
            f" and {len(others)} other queues" if others else "",
            sum(count for _, count in (first, *others)),
        )
