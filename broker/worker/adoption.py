"""When a running node founds a cluster, its consumers change from plain links to those that fail over.

Nothing changes at a queue. It describes each consumer, and a FailoverLink goes on from that description.
"""

from collections.abc import Callable, Iterable
from typing import Final

import msgspec

from broker.amqp.errors import AmqpError
from broker.bounds import BOUNDS
from broker.front.client import Client
from broker.front.consuming import Consumers
from broker.front.context import FrontContext
from broker.front.subscription import Consumer, Getter, Subscription
from broker.native.batch import Batch
from broker.queues import links
from broker.queues.host import QueueHost
from broker.queues.links import ConsumerSink, Counts, Notice, QueueGone, QueueLink, QueueRequest, Receipt
from broker.queues.remote import RemoteLink
from broker.replication.failover import FailoverLink
from broker.routing.replies import REPLY_ID_BIT
from broker.scheduling import Future, all_done, slices, spawn

RETRY_S: Final = 0.01


async def adopt_clients(context: FrontContext, clients: Callable[[], Iterable[Client]]) -> None:
    """Routes have entered the cluster, so whatever begins from now on needs nothing of this."""
    while plain := _on_plain_links(clients()):
        for piece in slices(plain, BOUNDS.slice_count):
            await all_done(spawn(_adopt(context, *one)) for one in piece)
            await context.scheduler.next_turn()
        await context.scheduler.sleep(RETRY_S)
    # A queue that had moved would take a late publish from a plain link for one to a deleted queue.
    await all_done(context.routes.reach(None))


def _on_plain_links(clients: Iterable[Client]) -> list[tuple[Consumers, Subscription]]:
    return [
        (channel.consumers, subscription)
        for client in clients
        for channel in client.channels.values()
        if not channel.released
        for subscription in {*channel.consumers.subscriptions(), *channel.consumers.postponed.values()}
        if not (isinstance(subscription.link, FailoverLink) or subscription.queue.id & REPLY_ID_BIT)
    ]


async def _adopt(context: FrontContext, consumers: Consumers, subscription: Subscription) -> None:
    plain, waiting, found = subscription.link, _WaitingLink(), _Description()
    assert isinstance(plain, QueueHost | RemoteLink)
    subscription.relink(waiting)  # Or it might settle something that the description then lists.
    await plain.request(links.Describe(next(context.ids), subscription.id), found)
    link = context.routes.link_to(subscription.queue)
    assert isinstance(link, FailoverLink)
    if found.consumer:
        request = msgspec.structs.replace(
            found.consumer.consumer, cancel_on_failover=subscription.options.cancels_on_failover
        )
        consumer = msgspec.structs.replace(found.consumer, consumer=request)
        assert isinstance(subscription, Consumer | Getter)
        plain.redirect(subscription.id, link.adopt(consumer, subscription, plain))
    # If it is active and not found, its queue has yet to answer it, or is about to cancel it.
    subscription.relink(plain if consumers.is_active(subscription) and not found.consumer else link)
    waiting.pass_on(link if found.consumer else plain)


class _Description:
    """The sink of a Describe."""

    consumer: links.Reclaim | None = None

    def deliver(self, messages: Batch, count: int, size: int) -> None:
        self.consumer = msgspec.msgpack.decode(messages.body(), type=links.Reclaim)
        messages.drop()

    def notify(self, notice: Notice) -> None:
        pass


class _WaitingLink:
    """Keeps calls, in order, for the link that follows it."""

    def __init__(self) -> None:
        self._next: Future[QueueLink] = Future()

    def pass_on(self, link: QueueLink) -> None:
        self._next.resolve(link)

    def _later(self, call: Callable[[QueueLink], object]) -> None:
        self._next.then(lambda: call(self._next.result()))

    def enqueue(self, queue_id: int, messages: Batch, receipt: Receipt | None) -> None:
        taken = messages.take()
        self._later(lambda link: link.enqueue(queue_id, taken, receipt))

    def request(self, request: QueueRequest, sink: ConsumerSink | None = None) -> Future[Counts]:
        async def ask() -> Counts:
            return await (await self._next).request(request, sink)

        return spawn(ask(), (AmqpError, QueueGone))

    def settle(self, consumer_id: int, first: int, end: int, outcome: int) -> None:
        self._later(lambda link: link.settle(consumer_id, first, end, outcome))

    def credit(self, consumer_id: int, size: int) -> None:
        self._later(lambda link: link.credit(consumer_id, size))

    def grant(self, consumer_id: int, count: int) -> None:
        self._later(lambda link: link.grant(consumer_id, count))
