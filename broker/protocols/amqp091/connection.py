"""An AMQP 0-9-1 connection: hands each event to its channel, in order."""

import logging
from collections.abc import Coroutine
from functools import partial
from typing import Any, ClassVar, Final

import msgspec
from pamqp import commands
from pamqp.base import Frame as Method
from pamqp.commands import Basic

from broker.access.logins import LoginFailed
from broker.access.principal import StoredUser
from broker.amqp import methods
from broker.amqp.errors import (
    AccessRefused,
    AmqpError,
    ChannelError,
    CommandInvalid,
    ConnectionForced,
    NotAllowed,
    UnexpectedFrame,
)
from broker.front import limits
from broker.front.caller import Released
from broker.front.channel import ChannelState
from broker.front.faults import as_refusal
from broker.native import poller
from broker.native.amqp091 import BY_REJECT, MULTIPLE, OUTCOME, AmqpSocket, Fault
from broker.native.batch import Batch
from broker.native.client import ACK, LARGE_BODY, Traffic
from broker.native.poller import EventTable, Poller
from broker.protocols.amqp091 import faults, handshake, sasl
from broker.protocols.amqp091.channel import AmqpChannel
from broker.protocols.amqp091.handlers import handle
from broker.protocols.connection import Connection, Connections, Phase, Terms
from broker.protocols.heartbeats import Heartbeats
from broker.protocols.moving import Mover, OtherWorkers
from broker.protocols.transports import Address, Transport
from broker.scheduling import Future

log = logging.getLogger("leveret.connection")

HEADER_FRAME_OVERHEAD: Final = 20


class ConnectionState(msgspec.Struct, array_like=True):
    """What another worker needs to go on."""

    id: int
    connected_at_ms: int
    peer: Address
    local: Address
    user: str
    vhost: str
    vhost_id: int
    terms: Terms
    attempts: int
    traffic: Traffic
    channels: list[tuple[int, str, ChannelState]]  # With its number, and the queue that it declared last.
    methods: list[tuple[int, bytes]]  # Read and not acted on, with their channels.
    unscanned: bytes


