"""What workers tell about their queues and clients, when asked. Counters run from the worker's start."""

import msgspec

from broker.queues.counters import QueueCounters


class _Report(msgspec.Struct, array_like=True, gc=False):
    pass


class FrontCounters(_Report):
    connections_opened: int = 0
    connections_closed: int = 0
    channels_opened: int = 0
    channels_closed: int = 0
    queues_declared: int = 0
    logins_succeeded: int = 0
    logins_failed: int = 0


class PublishCounters(_Report):
    published: int = 0
    size: int = 0
    confirmed: int = 0
    nacked: int = 0
    returned: int = 0
    dropped: int = 0  # Unroutable, and not mandatory.

    def add(self, other: "PublishCounters") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class DroppedReport(_Report):
    """How many messages an exchange could not route, and the last of them."""

    vhost: str
    exchange: str
    count: int
    key: bytes
    connection: str
    user: str


class DeliveryCounters(_Report):
    delivered: int = 0
    delivered_no_ack: int = 0
    got: int = 0
    got_no_ack: int = 0
    acknowledged: int = 0
    redelivered: int = 0  # These two are counted only for each of a channel's queues.
    got_nothing: int = 0


class QueueReport(_Report):
    id: int
    ready: int
    unacknowledged: int
    ready_body_size: int
    unacknowledged_body_size: int
    ready_in_memory: int
    memory: int
    consumers: int
    consumers_with_room: int
    active_consumer: int | None  # With a single active consumer.
    oldest_enqueued_ms: int | None  # Of the ready messages. None if there are none, or it is not known.
    counters: QueueCounters
    persistent: int = 0  # Ready or not, as are the next two.
    persistent_body_size: int = 0
    body_size_in_memory: int = 0
    head_timestamp: int | None = None  # Of the first message, ready or not, if that is in memory.
    disk_reads: int = 0  # Messages, as are the writes.
    disk_writes: int = 0
    utilisation: float | None = None  # An older node gives none.
    unacknowledged_on_disk: int = 0
    is_head_on_disk: bool = False
    dead_letters: int = 0  # That their targets have yet to take.
    obstacle: str | None = None  # What they wait for.
    ready_high: int = 0  # Of a priority above the lowest.
    ready_returned: int = 0
    dead_letters_body_size: int = 0  # Of those that have met an obstacle.

    @property
    def consumer_utilisation(self) -> float:
        """The share of recent time in which no message had to wait for a consumer with room."""
        return (
            self.consumers_with_room / max(1, self.consumers)
            if self.utilisation is None
            else self.utilisation
        )

    @property
    def unacknowledged_in_memory(self) -> int:
        return self.unacknowledged - self.unacknowledged_on_disk


class ConsumerReport(_Report):
    id: int
    tag: bytes
    queue_id: int
    queue: str
    no_ack: bool
    exclusive: bool
    prefetch: int
    arguments: bytes
    unacknowledged: int
    settled: int
    timeout_ms: int = 0  # 0 is none.


class ChannelReport(_Report):
    connection: int
    number: int
    confirm: bool
    transactional: bool
    prefetch: int
    global_prefetch: int
    unacknowledged: int
    unconfirmed: int
    uncommitted: int
    acks_uncommitted: int
    publishes: PublishCounters
    deliveries: DeliveryCounters
    consumers: list[ConsumerReport]


class TlsReport(_Report):
    protocol: str
    cipher: str
    key_exchange: str
    hash: str
    peer_subject: str
    peer_issuer: str
    peer_validity: str


class ConnectionReport(_Report):
    id: int
    worker: int
    name: str  # "peer -> local", as RabbitMQ names it.
    state: str  # starting, running, flow, blocking, blocked or closing
    vhost: str
    user: str
    mechanism: str
    host: str
    port: int
    peer_host: str
    peer_port: int
    tls: TlsReport | None
    connected_at_ms: int
    heartbeat: int
    frame_max: int
    channel_max: int
    client_properties: bytes
    bytes_in: int
    bytes_out: int
    reads: int
    writes: int
    send_pending: int
    channels: list[ChannelReport]
    memory: int = 0  # Of its messages that no queue has yet.


class WorkerReport(_Report):
    number: int
    front: FrontCounters
    publishes: PublishCounters  # Of the channels that have closed.
    past_queues: dict[str, QueueCounters]  # Of the queues that were deleted, by type.
    dead_lettered: dict[str, int]  # By reason, where there is a dead-letter exchange.
    exchanges: list[tuple[str, str, int, int]]  # vhost, name, messages in, messages out
    ring_fill: dict[str, float]  # By the other process's name: how much of what we sent is unread.
    deaths: list[tuple[str, str, str, int]] = []  # reason, queue type, dead-letter strategy, messages
    sizes: list[int] = []  # Published bodies, in the ranges that SIZE_BOUNDS marks out.
    size_sum: int = 0


class ExchangeUsage(_Report):
    vhost: str
    name: str
    published: int = 0
    confirmed: int = 0
    returned: int = 0
    dropped: int = 0
    routed: dict[str, int] = {}  # By queue.


class ChannelUsage(_Report):
    name: str
    vhost: str
    exchanges: list[ExchangeUsage]
    queues: dict[str, DeliveryCounters]


class UsageReport(_Report):
    """Which exchanges and queues a worker's clients have used, and how much."""

    exchanges: list[ExchangeUsage]  # By channels that have closed, too.
    channels: list[ChannelUsage]
