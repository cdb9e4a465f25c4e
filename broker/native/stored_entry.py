"""Entries as records. native/stored_entry.h describes each operation."""

from collections.abc import Iterator
from typing import NamedTuple

from broker.native._c import ffi, lib
from broker.native.batch import Batch
from broker.native.disk import check_read
from broker.native.record_file import Appender, Kind, Reader


class Run(NamedTuple):
    """One record, a stretch of damage, or entries of one log that follow each other."""

    kind: Kind
    offset: int
    size: int
    payload: bytes
    log: int
    entries: Batch


class Selection(NamedTuple):
    """The entries in [first, end), up to a number and a total size, which the last may overdraw."""

    first: int
    end: int
    entries_max: int
    size_max: int


def admit(entries: Batch) -> int:
    end: int = lib.stored_admit(entries._c)
    if not end:
        raise ValueError("entries to be stored need their messages, and rising indexes")
    return end


def hand_out(entries: Batch, store_flag: int) -> None:
    lib.stored_hand_out(entries._c, store_flag)


def ranges_of(entries: Batch) -> bytes:
    return entries.ranges(lib.ENTRY_HELD)


def stored_size(entries: Batch) -> int:
    size: int = lib.stored_size(entries._c)
    return size


def count_within(entries: Batch, end: int, size: int) -> int:
    count: int = lib.stored_count_within(entries._c, end, size)
    return count


def append_entries(appender: Appender, log: int, entries: Batch) -> None:
    lib.stored_append(appender._c, log, entries._c)


def read_runs(reader: Reader, span: int, size: int) -> Iterator[Run]:
    found, log = ffi.new("stored_record *"), ffi.new("uint64_t *")
    while True:
        entries = Batch()
        kind = Kind(lib.stored_read_run(reader._c, found, entries._c, log, span, size))
        check_read(reader._c.error)
        if kind is Kind.END:
            return
        payload = bytes(ffi.buffer(found.payload, found.size)) if found.payload else b""
        yield Run(kind, found.offset, found.size, payload, log[0], entries)


def read_chunk(
    reader: Reader, log: int, first: int, end: int, live: bytes, returns: bytes, wanted: Selection
) -> tuple[Batch, int]:
    """The entries, and the index up to which they are complete."""
    if len(live) * 8 < end - first or len(returns) not in (0, 2 * (end - first)):
        raise ValueError("the chunk's tables do not match its span")
    mask = ffi.from_buffer("uint8_t[]", live)
    table = ffi.from_buffer("uint8_t[]", returns) if returns else ffi.NULL
    query = ffi.new("chunk_query *", (log, first, end, mask, table, *wanted))
    entries = Batch()
    lib.stored_read_chunk(reader._c, query, entries._c)
    check_read(reader._c.error)
    return entries, query.until
