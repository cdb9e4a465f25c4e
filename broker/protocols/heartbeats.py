"""Keeps a quiet connection alive, and notices a dead one."""

from typing import Final

from broker.protocols.connection import Connection

SILENT_CHECKS_MAX: Final = 4  # Two checks to an interval, and two intervals of silence.


class Heartbeats:
    __slots__ = ("_bytes_in", "_bytes_out", "_connection", "_silent_checks")

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._bytes_in = self._bytes_out = self._silent_checks = 0
        connection.set_timer(connection.terms.heartbeat / 2, self._check)

    def _check(self) -> None:
        connection = self._connection
        traffic = connection.socket.traffic()
        # Silence proves nothing while we are the ones who keep it waiting, unless it does not read either.
        excused = (connection.flow.paused or connection.flow.told_blocked) and (
            traffic.bytes_out > self._bytes_out or not connection.socket.backlog
        )
        self._silent_checks = 0 if traffic.bytes_in > self._bytes_in or excused else self._silent_checks + 1
        if self._silent_checks >= SILENT_CHECKS_MAX:
            return connection.abort(f"missed heartbeats from client, timeout: {connection.terms.heartbeat}s")
        self._bytes_in, idle, self._bytes_out = (
            traffic.bytes_in,
            traffic.bytes_out == self._bytes_out,
            traffic.bytes_out,
        )
        if idle and not connection.socket.backlog:
            connection.socket.write(connection.KEEP_ALIVE)
            self._bytes_out += len(connection.KEEP_ALIVE)
        return connection.set_timer(connection.terms.heartbeat / 2, self._check)