class AmqpConnection(Connection):
    __slots__ = ("_channels", "_expected", "_last_channel", "_mover")

    KEEP_ALIVE = methods.HEARTBEAT
    socket: AmqpSocket

    def __init__(
        self,
        connections: Connections,
        others: OtherWorkers,
        transport: Transport,
        polled_by: Poller,
        fd: int,
        moved: ConnectionState | None = None,
    ) -> None:
        id_and_start = (moved.id, moved.connected_at_ms) if moved else None
        super().__init__(
            connections, transport, partial(AmqpSocket, polled_by, fd, self.EVENTS), id_and_start
        )
        self._mover = Mover(self, others, self._describe, moved.attempts if moved else 0)
        self._channels: dict[int, AmqpChannel] = {}
        self._last_channel: AmqpChannel | None = None  # With many clients, a look-up misses the CPU's cache.
        self._expected: type[Method] | None = None
        self.socket.set_limits(handshake.FRAME_SIZE_BEFORE_TUNING, 0)
        if moved:
            self._arrive(moved)

    def _send(self, method: type[Method], channel: int = 0, **fields: Any) -> None:
        if self.is_writable:
            frame = methods.encode(channel, method, **fields)
            self.socket.write(frame)
            self.flow.note_replies(len(frame))

    def tell_blocked(self, reason: str | None) -> None:
        if "connection.blocked" not in self.terms.capabilities:
            return None
        if reason is None:
            return self._send(commands.Connection.Unblocked)
        return self._send(commands.Connection.Blocked, reason=reason)

    def _tell_closed(self, error: AmqpError, cause: int) -> None:
        self.socket.write(methods.encode_close(0, error, cause))

    # Events. Each is acted on now, or parked as a call.

    def _on_publish(
        self, number: int, size: int, _flags: int, largest_body: int, count: int, _: bytes
    ) -> None:
        if (number in self.parking.channels or self.context.alarms) and self.phase == Phase.OPEN:
            call = partial(self._publish, number, self.socket.published.take(count), count, size)
            self.parking.park_publish(number, call, size, is_large=largest_body > LARGE_BODY)
        else:
            self._publish(number, self.socket.published, count, size)

    def _on_settle(self, number: int, first: int, last: int, how: int, _count: int, _: bytes) -> None:
        if number in self.parking.channels and not self._may_settle_early(number):
            self.parking.park(number, partial(self._settle, number, first, last, how))
        else:
            self._settle(number, first, last, how)

    def _may_settle_early(self, number: int) -> bool:
        channel = self._channels.get(number)
        return bool(
            channel and self.parking.holds_only_publishes(number) and not channel.front.is_transactional
        )

    def _on_method(self, number: int, *rest: Any) -> None:
        payload = rest[-1]
        if number in self.parking.channels:
            self._park_method(number, payload)
        else:
            self._decode_method(number, payload)

    def _park_method(self, number: int, payload: bytes) -> None:
        self.parking.park(number, partial(self._decode_method, number, payload), payload)

    def _on_fault(self, number: int, code: int, first: int, second: int, _count: int, _: bytes) -> None:
        if number in self.parking.channels:
            self.parking.park(number, partial(self._fail, number, Fault(code), first, second))
        else:
            self._fail(number, Fault(code), first, second)

    def _on_protocol_header(self, *fields: Any) -> None:
        header, settings = fields[-1], self.context.settings
        if self.transport.tls:
            self._await_handshake(settings.handshake_timeout)
        if header not in handshake.PROTOCOL_HEADERS:
            log.warning("%s does not speak AMQP 0-9-1: it began with %r", self, header)
            self.socket.write(methods.PROTOCOL_HEADER)
            return self.hang_up()
        self.socket.set_limits(settings.initial_frame_max, 0)
        self._expected = commands.Connection.StartOk
        return self._send(commands.Connection.Start, **handshake.greeting(self.context, self.transport))

    EVENTS: ClassVar[EventTable] = {
        **Connection.SOCKET_EVENTS,
        poller.PUBLISH: _on_publish,
        poller.SETTLE: _on_settle,
        poller.METHOD: _on_method,
        poller.FAULT: _on_fault,
        poller.PROTOCOL_HEADER: _on_protocol_header,
    }

    # Acting

    def _publish(self, number: int, messages: Batch, count: int, size: int) -> bool:
        """Returns whether they were taken."""
        channel = self._last_channel
        if not channel or channel.number != number:
            channel = self._last_channel = self._channels.get(number)
        try:
            if channel and not channel.consumers.released:
                channel.publisher.publish(messages, count, size)
                return True
            messages.drop(count)
            self._require_known(channel)
        except Exception as error:
            self._refuse(number, Basic.Publish.index, error)
        return False

    def _settle(self, number: int, first: int, last: int, how: int) -> None:
        channel = self._last_channel
        if not channel or channel.number != number:
            channel = self._last_channel = self._channels.get(number)
        try:
            if channel and not channel.consumers.released:
                return channel.consumers.settle(first, last, how & OUTCOME, how & MULTIPLE != 0)
            self._require_known(channel)
        except Exception as error:
            method = Basic.Ack if how & OUTCOME == ACK else Basic.Reject if how & BY_REJECT else Basic.Nack
            self._refuse(number, method.index, error)

    @staticmethod
    def _require_known(channel: AmqpChannel | None) -> None:
        if not channel:
            raise ChannelError("expected 'channel.open'")

    def _refuse(self, number: int, method_index: int, error: Exception) -> None:
        if isinstance(error, Released):
            return
        refusal = as_refusal(self.context, error, self)
        if self.is_open and (channel := self._channels.get(number)) and not refusal.closes_connection:
            channel.fail(refusal, method_index)
        else:
            self.close(refusal, method_index)

    def _fail(self, number: int, fault: Fault, first: int, second: int) -> None:
        error = faults.error_for(fault, number, first, second)
        if fault == Fault.BODY_TOO_LARGE:
            return self._refuse(number, Basic.Publish.index, error)
        is_within_publish = isinstance(error, UnexpectedFrame) and first != faults.METHOD_FRAME
        self.close(error, Basic.Publish.index if is_within_publish else 0)
        if fault in faults.FRAMING_LOST:
            self.hang_up()

    def _decode_method(self, number: int, payload: bytes) -> None:
        try:
            if (channel := self._channels.get(number)) and payload.startswith(methods.ACCESS_REQUEST):
                channel.write(methods.encode_access_request_ok(number))
            elif self.is_writable and number:
                self._on_channel_method(number, channel, methods.decode(payload), payload)
            elif self.is_writable:
                self._on_connection_method(methods.decode(payload))
        except Exception as error:
            self._refuse(number, int.from_bytes(payload[:4]), error)

    def _run(self, handler: Coroutine[Future[Any], None, None], number: int, method: Method) -> None:
        self.parking.run(number, handler, partial(self._refuse, number, method.index))

    def _on_connection_method(self, method: Method) -> None:
        if isinstance(method, commands.Connection.Close):
            self.parking.once_idle(lambda: self.release().then(self._answer_close))
        elif self.phase == Phase.CLOSING:
            if isinstance(method, commands.Connection.CloseOk):
                self.hang_up()
        elif self.phase == Phase.STARTING:
            self._run(self._shake_hands(method), 0, method)
        elif isinstance(method, commands.Connection.UpdateSecret):
            # Only a token runs out. As in RabbitMQ, a login by password or certificate has nothing to renew.
            self._send(commands.Connection.UpdateSecretOk)
        else:
            raise ChannelError(f"unexpected method '{methods.label(method)}' on channel 0")

    def _answer_close(self) -> None:
        if self.is_writable:
            log.info("%s is closed by the client", self)
            self._send(commands.Connection.CloseOk)
            self._await_hang_up()

    def release(self) -> Future[None]:
        released = super().release()
        self._channels.clear()
        self._last_channel = None
        return released

    # The handshake

    async def _shake_hands(self, method: Method) -> None:
        expected, self._expected, settings = self._expected, None, self.context.settings
        if type(method) is not expected:
            wanted = f"'{methods.label(expected)}'" if expected else "nothing yet"
            raise CommandInvalid(f"expected {wanted}, got '{methods.label(method)}'")
        if isinstance(method, commands.Connection.StartOk):
            self.terms = handshake.introduced(settings, method)
            self._log_in(method)
        elif isinstance(method, commands.Connection.TuneOk):
            self.terms = handshake.tuned(self.terms, settings, method)
            self.socket.set_limits(self.terms.frame_max, settings.max_message_size)
            self._expected = commands.Connection.Open
        elif isinstance(method, commands.Connection.Open) and self.principal:
            vhost = limits.vhost_for(self.context.routes.catalog, self.principal, method.virtual_host)
            client = self._enter(vhost, self.terms.frame_max - HEADER_FRAME_OVERHEAD)
            await limits.require_room_for_connection(client)
            self._open()
            self._send(commands.Connection.OpenOk)
            self.context.counters.connections_opened += 1
            log.info("%s is open", self)

    def _log_in(self, method: Any) -> None:
        context, settings = self.context, self.context.settings
        try:
            self.principal = sasl.authenticate(
                context.routes.catalog, settings, self.transport, method.mechanism, method.response
            )
        except LoginFailed as reason:
            context.counters.logins_failed += 1
            log.warning("%s login refused on %s: %s", method.mechanism, self, reason)
            if "authentication_failure_close" not in self.terms.capabilities:
                return self.hang_up()
            raise AccessRefused(
                f"Login was refused using authentication mechanism {method.mechanism}. "
                "For details see the broker logfile."
            ) from None
        context.counters.logins_succeeded += 1
        self._expected = commands.Connection.TuneOk
        return self._send(commands.Connection.Tune, **handshake.offer(settings))

    def _open(self) -> None:
        super()._open()
        self.socket.scan_everything()
        if self.terms.heartbeat:
            Heartbeats(self)

    # Channels

    def _on_channel_method(
        self, number: int, channel: AmqpChannel | None, method: Method, payload: bytes
    ) -> None:
        if self.phase == Phase.STARTING:
            raise ChannelError(f"unexpected '{methods.label(method)}' before the connection is open")
        if self.phase != Phase.OPEN:
            return
        if isinstance(method, commands.Channel.Close | commands.Channel.CloseOk):
            self._run(self._close_channel(number, channel, method), number, method)
        elif not channel:
            self._run(self._open_channel(number, method), number, method)
        elif channel.front.released:
            return
        elif isinstance(method, commands.Channel.Open):
            raise ChannelError("second 'channel.open' seen")
        elif isinstance(method, Basic.Consume) and self._mover.try_for(method.queue, number):
            self._park_method(number, payload)  # It is acted on after the move, or after the attempt at one.
        else:
            self._run(handle(channel, method), number, method)

    def _add_channel(self, number: int, last_queue: str = "") -> AmqpChannel:
        assert self.client
        channel = self._channels[number] = AmqpChannel(
            self.client, self.socket, self.terms, number, last_queue
        )
        channel.publisher.sample_runs(self._mover.note_publish)
        return channel

    async def _open_channel(self, number: int, method: Method) -> None:
        if not isinstance(method, commands.Channel.Open):
            raise ChannelError("expected 'channel.open'")
        if (opened := len(self._channels)) >= (limit := self.terms.channel_max):
            raise NotAllowed(
                f"number of channels opened ({opened}) has reached the negotiated channel_max ({limit})"
            )
        channel = self._add_channel(number)
        self.context.counters.channels_opened += 1
        await limits.require_room_for_channel(channel.client)
        channel.send(commands.Channel.OpenOk)

    async def _close_channel(self, number: int, channel: AmqpChannel | None, method: Method) -> None:
        asked_by_client = isinstance(method, commands.Channel.Close)
        # If both sides close at once, each answers the other, and the client's answer finds nothing.
        if channel and (asked_by_client or channel.front.released):
            await channel.consumers.postponed_settles()
            await channel.front.finish()
            channel.client.forget_channel(number)
            self._channels.pop(number, None)
            self._last_channel = None
        if asked_by_client and self.phase == Phase.OPEN:
            self._send(commands.Channel.CloseOk, number)

    # Moving

    def _describe(self, attempts: int, packets: list[tuple[int, bytes]]) -> ConnectionState:
        assert self.client
        return ConnectionState(
            self.id,
            self.connected_at_ms,
            self.transport.peer,
            self.transport.local,
            self.user,
            self.client.vhost.name,
            self.client.vhost.record.id,
            self.terms,
            attempts,
            self.socket.traffic(),
            [(one.number, one.last_queue, one.front.describe()) for one in self._channels.values()],
            packets,
            self.socket.unscanned(),
        )

    def _arrive(self, state: ConnectionState) -> None:
        catalog = self.context.routes.catalog
        vhost = catalog.vhosts.get(state.vhost)
        if not vhost or vhost.record.id != state.vhost_id or state.user not in catalog.users:
            return self.close(ConnectionForced("its user or its vhost is deleted"))
        self.terms, self.principal = state.terms, StoredUser(catalog, state.user)
        self._enter(vhost, self.terms.frame_max - HEADER_FRAME_OVERHEAD)
        for number, last_queue, described in state.channels:
            self._add_channel(number, last_queue).front.go_on_from(described)
        for number, payload in state.methods:
            self._park_method(number, payload)
        self.socket.resume(state.traffic, state.unscanned)
        self.socket.set_limits(self.terms.frame_max, self.context.settings.max_message_size)
        self._open()
        for number in list(self.parking.channels):
            self.parking.resume(number)
