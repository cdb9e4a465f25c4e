"""Links, which carry ordered records of numbers, bytes and messages. See native/link.h."""

import mmap
import os
from collections.abc import Sequence
from typing import Final

from broker.native import functions as lib
from broker.native._c import ffi
from broker.native.batch import Batch
from broker.native.poller import Handler, Poller

# What follows a record's operation in its event: four numbers, a count of messages, and the payload.
Fields = tuple[int, int, int, int, int, bytes]


class LinkBroken(Exception):
    """The other end wrote something that is not a record."""


class _Link:
    def __init__(self, poller: Poller, mapping: mmap.mmap, handler: Handler) -> None:
        self.received = Batch()
        self.capacity = len(mapping) // 2
        self._poller, self._mapping = poller, mapping
        # While this export lives, the mapping cannot be closed under the C code.
        self._memory = ffi.from_buffer(mapping, require_writable=True)
        self._source = poller._register(handler)
        self._c = ffi.NULL

    def _attach(self, peer: "ffi.CData") -> None:
        if not peer:
            raise LinkBroken(f"cannot use {len(self._mapping)} bytes of memory as two rings")
        self._c = peer

    def send(
        self, operation: int, a: int = 0, b: int = 0, c: int = 0, d: int = 0, payload: bytes = b""
    ) -> None:
        lib.peer_send(self._c, operation, a, b, c, d, payload, len(payload))

    def send_entries(self, operation: int, a: int, b: int, entries: Batch) -> None:
        if not lib.peer_send_entries(self._c, operation, a, b, entries._c):
            raise ValueError("an entry whose body is not in memory cannot be sent")

    @property
    def unread(self) -> int:
        size: int = lib.peer_unread(self._c)
        return size

    def close(self) -> None:
        self._poller._unregister(self._source)
        lib.peer_close(self._poller._c, self._c)
        del self._c  # Any later use is an AttributeError and not a stray write.
        ffi.release(self._memory)
        self._mapping.close()


class RingLink(_Link):
    """To another process of this node."""

    def __init__(self, poller: Poller, fds: Sequence[int], first: bool, handler: Handler) -> None:
        """Takes over `fds`: the shared memory, then the doorbell and the socket of each end in turn."""
        memory_fd, *ends = fds
        super().__init__(poller, mmap.mmap(memory_fd, 0), handler)
        os.close(memory_fd)
        own_bell, own_socket, other_bell, other_socket = ends if first else ends[2:] + ends[:2]
        os.close(other_socket)
        self._fds = own_bell, other_bell, own_socket
        self._attach(
            lib.peer_open(
                poller._c, self._memory, len(self._mapping), first, *self._fds, self._source, self.received._c
            )
        )

    @property
    def is_midway(self) -> bool:
        """A record has come in part, so the other end has more to send than the ring took."""
        is_midway: bool = lib.peer_is_midway(self._c)
        return is_midway

    def join(self, operation: int) -> None:
        """Such records in a row, with messages, the same `a` and no `b`, come as one."""
        lib.peer_join(self._c, operation)

    def close(self) -> None:
        super().close()
        for fd in self._fds:
            os.close(fd)


class StreamLink(_Link):
    """The same records as bytes, for its owner to carry. Each way it holds more than one read brings."""

    MEMORY_SIZE: Final = 384 << 10
    _taken: Final = ffi.new("char[]", MEMORY_SIZE // 2)

    def __init__(self, poller: Poller, handler: Handler) -> None:
        super().__init__(poller, mmap.mmap(-1, self.MEMORY_SIZE, mmap.MAP_PRIVATE), handler)
        self._attach(
            lib.peer_open_stream(poller._c, self._memory, self.MEMORY_SIZE, self._source, self.received._c)
        )

    def take(self) -> memoryview:
        """Valid until the next call on any link."""
        return memoryview(ffi.buffer(self._taken, lib.peer_take(self._c, self._taken, len(self._taken))))

    def give(self, data: bytes) -> None:
        if lib.peer_give(self._c, data, len(data)) < len(data):
            raise LinkBroken("more came in one turn than the link holds")
