"""A chunk is the part of an index segment that was written in one piece."""

from typing import Final

import msgspec

from broker.ipc.store_protocol import INDEX_RANGE
from broker.native.batch import Batch
from broker.native.index_set import full_mask, mask_of, ranges_of_mask
from broker.native.stored_body import uses_by_file
from broker.native.stored_entry import stored_size

SEGMENT_ENTRIES: Final = 16384
CHUNK_SIZE: Final = 1 << 20
SMALL_CHUNK_SIZE: Final = 64 << 10


def segment_start(index: int) -> int:
    return index - index % SEGMENT_ENTRIES


class Chunk(msgspec.Struct, array_like=True, gc=False, eq=False):
    """All that memory and checkpoints hold about its entries."""

    log: int
    first: int
    end: int
    file: int
    offset: int
    length: int
    count: int  # Of live entries.
    live: bytes  # Empty while every index in [first, end) is live.
    returns: bytes = b""
    # The totals that follow still include entries that were settled since they were last added up.
    is_stale: bool = False
    stored: int = 0
    size: int = 0
    body_size: int = 0
    bodies: bytes = b""  # BODY_USE for each .rdq file.

    @classmethod
    def of(cls, log: int, entries: Batch, file: int, offset: int, length: int) -> "Chunk":
        count = len(entries)
        first, end = entries.entry(0).log_index, entries.entry(count - 1).log_index + 1
        live = b"" if count == end - first else mask_of(entries, first, end)
        chunk = cls(log, first, end, file, offset, length, count, live)
        chunk.add_up(entries)
        return chunk

    @property
    def mask(self) -> bytes:
        return self.live or full_mask(self.first, self.end)

    def live_ranges(self) -> bytes:
        return ranges_of_mask(self.live, self.first) if self.live else INDEX_RANGE.pack(self.first, self.end)

    def add_up(self, entries: Batch) -> None:
        self.is_stale = False
        self.stored = stored_size(entries)
        self.size = entries.size
        self.body_size = entries.body_size
        self.bodies = uses_by_file(entries)
