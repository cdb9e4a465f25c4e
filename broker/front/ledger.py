"""Which delivery tags a channel has out, and whose they are, kept as runs."""

import bisect
import itertools
from collections.abc import Iterator
from operator import attrgetter
from typing import Final, Generic, TypeVar

import msgspec

from broker.amqp.errors import PreconditionFailed

S = TypeVar("S")  # A subscription.
PAGE_LENGTH: Final = 256
_END = attrgetter("end")


class Held(msgspec.Struct, Generic[S], gc=False):
    """The tags [first, end). Adding `offset` to one gives the subscription's number for that delivery."""

    first: int
    end: int
    subscription: S
    offset: int
    deadline_s: float

    def part(self, first: int, end: int) -> "Held[S]":
        return Held(first, end, self.subscription, self.offset, self.deadline_s)


class Ledger(Generic[S]):
    __slots__ = ("_bounds", "_pages", "next_tag")

    def __init__(self) -> None:
        self.next_tag = 1
        # Sorted runs, in pages so that a change in the middle moves few. Only the last may be empty.
        self._pages: list[list[Held[S]]] = [[]]
        self._bounds: list[int] = []  # Between each page and the next.

    def add(self, subscription: S, first_number: int, count: int, deadline_s: float) -> int:
        """Gives out the next `count` tags, and returns the first."""
        first, runs = self.next_tag, self._pages[-1]
        self.next_tag = end = first + count
        if runs and (last := runs[-1]).end == first and last.subscription is subscription and not deadline_s:
            last.end = end
        else:
            runs.append(Held(first, end, subscription, first_number - first, deadline_s))
            if len(runs) > PAGE_LENGTH:
                self._split(len(self._bounds))
        return first

    def skip(self, count: int) -> int:
        """The same for tags that need no ack."""
        first = self.next_tag
        self.next_tag = first + count
        return first

    def take(self, first: int, end: int) -> Held[S]:
        """Removes `first` and as many of the tags up to `end` as are in its run."""
        page = at = 0
        runs = self._pages[0]
        if not runs or runs[0].first != first:
            page, at = self._find(first)
            runs = self._pages[page]
        run = runs[at]
        if end < run.end:
            before, run.first = run.first, end
            if first > before:
                self._insert(page, at, run.part(before, first))
            return run.part(first, end)
        if first > run.first:
            taken, run.end = run.part(first, run.end), first
            return taken
        del runs[at]
        if not runs and page < len(self._bounds):
            del self._pages[page], self._bounds[page]
        return run

    def take_through(self, tag: int) -> list[Held[S]]:
        """Tag 0 stands for all."""
        if not self._bounds and len(runs := self._pages[0]) == 1 and runs[0].first <= tag < runs[0].end:
            return [self.take(runs[0].first, tag + 1)]
        if not tag:
            taken, self._pages, self._bounds = list(self), [[]], []
            return taken
        page, at = self._find(tag)
        runs = self._pages[page]
        taken = [*itertools.chain.from_iterable(self._pages[:page]), *runs[:at]]
        del self._pages[:page], self._bounds[:page], runs[:at]
        taken.append(self.take(runs[0].first, tag + 1))
        return taken

    def _find(self, tag: int) -> tuple[int, int]:
        runs = self._pages[page := bisect.bisect_right(self._bounds, tag)]
        at = bisect.bisect_right(runs, tag, key=_END)
        if at == len(runs) or runs[at].first > tag:
            raise PreconditionFailed(f"unknown delivery tag {tag}")
        return page, at

    def put_back(self, held: Held[S]) -> None:
        page = bisect.bisect_right(self._bounds, held.first)
        self._insert(page, bisect.bisect_right(self._pages[page], held.first, key=_END), held)

    def _insert(self, page: int, at: int, held: Held[S]) -> None:
        self._pages[page].insert(at, held)
        if len(self._pages[page]) > PAGE_LENGTH:
            self._split(page)

    def _split(self, page: int) -> None:
        runs, half = self._pages[page], PAGE_LENGTH // 2
        self._pages.insert(page + 1, runs[half:])
        self._bounds.insert(page, runs[half].first)
        del runs[half:]

    def __iter__(self) -> Iterator[Held[S]]:
        return itertools.chain.from_iterable(self._pages)
