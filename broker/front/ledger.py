"""Which delivery tags a channel has out, and whose they are, kept as runs."""

import bisect
from collections.abc import Iterator
from operator import attrgetter
from typing import TYPE_CHECKING

from broker.amqp.errors import PreconditionFailed

if TYPE_CHECKING:
    from broker.front.subscription import Subscription

_END = attrgetter("end")


class Held:
    """The tags [first, end). Adding `offset` to one gives the subscription's number for that delivery."""

    __slots__ = ("deadline_s", "end", "first", "offset", "subscription")

    def __init__(
        self, first: int, end: int, subscription: "Subscription", offset: int, deadline_s: float
    ) -> None:
        self.first, self.end, self.subscription = first, end, subscription
        self.offset, self.deadline_s = offset, deadline_s

    def part(self, first: int, end: int) -> "Held":
        return Held(first, end, self.subscription, self.offset, self.deadline_s)


class Ledger:
    __slots__ = ("next_tag", "runs")

    def __init__(self) -> None:
        self.next_tag = 1
        self.runs: list[Held] = []  # Sorted.

    def add(self, subscription: "Subscription", first_number: int, count: int, deadline_s: float) -> None:
        """For the next `count` tags."""
        first, runs = self.next_tag, self.runs
        if runs and (last := runs[-1]).end == first and last.subscription is subscription and not deadline_s:
            last.end += count
        else:
            runs.append(Held(first, first + count, subscription, first_number - first, deadline_s))

    def take(self, first: int, end: int) -> Held:
        """Removes `first` and as many of the tags up to `end` as are in its run."""
        runs = self.runs
        at = 0 if runs and runs[0].first == first else self._find(first)
        run = runs[at]
        if end >= run.end:
            if first == run.first:
                return runs.pop(at)
            taken, run.end = run.part(first, run.end), first
            return taken
        if first > run.first:
            runs.insert(at, run.part(run.first, first))
        run.first = end
        return run.part(first, end)

    def take_through(self, tag: int) -> list[Held]:
        """Tag 0 stands for all."""
        count = self._find(tag) + 1 if tag else len(self.runs)
        taken, self.runs[:count] = self.runs[:count], []
        if tag and (last := taken[-1]).end > tag + 1:
            self.runs.insert(0, last.part(tag + 1, last.end))
            last.end = tag + 1
        return taken

    def _find(self, tag: int) -> int:
        at = bisect.bisect_right(self.runs, tag, key=_END)
        if at == len(self.runs) or self.runs[at].first > tag:
            raise PreconditionFailed(f"unknown delivery tag {tag}")
        return at

    def put_back(self, held: Held) -> None:
        bisect.insort(self.runs, held, key=_END)

    def __iter__(self) -> Iterator[Held]:
        return iter(self.runs)
