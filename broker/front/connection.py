"""One client's connection: hands each event to its channel, in order, and sees the closing through."""

import enum
import logging
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Final

from pamqp import commands
from pamqp.base import Frame as Method
from pamqp.commands import Basic

from broker.amqp import methods
from broker.amqp.errors import (
    AmqpError,
    ChannelError,
    ConnectionForced,
    InternalError,
    UnexpectedFrame,
)
from broker.definitions.catalog import VhostCatalog
from broker.definitions.requests import DeleteExclusiveQueues
from broker.front import channel_limits, faults, handshake
from broker.front.channel import Channel, ChannelGone
from broker.front.context import FrontContext
from broker.front.flow import Flow, Parked
from broker.front.heartbeats import Heartbeats
from broker.front.moving import ConnectionState, Mover
from broker.front.transport import Transport, TransportError
from broker.native import poller
from broker.native.batch import Batch
from broker.native.client import ACK, BY_REJECT, OUTCOME, ClientSocket, Fault, ScanMode
from broker.native.poller import FAULT, METHOD, PUBLISH, SETTLE, Handler
from broker.scheduling import Future, Timer, spawn

log = logging.getLogger("leveret.connection")

CLOSE_OK_WAIT_S: Final = 3.0
LINGER_S: Final = 30.0  # For a slow client to read what was sent before the end.
_NO_MESSAGES: Final = Batch()


class Phase(enum.IntEnum):
    STARTING = 0
    OPEN = 1
    CLOSING = 2  # Its channels are released, and a close or a close-ok is still to pass.
    HUNG_UP = 3  # Nothing more is read or written.
    GONE = 4


