"""Deliveries without their messages, and their packed form. native/claims.h describes each operation."""

from collections.abc import Iterable, Mapping
from typing import Final

from broker.native import functions as lib
from broker.native._c import ffi
from broker.native.batch import Batch

_LANES: Final = 256


def note(held: Batch, delivered: Batch, first_tag: int) -> None:
    lib.claims_note(held._c, delivered._c, first_tag)


def pack(entries: Batch, count_max: int, more_returns: int = 0, *, reverse: bool = False) -> list[bytes]:
    """In pieces of at most `count_max`."""
    pieces = []
    for position in range(0, len(entries), count_max):
        count = min(count_max, len(entries) - position)
        packed = ffi.new("claim[]", count)
        lib.claims_pack(entries._c, position, count, more_returns, reverse, packed)
        pieces.append(bytes(ffi.buffer(packed)))
    return pieces


def unpack(held: Batch, packed: bytes) -> None:
    lib.claims_unpack(held._c, packed, len(packed))


def take(to: Batch, lanes: Mapping[int, Batch], lane_shift: int, packed: bytes) -> int:
    table = ffi.new("batch *[]", max(lanes) + 1)
    for number, entries in lanes.items():
        table[number] = entries._c
    missing: int = lib.claims_take(to._c, table, len(table), lane_shift, packed, len(packed))
    return missing


def ends(batches: Iterable[Batch], lane_shift: int) -> list[int]:
    """For each lane that they have entries of, an index above those."""
    found = ffi.new("uint64_t[]", _LANES)
    for entries in batches:
        lib.claims_ends(entries._c, found, _LANES, lane_shift)
    return [end for end in found if end]
