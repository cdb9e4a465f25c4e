"""Checks and compares the arguments of a declare, in RabbitMQ's words, which clients look for."""

from collections.abc import Iterable, Iterator
from typing import Any, Final

from broker.amqp import tables
from broker.amqp.errors import PreconditionFailed
from broker.definitions.kinds import QUEUE_TYPES
from broker.definitions.queue_settings import OPTIONS, STREAM_ARGUMENTS, Option
from broker.definitions.records import Exchange, Queue

# By queue type, those that must be the same when a queue is declared again.
MUST_MATCH: Final = {
    kind: tuple(
        "x-" + key for key, one in OPTIONS.items() if kind in one.queue_types and kind in one.must_match
    )
    for kind in QUEUE_TYPES
}
MUST_MATCH_IF_RELAXED: Final = (
    *("x-dead-letter-exchange", "x-dead-letter-routing-key", "x-expires", "x-message-ttl"),
    *("x-max-length", "x-max-length-bytes", "x-single-active-consumer"),
)


def shown(value: Any) -> str:
    if isinstance(value, bytes):
        return tables.to_text(value)
    return "undefined" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def inequivalent(subject: Queue | Exchange, name: str, received: str, current: str) -> PreconditionFailed:
    return PreconditionFailed(
        f"inequivalent arg '{name}' for {subject}: received {received} but current is {current}"
    )


def require_same(existing: Queue | Exchange, wanted: Queue | Exchange, names: Iterable[str]) -> None:
    if existing.arguments == wanted.arguments:
        return
    current, received = tables.decode(existing.arguments), tables.decode(wanted.arguments)
    for name in names:
        old, new = current.get(name), received.get(name)
        if old and new:
            if type(old.value) is type(new.value) and old.plain == new.plain:
                continue
            texts = [f"'{shown(field.plain)}'" for field in (new, old)]
            if texts[0] == texts[1]:
                texts[1] += f" (a {tables.TYPE_NAMES[old.type]}, not a {tables.TYPE_NAMES[new.type]})"
            raise inequivalent(existing, name, *texts)
        if old or new:
            raise inequivalent(existing, name, _typed(new), _typed(old))


def _typed(field: tables.Field | None) -> str:
    return f"the value '{shown(field.plain)}' of type '{tables.TYPE_NAMES[field.type]}'" if field else "none"


def invalid_exchange_name(subject: Queue | Exchange, name: str, field: tables.Field) -> str:
    return f"invalid type '{tables.TYPE_NAMES[field.type]}' for arg '{name}' in {subject}"


def invalid_queue_type(queue: Queue, field: tables.Field) -> str:
    cause = f"\"unsupported queue type '{field.value}'\"" if field.type == "S" else _unacceptable(field)
    return f"invalid arg 'x-queue-type' for {queue}: {cause} (Leveret has {' and '.join(QUEUE_TYPES)} queues)"


def problems(queue: Queue) -> Iterator[tuple[str, bool]]:
    """Each with whether RabbitMQ refuses it too. The rest can be in its exports."""
    arguments, foreign = tables.decode(queue.arguments), list[str]()
    for key, option in OPTIONS.items() if arguments else ():
        if not (field := arguments.get(name := "x-" + key)):
            continue
        if queue.type not in option.queue_types:
            foreign.append(name)
        elif key == "dead-letter-exchange" and field.type != "S":
            yield invalid_exchange_name(queue, name, field), True
        elif problem := option.check(field.plain):
            theirs = _rabbitmqs_cause(option, field, problem)
            yield f"invalid arg '{name}' for {queue}: {theirs or problem}", bool(theirs)
        elif key == "dead-letter-routing-key" and "x-dead-letter-exchange" not in arguments:
            yield f"invalid arg '{name}' for {queue}: routing_key_but_no_dlx_defined", True
    for name in (*foreign, *filter(arguments.__contains__, STREAM_ARGUMENTS)):
        yield f"invalid arg '{name}' for {queue} of queue type rabbit_{queue.type}_queue", True


def _unacceptable(field: tables.Field) -> str:
    return f"{{unacceptable_type,{tables.TYPE_NAMES[field.type]}}}"


def _rabbitmqs_cause(option: Option, field: tables.Field, problem: str) -> str | None:
    if option.takes is int and field.type not in tables.INTEGER_TYPES:
        return f'"expected integer, got {tables.TYPE_NAMES[field.type]}"'
    if option.takes and type(field.value) is not option.takes:
        return _unacceptable(field)
    if option.takes is int and field.value < 0:
        return f"{{value_negative,{field.value}}}"
    if not (template := option.if_zero if field.value == 0 and option.if_zero else option.if_invalid):
        return None
    return f"{template % {'value': field.value}} ({problem})"
