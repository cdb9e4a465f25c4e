"""A channel's consumers and gets, what they hold, and the prefetch count that they may share."""

import contextlib
import functools
import secrets
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Final

from pamqp.commands import Basic

from broker.amqp import tables
from broker.amqp.errors import AccessRefused, NotAllowed, PreconditionFailed, Unimplemented
from broker.definitions import access, queue_settings
from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Queue, new_id
from broker.front import tracing
from broker.front.ledger import Held
from broker.front.subscription import Getter, Subscription
from broker.native.batch import REDELIVERED
from broker.native.client import ACK, MULTIPLE, OUTCOME, REQUEUE
from broker.queues import links
from broker.queues.links import Counts, Notice, QueueLink
from broker.reports import DeliveryCounters
from broker.routing.replies import REPLY_ID_BIT, REPLY_TO, reply_queue
from broker.scheduling import Future, Timer

if TYPE_CHECKING:
    from broker.front.channel import Channel

CONSUMERS_MAX: Final = 65_536  # On one channel.
COUNTED_QUEUES_MAX: Final = 1024
_STREAM_ARGUMENTS: Final = ("x-stream-offset", "x-stream-filter", "x-stream-match-unfiltered")
_GET_OK: Final = struct.Struct(">IQ?")


class Consumers:
    __slots__ = (
        *("by_tag", "by_queue", "counters", "prefetch", "shared_prefetch", "unacknowledged"),
        *("_channel", "_getter", "_granted", "_wanting", "_timer", "_timer_s", "_last_barrier", "_untold"),
    )

    def __init__(self, channel: "Channel") -> None:
        self._channel = channel
        self.by_tag: dict[bytes, Subscription] = {}
        self.counters = DeliveryCounters()
        self.by_queue: dict[int, DeliveryCounters] = {}  # By id, the newest last.
        settings = channel.context.settings
        is_global, count = settings.default_consumer_prefetch
        self.prefetch = count  # For consumers to come.
        self.shared_prefetch = count if is_global and settings.permits("global_qos") else 0
        self.unacknowledged = 0  # Of consumers. Gets do not count against a prefetch.
        self._getter: Getter | None = None
        self._granted = 0
        self._wanting: dict[Subscription, None] = {}
        self._timer: Timer | None = None
        self._timer_s = 0.0
        self._last_barrier: Future[bool] | None = None
        self._untold: list[Subscription] | None = None  # Cancelled while the channel deletes a queue.

    def counters_of(self, queue: Queue) -> DeliveryCounters:
        if not (counters := self.by_queue.get(queue.id)):
            counters = self.by_queue[queue.id] = DeliveryCounters()
            if len(self.by_queue) > COUNTED_QUEUES_MAX:
                del self.by_queue[next(iter(self.by_queue))]
        return counters

    # Settling

    def on_settle(self, first: int, last: int, how: int) -> None:
        channel, outcome = self._channel, how & OUTCOME
        transaction = channel.publisher.transaction
        taken = channel.ledger.take_through(last)[::-1] if how & MULTIPLE else None
        barrier = channel.connection.flow.barrier
        earlier = barrier.earlier() if barrier.waiting and outcome != REQUEUE else None
        while taken or (taken is None and first <= last):
            held = taken.pop() if taken else channel.ledger.take(first, last + 1)
            first = held.end
            if transaction:
                transaction.settled.append((held, outcome))
            elif earlier:
                self._postpone(held, outcome, earlier)
            else:
                self.settle(held, outcome)

    def _postpone(self, held: Held, outcome: int, earlier: Future[bool]) -> None:
        """The consumer has room again at once. If the earlier publishes are not taken, these are requeued."""

        def settle() -> None:
            self._note_postponed(held.subscription, held.first - held.end)
            self.settle(held, outcome if earlier.result() else REQUEUE)

        self._note_postponed(held.subscription, held.end - held.first)
        self._last_barrier = earlier
        earlier.then(settle)

    def _note_postponed(self, subscription: Subscription, count: int) -> None:
        subscription.postponed += count
        self._channel.connection.flow.postpone(count)
        if subscription.prefetch:
            subscription.link.request(subscription.prefetch_request())
        if subscription.tag:
            self.unacknowledged -= count
            if self._wanting:
                self._channel.context.scheduler.soon(self._grant)

    async def postponed_settles(self) -> None:
        """Returns once they have taken effect."""
        if self._last_barrier:
            await self._last_barrier

    def settle(self, held: Held, outcome: int) -> None:
        subscription, count = held.subscription, held.end - held.first
        subscription.link.settle(subscription.id, held.first + held.offset, held.end + held.offset, outcome)
        subscription.settled += count
        if outcome == ACK:
            self.counters.acknowledged += count
            subscription.counters.acknowledged += count
        if subscription.tag:
            self.unacknowledged -= count
            if self.shared_prefetch and self._wanting:
                self._channel.context.scheduler.soon(self._grant)

    async def on_recover(self, method: Basic.Recover | Basic.RecoverAsync) -> None:
        if not method.requeue:
            raise Unimplemented("requeue=false")
        for held in self._channel.ledger.take_through(0):
            self.settle(held, REQUEUE)
        if isinstance(method, Basic.Recover):
            self._channel.send(Basic.RecoverOk)

    # Consuming

    def _timeout_s(self, queue: Queue, arguments: tables.Table) -> float:
        channel = self._channel
        timeout_ms = channel.context.settings.consumer_timeout
        if queue.arguments or channel.vhost.policies:
            timeout_ms = (
                queue_settings.effective_settings(channel.vhost, queue).consumer_timeout or timeout_ms
            )
        if (asked_ms := _integer_argument(arguments, "x-consumer-timeout", queue)) < 0:
            raise PreconditionFailed(f"invalid arg 'x-consumer-timeout' for {queue}: it is negative")
        timeout_ms = asked_ms or timeout_ms
        return timeout_ms / 1000 if timeout_ms else 0

    async def on_consume(self, method: Basic.Consume) -> None:
        channel = self._channel
        tag = tables.to_bytes(method.consumer_tag) or b"amq.ctag-" + secrets.token_urlsafe(16).encode()
        if tag in self.by_tag:
            raise NotAllowed(f"attempt to reuse consumer tag '{method.consumer_tag}'")
        limit = min(channel.context.settings.consumer_max_per_channel or CONSUMERS_MAX, CONSUMERS_MAX)
        if len(self.by_tag) >= limit:
            raise NotAllowed(f"reached maximum ({limit}) of consumers per channel")
        is_reply = method.queue == REPLY_TO
        queue = self._make_reply_queue(method) if is_reply else channel.find_queue(method.queue, "read")
        encoded = channel.arguments(method)
        arguments = tables.decode(encoded)
        if name := next(filter(arguments.__contains__, _STREAM_ARGUMENTS), None):
            raise PreconditionFailed(
                f"invalid arg '{name}' for {queue} of queue type rabbit_{queue.type}_queue"
            )
        priority = _integer_argument(arguments, "x-priority", queue)
        subscription = Subscription(channel, queue, tag, method.no_ack, self._timeout_s(queue, arguments))
        subscription.prefetch, subscription.exclusive = self.prefetch, method.exclusive
        subscription.arguments = encoded
        self.by_tag[tag] = subscription
        request = links.Subscribe(
            queue.id,
            subscription.id,
            method.no_ack,
            0 if method.no_ack else self.prefetch,
            bool(self.shared_prefetch),
            method.exclusive,
            priority,
            tables.plain(arguments).get("x-cancel-on-ha-failover") is True,
        )
        await channel.ask(queue, request, subscription)
        if not method.nowait:
            channel.send(Basic.ConsumeOk, consumer_tag=tables.to_text(tag))

    def _make_reply_queue(self, method: Basic.Consume) -> Queue:
        channel = self._channel
        if not method.no_ack:
            raise PreconditionFailed("reply consumer cannot acknowledge")
        if channel.publisher.reply_address:
            raise PreconditionFailed("reply consumer already set")
        cluster = channel.context.routes.cluster
        queue = reply_queue(
            channel.vhost.record, cluster.reply_owner if cluster else channel.context.worker, new_id()
        )
        channel.context.host.add(queue, QueueSettings())
        channel.publisher.reply_address = queue.name.encode()
        return queue

    async def on_cancel(self, method: Basic.Cancel) -> None:
        if subscription := self.by_tag.get(tables.to_bytes(method.consumer_tag or "")):
            await self._channel.wait(self._cancel(subscription))
        if not method.nowait:
            self._channel.send(Basic.CancelOk, consumer_tag=method.consumer_tag)

    def _cancel(self, subscription: Subscription) -> Future[Counts]:
        cancelled = subscription.link.request(links.Cancel(subscription.id))
        cancelled.then(lambda: self._remove(subscription))
        return cancelled

    def _remove(self, subscription: Subscription) -> bool:
        if self.by_tag.get(subscription.tag) is not subscription:
            return False
        del self.by_tag[subscription.tag]
        self._wanting.pop(subscription, None)
        self._end_grant(subscription)
        if subscription.queue.id & REPLY_ID_BIT:
            self._channel.context.host.remove(subscription.queue.id)
            self._channel.publisher.reply_address = None
        return True

    def _tell_cancelled(self, subscription: Subscription) -> None:
        if self._untold is not None:
            self._untold.append(subscription)
        elif self._channel.connection.can("consumer_cancel_notify"):
            self._channel.send(Basic.Cancel, consumer_tag=tables.to_text(subscription.tag), nowait=True)

    @contextlib.contextmanager
    def cancels_held_back(self) -> Iterator[None]:
        """A client that deletes a queue of its own consumer's expects delete-ok first."""
        untold = self._untold = []
        try:
            yield
        finally:
            self._untold = None
            for subscription in untold:
                self._tell_cancelled(subscription)

    def recheck_permissions(self) -> None:
        for subscription in list(self.by_tag.values()):
            try:
                if not subscription.queue.id & REPLY_ID_BIT:
                    access.require(
                        self._channel.vhost, self._channel.user, "read", "queue", subscription.queue.name
                    )
            except AccessRefused:
                self._cancel(subscription).then(functools.partial(self._tell_cancelled, subscription))

    async def on_get(self, method: Basic.Get) -> None:
        channel = self._channel
        if caught_up := channel.connection.flow.caught_up:
            await channel.wait(caught_up)  # One read of the socket can bring thousands of gets.
        queue = channel.find_queue(method.queue, "read")
        getter = self._getter = Getter(channel, queue, method.no_ack, self._timeout_s(queue, {}))
        counts = await channel.ask(queue, links.Get(queue.id, getter.id, method.no_ack), getter)
        self._getter = None
        if not getter.message:
            getter.counters.got_nothing += 1
            return channel.send(Basic.GetEmpty)
        if method.no_ack:
            self.counters.got_no_ack += 1
            getter.counters.got_no_ack += 1
        else:
            self.counters.got += 1
            getter.counters.got += 1
        if channel.vhost.record.tracing:
            tracing.trace_deliveries(tracing.Client.on(channel), getter.message, queue.name)
        redelivered = getter.message.entry().flags & REDELIVERED
        getter.counters.redelivered += bool(redelivered)
        channel.present(getter.message)
        start = _GET_OK.pack(Basic.GetOk.index, getter.assign_tags(1), redelivered)
        return channel.write_content(start, min(counts.messages, 2**32 - 1).to_bytes(4), getter.message)

    def on_notice(self, subscription: Subscription, notice: Notice) -> None:
        if notice == Notice.WANTS_GRANT:
            self._wanting[subscription] = None
            self._channel.context.scheduler.soon(self._grant)
        elif notice == Notice.GRANT_SPENT:
            self._end_grant(subscription)
        elif self._remove(subscription):
            self._tell_cancelled(subscription)

    # Prefetch

    async def on_qos(self, method: Basic.Qos) -> None:
        if method.prefetch_size:
            raise Unimplemented(f"prefetch_size!=0 ({method.prefetch_size})")
        count, requests = method.prefetch_count, list[tuple[QueueLink, links.QueueRequest]]()
        is_global = method.global_ and self._channel.context.settings.permits("global_qos")
        shared = count if is_global else 0  # As in RabbitMQ, a count for each consumer ends the sharing.
        if bool(shared) != bool(self.shared_prefetch):
            self._wanting.clear()
            requests = [(one.link, links.SharePrefetch(one.id, bool(shared))) for one in self.by_tag.values()]
        self.shared_prefetch = shared
        if is_global:
            self._channel.context.scheduler.soon(self._grant)
        else:
            self.prefetch = count
            if self._channel.connection.expects_live_prefetch:
                for subscription in self.by_tag.values():
                    subscription.prefetch = count
                    requests.append((subscription.link, subscription.prefetch_request()))
        for applied in [link.request(request) for link, request in requests]:
            await self._channel.wait(applied)
        self._channel.send(Basic.QosOk)

    def _grant(self) -> None:
        """Shares out the room, so that queues in several workers cannot together overfill it."""
        while self._wanting and (room := self.shared_prefetch - self.unacknowledged - self._granted) > 0:
            share = max(1, room // len(self._wanting))
            subscription = next(iter(self._wanting))
            del self._wanting[subscription]
            if subscription.granted:  # Its last grant has yet to be given back.
                self._wanting[subscription] = None
                return
            subscription.granted = share
            self._granted += share
            subscription.link.grant(subscription.id, share)

    def use_grant(self, subscription: Subscription, count: int) -> None:
        count = min(count, subscription.granted)
        subscription.granted -= count
        self._granted -= count

    def _end_grant(self, subscription: Subscription) -> None:
        self.use_grant(subscription, subscription.granted)
        if self._wanting:
            self._channel.context.scheduler.soon(self._grant)

    # Time-outs and closing

    def watch(self, timeout_s: float) -> float:
        """Returns the deadline of a delivery made now."""
        deadline_s = self._channel.context.scheduler.elapsed_s + timeout_s
        if not self._timer or deadline_s < self._timer_s:
            self._set_timer(deadline_s)
        return deadline_s

    def _set_timer(self, deadline_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        scheduler = self._channel.context.scheduler
        self._timer, self._timer_s = (
            scheduler.later(deadline_s - scheduler.elapsed_s, self._check_time),
            deadline_s,
        )

    def _check_time(self) -> None:
        self._timer = None
        channel = self._channel
        timed = (held for held in channel.ledger if held.deadline_s)
        if not (oldest := min(timed, key=lambda held: held.deadline_s, default=None)):
            return None
        if oldest.deadline_s > channel.context.scheduler.elapsed_s:
            return self._set_timer(max(oldest.deadline_s, channel.context.scheduler.elapsed_s + 0.05))
        channel.fail(
            PreconditionFailed(
                f"delivery acknowledgement on channel {channel.number} timed out. "
                f"Timeout value used: {round(oldest.subscription.timeout_s * 1000)} ms. "
                "This timeout value can be configured, see consumers doc guide to learn more"
            )
        )

    def release(self) -> list[Future[Counts]]:
        """Cancels every consumer, and requeues all that the channel holds."""
        if self._timer:
            self._timer.cancel()
        if transaction := self._channel.publisher.transaction:
            transaction.roll_back()
        subscriptions = {held.subscription: None for held in self._channel.ledger.take_through(0)}
        subscriptions.update(dict.fromkeys(filter(None, [*self.by_tag.values(), self._getter])))
        ids: defaultdict[QueueLink, list[int]] = defaultdict(list)
        for subscription in subscriptions:
            ids[subscription.link].append(subscription.id)
        released = [link.request(links.Release(consumer_ids)) for link, consumer_ids in ids.items()]
        self._wanting.clear()
        for subscription in subscriptions:
            self._remove(subscription)
        return released


def _integer_argument(arguments: tables.Table, name: str, queue: Queue) -> int:
    field = arguments.get(name)
    if field and field.type not in tables.INTEGER_TYPES:
        raise PreconditionFailed(
            f"invalid arg '{name}' for {queue}: expected an integer, got {field.plain!r}"
        )
    return int(field.value) if field else 0
