"""Commits what a channel has published and settled."""

from broker.amqp.errors import PreconditionFailed
from broker.definitions.records import Queue
from broker.front.confirms import Run
from broker.front.consuming import Consumers, Settled
from broker.front.publishing import Publisher
from broker.native.client import REQUEUE
from broker.queues import links
from broker.queues.links import MovingLink, QueueGone
from broker.scheduling import Future, resolved


async def commit(publisher: Publisher, consumers: Consumers) -> None:
    caller, settled = consumers.caller, consumers.uncommitted or []
    earlier = caller.parking.barrier.earlier() if settled else None
    if earlier and not await consumers.wait(earlier):
        raise PreconditionFailed("a publish on another channel, from before this commit, was refused")
    begun: dict[MovingLink, int] = {}
    for link, (queue, deliveries) in _deliveries_that_can_move(settled).items():
        if (token := await link.begin_commit(deliveries)) is None:
            raise PreconditionFailed(
                f"{queue} changed its leader and takes its deliveries back, so nothing was committed"
            )
        begun[link] = token
        await consumers.wait(resolved(None))  # It may have closed meanwhile.
    # Publishes first: a crash between the two then repeats a message and does not lose one.
    await _publish(publisher, consumers)
    await _settle(consumers)
    if not all(link.end_commit(token) for link, token in begun.items()):
        raise PreconditionFailed("partial tx completion")


def _deliveries_that_can_move(
    settled: list[Settled],
) -> dict[MovingLink, tuple[Queue, list[tuple[int, int]]]]:
    """A requeue is left out: a queue that takes a message back does the same."""
    found: dict[MovingLink, tuple[Queue, list[tuple[int, int]]]] = {}
    for held, outcome in settled:
        subscription = held.subscription
        if outcome != REQUEUE and isinstance(link := subscription.link, MovingLink):
            _, deliveries = found.setdefault(link, (subscription.queue, []))
            deliveries.append((subscription.id, held.first + held.offset))
    return found


async def _publish(publisher: Publisher, consumers: Consumers) -> None:
    assert publisher.uncommitted
    published = publisher.uncommitted.by_queue_id.values()
    routes = consumers.caller.context.routes
    finished: Future[Run] = Future()
    run = Run(0, 0, 0, len(published) + 1, finished.resolve)
    for target, messages in published:
        if target.link:
            # The node may have founded a cluster since, and the target's link would not follow the queue.
            queue = routes.catalog.queues_by_id.get(target.queue_id)
            (routes.link_to(queue) if queue else target.link).enqueue(target.queue_id, messages, run)
        else:
            publisher.return_or_drop(messages)
            run.part_done(True)
    run.part_done(True)
    await consumers.wait(finished)
    if not run.safe or run.refused_tags:
        raise PreconditionFailed("partial tx completion")
    publisher.begin_transaction()


async def _settle(consumers: Consumers) -> None:
    settled = consumers.begin_transaction()
    for held, outcome in settled:
        held.subscription.settle(held, outcome)
    queues = {held.subscription.queue.id: held.subscription.link for held, _ in settled}
    for synced in [link.request(links.Sync(queue_id)) for queue_id, link in queues.items()]:
        try:
            await consumers.wait(synced)
        except QueueGone:
            continue
