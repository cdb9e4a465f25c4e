"""Publish, get, browse, replay and route."""

import base64
import codecs
from typing import Annotated, Final, Literal

import msgspec
from starlette.responses import Response

from broker.amqp.errors import AccessRefused, PreconditionFailed
from broker.amqp.properties import NAMES, Properties
from broker.calls import message_calls as calls
from broker.definitions import plain
from broker.management.answering import Refusal, as_json
from broker.management.api.call import Call, Row, converted
from broker.management.api.declaring import Table, exchange_named, require_existing
from broker.management.api.routes import endpoint
from broker.native.client import ACK, DISCARD, REQUEUE

GOT_COUNT_MAX: Final = 50_000  # A get that asks for more ends here.
BROWSED_COUNT_MAX: Final = 500
EVERYTHING: Final = 2**63 - 1
Count = Annotated[int, msgspec.Meta(ge=0, le=EVERYTHING)]
Encoding = Literal["auto", "base64"]
_NUMBERS: Final = ("delivery_mode", "priority", "timestamp")
_OUTCOMES: Final = {
    "ack_requeue_true": REQUEUE,
    "reject_requeue_true": REQUEUE,
    "ack_requeue_false": ACK,
    "reject_requeue_false": DISCARD,
}


class _Publish(msgspec.Struct):
    routing_key: str
    payload: str
    payload_encoding: Literal["string", "base64"] = "string"
    properties: Table = ()


class _Route(msgspec.Struct):
    routing_key: str = ""
    headers: Table = ()


class _Get(msgspec.Struct):
    count: Count
    ackmode: str | None = None
    requeue: bool | None = None  # What came before ackmode.
    encoding: Encoding = "auto"
    truncate: Count = EVERYTHING


class _Browse(msgspec.Struct):
    offset: Count = 0
    count: Annotated[int, msgspec.Meta(ge=0, le=BROWSED_COUNT_MAX)] = 20
    encoding: Encoding = "auto"
    truncate: Count = 50_000


class _Replay(msgspec.Struct, forbid_unknown_fields=True):  # A misspelt count must not mean all.
    count: Count = EVERYTHING


def _routing_key(text: str) -> bytes:
    if len(key := text.encode()) > 255:
        raise Refusal(400, "the routing key is longer than 255 bytes")
    return key


def _encoded_properties(given: Row) -> bytes:
    """Names that are not properties are passed over, as in RabbitMQ."""
    encoded = Properties()
    for name in NAMES:
        if (value := given.get(name)) is None:
            continue
        try:
            if name == "headers":
                encoded.values[name] = plain.encoded_table(converted(value or {}, Row))
            elif name in _NUMBERS:
                encoded.values[name] = converted(value, int)
            else:
                encoded.values[name] = (str(value) if type(value) is int else converted(value, str)).encode()
            encoded.encode()
        except (Refusal, ValueError, OverflowError) as error:
            raise Refusal(400, f"invalid property {name}: {error}") from None
    return encoded.encode()


def _shown_properties(encoded: bytes) -> Row:
    return {
        name: plain.table(value) if name == "headers" else value if name in _NUMBERS else plain.text(value)
        for name, value in Properties(encoded).values.items()
    }


def _payload(message: calls.ShownMessage, encoding: Encoding) -> tuple[str, str]:
    if encoding == "auto":
        try:
            # Truncating may have cut a character in two.
            is_whole = len(message.body) == message.body_size
            return codecs.getincrementaldecoder("utf-8")().decode(message.body, final=is_whole), "string"
        except UnicodeError:
            pass
    return base64.b64encode(message.body).decode(), "base64"


def _message_row(message: calls.ShownMessage, encoding: Encoding) -> Row:
    payload, payload_encoding = _payload(message, encoding)
    return {
        "exchange": plain.text(message.exchange),
        "routing_key": plain.text(message.key),
        "redelivered": message.redelivered,
        "properties": _shown_properties(message.properties),
        "payload": payload,
        "payload_encoding": payload_encoding,
        "payload_bytes": message.body_size,
    }


