"""What workers tell about their queues and clients, when asked. Counters run from the worker's start."""

import msgspec

from broker.queues.counters import QueueCounters
from broker.queues.report import QueueReport as QueueReport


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
