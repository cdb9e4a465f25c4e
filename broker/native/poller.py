"""One poll over all of a process's sockets and rings. See native/poller.h and native/events.h."""

import os
import struct
from collections.abc import Callable, Mapping
from typing import Any, Final, NoReturn

from broker.native import functions as lib
from broker.native._c import ffi

PUBLISH: Final[int] = lib.EVENT_PUBLISH
SETTLE: Final[int] = lib.EVENT_SETTLE
METHOD: Final[int] = lib.EVENT_METHOD
PROTOCOL_HEADER: Final[int] = lib.EVENT_PROTOCOL_HEADER
FAULT: Final[int] = lib.EVENT_FAULT
LARGE_PUBLISH: Final[int] = lib.EVENT_LARGE_PUBLISH
DRAINED: Final[int] = lib.EVENT_DRAINED
HUNG_UP: Final[int] = lib.EVENT_HUNG_UP
CLOSED: Final[int] = lib.EVENT_CLOSED
FILTER_IN: Final[int] = lib.EVENT_FILTER_IN
FILTER_OUT: Final[int] = lib.EVENT_FILTER_OUT
LINK_BROKEN: Final[int] = lib.EVENT_LINK_BROKEN

_EVENT: Final = struct.Struct("9Q")

# Takes an event's kind, its four numbers, its count of messages and its payload.
Handler = Callable[[int, int, int, int, int, int, bytes], None]
# A method for each kind, which takes the rest and names the numbers as native/events.h describes them.
EventTable = Mapping[int, Callable[[Any, int, int, int, int, int, bytes], object]]


def raise_errno() -> NoReturn:
    raise OSError(ffi.errno, os.strerror(ffi.errno))


class Poller:
    def __init__(self) -> None:
        self._c = ffi.gc(lib.poller_new() or raise_errno(), lib.poller_free)
        self._events = lib.poller_events(self._c)
        # By source, from 1: a Handler, or an object with the table of its methods.
        self._handlers: list[tuple[Any, EventTable | None] | None] = [None]
        self._free_sources: list[int] = []
        self._closed_sources: list[int] = []  # The last poll may still have events of theirs.

    def fileno(self) -> int:
        fd: int = lib.poller_fd(self._c)
        return fd

    def _register(self, handler: object, table: EventTable | None = None) -> int:
        if not self._free_sources:
            self._free_sources.append(len(self._handlers))
            self._handlers.append(None)
        source = self._free_sources.pop()
        self._handlers[source] = (handler, table)
        return source

    def _unregister(self, source: int) -> None:
        self._handlers[source] = None
        self._closed_sources.append(source)

    def watch(self, fd: int, on_readable: Callable[[], None]) -> Callable[[], None]:
        """Returns the function that stops watching."""
        source = self._register(lambda *_: on_readable())
        watched = lib.poller_watch(self._c, fd, source) or raise_errno()

        def unwatch() -> None:
            nonlocal watched
            if watched:
                self._unregister(source)
                lib.poller_unwatch(self._c, watched)
                watched = ffi.NULL

        return unwatch

    def poll(self, timeout_ms: int) -> int:
        if self._closed_sources:
            self._free_sources += self._closed_sources
            self._closed_sources.clear()
        count: int = lib.poller_poll(self._c, timeout_ms)
        return count

    def handle_events(self) -> None:
        """Hands each event of the last poll to its source's handler."""
        events, handlers = self._events, self._handlers
        size = events.payloads_size
        payloads = ffi.buffer(events.payloads, size) if size else b""
        for kind, source, a, b, c, d, count, at, size in _EVENT.iter_unpack(
            ffi.buffer(events.items, events.count * _EVENT.size)
        ):
            # An earlier event of this poll may have closed the source.
            if not (registered := handlers[source]):
                continue
            handler, table = registered
            if table:
                table[kind](handler, a, b, c, d, count, payloads[at : at + size] if size else b"")
            else:
                handler(kind, a, b, c, d, count, payloads[at : at + size] if size else b"")

    def flush(self) -> None:
        lib.poller_flush(self._c)

    def prepare_to_sleep(self) -> bool:
        idle: bool = lib.poller_prepare_to_sleep(self._c)
        return idle