@endpoint("POST", "exchanges/{vhost}/{exchange}/publish")
async def publish(call: Call, vhost: str, exchange: str) -> Row:
    await require_existing(call, vhost, "exchange", exchange := exchange_named(exchange))
    given = await call.body(_Publish)
    body = given.payload.encode()
    if given.payload_encoding == "base64":
        try:
            body = base64.b64decode(b"".join(body.split()), validate=True)
        except ValueError as error:
            raise Refusal(400, f"the payload is not base64: {error}") from None
    key, properties = _routing_key(given.routing_key), _encoded_properties(dict(given.properties))
    message = calls.Publish(vhost, call.user.name, exchange, key, properties, body)
    try:
        return {"routed": await call.perform("publish_message", call=message)}
    except (AccessRefused, PreconditionFailed) as error:
        if vhost not in call.user.vhosts:
            raise
        # RabbitMQ publishes on a channel, and passes on the words with which that is closed.
        raise Refusal(400, f"{error.reply_code} {error.reply_text}") from None


@endpoint("POST", "exchanges/{vhost}/{exchange}/route")
async def route(call: Call, vhost: str, exchange: str) -> Row:
    given = await call.body(_Route)
    # A delay changes when a message arrives, and not where.
    headers = {key: value for key, value in dict(given.headers).items() if key != "x-delay"}
    properties = _encoded_properties({"headers": headers})
    question = calls.TryRoute(vhost, exchange_named(exchange), _routing_key(given.routing_key), properties)
    queues = await call.perform("try_route", call=question)
    return {"routed": bool(queues), "queues": queues}


@endpoint("POST", "queues/{vhost}/{name}/get")
async def get(call: Call, vhost: str, name: str) -> Response:
    await require_existing(call, vhost, "queue", name)
    given = await call.body(_Get)
    mode = given.ackmode or f"ack_requeue_{str(given.requeue).lower()}"
    if mode not in _OUTCOMES:
        raise Refusal(400, f"ackmode must be one of {', '.join(_OUTCOMES)}")
    count = min(given.count, GOT_COUNT_MAX)
    question = calls.GetMessages(vhost, call.user.name, name, count, given.truncate, _OUTCOMES[mode])
    try:
        shown = msgspec.convert(await call.perform("get_messages", call=question), calls.Shown)
    except AccessRefused as error:
        if vhost not in call.user.vhosts:
            raise
        raise Refusal(401, error.reply_text) from None
    behind = range(shown.ready + len(shown.messages) - 1, shown.ready - 1, -1)
    pairs = zip(shown.messages, behind, strict=True)
    return as_json([_message_row(one, given.encoding) | {"message_count": left} for one, left in pairs])


@endpoint("GET", "queues/{vhost}/{name}/messages")
async def browse(call: Call, vhost: str, name: str) -> Row:
    given = call.query(_Browse)
    question = calls.Browse(vhost, call.user.name, name, given.offset, given.count, given.truncate)
    shown = msgspec.convert(await call.perform("browse_messages", call=question), calls.Shown)
    items = [
        {"position": position, "enqueued_at": one.enqueued_ms, **_message_row(one, given.encoding)}
        for position, one in enumerate(shown.messages, given.offset)
    ]
    return {"message_count": shown.ready, "offset": given.offset, "items": items}


@endpoint("POST", "queues/{vhost}/{name}/replay")
async def replay(call: Call, vhost: str, name: str) -> Row:
    order = calls.ReplayDeadLetters(vhost, call.user.name, name, (await call.body(_Replay)).count)
    done = msgspec.convert(await call.perform("replay_dead_letters", call=order), calls.Replayed)
    return {
        "replayed": sum(done.destinations.values()),
        "skipped": sum(done.skipped.values()),
        "destinations": [{"queue": queue, "count": count} for queue, count in done.destinations.items()],
        "reasons": [{"reason": reason, "count": count} for reason, count in done.skipped.items()],
    }
