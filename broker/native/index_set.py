"""Sets of log indexes: packed ranges, and masks. native/index_set.h describes both."""

from typing import Final

from broker.native._c import ffi, lib
from broker.native.batch import Batch

PAIR_SIZE: Final = 16


def sorted_pairs(pairs: bytes) -> bytes:
    if len(pairs) <= PAIR_SIZE:
        return pairs
    changed = bytearray(pairs)
    lib.pairs_sort(ffi.from_buffer("uint64_t[]", changed), len(pairs) // PAIR_SIZE)
    return bytes(changed)


def joined_ranges(ranges: bytes) -> bytes:
    """The same indexes, as the fewest ranges and in order."""
    if len(ranges) <= PAIR_SIZE:
        return ranges
    changed, count = ffi.from_buffer("uint64_t[]", bytearray(ranges)), len(ranges) // PAIR_SIZE
    lib.pairs_sort(changed, count)
    return bytes(ffi.buffer(changed, lib.ranges_join(changed, count) * PAIR_SIZE))


def drop_ranges(entries: Batch, ranges: bytes) -> None:
    lib.ranges_drop_entries(ranges, len(ranges), entries._c)


def full_mask(first: int, end: int) -> bytes:
    whole, rest = divmod(end - first, 8)
    return b"\xff" * whole + (bytes([(1 << rest) - 1]) if rest else b"")


def mask_of(entries: Batch, first: int, end: int) -> bytes:
    mask = bytearray((end - first + 7) // 8)
    lib.mask_set_entries(ffi.from_buffer("uint8_t[]", mask), first, end, entries._c)
    return bytes(mask)


def ranges_of_mask(mask: bytes, first: int) -> bytes:
    bits = 8 * len(mask)
    pairs = ffi.new("uint64_t[]", bits + 1)
    count = lib.mask_ranges(ffi.from_buffer("uint8_t[]", mask), first, first + bits, pairs)
    return bytes(ffi.buffer(pairs, count * PAIR_SIZE))


def mask_without(mask: bytes, first: int, end: int, ranges: bytes) -> tuple[bytes, int]:
    """The new mask, and how many indexes left it."""
    if len(mask) * 8 < end - first:
        raise ValueError("the mask is shorter than its span")
    changed = bytearray(mask)
    cleared: int = lib.mask_clear(ffi.from_buffer("uint8_t[]", changed), first, end, ranges, len(ranges))
    return bytes(changed), cleared


def set_returns(entries: Batch, counts: bytes) -> None:
    lib.returns_set_entries(counts, len(counts), entries._c)


def table_with_returns(table: bytes, first: int, end: int, counts: bytes) -> bytes:
    """An empty table stands for one of zeros."""
    changed = bytearray(table.ljust(2 * (end - first), b"\0"))
    touched = lib.returns_set_table(counts, len(counts), ffi.from_buffer("uint8_t[]", changed), first, end)
    return bytes(changed) if touched else table
