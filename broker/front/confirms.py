"""Publisher confirms, sent in order and in as few frames as possible."""

import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Final

from pamqp.commands import Basic

from broker.native.route_counts import RouteCounts
from broker.reports import PublishCounters
from broker.scheduling import Scheduler

# Once for every synchronous publish, so not through the general encoder.
_CONFIRM_FRAME: Final = struct.Struct(">BHIIQ?B")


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
    __slots__ = ("_answered", "_channel", "_counters", "_due", "_routes", "_scheduler", "_write", "runs")

    def __init__(
        self,
        channel: int,
        write: Callable[[bytes], None],
        scheduler: Scheduler,
        counters: PublishCounters,
        routes: RouteCounts,
        first_tag: int,
    ) -> None:
        self._channel, self._write, self._scheduler, self._counters = channel, write, scheduler, counters
        self._routes = routes
        routes.await_confirms()
        self.runs: deque[Run] = deque()
        self._answered = first_tag - 1  # The highest tag that was acked or nacked.
        self._due = False

    @property
    def unconfirmed(self) -> int:
        return self.runs[-1].end - 1 - self._answered if self.runs else 0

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
                self._answer(run.first - 1, acked=True)
                self._answer(run.end - 1, acked=False)
            for tag in sorted(run.refused_tags) if run.refused_tags else ():
                self._answer(tag - 1, acked=True)
                self._answer(tag, acked=False)
            safe_to = run.end - 1
        self._answer(safe_to, acked=True)

    def _answer(self, tag: int, *, acked: bool) -> None:
        if (count := tag - self._answered) <= 0:
            return
        self._answered = tag
        self._routes.answer(count, acked)
        if acked:
            self._counters.confirmed += count
        else:
            self._counters.nacked += count
        method = Basic.Ack if acked else Basic.Nack
        self._write(_CONFIRM_FRAME.pack(1, self._channel, 13, method.index, tag, count > 1, 0xCE))
