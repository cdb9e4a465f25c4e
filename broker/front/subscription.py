"""A channel's end of one consumer or one get, and what all of those on a channel share."""

from collections.abc import Callable
from typing import Final, NamedTuple, Protocol

from broker.amqp import tables
from broker.amqp.errors import AmqpError, PreconditionFailed
from broker.bounds import BOUNDS
from broker.definitions.records import Queue
from broker.front import tracing
from broker.front.caller import Caller
from broker.front.ledger import Held, Ledger
from broker.front.shared_prefetch import SharedPrefetch
from broker.native.batch import REDELIVERED, Batch
from broker.native.client import ACK
from broker.queues.links import Notice, QueueLink, SetPrefetch
from broker.reports import DeliveryCounters
from broker.scheduling import Timer

CREDIT_STEP: Final = BOUNDS.delivery_window // 4
COUNTED_QUEUES_MAX: Final = 1024
TIMEOUT_CHECK_MIN_S: Final = 0.05


class Outlet(Protocol):
    """How a protocol sends one consumer its messages."""

    def deliver(self, first_tag: int, messages: Batch) -> int:
        """Empties `messages`, as `presenting` shows them. Returns how many were redelivered."""

    def cancelled(self) -> None:
        """By the broker: its queue is gone, or its right to read it."""


class ConsumeOptions(NamedTuple):
    tag: bytes = b""  # Only a get has none.
    no_ack: bool = False
    exclusive: bool = False
    arguments: bytes = b""

    @property
    def cancels_on_failover(self) -> bool:
        return tables.plain(tables.decode(self.arguments)).get("x-cancel-on-ha-failover") is True


class Deliveries:
    """What a channel has sent out: the tags, their time-outs and the counts."""

    __slots__ = (
        *("caller", "channel", "ledger", "counters", "by_queue", "shared", "released"),
        *("_on_error", "_timer", "_timer_s"),
    )

    def __init__(self, caller: Caller, channel: int, on_error: Callable[[AmqpError], None]) -> None:
        self.caller, self.channel, self._on_error = caller, channel, on_error
        self.ledger: Ledger[Subscription] = Ledger()
        self.counters = DeliveryCounters()
        self.by_queue: dict[int, DeliveryCounters] = {}  # By id, the newest last.
        self.shared: SharedPrefetch | None = None  # From the first time that it is asked for.
        self.released = False
        self._timer: Timer | None = None
        self._timer_s = 0.0

    def counters_of(self, queue: Queue) -> DeliveryCounters:
        if not (counters := self.by_queue.get(queue.id)):
            counters = self.by_queue[queue.id] = DeliveryCounters()
            if len(self.by_queue) > COUNTED_QUEUES_MAX:
                del self.by_queue[next(iter(self.by_queue))]
        return counters

    def watch(self, timeout_s: float) -> float:
        """Returns the deadline of a delivery made now."""
        deadline_s = self.caller.context.scheduler.elapsed_s + timeout_s
        if not self._timer or deadline_s < self._timer_s:
            self._set_timer(deadline_s)
        return deadline_s

    def _set_timer(self, deadline_s: float) -> None:
        self._stop_timer()
        scheduler = self.caller.context.scheduler
        self._timer = scheduler.later(deadline_s - scheduler.elapsed_s, self._check_time)
        self._timer_s = deadline_s

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check_time(self) -> None:
        self._timer, now_s = None, self.caller.context.scheduler.elapsed_s
        timed = (held for held in self.ledger if held.deadline_s)
        if not (oldest := min(timed, key=lambda held: held.deadline_s, default=None)):
            return None
        if oldest.deadline_s > now_s:
            return self._set_timer(max(oldest.deadline_s, now_s + TIMEOUT_CHECK_MIN_S))
        return self._on_error(
            PreconditionFailed(
                f"delivery acknowledgement on channel {self.channel} timed out. "
                f"Timeout value used: {round(oldest.subscription.timeout_s * 1000)} ms. "
                "This timeout value can be configured, see consumers doc guide to learn more"
            )
        )


