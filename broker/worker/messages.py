"""A worker's side of publish, get, browse, replay and route, for users of the HTTP API."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Final

from broker.amqp import tables
from broker.amqp.errors import (
    AccessRefused,
    AmqpError,
    PreconditionFailed,
    ResourceError,
    ResourceLocked,
    missing,
)
from broker.calls import message_calls as calls
from broker.definitions import access
from broker.definitions.records import DELAY
from broker.front import interceptors, tracing
from broker.front.context import FrontContext
from broker.front.presenting import visible_properties
from broker.front.publishing import check_properties, checked_exchange
from broker.front.routes import routing_keys
from broker.ipc.control import ControlChannel
from broker.native.batch import MANDATORY, REDELIVERED, Batch
from broker.queues import links
from broker.queues.browsing import browse
from broker.queues.queue import MessageQueue
from broker.queues.replay import Collector, Replay
from broker.queues.shipment import Answer
from broker.scheduling import Future, spawn

SHOWN_SIZE_MAX: Final = 32 << 20  # An answer ends with the message that passes this.
GOT_IN_A_TURN: Final = 100


def serve_message_calls(control: ControlChannel, front: FrontContext) -> None:
    def start(handler: Callable[..., Coroutine[Future[Any], None, Any]], call: object) -> Future[Any]:
        return spawn(handler(front, call), AmqpError)

    control.serve(calls.TryRoute, functools.partial(_try_route, front))
    control.serve(calls.Publish, functools.partial(start, _publish))
    control.serve(calls.GetMessages, functools.partial(start, _get))
    control.serve(calls.Browse, functools.partial(start, _browse))
    control.serve(calls.ReplayDeadLetters, functools.partial(start, _replay))


def _one_message(exchange: str, key: bytes, properties: bytes, body: bytes) -> Batch:
    messages = Batch()
    try:
        messages.add(tables.to_bytes(exchange), key, properties, body, MANDATORY)  # Its sender is told.
    except ValueError as error:
        raise PreconditionFailed(str(error)) from error
    return messages


def _try_route(front: FrontContext, call: calls.TryRoute) -> list[str]:
    vhost = front.routes.catalog.vhost(call.vhost)
    vhost.exchange(call.exchange)
    envelope = _one_message(call.exchange, call.key, call.properties, b"").envelope()
    route = front.routes.route(vhost, call.exchange, envelope, routing_keys(envelope))
    return sorted(queue.name for queue in route.queues if queue.type != DELAY)


async def _publish(front: FrontContext, call: calls.Publish) -> bool:
    routes, counters = front.routes, front.past_publishes
    vhost = routes.catalog.vhost(call.vhost)
    vhost.exchange(call.exchange)
    if len(call.body) > (size_max := front.settings.max_message_size):
        raise PreconditionFailed(
            f"message size {len(call.body)} is larger than configured max size {size_max}"
        )
    messages = _one_message(call.exchange, call.key, call.properties, call.body)
    if interceptors.are_configured(front.settings):
        interceptors.intercept(front, messages, 1)
    exchange, keys = checked_exchange(vhost, call.user, messages.envelope())
    envelope = check_properties(messages, front, call.user, exchange)
    if front.alarms:
        raise ResourceError(f"publishers are blocked: the node is low on {' and '.join(front.alarms)}")
    queues = routes.route(vhost, call.exchange, envelope, keys).queues
    if vhost.record.tracing:
        tracing.trace_publish(tracing.Client(front, vhost, call.user), messages, keys, queues)
    counters.published += 1
    counters.size += messages.size
    routes.place(routes.scope(vhost.name, call.user), messages, 0, exchange, queues, False)
    answers = []
    for target in [routes.targets[number] for number in routes.cache.take_touched()]:
        if target.link:
            answers.append(Answer())
            target.link.enqueue(target.queue_id, target.outbox, answers[-1])
        else:
            counters.returned += 1
            target.outbox.drop()
    for answer in answers:
        safe, refused = await answer
        if not safe:
            raise ResourceError("a queue could not take the message safely")
        if refused:
            raise PreconditionFailed("Unable to publish message. Check queue limits.")
    return bool(queues)


def _readable_queue(front: FrontContext, vhost_name: str, user: str | None, name: str) -> MessageQueue:
    vhost = front.routes.catalog.vhost(vhost_name)
    if user is not None:
        access.require(vhost, user, "read", "queue", name)
    record = vhost.queue(name)
    if user is not None and record.exclusive_to:
        raise ResourceLocked(f"cannot obtain exclusive access to locked {record}")
    if not (queue := front.host.queues.get(record.id)):
        raise missing("queue", name, vhost_name)
    return queue


class _Showcase:
    def __init__(self, truncate: int) -> None:
        self.messages: list[calls.ShownMessage] = []
        self._truncate, self._size = truncate, 0

    def add(self, messages: Batch) -> bool:
        """Shows the first. Returns whether there is room for more."""
        entry, envelope = messages.entry(), messages.envelope()
        exchange, key, properties = envelope.exchange, envelope.key, visible_properties(envelope)
        body, redelivered = messages.body(0, self._truncate), bool(entry.flags & REDELIVERED)
        self.messages.append(
            calls.ShownMessage(
                exchange, key, properties, body, entry.body_size, redelivered, entry.enqueued_ms
            )
        )
        self._size += entry.size - entry.body_size + len(body)
        return self._size < SHOWN_SIZE_MAX


async def _get(front: FrontContext, call: calls.GetMessages) -> calls.Shown:
    queue = _readable_queue(front, call.vhost, call.user, call.queue)
    showcase, sink, has_room = _Showcase(call.truncate), Collector(), True
    client = tracing.Client(front, front.routes.catalog.vhost(call.vhost), call.user)
    getters: list[int] = []
    try:
        while has_room and len(getters) < call.count:
            getters.append(next(front.ids))
            await front.host.request(links.Get(queue.record.id, getters[-1], no_ack=False), sink)
            has_room = bool(sink.messages) and showcase.add(sink.messages)
            if client.vhost.record.tracing:
                tracing.trace_deliveries(client, sink.messages, call.queue)
            sink.messages.drop()
            if not len(getters) % GOT_IN_A_TURN:
                await front.scheduler.next_turn()
    except links.QueueGone:
        raise missing("queue", call.queue, call.vhost) from None
    ready = queue.backlog.count
    for getter in getters:
        front.host.settle(getter, 0, 1, call.outcome)
    return calls.Shown(showcase.messages, ready)


async def _browse(front: FrontContext, call: calls.Browse) -> calls.Shown:
    queue, showcase = _readable_queue(front, call.vhost, call.user, call.queue), _Showcase(call.truncate)
    await browse(queue, call.offset, call.count, showcase.add)
    return calls.Shown(showcase.messages, queue.backlog.count)


async def _replay(front: FrontContext, call: calls.ReplayDeadLetters) -> calls.Replayed:
    queue = _readable_queue(front, call.vhost, call.user, call.queue)
    vhost = front.routes.catalog.vhost(call.vhost)
    # Whoever published a message could have written its x-death, so it may name any queue.
    try:
        access.require(vhost, call.user, "write", "exchange", "")
    except AccessRefused as refusal:
        raise AccessRefused(f"a replay publishes straight to queues: {refusal.reason}") from None
    replay = Replay(front.host.context, queue, vhost.queues, next(front.ids))
    try:
        await replay.run(call.count)
    except links.QueueGone:
        raise missing("queue", call.queue, call.vhost) from None
    return calls.Replayed(replay.replayed, replay.skipped)
