"""How sockets come to a worker: new from an acceptor, or with their state from another worker."""

import contextlib
import functools
import logging
import os
import resource
import socket
from collections.abc import Callable, Sequence
from typing import Final

import msgspec

from broker.native.poller import Poller
from broker.process import served_tls
from broker.process.loads import LoadTable
from broker.protocols.amqp091.connection import AmqpConnection, ConnectionState
from broker.protocols.connection import Connections
from broker.protocols.transports import Transport

log = logging.getLogger("leveret.node")

SOCKETS_TAKEN_IN_A_TURN: Final = 32
SPARE_DESCRIPTORS: Final = 400  # For links and the log, however many clients come.
STATE_SIZE_MAX: Final = 32 << 10
# A worker takes others' connections until it has this much more than the average, so that one
# popular queue does not bring all of a node's sockets to one core.
EXCESS_RATIO_MAX: Final = 1.25
EXCESS_ALWAYS_ALLOWED: Final = 8


class Inbox:
    def __init__(
        self, poller: Poller, connections: Connections, fds: Sequence[int], catch_up: Callable[[], None]
    ) -> None:
        """`fds` are the load table, our inbox, and the sending end of every worker's."""
        self._catch_up = catch_up
        self._poller, self._connections, self._front = poller, connections, connections.context
        self._loads = LoadTable(fds[0])
        self._inbox, *self._inboxes = (socket.socket(fileno=fd) for fd in fds[1:])
        for inbox in (self._inbox, *self._inboxes):
            inbox.setblocking(False)
        self._connections_max = max(1, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_DESCRIPTORS)
        connections.watch_count(functools.partial(self._loads.set_open, self._front.worker))
        self._unwatch = poller.watch(self._inbox.fileno(), self._take_sockets)

    def close(self) -> None:
        self._unwatch()
        self._inboxes.clear()

    def _take_sockets(self) -> None:
        for _ in range(SOCKETS_TAKEN_IN_A_TURN):
            try:
                data, fds, _, _ = socket.recv_fds(self._inbox, STATE_SIZE_MAX, 1)
            except BlockingIOError:
                return
            self._catch_up()  # A connection that moves here may have been told of a change just now.
            # An acceptor sends one byte: whether the listener uses TLS.
            if len(data) == 1:
                for fd in fds:
                    self._open(fd, bool(data[0]))
                self._loads.note_taken(self._front.worker)
            elif fds:
                state = msgspec.msgpack.decode(data, type=ConnectionState)
                transport = Transport(state.peer, state.local, None, False)
                AmqpConnection(self._connections, self, transport, self._poller, fds[0], state)

    def _open(self, fd: int, uses_tls: bool) -> None:
        if len(self._connections.by_id) >= self._connections_max:
            log.warning("a connection is refused: the limit on open files allows %d", self._connections_max)
            return os.close(fd)
        # The client may have gone already.
        with contextlib.suppress(OSError), socket.socket(fileno=fd) as accepted:
            accepted.setblocking(False)
            settings = self._front.settings
            tls = served_tls.context(served_tls.AMQP, settings.ssl_options) if uses_tls else None
            transport = Transport.of(accepted, tls, settings.proxy_protocol)
            AmqpConnection(self._connections, self, transport, self._poller, accepted.detach())

    def count_sockets(self) -> int:
        return sum(self._loads.loads())

    def has_room(self, worker: int) -> bool:
        loads = self._loads.loads()
        fair = EXCESS_RATIO_MAX * sum(loads) / len(loads) + EXCESS_ALWAYS_ALLOWED
        return self._front.settings.connection_handoff and loads[worker] < min(fair, self._connections_max)

    def hand_over(self, worker: int, state: msgspec.Struct, fd: int) -> bool:
        data = msgspec.msgpack.encode(state)
        if len(data) > STATE_SIZE_MAX or not self._inboxes:
            return False
        try:
            socket.send_fds(self._inboxes[worker], [data], [fd])
        except OSError:
            return False
        return True
