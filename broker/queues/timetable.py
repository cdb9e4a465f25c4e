"""A priority queue of (due time, place) pairs that takes 16 bytes for each."""

import heapq
import itertools
from array import array
from typing import Final

from broker.native.pageable import BLOCK_SIZE, Block, PageableMemory

LOOSE_MAX: Final = BLOCK_SIZE // 16
_PLACE_BITS: Final = 64


class Timetable:
    """New pairs lie loose in a heap. When that is full it is sorted and packed, and only its first stays."""

    def __init__(self, memory: PageableMemory) -> None:
        self._memory = memory
        self._loose: list[int] = []
        # A run's first pair, how many lie before that in its block, and the block. It is in falling order.
        self._runs: list[tuple[int, int, Block]] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, due_ms: int, place: int) -> None:
        self._count += 1
        self._add_loose(due_ms << _PLACE_BITS | place)

    def _add_loose(self, pair: int) -> None:
        heapq.heappush(self._loose, pair)
        if len(self._loose) == LOOSE_MAX:
            pairs = (divmod(pair, 1 << _PLACE_BITS) for pair in sorted(self._loose, reverse=True))
            block, self._loose = self._memory.allocate(), []
            block.view.cast("Q")[: 2 * LOOSE_MAX] = array("Q", itertools.chain.from_iterable(pairs))
            self._file(block, LOOSE_MAX)

    def _file(self, block: Block, count: int) -> None:
        words = block.view.cast("Q")
        if count > LOOSE_MAX // 8:
            first = words[2 * count - 2] << _PLACE_BITS | words[2 * count - 1]
            return heapq.heappush(self._runs, (first, count - 1, block))
        # A few long delays must not keep a whole block.
        for at in range(0, 2 * count, 2):
            self._add_loose(words[at] << _PLACE_BITS | words[at + 1])
        return block.free()

    def clear(self) -> None:
        for _, _, block in self._runs:
            block.free()
        self._loose, self._runs, self._count = [], [], 0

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
            pair, count, block = heapq.heappop(self._runs)
            self._file(block, count)
        self._count -= 1
        return pair % (1 << _PLACE_BITS)
