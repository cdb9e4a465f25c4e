"""A client's socket with or without a protocol's scanner. See native/client.h and native/scanner.h."""

import os
from typing import Any, Final, NamedTuple

from broker.native import functions as lib
from broker.native._c import ffi
from broker.native.batch import Batch
from broker.native.poller import EventTable, Handler, Poller, raise_errno

ACK: Final[int] = lib.SETTLE_ACK
REQUEUE: Final[int] = lib.SETTLE_REQUEUE
DISCARD: Final[int] = lib.SETTLE_DISCARD
LARGE_BODY: Final[int] = lib.LARGE_BODY


class Traffic(NamedTuple):
    bytes_in: int
    bytes_out: int
    reads: int
    writes: int


class ClientSocket:
    """By itself, one whose bytes only Python reads. After close(), any other method raises AttributeError."""

    __slots__ = ("_c", "_fd", "_poller", "_source")

    def __init__(self, poller: Poller, fd: int, handler: Handler) -> None:
        self._open(poller, fd, poller._register(handler), ffi.NULL, ffi.NULL)

    def _open(self, poller: Poller, fd: int, source: int, scanner: Any, published: Any) -> None:
        """Takes over `fd`, which does not block."""
        self._poller, self._fd, self._source = poller, fd, source
        self._c = lib.client_open(poller._c, fd, source, scanner, published)
        if not self._c:
            poller._unregister(source)
            os.close(fd)
            raise_errno()

    def close(self) -> None:
        self._poller._unregister(self._source)
        lib.client_close(self._c)
        del self._c
        os.close(self._fd)

    def pause(self, paused: bool) -> None:
        lib.client_pause(self._c, paused)

    def watch_drain(self, backlog: int) -> None:
        lib.client_watch_drain(self._c, backlog)

    def finish(self) -> None:
        lib.client_finish(self._c)

    @property
    def backlog(self) -> int:
        size: int = lib.client_backlog(self._c)
        return size

    def traffic(self) -> Traffic:
        counters = lib.client_count(self._c)
        return Traffic(counters.bytes_in, counters.bytes_out, counters.reads, counters.writes)

    def fileno(self) -> int:
        return self._fd

    def set_filtered(self, filtered: bool) -> None:
        lib.client_filter(self._c, filtered)

    def write_wire(self, data: bytes) -> None:
        lib.client_write_wire(self._c, data, len(data))

    def write(self, frames: bytes) -> None:
        lib.client_write(self._c, frames, len(frames))


class ScannedSocket(ClientSocket):
    __slots__ = ("published",)

    def __init__(self, poller: Poller, fd: int, table: EventTable, owner: object, scanner: Any) -> None:
        self.published = Batch()
        self._open(poller, fd, poller._register(owner, table), scanner, self.published._c)

    def scan_everything(self) -> None:
        self._advance_to(lib.SCAN_OPEN)

    def scan_only_for_the_close(self) -> None:
        self._advance_to(lib.SCAN_CLOSING)

    def _advance_to(self, mode: int) -> None:
        scanner = lib.client_scanner(self._c)
        scanner.mode = max(scanner.mode, mode)

    def hold_large_publishes(self, held: bool) -> None:
        lib.client_scanner(self._c).hold_large = held

    def hold_still(self, still: bool) -> None:
        """From the end of the publishes that have begun, pause(False) has no effect."""
        lib.client_scanner(self._c).hold_still = still

    @property
    def is_within_publish(self) -> bool:
        return bool(lib.client_scanner(self._c).unfinished_count)

    @property
    def unfinished_size(self) -> int:
        size: int = lib.client_unfinished_size(self._c)
        return size

    def unscanned(self) -> bytes:
        size = ffi.new("size_t *")
        data = lib.client_unscanned(self._c, size)
        return bytes(ffi.buffer(data, size[0])) if size[0] else b""

    def resume(self, traffic: Traffic, unscanned: bytes) -> None:
        """Goes on where another process stopped."""
        counters = lib.client_count(self._c)
        counters.bytes_in, counters.bytes_out, counters.reads, counters.writes = traffic
        self.feed(unscanned)

    def feed(self, data: bytes) -> None:
        lib.client_feed(self._c, data, len(data))
