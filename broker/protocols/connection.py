"""A client's connection, whatever its protocol: its socket, its phases and its end."""

import abc
import enum
import logging
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Final

import msgspec

from broker.access.principal import Principal
from broker.amqp.errors import AmqpError
from broker.definitions.catalog import VhostCatalog
from broker.front.client import Client
from broker.front.context import FrontContext
from broker.front.flow import Flow
from broker.front.parking import Parking
from broker.native import poller
from broker.native.client import ScannedSocket
from broker.native.poller import EventTable
from broker.protocols.transports import Transport, TransportError
from broker.scheduling import Future, Timer, resolved, spawn

log = logging.getLogger("leveret.connection")

CLOSE_WAIT_S: Final = 3.0  # For the client's part in a closing.
LINGER_S: Final = 30.0  # For a slow client to read what was sent before the end.


class Phase(enum.IntEnum):
    STARTING = 0
    OPEN = 1
    CLOSING = 2  # Its channels are released, and the goodbyes are still to pass.
    HUNG_UP = 3  # Nothing more is read or written.
    GONE = 4


class Terms(msgspec.Struct, array_like=True, gc=False):
    """What a handshake settles. A protocol leaves out what it does not have."""

    mechanism: str = ""
    client_properties: bytes = b""
    capabilities: tuple[str, ...] = ()
    heartbeat: int = 0
    frame_max: int = 0
    channel_max: int = 0


class Connections:
    """All those of one worker."""

    def __init__(self, context: FrontContext) -> None:
        self.context = context
        self.by_id: dict[int, Connection] = {}
        self._on_count: Callable[[int], None] = lambda count: None

    def __iter__(self) -> Iterator["Connection"]:
        """Any may close meanwhile."""
        return iter(list(self.by_id.values()))

    def watch_count(self, on_count: Callable[[int], None]) -> None:
        self._on_count = on_count
        on_count(len(self.by_id))

    def add(self, connection: "Connection") -> None:
        self.by_id[connection.id] = connection
        self._on_count(len(self.by_id))

    def remove(self, connection: "Connection") -> None:
        del self.by_id[connection.id]
        self._on_count(len(self.by_id))

    def clients(self) -> list[Client]:
        """Those that count against limits."""
        return [one.client for one in self.by_id.values() if one.client and one.phase <= Phase.OPEN]

    def count_open(self) -> tuple[int, int]:
        clients = self.clients()
        return len(clients), sum(len(one.channels) for one in clients)


