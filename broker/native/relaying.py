"""Reads and rewrites runs of like messages. native/relaying.h describes each operation."""

from collections.abc import Iterator
from typing import Final

from broker.native import functions as lib
from broker.native._c import ffi
from broker.native.batch import Batch, Envelope, MalformedMessage

_USUAL_SIZE: Final = 2048  # Of an abridged message.


def header_names(*names: str) -> bytes:
    return b"".join(b"%c%b" % (len(name), name) for name in map(str.encode, names))


def like_runs(messages: Batch, first: int, end: int, names: bytes) -> Iterator[tuple[int, int, bytes]]:
    """The position and count of each, and what they abridge to. A run may be rewritten before the next."""
    capacity = _USUAL_SIZE
    out = ffi.new("uint8_t[]", capacity)
    while first < end:
        found = lib.batch_abridge(messages._c, first, end - first, names, len(names), out, capacity)
        if count := found.count:
            yield first, count, ffi.buffer(out, found.size)[:]
            first += count
        elif capacity := found.size:
            out = ffi.new("uint8_t[]", capacity)
        else:
            raise IndexError(first)


def envelope_of(abridged: bytes) -> Envelope:
    key_at = abridged[2] + 4
    end = key_at + abridged[key_at - 1]
    return Envelope(
        abridged[3 : key_at - 1], abridged[key_at:end], abridged[end:], int.from_bytes(abridged[:2])
    )


def splice(
    messages: Batch,
    first: int,
    count: int,
    names: bytes,
    fields: bytes,
    *,
    route: tuple[bytes, bytes] | None = None,
    keeps_expiration: bool = True,
    flags: int = 0,
) -> None:
    """`route` is an exchange and a key."""
    to = b"%c%b%c%b" % (len(route[0]), route[0], len(route[1]), route[1]) if route else b""
    if not lib.batch_splice(
        messages._c,
        first,
        count,
        to,
        len(to),
        names,
        len(names),
        fields,
        len(fields),
        keeps_expiration,
        flags,
    ):
        raise MalformedMessage


def header_integers(messages: Batch, first: int, count: int, name: bytes) -> list[int]:
    out = ffi.new("int64_t[]", count)
    lib.batch_header_integers(messages._c, first, count, name, out)
    return memoryview(ffi.buffer(out)).cast("q").tolist()


def set_header_integers(messages: Batch, first: int, name: bytes, values: list[int]) -> None:
    if not lib.batch_set_header_integers(messages._c, first, len(values), name, ffi.new("int64_t[]", values)):
        raise MalformedMessage


def columns(entries: Batch) -> tuple[list[int], list[int], list[int], list[int]]:
    """Their indexes, enqueued_ms, sizes and flags."""
    out = ffi.new("uint64_t[]", 4 * len(entries))
    lib.batch_columns(entries._c, out)
    numbers = memoryview(ffi.buffer(out)).cast("Q").tolist()
    return numbers[0::4], numbers[1::4], numbers[2::4], numbers[3::4]


def pick(entries: Batch, indexes: list[int]) -> Batch:
    picked = Batch()
    lib.batch_pick(picked._c, entries._c, ffi.new("uint64_t[]", indexes), len(indexes))
    return picked
