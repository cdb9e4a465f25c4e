"""Frees what connections hold under a memory alarm, where that would otherwise keep the alarm on."""

from typing import Final

from broker.amqp.errors import ResourceError
from broker.bounds import BOUNDS
from broker.protocols.connection import Connection, Connections

CHECK_S: Final = 0.25
CHECKS_BETWEEN_PROBES: Final = 4
HOLDER_SIZE_MIN: Final = 1 << 20
# A consumer may well be busy for minutes, so unread output counts only above this share of the limit.
UNREAD_SHARE_MIN: Final = 1 / 8


class Relief:
    def __init__(self, connections: Connections) -> None:
        self._connections, self._context = connections, connections.context
        self._is_watching = False
        self._checks = 0
        self._holders: dict[int, tuple[tuple[int, int], float]] = {}  # What each held, and since when.

    def watch(self) -> None:
        """Call this when the alarms or the shortage change. A watermark of 0 is no shortage."""
        context = self._context
        if self._is_watching:
            return
        if "memory" in context.alarms and context.host.context.short_of_memory:
            self._is_watching = True
            context.scheduler.later(CHECK_S, self._check)
        else:
            self._holders.clear()

    def _check(self) -> None:
        self._is_watching, self._checks = False, self._checks + 1
        self.watch()
        earlier, self._holders = self._holders, {}
        for connection in self._connections if self._is_watching else ():
            if connection.parking.large_count:
                # It began before the alarm, and only in a queue can it be paged out.
                connection.parking.take_publishes()
            if connection.is_open and connection.flow.paused:
                self._probe(connection)
            if connection.is_open:
                self._close_if_stalled(connection, earlier.get(connection.id))

    def _probe(self, connection: Connection) -> None:
        """A client's hang-up waits behind what we do not read. Anything sent to it then brings a reset."""
        is_due = self._checks % CHECKS_BETWEEN_PROBES == 0
        if is_due and not connection.socket.backlog and connection.memory() >= HOLDER_SIZE_MIN:
            connection.socket.write(connection.KEEP_ALIVE)

    def _close_if_stalled(
        self, connection: Connection, earlier: tuple[tuple[int, int], float] | None
    ) -> None:
        held = unfinished, unread = connection.socket.unfinished_size, connection.socket.backlog
        if unfinished >= HOLDER_SIZE_MIN:
            problem = f"has sent {unfinished} bytes of a message and no more"
        elif unread >= self._context.host.context.memory_limit * UNREAD_SHARE_MIN:
            problem = f"has {unread} bytes to read and has read none"
        else:
            return
        now_s, patience_s = self._context.scheduler.elapsed_s, BOUNDS.stalled_holder_ms / 1000
        self._holders[connection.id] = earlier if earlier and earlier[0] == held else (held, now_s)
        if now_s - self._holders[connection.id][1] >= patience_s:
            connection.close(
                ResourceError(f"memory is short, and this client {problem} for {patience_s:g} s")
            )
            if unfinished < HOLDER_SIZE_MIN:
                connection.destroy()  # It would not get to the reason, and its output must go.