class Connection(abc.ABC):
    __slots__ = (
        *("context", "id", "socket", "transport", "flow", "parking", "phase", "connected_at_ms"),
        *("terms", "principal", "client", "_all", "_timer", "_released"),
    )

    KEEP_ALIVE: ClassVar[bytes]  # What may be sent at any time, and means nothing.

    def __init__(
        self,
        connections: Connections,
        transport: Transport,
        open_socket: Callable[["Connection"], ScannedSocket],
        id_and_start: tuple[int, int] | None = None,
    ) -> None:
        """`id_and_start` are those of one that comes from another worker."""
        self.context = context = connections.context
        self._all, self.transport = connections, transport
        self.id, self.connected_at_ms = id_and_start or (next(context.ids), context.scheduler.unix_ms)
        self.socket = open_socket(self)
        self.flow: Flow = Flow(context, self)
        self.parking: Parking = Parking(context, self.flow)
        self.phase = Phase.STARTING
        self.terms = Terms()
        self.principal: Principal | None = None
        self.client: Client | None = None
        self._timer: Timer | None = None
        self._released: Future[None] | None = None
        self.socket.set_filtered(transport.is_filtered)
        settings = context.settings
        self._await_handshake(settings.ssl_handshake_timeout if transport.tls else settings.handshake_timeout)
        connections.add(self)

    @property
    def is_open(self) -> bool:
        return self.phase == Phase.OPEN

    @property
    def is_writable(self) -> bool:
        return self.phase < Phase.HUNG_UP

    @property
    def name(self) -> str:
        return f"{self.transport.peer} -> {self.transport.local}"

    @property
    def user(self) -> str:
        return self.principal.name if self.principal else ""

    def __str__(self) -> str:
        return str(self.client or f"connection ({self.name})")

    def memory(self) -> int:
        """What it holds that cannot be paged out."""
        if self.phase == Phase.GONE:
            return 0
        uncommitted = self.client.uncommitted_size if self.client else 0
        return uncommitted + self.parking.size + self.socket.unfinished_size + self.socket.backlog

    def set_timer(self, delay_s: float | None, callback: Callable[[], object] = lambda: None) -> None:
        """A connection needs one at a time: for the handshake, for heartbeats, or for the closing."""
        if self._timer:
            self._timer.cancel()
        self._timer = None if delay_s is None else self.context.scheduler.later(delay_s, callback)

    # Opening

    def _await_handshake(self, timeout_ms: int) -> None:
        self.set_timer(timeout_ms / 1000, lambda: self.abort(f"handshake_timeout after {timeout_ms} ms"))

    def _enter(self, vhost: VhostCatalog, properties_size_max: int) -> Client:
        """From here on it counts against limits."""
        assert self.principal
        self.client = Client(
            self.context,
            self.id,
            self.name,
            self.principal,
            vhost,
            self.flow,
            self.parking,
            properties_size_max,
        )
        return self.client

    def _open(self) -> None:
        self.phase = Phase.OPEN
        self.socket.hold_large_publishes(bool(self.context.alarms))
        self.set_timer(None)

    # Flow control

    def pause(self, paused: bool) -> None:
        if self.is_writable:
            self.socket.pause(paused)

    def watch_drain(self, backlog: int) -> None:
        self.socket.watch_drain(backlog)

    @abc.abstractmethod
    def tell_blocked(self, reason: str | None) -> None: ...

    def on_alarms(self) -> None:
        if self.phase == Phase.OPEN:
            self.socket.hold_large_publishes(bool(self.context.alarms))
            if not self.context.alarms:
                self.flow.unblock()
                self.parking.take_publishes()

    # Events of the socket

    def _on_large_publish(self, *_: Any) -> None:
        self.flow.block_unread()
        self.on_alarms()  # The alarm may have ended earlier in this turn.

    def _on_filtered_input(self, *fields: Any) -> None:
        try:
            if self.is_writable:
                self.transport.receive(self.socket, data=fields[-1])
        except TransportError as error:
            self.abort(str(error))

    def _on_filtered_output(self, *fields: Any) -> None:
        self.transport.send(self.socket, data=fields[-1])

    def _on_drained(self, *_: Any) -> None:
        if self.is_writable:
            return self.flow.on_drained()
        if self.socket.backlog:
            return self.socket.watch_drain(0)
        self.transport.say_goodbye(self.socket)
        self.socket.finish()
        return self.set_timer(CLOSE_WAIT_S, self.destroy)

    def _on_hung_up(self, *_: Any) -> None:
        """Seen while it is paused, so there may be more to read."""
        if self.flow.told_blocked:
            return self._on_closed()
        return self.flow.note_hang_up()

    def _on_closed(self, *_: Any) -> None:
        self.flow.note_hang_up()
        reason = "client unexpectedly closed TCP connection" if self.phase == Phase.OPEN else None
        if self.flow.told_blocked:
            self.abort(reason)
        else:
            self.parking.once_idle(lambda: self.abort(reason if self.phase == Phase.OPEN else None))

    SOCKET_EVENTS: ClassVar[EventTable] = {
        poller.LARGE_PUBLISH: _on_large_publish,
        poller.FILTER_IN: _on_filtered_input,
        poller.FILTER_OUT: _on_filtered_output,
        poller.DRAINED: _on_drained,
        poller.HUNG_UP: _on_hung_up,
        poller.CLOSED: _on_closed,
    }

    # Closing

    def release(self) -> Future[None]:
        """Lets go of channels and exclusive queues. Resolves once other clients can see that."""
        self.parking.keep_postponed_settles()
        if not self._released:
            was_open, self.phase = self.phase == Phase.OPEN, max(self.phase, Phase.CLOSING)
            if was_open:
                self.context.counters.connections_closed += 1
                self.context.departed.append((self.user, self.transport.peer.host))
            self.socket.scan_only_for_the_close()
            self.parking.stop()
            self.flow.stop()
            self._released = spawn(self.client.release()) if self.client else resolved(None)
        return self._released

    @abc.abstractmethod
    def _tell_closed(self, error: AmqpError, cause: int) -> None: ...

    def close(self, error: AmqpError, cause: int = 0) -> None:
        """`cause` is the protocol's own number for what the client had sent."""
        self.parking.keep_postponed_settles()
        if self.phase <= Phase.OPEN:
            log.warning("%s is closed: %s", self, error.reply_text)
            self.release()
            self._tell_closed(error, cause)
            self.set_timer(CLOSE_WAIT_S, self.hang_up)

    def _await_hang_up(self) -> None:
        """The client hangs up first. Go's takes an end of file right behind our goodbye for an error."""
        self.phase = Phase.HUNG_UP
        self.set_timer(CLOSE_WAIT_S, self._finish_writing)

    def hang_up(self) -> None:
        """Closing the socket at once would send a reset, which can destroy what it has yet to read."""
        if self.is_writable:
            self.release()
            self.phase = Phase.HUNG_UP
            self._finish_writing()

    def _finish_writing(self) -> None:
        self.socket.watch_drain(0)
        self.set_timer(LINGER_S, self.destroy)

    def abort(self, reason: str | None) -> None:
        # A load balancer's check connects and says nothing, which is not worth a line.
        if reason and self.phase != Phase.GONE and self.socket.traffic().bytes_in:
            log.warning("%s is closed: %s", self, reason)
        self.destroy()

    def destroy(self) -> None:
        if self.phase != Phase.GONE:
            self.release()
            self.leave()

    def leave(self) -> None:
        """Forgets it and its socket. By itself, this is for one that another worker has taken."""
        self.phase = Phase.GONE
        self.parking.stop()
        self.flow.stop()
        self.set_timer(None)
        self.socket.close()
        self._all.remove(self)
