"""A channel's consumers and gets: subscribing, settling, prefetch and cancelling."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Final, TypeVar

from broker.access import needs
from broker.amqp import tables
from broker.amqp.errors import AccessRefused, AmqpError, NotAllowed, PreconditionFailed
from broker.definitions import queue_settings
from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Queue, new_id
from broker.front.caller import Caller, Released
from broker.front.ledger import Held
from broker.front.shared_prefetch import SharedPrefetch
from broker.front.subscription import ConsumeOptions, Consumer, Deliveries, Getter, Got, Outlet, Subscription
from broker.native.client import REQUEUE
from broker.queues import links
from broker.queues.links import Counts, QueueLink
from broker.reports import DeliveryCounters
from broker.routing.replies import REPLY_ID_BIT, REPLY_TO, reply_queue
from broker.scheduling import Future

T = TypeVar("T")
Settled = tuple[Held[Subscription], int]  # With the outcome.

CONSUMERS_MAX: Final = 65_536  # On one channel.
_STREAM_ARGUMENTS: Final = ("x-stream-offset", "x-stream-filter", "x-stream-match-unfiltered")


class Consumers(Deliveries):
    __slots__ = (
        *("_getter", "_last_barrier", "_set_reply_address"),
        *("by_tag", "postponed", "prefetch", "uncommitted"),
    )

    def __init__(
        self,
        caller: Caller,
        channel: int,
        on_error: Callable[[AmqpError], None],
        set_reply_address: Callable[[bytes | None], None],
    ) -> None:
        super().__init__(caller, channel, on_error)
        self.by_tag: dict[bytes, Consumer] = {}
        self.uncommitted: list[Settled] | None = None  # In a transaction.
        self.postponed: dict[int, Subscription] = {}  # Whose settles wait, by the first tag of each.
        self._set_reply_address = set_reply_address
        self._getter: Getter | None = None
        self._last_barrier: Future[bool] | None = None
        settings = caller.context.settings
        is_global, count = settings.default_consumer_prefetch
        self.prefetch: int = count  # For consumers to come.
        if is_global and settings.permits("global_qos"):
            self._share(count)

    def go_on_from(
        self, prefetch: int, shared: int, counters: DeliveryCounters, by_queue: dict[int, DeliveryCounters]
    ) -> None:
        """Where a channel in another worker stopped, which held nothing."""
        self.prefetch, self.counters, self.by_queue = prefetch, counters, by_queue
        self._share(shared)

    async def wait(self, future: Future[T]) -> T:
        result = await future
        if self.released:
            raise Released
        return result

    def subscriptions(self) -> list[Subscription]:
        """Those that are active, and those that still hold something."""
        out = [*self.ledger, *(held for held, _ in self.uncommitted or ())]
        found = [*(held.subscription for held in out), *self.by_tag.values(), self._getter]
        return list(dict.fromkeys(filter(None, found)))

    def is_active(self, subscription: Subscription) -> bool:
        """It may be given more."""
        return subscription in (self._getter, self.by_tag.get(subscription.options.tag))

    # Settling

    def settle(self, first: int, last: int, outcome: int, with_earlier: bool = False) -> None:
        """The tags from `first` to `last`, or `with_earlier` all up to it. Then 0 stands for the newest."""
        taken = self.ledger.take_through(last)[::-1] if with_earlier else None
        barrier = self.caller.parking.barrier
        earlier = barrier.earlier() if barrier.waiting and outcome != REQUEUE else None
        while taken or (taken is None and first <= last):
            held = taken.pop() if taken else self.ledger.take(first, last + 1)
            first = held.end
            if self.uncommitted is not None:
                self.uncommitted.append((held, outcome))
            elif earlier:
                self._postpone(held, outcome, earlier)
            else:
                held.subscription.settle(held, outcome)

    def _postpone(self, held: Held[Subscription], outcome: int, earlier: Future[bool]) -> None:
        """The consumer has room again at once. If the earlier publishes are not taken, these are requeued."""

        def note(count: int) -> None:
            self.caller.parking.postpone(count)
            held.subscription.note_postponed(count)

        def settle() -> None:
            del self.postponed[held.first]
            note(held.first - held.end)
            held.subscription.settle(held, outcome if earlier.result() else REQUEUE)

        note(held.end - held.first)
        self.postponed[held.first], self._last_barrier = held.subscription, earlier
        earlier.then(settle)

    async def postponed_settles(self) -> None:
        """Returns once they have taken effect."""
        if self._last_barrier:
            await self._last_barrier

    def requeue_all(self) -> None:
        for held in self.ledger.take_through(0):
            held.subscription.settle(held, REQUEUE)

    def begin_transaction(self) -> list[Settled]:
        """Returns what the last one settled."""
        settled, self.uncommitted = self.uncommitted, []
        return settled or []

    def roll_back(self) -> None:
        for held, _ in self.begin_transaction():
            self.ledger.put_back(held)

    # Consuming

    def _timeout_s(self, queue: Queue, arguments: tables.Table) -> float:
        vhost, timeout_ms = self.caller.vhost, self.caller.context.settings.consumer_timeout
        if queue.arguments or vhost.policies:
            timeout_ms = queue_settings.effective_settings(vhost, queue).consumer_timeout or timeout_ms
        if (asked_ms := _integer_argument(arguments, "x-consumer-timeout", queue)) < 0:
            raise PreconditionFailed(f"invalid arg 'x-consumer-timeout' for {queue}: it is negative")
        timeout_ms = asked_ms or timeout_ms
        return timeout_ms / 1000 if timeout_ms else 0

    async def subscribe(self, name: str, options: ConsumeOptions, outlet: Outlet) -> None:
        """Nothing is delivered before its caller has gone on."""
        if options.tag in self.by_tag:
            raise NotAllowed(f"attempt to reuse consumer tag '{tables.to_text(options.tag)}'")
        limit = min(self.caller.context.settings.consumer_max_per_channel or CONSUMERS_MAX, CONSUMERS_MAX)
        if len(self.by_tag) >= limit:
            raise NotAllowed(f"reached maximum ({limit}) of consumers per channel")
        queue = self._reply_queue(options) if name == REPLY_TO else self.caller.readable_queue(name)
        arguments = tables.decode(options.arguments)
        if argument := next(filter(arguments.__contains__, _STREAM_ARGUMENTS), None):
            raise PreconditionFailed(
                f"invalid arg '{argument}' for {queue} of queue type rabbit_{queue.type}_queue"
            )
        priority, timeout_s = (
            _integer_argument(arguments, "x-priority", queue),
            self._timeout_s(queue, arguments),
        )
        if name == REPLY_TO:
            self.caller.context.host.add(queue, QueueSettings())
            self._set_reply_address(queue.name.encode())
        consumer = self.by_tag[options.tag] = Consumer(self, queue, options, timeout_s, outlet, self._end)
        consumer.set_prefetch(self.prefetch)
        request = links.Subscribe(
            queue.id,
            consumer.id,
            options.no_ack,
            0 if options.no_ack else self.prefetch,
            bool(self.shared_prefetch),
            options.exclusive,
            priority,
            options.cancels_on_failover,
        )
        await self.caller.ask(queue, request, consumer)

    def _reply_queue(self, options: ConsumeOptions) -> Queue:
        if not options.no_ack:
            raise PreconditionFailed("reply consumer cannot acknowledge")
        if any(one.queue.id & REPLY_ID_BIT for one in self.by_tag.values()):
            raise PreconditionFailed("reply consumer already set")
        context = self.caller.context
        owner = context.routes.cluster.reply_owner if context.routes.cluster else context.worker
        return reply_queue(self.caller.vhost.record, owner, new_id())

    async def get(self, name: str, *, no_ack: bool) -> Got | None:
        if caught_up := self.caller.flow.caught_up:
            await self.wait(caught_up)  # One read of the socket can bring thousands of gets.
        queue = self.caller.readable_queue(name)
        getter = self._getter = Getter(self, queue, no_ack, self._timeout_s(queue, {}))
        counts = await self.caller.ask(queue, links.Get(queue.id, getter.id, no_ack), getter)
        if self.released:
            raise Released
        self._getter = None
        return getter.finish(counts.messages)

    # Cancelling

    async def cancel(self, tag: bytes) -> None:
        if consumer := self.by_tag.get(tag):
            try:
                await consumer.link.request(links.Cancel(consumer.id))
            finally:
                self._remove(consumer)

    def recheck_permissions(self) -> None:
        for consumer in list(self.by_tag.values()):
            try:
                if not consumer.queue.id & REPLY_ID_BIT:
                    needs.to_read(self.caller.principal, self.caller.vhost, consumer.queue.name)
            except AccessRefused:
                consumer.link.request(links.Cancel(consumer.id)).then(functools.partial(self._end, consumer))

    def _end(self, consumer: Consumer) -> None:
        if self._remove(consumer):
            consumer.outlet.cancelled()

    def _remove(self, consumer: Consumer) -> bool:
        if self.by_tag.get(consumer.options.tag) is not consumer:
            return False
        del self.by_tag[consumer.options.tag]
        if self.shared:
            self.shared.forget(consumer.id)
        if consumer.queue.id & REPLY_ID_BIT:
            self.caller.context.host.remove(consumer.queue.id)
            self._set_reply_address(None)
        return True

    def release(self) -> list[Future[Counts]]:
        """Cancels every consumer, and requeues all that the channel holds."""
        self.released = True
        self._stop_timer()
        self._share(0)
        if self.uncommitted:
            self.roll_back()
        consumers = list(self.by_tag.values())
        ids: defaultdict[QueueLink, list[int]] = defaultdict(list)
        for subscription in self.subscriptions():
            ids[subscription.link].append(subscription.id)
        self.ledger.take_through(0)
        released = [link.request(links.Release(consumer_ids)) for link, consumer_ids in ids.items()]
        for consumer in consumers:
            self._remove(consumer)
        return released

    # Prefetch

    @property
    def shared_prefetch(self) -> int:
        return self.shared.count if self.shared else 0

    async def set_prefetch(self, count: int, *, is_shared: bool, for_running: bool = False) -> None:
        """A count for each consumer holds for those to come, and `for_running` ones too."""
        requests = list[tuple[QueueLink, links.QueueRequest]]()
        is_shared = is_shared and self.caller.context.settings.permits("global_qos")
        shared = count if is_shared else 0  # As in RabbitMQ, a count for each consumer ends the sharing.
        if bool(shared) != bool(self.shared_prefetch):
            requests = [(one.link, links.SharePrefetch(one.id, bool(shared))) for one in self.by_tag.values()]
        self._share(shared)
        if not is_shared:
            self.prefetch = count
            requests += [(one.link, one.set_prefetch(count)) for one in self.by_tag.values() if for_running]
        for applied in [link.request(request) for link, request in requests]:
            await applied

    def _share(self, count: int) -> None:
        if count and not self.shared:
            out = [*self.ledger, *(held for held, _ in self.uncommitted or ())]
            held_count = sum(held.end - held.first for held in out if held.subscription.options.tag)
            self.shared = SharedPrefetch(self.caller.context.scheduler, held_count)
        if self.shared:
            self.shared.set_count(count)


def _integer_argument(arguments: tables.Table, name: str, queue: Queue) -> int:
    field = arguments.get(name)
    if field and field.type not in tables.INTEGER_TYPES:
        raise PreconditionFailed(
            f"invalid arg '{name}' for {queue}: expected an integer, got {field.plain!r}"
        )
    return int(field.value) if field else 0
