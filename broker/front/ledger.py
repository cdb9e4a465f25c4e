"""Which delivery tags a channel has out, and whose they are, kept as runs."""

import bisect
from collections.abc import Iterator
from operator import attrgetter
from typing import TYPE_CHECKING

import msgspec

from broker.amqp.errors import PreconditionFailed

if TYPE_CHECKING:
    from broker.front.subscription import Subscription

_END = attrgetter("end")


class Held(msgspec.Struct):
    """The tags [first, end). Adding `offset` to one gives the subscription's number for that delivery."""

    first: int
    end: int
    subscription: "Subscription"
    offset: int
    deadline_s: float

    def part(self, first: int, end: int) -> "Held":
        return Held(first, end, self.subscription, self.offset, self.deadline_s)


class Ledger:
    __slots__ = ("_gone", "_runs", "next_tag")

    def __init__(self) -> None:
        self.next_tag = 1
        self._runs: list[Held] = []  # Sorted.
        self._gone = 0  # How many at the front are settled. Removing each by itself would move all the rest.

    def add(self, subscription: "Subscription", first_number: int, count: int, deadline_s: float) -> int:
        """Gives out the next `count` tags, and returns the first."""
        first, runs = self.next_tag, self._runs
        self.next_tag = end = first + count
        if runs and (last := runs[-1]).end == first and last.subscription is subscription and not deadline_s:
            last.end = end
        else:
            runs.append(Held(first, end, subscription, first_number - first, deadline_s))
        return first

    def skip(self, count: int) -> int:
        """The same for tags that need no ack."""
        first = self.next_tag
        self.next_tag = first + count
        return first

    def take(self, first: int, end: int) -> Held:
        """Removes `first` and as many of the tags up to `end` as are in its run."""
        runs, at = self._runs, self._gone
        if not runs or runs[at].first != first:
            at = self._find(first)
        run = runs[at]
        if end < run.end:
            if first > run.first:
                runs.insert(at, run.part(run.first, first))
            run.first = end
            return run.part(first, end)
        if first > run.first:
            taken, run.end = run.part(first, run.end), first
            return taken
        if at == self._gone:
            self._pass(at + 1)
        else:
            del runs[at]
        return run

    def take_through(self, tag: int) -> list[Held]:
        """Tag 0 stands for all."""
        runs = self._runs
        end = self._find(tag) + 1 if tag else len(runs)
        taken = runs[self._gone : end]
        if tag and (last := taken[-1]).end > tag + 1:
            end -= 1
            taken[-1], last.first = last.part(last.first, tag + 1), tag + 1
        self._pass(end)
        return taken

    def _pass(self, gone: int) -> None:
        if 2 * gone >= len(self._runs):
            del self._runs[:gone]
            gone = 0
        self._gone = gone

    def _find(self, tag: int) -> int:
        at = bisect.bisect_right(self._runs, tag, self._gone, key=_END)
        if at == len(self._runs) or self._runs[at].first > tag:
            raise PreconditionFailed(f"unknown delivery tag {tag}")
        return at

    def put_back(self, held: Held) -> None:
        bisect.insort(self._runs, held, self._gone, key=_END)

    def __iter__(self) -> Iterator[Held]:
        return iter(self._runs[self._gone :])
