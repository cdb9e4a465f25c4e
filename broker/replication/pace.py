"""What a worker's replicas share so that thousands can start, or fail over, at once.

Their records wait in line on a few links. A time-out that counted the wait would close sessions and call
elections whose answers are on their way, and each of those would lengthen the line.
"""

import math
import weakref
from collections.abc import Callable
from typing import Final

from broker.bounds import BOUNDS
from broker.ipc.store_protocol import RecordSink
from broker.scheduling import Scheduler, spawn

REVIEW_S: Final = 0.25
LINE_MAX_S: Final = 120.0  # No queue waits longer than this behind the others.


class Pace:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._due: dict[Callable[[], object], None] = {}
        self._is_reviewing = False
        self._answered_at_s = weakref.WeakKeyDictionary[RecordSink, float]()
        self._greeted_at_s: dict[str, float] = {}

    def review_later(self, review: Callable[[], object]) -> None:
        self._due[review] = None
        if not self._is_reviewing:
            self._is_reviewing = True
            spawn(self._keep_reviewing())

    async def _keep_reviewing(self) -> None:
        """In slices, or on a slow machine the waiting alone would take all of each turn."""
        while self._due:
            await self._scheduler.sleep(REVIEW_S)
            due, self._due = self._due, {}
            await self._scheduler.in_turns(due, BOUNDS.slice_count, lambda review: review())
        self._is_reviewing = False

    def note_answer(self, sink: RecordSink) -> None:
        """A follower of some queue has said what it has stored."""
        self._answered_at_s[sink] = self._scheduler.elapsed_s

    def silent_since_s(self, sink: RecordSink, asked_at_s: float) -> float:
        """A follower that is answering for other queues is not silent."""
        return quiet_since_s(asked_at_s, self._answered_at_s.get(sink, -math.inf))

    def note_greeting(self, node: str) -> None:
        """That node has begun to lead some queue."""
        self._greeted_at_s[node] = self._scheduler.elapsed_s

    def idle_since_s(self, node: str, elected_at_s: float) -> float:
        """A new leader that is taking up other queues is not idle."""
        return quiet_since_s(elected_at_s, self._greeted_at_s.get(node, -math.inf))


def quiet_since_s(began_s: float, progress_s: float) -> float:
    """For a wait that began at `began_s`, in a line that last moved at `progress_s`."""
    return max(began_s, min(progress_s, began_s + LINE_MAX_S))
