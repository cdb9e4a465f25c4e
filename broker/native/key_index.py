"""Which entry of a queue has which value of a header. See native/key_index.h."""

import secrets
from typing import Final, NamedTuple

from broker.native import functions as lib
from broker.native._c import ffi
from broker.native.batch import Batch
from broker.native.pageable import BLOCK_SIZE, Block, PageableMemory

_PAGE_SIZE: Final[int] = lib.KEY_PAGE_SIZE


class Original(NamedTuple):
    log_index: int
    is_durable: bool
    repeat_is_persistent: bool


class KeyIndex:
    __slots__ = ("_blocks", "_c", "_header", "_memory")

    def __init__(self, header: bytes, memory: PageableMemory) -> None:
        self._header = ffi.new("char[]", header)
        self._memory = memory
        self._blocks: list[Block] = []
        secret = [secrets.randbits(64), secrets.randbits(64)]
        self._c = ffi.new("key_index *", {"header": self._header, "secret": secret})

    def __del__(self) -> None:
        self.clear()

    def __len__(self) -> int:
        count: int = self._c.count
        return count

    def __contains__(self, index: int) -> bool:
        found: bool = lib.key_index_has(self._c, index)
        return found

    @property
    def resident_size(self) -> int:
        blocks = sum(not block.is_paged_out for block in self._blocks)
        return max(0, blocks * BLOCK_SIZE - int(self._c.spare_pages) * _PAGE_SIZE)

    def count_new(self, messages: Batch, count_max: int) -> int:
        count: int = lib.key_index_count_new(self._c, messages._c, count_max)
        return count

    def find(self, messages: Batch) -> Original | None:
        found = lib.key_index_find(self._c, messages._c)
        return Original(found.index, found.is_durable, found.repeat_is_persistent) if found.found else None

    def mark_durable(self, messages: Batch) -> None:
        lib.key_index_mark_durable(self._c, messages._c)

    def add(self, entries: Batch) -> None:
        position, count = 0, len(entries)
        while (position := lib.key_index_add(self._c, entries._c, position)) < count:
            self._blocks.append(self._memory.allocate())
            self._c.spare = ffi.from_buffer("uint8_t[]", self._blocks[-1].view)
            self._c.spare_pages = BLOCK_SIZE // _PAGE_SIZE

    def remove(self, entries: Batch) -> None:
        lib.key_index_remove(self._c, entries._c)
        self._shrink()

    def remove_range(self, first: int, end: int) -> None:
        lib.key_index_remove_range(self._c, first, end)
        self._shrink()

    def _shrink(self) -> None:
        if len(self._blocks) > 1 and not self._c.count:
            self.clear()

    def clear(self) -> None:
        lib.key_index_clear(self._c)
        while self._blocks:
            self._blocks.pop().free()
