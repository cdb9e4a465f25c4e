"""A worker's side of what users of the HTTP API do with messages, queues and exchanges."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any, Final, TypeVar

from broker.access import needs
from broker.access.principal import StoredUser
from broker.amqp import tables
from broker.amqp.errors import AccessRefused, AmqpError, PreconditionFailed, ResourceError, missing
from broker.calls import message_calls as calls
from broker.definitions.records import Queue
from broker.front import publishing
from broker.front.client import Client
from broker.front.confirms import Verdict
from broker.front.context import FrontContext
from broker.front.faults import as_refusal
from broker.front.flow import Flow
from broker.front.parking import Parking
from broker.front.presenting import visible_properties
from broker.front.routes import routing_keys
from broker.ipc.control import ControlChannel
from broker.native.batch import MANDATORY, REDELIVERED, Batch
from broker.queues import links
from broker.queues.queue import MessageQueue
from broker.queues.served import ServedQueue
from broker.queues.tools.browsing import browse
from broker.queues.tools.replay import Replay
from broker.scheduling import Future, spawn

T = TypeVar("T")

SHOWN_SIZE_MAX: Final = 32 << 20  # An answer ends with the message that passes this.
GOT_IN_A_TURN: Final = 100


def serve_message_calls(control: ControlChannel, front: FrontContext) -> None:
    def start(act: Callable[[Client, Any], Awaitable[T]], call: Any) -> Future[T]:
        return spawn(_as_client(front, act, call), AmqpError)

    control.serve(calls.TryRoute, functools.partial(_try_route, front))
    control.serve(calls.Browse, lambda call: spawn(_browse(front, call), AmqpError))
    control.serve(calls.Publish, functools.partial(start, _publish))
    control.serve(calls.GetMessages, functools.partial(start, _get))
    control.serve(calls.ReplayDeadLetters, functools.partial(start, _replay))
    control.serve(calls.Declare, functools.partial(start, _declare))
    control.serve(calls.Bind, functools.partial(start, _bind))


class _Request:
    """Stands in for a connection. It has no socket, and keeps the answer to its one publish."""

    def __init__(self) -> None:
        self.verdict: Future[Verdict] = Future()
        self.is_routed = True

    def confirmed(self, first: int, end: int, verdict: Verdict) -> None:
        self.verdict.resolve(verdict)

    def unroutable(self, messages: Batch) -> None:
        self.is_routed = False
        messages.drop()

    def _ignore(self, *_: object) -> None:
        pass

    pause = watch_drain = tell_blocked = abort = on_timeout = _ignore


def _client(front: FrontContext, vhost: str, user: str) -> Client:
    catalog, flow = front.routes.catalog, Flow(front, _Request())
    who, parking = StoredUser(catalog, user), Parking(front, flow)
    return Client(front, next(front.ids), "HTTP API", who, catalog.vhost(vhost), flow, parking, 2**32)


async def _as_client(front: FrontContext, act: Callable[[Client, Any], Awaitable[T]], call: Any) -> T:
    client = _client(front, call.vhost, call.user)
    try:
        return await act(client, call)
    except Exception as error:
        raise as_refusal(front, error, client) from None
    finally:
        await client.release()


async def _declare(client: Client, call: calls.Declare) -> bool:
    if isinstance(call.wanted, Queue):
        return (await client.ensure_queue(call.wanted))[1]
    return await client.declare_exchange(call.wanted)


async def _bind(client: Client, call: calls.Bind) -> None:
    await (client.bind if call.is_bound else client.unbind)(call.binding)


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
    return sorted(queue.name for queue in route.queues if not queue.kind.is_hidden)


async def _publish(client: Client, call: calls.Publish) -> bool:
    front, request = client.context, _Request()
    client.vhost.exchange(call.exchange)
    if len(call.body) > front.settings.max_message_size:
        raise publishing.too_large(len(call.body), front.settings.max_message_size)
    messages = _one_message(call.exchange, call.key, call.properties, call.body)
    if front.alarms:  # A connection would wait, and a request cannot.
        publishing.checked_exchange(client, messages.envelope())
        raise ResourceError(f"publishers are blocked: the node is low on {' and '.join(front.alarms)}")
    channel = client.open_channel(0, request, request.on_timeout)
    channel.select_confirms()
    channel.publisher.publish(messages, 1, messages.size)
    if (verdict := await request.verdict) is Verdict.IN_DOUBT:
        raise ResourceError("a queue could not take the message safely")
    if verdict is Verdict.REFUSED:
        raise PreconditionFailed("Unable to publish message. Check queue limits.")
    return request.is_routed


def _hosted(front: FrontContext, record: Queue) -> MessageQueue:
    if not isinstance(queue := front.host.hosted.get(record.id), ServedQueue):
        raise missing("queue", record.name, record.vhost)
    return queue.messages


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


async def _get(client: Client, call: calls.GetMessages) -> calls.Shown:
    client.readable_queue(call.queue)  # Even for a count of 0.
    request, showcase, ready = _Request(), _Showcase(call.truncate), 0
    consumers = client.open_channel(0, request, request.on_timeout).consumers
    while len(showcase.messages) < call.count and (got := await consumers.get(call.queue, no_ack=False)):
        ready = got.ready
        if not showcase.add(got.message):
            break
        if not len(showcase.messages) % GOT_IN_A_TURN:
            await client.context.scheduler.next_turn()
    consumers.settle(1, len(showcase.messages), call.outcome)
    return calls.Shown(showcase.messages, ready)


async def _browse(front: FrontContext, call: calls.Browse) -> calls.Shown:
    if call.user is None:
        record = front.routes.catalog.vhost(call.vhost).queue(call.queue)
    else:
        record = _client(front, call.vhost, call.user).readable_queue(call.queue)
    queue, showcase = _hosted(front, record), _Showcase(call.truncate)
    await browse(queue, call.offset, call.count, showcase.add)
    return calls.Shown(showcase.messages, queue.backlog.count)


async def _replay(client: Client, call: calls.ReplayDeadLetters) -> calls.Replayed:
    front = client.context
    queue = _hosted(front, client.readable_queue(call.queue))
    # Whoever published a message could have written its x-death, so it may name any queue.
    try:
        needs.to_publish(client.principal, client.vhost, "")
    except AccessRefused as refusal:
        raise AccessRefused(f"a replay publishes straight to queues: {refusal.reason}") from None
    replay = Replay(front.host.context, queue, client.vhost.queues, next(front.ids))
    try:
        await replay.run(call.count)
    except links.QueueGone:
        raise missing("queue", call.queue, call.vhost) from None
    return calls.Replayed(replay.replayed, replay.skipped)
