"""A priority queue of (due time, place) pairs that takes 16 bytes for each."""

import heapq
import itertools
from array import array
from typing import Final

LOOSE_MAX: Final = 8192
_PLACE_BITS: Final = 64


class Timetable:
    """New pairs lie loose in a heap. When that is full it is sorted and packed, and only its first stays."""

    def __init__(self) -> None:
        self._loose: list[int] = []
        # By its first pair. A run is in falling order, so that it shrinks from its end.
        self._runs: list[tuple[int, array[int]]] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, due_ms: int, place: int) -> None:
        heapq.heappush(self._loose, due_ms << _PLACE_BITS | place)
        self._count += 1
        if len(self._loose) == LOOSE_MAX:
            pairs = (divmod(pair, 1 << _PLACE_BITS) for pair in sorted(self._loose, reverse=True))
            self._file(array("Q", itertools.chain.from_iterable(pairs)))
            self._loose = []

    def _file(self, run: "array[int]") -> None:
        place, due_ms = run.pop(), run.pop()
        heapq.heappush(self._runs, (due_ms << _PLACE_BITS | place, run))

    def _first_is_loose(self) -> bool:
        return bool(self._loose) and not (self._runs and self._runs[0][0] < self._loose[0])

    @property
    def first_due_ms(self) -> int:
        return (self._loose[0] if self._first_is_loose() else self._runs[0][0]) >> _PLACE_BITS

    def pop(self) -> int:
        """The place that is due first. Of those due together, the lowest."""
        if self._first_is_loose():
            pair = heapq.heappop(self._loose)
        else:
            pair, run = heapq.heappop(self._runs)
            if run:
                self._file(run)
        self._count -= 1
        return pair % (1 << _PLACE_BITS)
