"""Publisher confirms, given in order and in as few ranges as possible."""

import enum
from collections import deque
from collections.abc import Callable, Sequence
from typing import Final

from broker.native.route_counts import RouteCounts
from broker.reports import PublishCounters
from broker.scheduling import Scheduler


class Verdict(enum.Enum):
    SAFE = enum.auto()
    REFUSED = enum.auto()  # A queue had no room.
    IN_DOUBT = enum.auto()


SAFE: Final = Verdict.SAFE


class Run:
    """The receipt for consecutive publishes: done when every queue that got any has answered."""

    __slots__ = ("_on_done", "end", "first", "parts", "refused_tags", "safe", "size")

    def __init__(self, first: int, end: int, size: int, parts: int, on_done: Callable[["Run"], None]) -> None:
        self.first, self.end, self.size, self.parts = first, end, size, parts
        self.safe = True
        self.refused_tags: set[int] | None = None
        self._on_done = on_done

    def part_done(self, safe: bool, refused_tags: Sequence[int] = ()) -> None:
        if not safe:
            self.safe = False
        if refused_tags:
            self.refused_tags = self.refused_tags or set()
            self.refused_tags.update(refused_tags)
        self.parts -= 1
        if not self.parts:
            self._on_done(self)


class Confirms:
    __slots__ = ("_answered", "_counters", "_due", "_routes", "_scheduler", "_tell", "runs")

    def __init__(
        self,
        tell: Callable[[int, int, Verdict], None],
        scheduler: Scheduler,
        counters: PublishCounters,
        routes: RouteCounts,
        first_tag: int,
    ) -> None:
        self._tell, self._scheduler, self._counters, self._routes = tell, scheduler, counters, routes
        routes.await_confirms()
        self.runs: deque[Run] = deque()
        self._answered = first_tag  # All tags below it.
        self._due = False

    @property
    def unconfirmed(self) -> int:
        return self.runs[-1].end - self._answered if self.runs else 0

    def note_done(self) -> None:
        if not self._due:
            self._due = True
            self._scheduler.soon(self.flush)

    def flush(self) -> None:
        self._due = False
        runs, safe_to = self.runs, self._answered
        while runs and not runs[0].parts:
            run = runs.popleft()
            if not run.safe:
                self._answer(run.first, SAFE)
                self._answer(run.end, Verdict.IN_DOUBT)
            for tag in sorted(run.refused_tags) if run.refused_tags else ():
                self._answer(tag, SAFE)
                self._answer(tag + 1, Verdict.REFUSED)
            safe_to = run.end
        self._answer(safe_to, SAFE)

    def _answer(self, end: int, verdict: Verdict) -> None:
        first = self._answered
        if (count := end - first) <= 0:
            return
        self._answered = end
        self._routes.answer(count, verdict is SAFE)
        if verdict is SAFE:
            self._counters.confirmed += count
        else:
            self._counters.nacked += count
        self._tell(first, end, verdict)
