"""Bytes that one process writes and many read. See native/broadcast.h."""

import mmap

from broker.native import functions as lib
from broker.native._c import ffi


class Broadcast:
    def __init__(self, fd: int) -> None:
        """`fd` is the shared memory, and stays the caller's."""
        mapping = mmap.mmap(fd, 0)
        self._memory = ffi.from_buffer(mapping, require_writable=True)
        self.capacity = len(mapping) - lib.BROADCAST_HEAD_SIZE

    def end(self) -> int:
        return lib.broadcast_end(self._memory)

    def write(self, data: bytes) -> None:
        lib.broadcast_write(self._memory, self.capacity, data, len(data))

    def read(self, first: int, end: int) -> bytearray:
        data = bytearray(end - first)
        lib.broadcast_read(self._memory, self.capacity, first, ffi.from_buffer(data), len(data))
        return data
