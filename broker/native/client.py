"""A client's socket with its frame scanner and encoder. See native/client.h and native/scanner.h."""

import enum
import os
from typing import Final, NamedTuple

from broker.native import functions as lib
from broker.native._c import ffi
from broker.native.batch import Batch
from broker.native.poller import Handler, Poller, raise_errno

ACK: Final[int] = lib.SETTLE_ACK
REQUEUE: Final[int] = lib.SETTLE_REQUEUE
DISCARD: Final[int] = lib.SETTLE_DISCARD
OUTCOME: Final[int] = lib.SETTLE_OUTCOME  # The mask for those three.
MULTIPLE: Final[int] = lib.SETTLE_MULTIPLE
BY_REJECT: Final[int] = lib.SETTLE_BY_REJECT

LARGE_BODY: Final[int] = lib.LARGE_BODY
UNFINISHED_COUNT_MAX: Final[int] = lib.UNFINISHED_COUNT_MAX
UNFINISHED_SIZE_MAX: Final[int] = lib.UNFINISHED_SIZE_MAX


class ScanMode(enum.IntEnum):
    OPEN = lib.SCAN_OPEN
    CLOSING = lib.SCAN_CLOSING


class Fault(enum.IntEnum):
    FRAME_TOO_LARGE = lib.FAULT_FRAME_TOO_LARGE
    FRAME_END = lib.FAULT_FRAME_END
    FRAME_TYPE = lib.FAULT_FRAME_TYPE
    UNEXPECTED_FRAME = lib.FAULT_UNEXPECTED_FRAME
    MALFORMED_METHOD = lib.FAULT_MALFORMED_METHOD
    MALFORMED_HEADER = lib.FAULT_MALFORMED_HEADER
    OTHER_CLASS = lib.FAULT_OTHER_CLASS
    TABLE_TOO_DEEP = lib.FAULT_TABLE_TOO_DEEP
    BODY_OVERRUN = lib.FAULT_BODY_OVERRUN
    TOO_MUCH_UNFINISHED = lib.FAULT_TOO_MUCH_UNFINISHED
    BODY_TOO_LARGE = lib.FAULT_BODY_TOO_LARGE


class Traffic(NamedTuple):
    bytes_in: int
    bytes_out: int
    reads: int
    writes: int


class ClientSocket:
    """After close(), every other method raises AttributeError."""

    __slots__ = ("_c", "_fd", "_poller", "_source", "published")

    def __init__(self, poller: Poller, fd: int, handler: Handler) -> None:
        """Takes over `fd`, which does not block."""
        self.published = Batch()
        self._poller, self._fd = poller, fd
        self._source = poller._register(handler)
        self._c = lib.client_open(poller._c, fd, self._source, self.published._c)
        if not self._c:
            poller._unregister(self._source)
            os.close(fd)
            raise_errno()

    def close(self) -> None:
        self._poller._unregister(self._source)
        lib.client_close(self._c)
        del self._c
        os.close(self._fd)

    def set_limits(self, frame_max: int, body_max: int) -> None:
        scanner = lib.client_scanner(self._c)
        scanner.frame_max, scanner.body_max = frame_max, body_max

    def set_mode(self, mode: ScanMode) -> None:
        scanner = lib.client_scanner(self._c)
        scanner.mode = max(scanner.mode, mode)

    def hold_large_publishes(self, held: bool) -> None:
        lib.client_scanner(self._c).hold_large = held

    def hold_still(self, still: bool) -> None:
        """From the end of the publishes that have begun, pause(False) has no effect."""
        lib.client_scanner(self._c).hold_still = still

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

    @property
    def is_within_publish(self) -> bool:
        return bool(lib.client_scanner(self._c).unfinished_count)

    @property
    def unfinished_size(self) -> int:
        size: int = lib.scanner_held(lib.client_scanner(self._c))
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

    def set_filtered(self, filtered: bool) -> None:
        lib.client_filter(self._c, filtered)

    def feed(self, data: bytes) -> None:
        lib.client_feed(self._c, data, len(data))

    def write_wire(self, data: bytes) -> None:
        lib.client_write_wire(self._c, data, len(data))

    def write(self, frames: bytes) -> None:
        lib.client_write(self._c, frames, len(frames))

    def deliver(
        self, channel: int, consumer_tag: bytes, first_tag: int, messages: Batch, as_they_are: bool = False
    ) -> int:
        repeats: int = lib.client_deliver(
            self._c, channel, consumer_tag, len(consumer_tag), first_tag, messages._c, as_they_are
        )
        return repeats

    def write_content(self, channel: int, before: bytes, after: bytes, messages: Batch) -> None:
        """Sends the first message under a method whose payload is `before`, its route, and `after`."""
        lib.client_write_content(self._c, channel, before, len(before), after, len(after), messages._c)
