"""One end of a pair of rings to another process. See native/link.h."""

import mmap
import os
from collections.abc import Sequence

from broker.native._c import ffi, lib
from broker.native.batch import Batch
from broker.native.poller import Handler, Poller


class LinkBroken(Exception):
    """The other end wrote something that is not a record."""


class RingLink:
    def __init__(self, poller: Poller, fds: Sequence[int], first: bool, handler: Handler) -> None:
        """Takes over `fds`: the shared memory, and the doorbells of the first and the second end."""
        memory_fd, *bells = fds
        self.received = Batch()
        self._poller = poller
        self._bells = bells if first else bells[::-1]
        self._mapping = mmap.mmap(memory_fd, 0)
        os.close(memory_fd)
        self.capacity = len(self._mapping) // 2
        # While this export lives, the mapping cannot be closed under the C code.
        self._memory = ffi.from_buffer(self._mapping, require_writable=True)
        self._source = poller._register(handler)
        self._c = lib.peer_open(
            poller._c, self._memory, len(self._mapping), first, *self._bells, self._source, self.received._c
        )
        if not self._c:
            raise LinkBroken(f"cannot use {len(self._mapping)} bytes of shared memory as two rings")

    def send(
        self, operation: int, a: int = 0, b: int = 0, c: int = 0, d: int = 0, payload: bytes = b""
    ) -> None:
        lib.peer_send(self._c, operation, a, b, c, d, payload, len(payload))

    def send_entries(self, operation: int, a: int, b: int, entries: Batch) -> None:
        lib.peer_send_entries(self._c, operation, a, b, entries._c)

    @property
    def unread(self) -> int:
        size: int = lib.peer_unread(self._c)
        return size

    def close(self) -> None:
        del self._poller._handlers[self._source]
        lib.peer_close(self._poller._c, self._c)
        del self._c  # Any later use is an AttributeError and not a stray write.
        ffi.release(self._memory)
        self._mapping.close()
        for bell in self._bells:
            os.close(bell)
