"""Moves a connection to the worker that owns its queue, which saves every message two ring hops.

Only a connection that holds nothing can move: no consumer, delivery, transaction or exclusive
queue, and no TLS state. That is every consumer before its first basic.consume, and most publishers.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Final

import msgspec

from broker.front.channel import Channel
from broker.front.flow import Parked
from broker.front.transport import Address
from broker.native.client import Traffic
from broker.native.poller import METHOD
from broker.reports import DeliveryCounters, PublishCounters
from broker.scheduling import spawn

if TYPE_CHECKING:
    from broker.front.connection import Connection

ATTEMPTS_MAX: Final = 8
# A publish that has begun, confirms on their way and unsent output are waited for this long.
SETTLE_CHECKS: Final = 20
SETTLE_CHECK_S: Final = 0.001
# A publisher moves once this many samples in a row have all gone to the same other worker.
SAMPLES_NEEDED: Final = 3
RUNS_BETWEEN_SAMPLES_MIN: Final = 7
RUNS_BETWEEN_SAMPLES_MAX: Final = 1021


class ChannelState(msgspec.Struct, array_like=True):
    number: int
    last_queue: str
    confirming: bool
    next_publish_tag: int
    prefetch: int
    shared_prefetch: int
    publishes: PublishCounters
    deliveries: DeliveryCounters
    routes: list[tuple[int, int, int]]
    by_queue: dict[int, DeliveryCounters]


class ConnectionState(msgspec.Struct, array_like=True):
    id: int
    peer: Address
    local: Address
    connected_at_ms: int
    user: str
    vhost: str
    vhost_id: int
    mechanism: str
    client_properties: bytes
    capabilities: tuple[str, ...]
    expects_live_prefetch: bool
    heartbeat: int
    frame_max: int
    channel_max: int
    attempts: int
    traffic: Traffic
    channels: list[ChannelState]
    methods: list[tuple[int, bytes]]  # Read and not acted on, with their channels.
    unscanned: bytes


# These fields are the connection's own attributes.
_COPIED: Final = (
    *("connected_at_ms", "user", "mechanism", "client_properties", "capabilities"),
    *("expects_live_prefetch", "heartbeat", "frame_max", "channel_max"),
)


class Mover:
    __slots__ = ("_attempts", "_connection", "_moving", "_samples", "_sampled_worker", "_spacing")

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        self._attempts = 0
        self._moving = False
        self._sampled_worker: int | None = None
        self._samples = 0
        self._spacing = RUNS_BETWEEN_SAMPLES_MIN

    def note_publish(self, worker: int | None) -> int:
        """`worker` owns every queue of a sampled run, or is None. Returns the runs until the next sample."""
        self._samples = self._samples + 1 if worker == self._sampled_worker else 1
        self._sampled_worker = worker
        if self._samples == SAMPLES_NEEDED:
            self._samples = 0
            self._spacing = min(2 * self._spacing + 1, RUNS_BETWEEN_SAMPLES_MAX)
            self._try_to_move(worker, lambda: None)
        return self._spacing

    def try_before_consuming(self, worker: int | None, on_staying: Callable[[], object]) -> bool:
        """Returns whether it tries. `on_staying` is called if that then comes to nothing."""
        tries = self._try_to_move(worker, on_staying)
        self._attempts = ATTEMPTS_MAX  # A consumer stays where it then is.
        return tries

    def _try_to_move(self, worker: int | None, on_staying: Callable[[], object]) -> bool:
        connection, context = self._connection, self._connection.context
        if worker is None or worker == context.worker or self._moving or self._attempts == ATTEMPTS_MAX:
            return False
        if not (self._holds_nothing() and context.has_room(worker)):
            return False
        self._attempts += 1
        self._moving = True
        connection.flow.hold_still(True)
        # Later, since this poll may have more events for it.
        context.scheduler.soon(lambda: spawn(self._move(worker, on_staying)))
        return True

    def _holds_nothing(self) -> bool:
        connection = self._connection
        return (
            connection.is_open
            and not (connection.transport.tls or connection.owns_queues or connection.context.alarms)
            and not any(
                one.released or one.consumers.by_tag or one.ledger.next_tag > 1 or one.publisher.transaction
                for one in connection.channels.values()
            )
        )

    async def _move(self, worker: int, on_staying: Callable[[], object]) -> None:
        connection, context = self._connection, self._connection.context
        for _ in range(SETTLE_CHECKS):
            if connection.handlers_waiting or not self._holds_nothing():
                break
            # Receipts show that what it sent from here is ahead of anything that it sends from there.
            for channel in connection.channels.values():
                channel.publisher.bill()
            if connection.flow.is_settled and not any(map(_is_confirming, connection.channels.values())):
                if (state := self._describe()) and context.hand_over(
                    worker, state, connection.socket.fileno()
                ):
                    return connection.leave()
                break
            await context.scheduler.sleep(SETTLE_CHECK_S)
        self._moving = False
        if connection.is_open:
            connection.flow.hold_still(False)
            on_staying()

    def _describe(self) -> ConnectionState | None:
        connection = self._connection
        parked = [(number, event) for number, events in connection.flow.parked.items() for event in events]
        if connection.is_about_to_close or any(event.kind != METHOD for _, event in parked):
            return None
        assert connection.vhost
        return ConnectionState(
            id=connection.id,
            peer=connection.transport.peer,
            local=connection.transport.local,
            vhost=connection.vhost.name,
            vhost_id=connection.vhost.record.id,
            attempts=self._attempts,
            traffic=connection.socket.traffic(),
            channels=[_describe_channel(channel) for channel in connection.channels.values()],
            methods=[(number, event.payload) for number, event in parked],
            unscanned=connection.socket.unscanned(),
            **{name: getattr(connection, name) for name in _COPIED},
        )

    def arrive(self, state: ConnectionState) -> list[int]:
        """Fills in a new connection. Returns the channels that have methods to act on."""
        connection = self._connection
        self._attempts = state.attempts
        for name in _COPIED:
            setattr(connection, name, getattr(state, name))
        for described in state.channels:
            channel = connection.channels[described.number] = Channel(connection, described.number)
            channel.last_queue = described.last_queue
            consumers = channel.consumers
            consumers.prefetch, consumers.shared_prefetch = described.prefetch, described.shared_prefetch
            consumers.counters, channel.publisher.counters = described.deliveries, described.publishes
            channel.publisher.routes.add(described.routes)
            consumers.by_queue = described.by_queue
            if described.confirming:
                channel.publisher.select_confirms(described.next_publish_tag)
        for number, payload in state.methods:
            connection.flow.park(number, Parked(METHOD, 0, 0, 0, 0, payload, None))
        connection.socket.resume(state.traffic, state.unscanned)
        return list(connection.flow.parked)


def _is_confirming(channel: Channel) -> bool:
    return bool(channel.publisher.confirms and channel.publisher.confirms.runs)


def _describe_channel(channel: Channel) -> ChannelState:
    publisher, consumers = channel.publisher, channel.consumers
    return ChannelState(
        channel.number,
        channel.last_queue,
        publisher.confirms is not None,
        publisher.next_tag,
        consumers.prefetch,
        consumers.shared_prefetch,
        publisher.counters,
        consumers.counters,
        publisher.routes.rows(),
        consumers.by_queue,
    )