class Connection:
    __slots__ = (
        *("context", "id", "socket", "transport", "flow", "channels", "phase", "expected", "connected_at_ms"),
        *("user", "vhost", "mechanism", "client_properties", "capabilities", "expects_live_prefetch"),
        *("heartbeat", "frame_max", "channel_max", "owns_queues", "mover", "handlers_waiting"),
        *("_last_channel", "_timer", "_when_idle", "_released"),
    )

    def __init__(
        self,
        context: FrontContext,
        transport: Transport,
        open_socket: Callable[[Handler], ClientSocket],
        moved: ConnectionState | None = None,
    ) -> None:
        self.context, self.transport = context, transport
        self.id = moved.id if moved else next(context.ids)
        self.socket = open_socket(self.on_event)
        self.flow = Flow(self)
        self.mover = Mover(self)
        self.handlers_waiting = 0
        self.channels: dict[int, Channel] = {}
        self._last_channel: Channel | None = None  # With many clients, looking it up misses the CPU's cache.
        self.phase = Phase.STARTING
        self.expected: type[Method] | None = None
        self.connected_at_ms = context.scheduler.unix_ms
        self.user = self.mechanism = ""
        self.vhost: VhostCatalog | None = None
        self.client_properties = b""
        self.capabilities: tuple[str, ...] = ()
        self.expects_live_prefetch = self.owns_queues = False
        self.heartbeat = self.frame_max = self.channel_max = 0
        self._timer: Timer | None = None
        self._when_idle: Callable[[], object] | None = None
        self._released: Future[None] | None = None
        self.socket.set_limits(handshake.FRAME_SIZE_BEFORE_TUNING, 0)
        self.socket.set_filtered(transport.is_filtered)
        settings = context.settings
        self._await_handshake(settings.ssl_handshake_timeout if transport.tls else settings.handshake_timeout)
        context.connections[self.id] = self
        context.on_connections_changed()
        if moved:
            self._arrive(moved)

    def _arrive(self, state: ConnectionState) -> None:
        catalog = self.context.routes.catalog
        self.vhost = catalog.vhosts.get(state.vhost)
        if not self.vhost or self.vhost.record.id != state.vhost_id or state.user not in catalog.users:
            return self.close(ConnectionForced("its user or its vhost is deleted"))
        waiting = self.mover.arrive(state)
        self.socket.set_limits(self.frame_max, self.context.settings.max_message_size)
        self._run_open()
        for number in waiting:
            self._resume(number)

    @property
    def is_open(self) -> bool:
        return self.phase == Phase.OPEN

    @property
    def is_counted(self) -> bool:
        """Against limits."""
        return self.vhost is not None and self.phase <= Phase.OPEN

    @property
    def is_about_to_close(self) -> bool:
        return self._when_idle is not None

    @property
    def name(self) -> str:
        return f"{self.transport.peer} -> {self.transport.local}"

    def __str__(self) -> str:
        who = f", vhost: '{self.vhost.name}', user: '{self.user}'" if self.vhost else ""
        return f"connection ({self.name}{who})"

    def memory(self) -> int:
        """What it holds that cannot be paged out."""
        if self.phase == Phase.GONE:
            return 0
        uncommitted = sum(tx.size for one in self.channels.values() if (tx := one.publisher.transaction))
        return uncommitted + self.flow.parked_size + self.socket.unfinished_size + self.socket.backlog

    @property
    def is_writable(self) -> bool:
        return self.phase < Phase.HUNG_UP

    def can(self, capability: str) -> bool:
        return capability in self.capabilities

    def send(self, method: type[Method], channel: int = 0, **fields: Any) -> None:
        if self.is_writable:
            frame = methods.encode(channel, method, **fields)
            self.socket.write(frame)
            self.flow.note_replies(len(frame))

    def set_timer(self, delay_s: float | None, callback: Callable[[], object] = lambda: None) -> None:
        """A connection needs one at a time: for the handshake, for heartbeats, or for the closing."""
        if self._timer:
            self._timer.cancel()
        self._timer = None if delay_s is None else self.context.scheduler.later(delay_s, callback)

    def _await_handshake(self, timeout_ms: int) -> None:
        self.set_timer(timeout_ms / 1000, lambda: self.abort(f"handshake_timeout after {timeout_ms} ms"))

    def opened(self) -> None:
        if self.phase == Phase.STARTING:
            self._run_open()
            self.send(commands.Connection.OpenOk)
            self.context.counters.connections_opened += 1
            log.info("%s is open", self)

    def _run_open(self) -> None:
        self.phase = Phase.OPEN
        self.socket.set_mode(ScanMode.OPEN)
        self.socket.hold_large_publishes(bool(self.context.alarms))
        self.set_timer(None)
        if self.heartbeat:
            Heartbeats(self)

    # Events

    def on_event(self, kind: int, a: int, b: int, c: int, d: int, count: int, payload: bytes) -> None:
        if kind > METHOD and kind != FAULT:
            return self._on_socket_event(kind, payload)
        flow = self.flow
        messages = self.socket.published if count else _NO_MESSAGES
        if a in flow.parked and not flow.may_overtake(a, kind):
            return flow.park(
                a, Parked(kind, b, c, d, count, payload, messages.take(count) if count else None)
            )
        if count and self.context.alarms and self.phase == Phase.OPEN:
            flow.park(a, Parked(kind, b, c, d, count, payload, messages.take(count)))
            return flow.block(a)
        return self._act(kind, a, b, c, d, count, payload, messages)

    def _act(
        self, kind: int, number: int, b: int, c: int, d: int, count: int, payload: bytes, messages: Batch
    ) -> None:
        channel = self._last_channel
        if not channel or channel.number != number:
            channel = self._last_channel = self.channels.get(number)
        try:
            if kind == METHOD:
                self._on_method(number, channel, payload)
            elif kind == FAULT:
                self._on_fault(number, Fault(b), c, d)
            elif not channel or channel.released:
                messages.drop(count)
                if not channel:
                    raise ChannelError("expected 'channel.open'")
            elif kind == PUBLISH:
                channel.publisher.publish(messages, count, b)
            else:
                channel.consumers.on_settle(b, c, d)
        except Exception as error:
            settle = Basic.Ack if d & OUTCOME == ACK else Basic.Reject if d & BY_REJECT else Basic.Nack
            index = {METHOD: int.from_bytes(payload[:4]), SETTLE: settle.index}.get(kind, Basic.Publish.index)
            self._refuse(error, number, index)

    def _refuse(self, error: Exception, number: int, method_index: int) -> None:
        if isinstance(error, ChannelGone):
            return
        if not isinstance(error, AmqpError):
            faults.end_worker_if_in_a_queue(error)
            self.context.routes.empty_outboxes()
            log.error("%s met a fault in Leveret", self, exc_info=error)
            error = InternalError("see the broker's log")
        if self.is_open and (channel := self.channels.get(number)) and not error.closes_connection:
            channel.fail(error, method_index)
        else:
            self.close(error, method_index)

    def _on_fault(self, number: int, fault: Fault, first: int, second: int) -> None:
        error = faults.error_for(fault, number, first, second)
        if fault == Fault.BODY_TOO_LARGE:
            raise error
        is_within_publish = isinstance(error, UnexpectedFrame) and first != faults.METHOD_FRAME
        self.close(error, Basic.Publish.index if is_within_publish else 0)
        if fault in faults.FRAMING_LOST:
            self.hang_up()

    def _on_socket_event(self, kind: int, payload: bytes) -> None:
        if kind == poller.DRAINED:
            self._on_drained()
        elif kind == poller.FILTER_IN:
            self._unwrap(payload)
        elif kind == poller.FILTER_OUT:
            self.transport.send(self.socket, payload)
        elif kind == poller.PROTOCOL_HEADER:
            if self.transport.tls:
                self._await_handshake(self.context.settings.handshake_timeout)
            handshake.on_protocol_header(self, payload)
        elif kind == poller.LARGE_PUBLISH:
            self.flow.block(None)
            self.on_alarms()  # The alarm may have ended earlier in this turn.
        else:
            self.flow.note_hang_up()
            if kind == poller.CLOSED or self.flow.told_blocked:
                self._on_client_gone()

    def _unwrap(self, data: bytes) -> None:
        try:
            if self.is_writable:
                self.transport.receive(self.socket, data)
        except TransportError as error:
            self.abort(str(error))

    def _on_method(self, number: int, channel: Channel | None, payload: bytes) -> None:
        if not self.is_writable:
            return
        if channel and payload.startswith(methods.ACCESS_REQUEST):
            channel.write(methods.encode_access_request_ok(number))
            return
        method = methods.decode(payload)
        if not number:
            self._on_connection_method(method)
        elif self.phase == Phase.STARTING:
            raise ChannelError(f"unexpected '{methods.label(method)}' before the connection is open")
        elif self.phase != Phase.OPEN:
            return
        elif isinstance(method, commands.Channel.Close | commands.Channel.CloseOk):
            self._run(self._close_channel(number, channel, method), number, method)
        elif not channel:
            self._run(self._open_channel(number, method), number, method)
        elif isinstance(method, commands.Channel.Open) and not channel.released:
            raise ChannelError("second 'channel.open' seen")
        elif not channel.released and not self._moves_for(channel, method, payload):
            self._run(channel.handle(method), number, method)

    def _moves_for(self, channel: Channel, method: Method, payload: bytes) -> bool:
        """A basic.consume is acted on after the move, or after the attempt at one."""
        if not isinstance(method, Basic.Consume) or not (queue := channel.vhost.queues.get(method.queue)):
            return False
        worker = self.context.routes.worker_of(queue)
        if not self.mover.try_before_consuming(worker, lambda: self._resume(channel.number)):
            return False
        self.flow.park(channel.number, Parked(METHOD, 0, 0, 0, 0, payload, None))
        return True

    def _on_connection_method(self, method: Method) -> None:
        if isinstance(method, commands.Connection.Close):
            self._once_idle(lambda: self.release().then(self._answer_close))
        elif self.phase == Phase.CLOSING:
            if isinstance(method, commands.Connection.CloseOk):
                self.hang_up()
        elif self.phase == Phase.STARTING:
            self._run(handshake.on_method(self, method), 0, method)
        elif isinstance(method, commands.Connection.UpdateSecret):
            # Only a token runs out. As in RabbitMQ, a login by password or certificate has nothing to renew.
            self.send(commands.Connection.UpdateSecretOk)
        else:
            raise ChannelError(f"unexpected method '{methods.label(method)}' on channel 0")

    # Waiting

    def _run(self, handler: Coroutine[Future[Any], None, None], number: int, method: Method) -> None:
        """The channel's later events wait until the handler is done."""
        outcome = spawn(handler, Exception)
        waits = not outcome.done
        if waits:
            self.handlers_waiting += 1
            self.flow.parked.setdefault(number, deque())

        def on_done() -> None:
            if outcome.error:
                self._refuse(outcome.error, number, method.index)
            if waits:
                self.context.scheduler.soon(go_on)

        def go_on() -> None:
            self.handlers_waiting -= 1
            self._resume(number)

        outcome.then(on_done)

    def _resume(self, number: int, *, despite_alarms: bool = False) -> None:
        flow = self.flow
        waiting = flow.parked.pop(number, None)
        while waiting and self.phase <= Phase.OPEN:
            if number in flow.parked or (waiting[0].messages and self.context.alarms and not despite_alarms):
                by_alarm = number not in flow.parked
                waiting.extendleft(flow.parked.get(number, ()))
                flow.parked[number] = waiting
                if by_alarm:
                    flow.block(number)
                break
            event = waiting.popleft()
            flow.unparked(event)
            self._act_on_parked(number, event)
        if self._when_idle and not flow.parked:
            self._once_idle(self._when_idle)

    def _act_on_parked(self, number: int, event: Parked) -> None:
        barrier = self.flow.barrier
        outer, barrier.in_hand = barrier.in_hand, event.position
        self._act(event.kind, number, *event[1:6], event.messages or _NO_MESSAGES)
        barrier.in_hand = outer
        if event.kind == PUBLISH:
            channel = self.channels.get(number)
            barrier.note_published(event.position, is_taken=bool(channel and not channel.released))

    def take_parked_publishes(self) -> None:
        """Even if an alarm is on."""
        held_by_alarm = self.flow.held_by_alarm
        while held_by_alarm and self.is_open:
            number = next(iter(held_by_alarm))
            del held_by_alarm[number]
            self._resume(number, despite_alarms=True)

    def keep_postponed_settles(self) -> None:
        """Before an end. The client acked on the strength of its parked publishes, so both take effect."""
        if self.flow.postponed:
            self.take_parked_publishes()

    def _once_idle(self, callback: Callable[[], object]) -> None:
        """What a client sent before it closed is acted on first."""
        self._when_idle = callback if self.flow.parked else None
        if not self._when_idle:
            callback()

    def on_alarms(self) -> None:
        if self.phase == Phase.OPEN:
            self.socket.hold_large_publishes(bool(self.context.alarms))
            if not self.context.alarms:
                self.flow.unblock()
                self.take_parked_publishes()

    # Channels

    async def _open_channel(self, number: int, method: Method) -> None:
        if not isinstance(method, commands.Channel.Open):
            raise ChannelError("expected 'channel.open'")
        channel_limits.require_room_on_connection(len(self.channels), self.channel_max)
        channel = self.channels[number] = Channel(self, number)
        self.context.counters.channels_opened += 1
        await channel_limits.require_room_on_node(channel)
        channel.send(commands.Channel.OpenOk)

    async def _close_channel(self, number: int, channel: Channel | None, method: Method) -> None:
        asked_by_client = isinstance(method, commands.Channel.Close)
        # If both sides close at once, each answers the other, and the client's answer finds nothing.
        if channel and (asked_by_client or channel.released):
            await channel.consumers.postponed_settles()
            await channel.finish()
            self._drop_channel(number)
        if asked_by_client and self.phase == Phase.OPEN:
            self.send(commands.Channel.CloseOk, number)

    def _drop_channel(self, number: int) -> None:
        if channel := self.channels.pop(number, None):
            self._last_channel = None
            self.context.counters.channels_closed += 1
            self.context.past_publishes.add(channel.publisher.counters)

    # Closing

    def release(self) -> Future[None]:
        """Lets go of channels and exclusive queues. Resolves once other clients can see that."""
        self.keep_postponed_settles()
        if not self._released:
            was_open, self.phase = self.phase == Phase.OPEN, max(self.phase, Phase.CLOSING)
            if was_open:
                self.context.counters.connections_closed += 1
                self.context.departed.append((self.user, self.transport.peer.host))
            self.socket.set_mode(ScanMode.CLOSING)
            self.flow.stop()
            self._released = spawn(self._release_all())
        return self._released

    async def _release_all(self) -> None:
        finishing = [spawn(channel.finish()) for channel in self.channels.values()]
        for number in list(self.channels):
            self._drop_channel(number)
        if self.owns_queues:
            finishing.append(self.context.amend(DeleteExclusiveQueues(self.id)))
        for finished in finishing:
            try:
                await finished
            except AmqpError as error:
                log.warning("the exclusive queues of %s could not be deleted: %s", self, error)

    def _answer_close(self) -> None:
        if self.is_writable:
            log.info("%s is closed by the client", self)
            self.send(commands.Connection.CloseOk)
            # The client hangs up first. Go's takes an end of file right behind close-ok for an error.
            self.phase = Phase.HUNG_UP
            self.set_timer(CLOSE_OK_WAIT_S, self._finish_writing)

    def close(self, error: AmqpError, method_index: int = 0) -> None:
        self.keep_postponed_settles()
        if self.phase > Phase.OPEN:
            return
        log.warning("%s is closed: %s", self, error.reply_text)
        self.release()
        self.socket.write(methods.encode_close(0, error, method_index))
        self.set_timer(CLOSE_OK_WAIT_S, self.hang_up)

    def hang_up(self) -> None:
        """Closing the socket at once would send a reset, which can destroy what it has yet to read."""
        if self.is_writable:
            self.release()
            self.phase = Phase.HUNG_UP
            self._finish_writing()

    def _finish_writing(self) -> None:
        self.socket.watch_drain(0)
        self.set_timer(LINGER_S, self.destroy)

    def _on_drained(self) -> None:
        if self.is_writable:
            return self.flow.on_drained()
        if self.socket.backlog:
            return self.socket.watch_drain(0)
        self.transport.say_goodbye(self.socket)
        self.socket.finish()
        return self.set_timer(CLOSE_OK_WAIT_S, self.destroy)

    def _on_client_gone(self) -> None:
        reason = "client unexpectedly closed TCP connection" if self.phase == Phase.OPEN else None
        if self.flow.told_blocked:
            self.abort(reason)
        else:
            self._once_idle(lambda: self.abort(reason if self.phase == Phase.OPEN else None))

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
        self.flow.stop()
        self.set_timer(None)
        self.socket.close()
        del self.context.connections[self.id]
        self.context.on_connections_changed()
