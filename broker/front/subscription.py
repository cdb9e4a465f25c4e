"""A channel's end of one consumer, or of one basic.get."""

from typing import TYPE_CHECKING, Final

from broker.bounds import BOUNDS
from broker.definitions.records import Queue
from broker.front import tracing
from broker.native.batch import Batch
from broker.queues.links import Notice, SetPrefetch

if TYPE_CHECKING:
    from broker.front.channel import Channel

CREDIT_STEP: Final = BOUNDS.delivery_window // 4


class Subscription:
    __slots__ = (
        *("id", "channel", "queue", "link", "tag", "no_ack", "timeout_s"),
        *("prefetch", "exclusive", "arguments", "delivered", "settled", "owed", "granted", "counters"),
        "postponed",
    )

    def __init__(self, channel: "Channel", queue: Queue, tag: bytes, no_ack: bool, timeout_s: float) -> None:
        self.id = next(channel.context.ids)
        self.channel = channel
        self.queue = queue
        self.link = channel.context.routes.link_to(queue)
        self.counters = channel.consumers.counters_of(queue)
        self.tag = tag
        self.no_ack = no_ack
        self.timeout_s = timeout_s  # 0 is none.
        self.prefetch = 0
        self.exclusive = False
        self.arguments = b""
        self.delivered = self.settled = 0
        self.postponed = 0  # Settled by the client, and not yet at the queue.
        self.owed = 0  # Bytes that went to the socket, and for which the queue has no credit yet.
        self.granted = 0  # Of the channel's shared prefetch count, and not used yet.

    def deliver(self, messages: Batch, count: int, size: int) -> None:
        channel = self.channel
        if channel.released:
            messages.drop()  # The queue requeues them when our release reaches it.
            return
        if channel.vhost.record.tracing:
            tracing.trace_deliveries(tracing.Client.on(channel), messages, self.queue.name)
        consumers, counters = channel.consumers, self.counters
        if self.no_ack:
            consumers.counters.delivered_no_ack += count
            counters.delivered_no_ack += count
        else:
            consumers.counters.delivered += count
            counters.delivered += count
            consumers.unacknowledged += count
            if self.granted:
                consumers.use_grant(self, count)
        first_tag = self.assign_tags(count)
        if (repeats := channel.socket.deliver(channel.number, self.tag, first_tag, messages)) < 0:
            channel.present(messages)
            repeats = channel.socket.deliver(channel.number, self.tag, first_tag, messages, as_they_are=True)
        counters.redelivered += repeats
        self.owed += size
        if self.owed >= CREDIT_STEP:
            channel.connection.flow.credit_when_drained(self)

    def assign_tags(self, count: int) -> int:
        """Returns the first."""
        if self.no_ack:
            return self.channel.ledger.skip(count)
        number = self.delivered
        self.delivered = number + count
        deadline_s = self.timeout_s and self.channel.consumers.watch(self.timeout_s)
        return self.channel.ledger.add(self, number, count, deadline_s)

    def prefetch_request(self) -> SetPrefetch:
        """What is postponed takes up no room."""
        return SetPrefetch(self.id, self.prefetch and self.prefetch + self.postponed)

    def give_credit(self) -> None:
        owed, self.owed = self.owed, 0
        self.link.credit(self.id, owed)

    def notify(self, notice: Notice) -> None:
        if not self.channel.released:
            self.channel.consumers.on_notice(self, notice)


class Getter(Subscription):
    """Keeps its message until the answer brings the count that get-ok needs."""

    __slots__ = ("message",)

    def __init__(self, channel: "Channel", queue: Queue, no_ack: bool, timeout_s: float) -> None:
        super().__init__(channel, queue, b"", no_ack, timeout_s)
        self.message = Batch()

    def deliver(self, messages: Batch, count: int, size: int) -> None:
        self.message.drop()  # A get is asked again if the queue's worker dies before it answers.
        messages.move_to(self.message)

    def notify(self, notice: Notice) -> None:
        pass