class Subscription:
    __slots__ = (
        *("id", "queue", "link", "options", "timeout_s", "prefetch", "settled"),
        *("_deliveries", "_counters", "_delivered", "_postponed"),
    )

    def __init__(
        self, deliveries: Deliveries, queue: Queue, options: ConsumeOptions, timeout_s: float
    ) -> None:
        context = deliveries.caller.context
        self.id, self.queue, self.link = next(context.ids), queue, context.routes.link_to(queue)
        self.options = options
        self.timeout_s = timeout_s  # 0 is none.
        self.prefetch = self.settled = self._delivered = 0
        self._deliveries, self._counters = deliveries, deliveries.counters_of(queue)
        self._postponed = 0  # Settled by the client, and not yet at the queue.

    def relink(self, link: QueueLink) -> None:
        """That link knows it by the same id, and its deliveries by the same numbers."""
        self.link = link
        if self._deliveries.shared:
            self._deliveries.shared.relink(self.id, link)

    def _assign_tags(self, count: int) -> int:
        """Returns the first."""
        deliveries = self._deliveries
        if self.options.no_ack:
            return deliveries.ledger.skip(count)
        number = self._delivered
        self._delivered = number + count
        return deliveries.ledger.add(self, number, count, self.timeout_s and deliveries.watch(self.timeout_s))

    def settle(self, held: "Held[Subscription]", outcome: int) -> None:
        deliveries, count = self._deliveries, held.end - held.first
        self.link.settle(self.id, held.first + held.offset, held.end + held.offset, outcome)
        self.settled += count
        if outcome == ACK:
            deliveries.counters.acknowledged += count
            self._counters.acknowledged += count
        if deliveries.shared and self.options.tag:
            deliveries.shared.note_settled(count)

    def note_postponed(self, count: int) -> None:
        """What is postponed takes up no room."""
        self._postponed += count
        if self.prefetch:
            self.link.request(self.set_prefetch(self.prefetch))
        if self._deliveries.shared and self.options.tag:
            self._deliveries.shared.note_settled(count)

    def set_prefetch(self, count: int) -> SetPrefetch:
        """Returns what tells the queue."""
        self.prefetch = count
        return SetPrefetch(self.id, count and count + self._postponed)


class Consumer(Subscription):
    __slots__ = ("_on_cancelled", "_owed", "outlet")

    def __init__(
        self,
        deliveries: Deliveries,
        queue: Queue,
        options: ConsumeOptions,
        timeout_s: float,
        outlet: Outlet,
        on_cancelled: Callable[["Consumer"], None],
    ) -> None:
        super().__init__(deliveries, queue, options, timeout_s)
        self.outlet, self._on_cancelled = outlet, on_cancelled
        self._owed = 0  # Bytes that went to the outlet, and for which the queue has no credit yet.

    def deliver(self, messages: Batch, count: int, size: int) -> None:
        deliveries, counters = self._deliveries, self._counters
        if deliveries.released:
            messages.drop()  # The queue requeues them when our release reaches it.
            return
        if deliveries.caller.vhost.record.tracing:
            tracing.trace_deliveries(deliveries.caller, deliveries.channel, messages, self.queue.name)
        if self.options.no_ack:
            deliveries.counters.delivered_no_ack += count
            counters.delivered_no_ack += count
        else:
            deliveries.counters.delivered += count
            counters.delivered += count
            if deliveries.shared:
                deliveries.shared.note_delivered(self.id, count)
        counters.redelivered += self.outlet.deliver(self._assign_tags(count), messages)
        self._owed += size
        if self._owed >= CREDIT_STEP:
            deliveries.caller.flow.credit_when_drained(self._give_credit)

    def _give_credit(self) -> None:
        owed, self._owed = self._owed, 0
        self.link.credit(self.id, owed)

    def notify(self, notice: Notice) -> None:
        shared = self._deliveries.shared
        if self._deliveries.released:
            return
        if notice not in (Notice.WANTS_GRANT, Notice.GRANT_SPENT):
            self._on_cancelled(self)
        elif shared and notice == Notice.WANTS_GRANT:
            shared.note_wanted(self.id, self.link)
        elif shared:
            shared.end_grant(self.id)


class Got(NamedTuple):
    tag: int
    message: Batch
    redelivered: bool
    ready: int  # Behind it in the queue.


class Getter(Subscription):
    """Keeps its message until the queue's answer brings the count."""

    __slots__ = ("_message",)

    def __init__(self, deliveries: Deliveries, queue: Queue, no_ack: bool, timeout_s: float) -> None:
        super().__init__(deliveries, queue, ConsumeOptions(no_ack=no_ack), timeout_s)
        self._message = Batch()

    def deliver(self, messages: Batch, count: int, size: int) -> None:
        self._message.drop()  # A get is asked again if the queue's worker dies before it answers.
        messages.move_to(self._message)

    def notify(self, notice: Notice) -> None:
        pass

    def finish(self, ready: int) -> Got | None:
        deliveries, counters, message = self._deliveries, self._counters, self._message
        if not message:
            counters.got_nothing += 1
            return None
        if self.options.no_ack:
            deliveries.counters.got_no_ack += 1
            counters.got_no_ack += 1
        else:
            deliveries.counters.got += 1
            counters.got += 1
        if deliveries.caller.vhost.record.tracing:
            tracing.trace_deliveries(deliveries.caller, deliveries.channel, message, self.queue.name)
        redelivered = bool(message.entry().flags & REDELIVERED)
        counters.redelivered += redelivered
        return Got(self._assign_tags(1), message, redelivered, ready)
