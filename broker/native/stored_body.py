"""Large messages in .rdq files. native/stored_body.h describes each operation."""

import struct
from typing import Final

from broker.native._c import ffi, lib
from broker.native.batch import Batch
from broker.native.disk import Disk, check_read
from broker.native.record_file import Appender

BODY_USE: Final = struct.Struct("<QQ")  # a file or an offset, bytes


class BodyWindow:
    __slots__ = ("_c",)

    def __init__(self) -> None:
        self._c = ffi.gc(lib.body_window_new(), lib.body_window_free)

    def forget(self, file: int) -> None:
        lib.body_window_forget(self._c, file)

    def drop_cache(self) -> None:
        lib.body_window_drop_cache(self._c)

    def store(
        self,
        appender: Appender | None,
        file: int,
        file_size: int,
        size_min: int,
        to: Batch,
        entries: Batch,
    ) -> None:
        """Goes on with the first of `entries` that `to` does not have yet."""
        target = ffi.NULL if appender is None else appender._c
        lib.bodies_store(self._c, target, file, file_size, size_min, to._c, entries._c, len(to))

    def load(self, disk: Disk, fd: int | None, file: int, entries: Batch) -> Batch:
        """Returns the entries whose message is lost."""
        lost = Batch()
        check_read(lib.bodies_load(self._c, disk.calls, -1 if fd is None else fd, file, entries._c, lost._c))
        return lost


def has_large(entries: Batch, size_min: int) -> bool:
    found: bool = lib.bodies_any(entries._c, size_min)
    return found


def uses_by_file(entries: Batch) -> bytes:
    uses = ffi.new("body_use[]", len(entries))
    return bytes(ffi.buffer(uses, BODY_USE.size * lib.bodies_by_file(entries._c, uses)))


def uses_by_offset(entries: Batch, file: int) -> bytes:
    uses = ffi.new("body_use[]", len(entries))
    return bytes(ffi.buffer(uses, BODY_USE.size * lib.bodies_by_offset(entries._c, file, uses)))


def select_by_file(entries: Batch, file: int, size: int) -> Batch:
    selected = Batch()
    lib.bodies_select(selected._c, entries._c, file, size)
    return selected


def select_beyond(entries: Batch, file: int, size: int) -> Batch:
    selected = Batch()
    lib.bodies_select_beyond(selected._c, entries._c, file, size)
    return selected
