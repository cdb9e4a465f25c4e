"""Memory for tables that grow with a backlog. When memory is short it moves to nameless files."""

import mmap
import tempfile
from pathlib import Path
from typing import Final

from broker.native import functions as lib
from broker.native._c import ffi
from broker.native.poller import raise_errno

BLOCK_SIZE: Final = 128 << 10
BLOCKS_IN_AN_EXTENT: Final = 32  # Each extent is one mapping and one file.


class _Extent:
    __slots__ = ("free", "is_in_file", "memory")

    def __init__(self) -> None:
        self.memory = mmap.mmap(-1, BLOCKS_IN_AN_EXTENT * BLOCK_SIZE, mmap.MAP_PRIVATE)
        self.free = list(range(0, len(self.memory), BLOCK_SIZE))  # Offsets.
        self.is_in_file = False

    def move_to_file(self, directory: Path) -> None:
        with tempfile.TemporaryFile(dir=directory) as file:
            file.write(self.memory)
            file.flush()
            if not lib.pageable_move_to_file(ffi.from_buffer(self.memory), len(self.memory), file.fileno()):
                raise_errno()
        self.memory.madvise(mmap.MADV_RANDOM)
        self.is_in_file = True


class Block:
    """Its content begins undefined. A page that is never touched costs nothing."""

    __slots__ = ("_extent", "_offset", "_owner", "view")

    def __init__(self, owner: "PageableMemory", extent: _Extent) -> None:
        self._owner, self._extent, self._offset = owner, extent, extent.free.pop()
        self.view = memoryview(extent.memory)[self._offset : self._offset + BLOCK_SIZE]

    @property
    def is_paged_out(self) -> bool:
        return self._extent.is_in_file

    def free(self) -> None:
        self._owner._take_back(self._extent, self._offset)


class PageableMemory:
    """The garbage collector may free a block at any moment."""

    def __init__(self) -> None:
        self._extents: dict[_Extent, None] = {}
        self._with_room: dict[_Extent, None] = {}

    def allocate(self) -> Block:
        if not self._with_room:
            extent = _Extent()
            self._extents[extent] = self._with_room[extent] = None
        extent = next(iter(self._with_room))
        block = Block(self, extent)
        if not extent.free:
            self._with_room.pop(extent, None)
        return block

    def _take_back(self, extent: _Extent, offset: int) -> None:
        extent.memory.madvise(mmap.MADV_DONTNEED, offset, BLOCK_SIZE)
        extent.free.append(offset)
        self._with_room[extent] = None
        if len(extent.free) == BLOCKS_IN_AN_EXTENT and (len(self._extents) > 1 or extent.is_in_file):
            self._extents.pop(extent, None)
            del self._with_room[extent]

    def page_out(self, directory: Path) -> None:
        """Moves one extent, unless there is no other. Raises OSError."""
        for extent in list(self._extents):
            if not extent.is_in_file and len(self._extents) > 1:
                return extent.move_to_file(directory)

    def drop_cached(self) -> None:
        """What was read back from the files stops counting as the process's memory."""
        for extent in list(self._extents):
            if extent.is_in_file:
                extent.memory.madvise(mmap.MADV_DONTNEED)
