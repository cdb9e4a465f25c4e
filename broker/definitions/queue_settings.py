"""The one place where a queue's arguments and policies become its effective settings."""

import functools
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import msgspec

from broker.amqp import tables
from broker.amqp.errors import PreconditionFailed
from broker.definitions.catalog import VhostCatalog
from broker.definitions.records import CLASSIC, DELAY, QUORUM, Queue

TTL_MS_MAX: Final = 315_360_000_000  # Ten years, as in RabbitMQ.
QUORUM_DELIVERY_LIMIT: Final = 20
QUEUE_TYPES: Final = (CLASSIC, QUORUM)

# Says what is wrong with a value, if anything is.
Check = Callable[[Any], str | None]


def _integer(lowest: int, highest: int = 2**63 - 1) -> Check:
    def check(value: Any) -> str | None:
        if type(value) is not int:
            return f"expected an integer, got {value!r}"
        return None if lowest <= value <= highest else f"{value} is not between {lowest} and {highest}"

    return check


def _one_of(*words: str) -> Check:
    return lambda value: None if value in words else f"expected one of {', '.join(words)}, got {value!r}"


def _short_text(value: Any) -> str | None:
    if not isinstance(value, str):
        return f"expected a string, got {value!r}"
    return None if len(tables.to_bytes(value)) <= 255 else "it is longer than 255 bytes"


def _boolean(value: Any) -> str | None:
    return None if isinstance(value, bool) else f"expected a boolean, got {value!r}"


class Option(NamedTuple):
    check: Check
    queue_types: tuple[str, ...] = QUEUE_TYPES
    by_policy: bool = True
    lowest_wins: bool = False  # Otherwise an argument beats a policy.
    must_match: bool = True  # When the queue is declared again.


# By policy key. The argument is the same with "x-" in front.
OPTIONS: Final = {
    "message-ttl": Option(_integer(0, TTL_MS_MAX), lowest_wins=True),
    "expires": Option(_integer(1, TTL_MS_MAX), lowest_wins=True),
    "max-length": Option(_integer(0), lowest_wins=True),
    "max-length-bytes": Option(_integer(0), lowest_wins=True),
    "delivery-limit": Option(_integer(-(2**63)), (QUORUM,), lowest_wins=True),
    "overflow": Option(_one_of("drop-head", "reject-publish", "reject-publish-dlx")),
    "dead-letter-exchange": Option(_short_text),
    "dead-letter-routing-key": Option(_short_text),
    "dead-letter-strategy": Option(_one_of("at-most-once", "at-least-once"), (QUORUM,)),
    "consumer-timeout": Option(_integer(0), must_match=False),
    "queue-mode": Option(_one_of("default", "lazy"), (CLASSIC,)),
    "message-deduplication": Option(_boolean, must_match=False),
    "max-priority": Option(_integer(0, 255), (CLASSIC,), by_policy=False),
    "single-active-consumer": Option(_boolean, by_policy=False),
    # Checked and kept, with no effect on one node.
    "queue-version": Option(_integer(1, 2), (CLASSIC,)),
    "queue-leader-locator": Option(_one_of("client-local", "balanced", "random", "least-leaders")),
    "quorum-initial-group-size": Option(_integer(1), (QUORUM,), by_policy=False),
    "max-in-memory-length": Option(_integer(0)),
    "max-in-memory-bytes": Option(_integer(0)),
}
# Whoever gives one of these counts on a stream's retention.
_STREAM_ARGUMENTS: Final = ("x-max-age", "x-stream-max-segment-size-bytes", "x-initial-cluster-size")


class QueueSettings(msgspec.Struct, frozen=True):
    message_ttl: int | None = None
    expires: int | None = None
    max_length: int | None = None
    max_length_bytes: int | None = None
    delivery_limit: int | None = None
    overflow: str = "drop-head"
    dead_letter_exchange: str | None = None
    dead_letter_routing_key: str | None = None
    dead_letter_strategy: str = "at-most-once"
    consumer_timeout: int | None = None
    queue_mode: str = "default"
    message_deduplication: bool = False
    max_priority: int = 0
    single_active_consumer: bool = False


class Effective(NamedTuple):
    value: Any
    source: str  # argument, policy, operator policy or default


def check_arguments(queue: Queue) -> None:
    arguments = tables.decode(queue.arguments)
    if name := next(filter(arguments.__contains__, _STREAM_ARGUMENTS), None):
        raise PreconditionFailed(f"invalid arg '{name}' for {queue}: only a stream takes it")
    for key, option in OPTIONS.items():
        if not (field := arguments.get("x-" + key)):
            continue
        problem = option.check(field.plain)
        if queue.type not in option.queue_types:
            problem = f"a {queue.type} queue does not take it"
        elif key == "dead-letter-routing-key" and "x-dead-letter-exchange" not in arguments:
            problem = "routing_key_but_no_dlx_defined"
        if problem:
            raise PreconditionFailed(f"invalid arg 'x-{key}' for {queue}: {problem}")


def explain(vhost: VhostCatalog, queue: Queue) -> dict[str, Effective]:
    """Each setting that is in force, by policy key, with where it comes from."""
    found: dict[str, Effective] = {}
    arguments = {name[2:]: f.value for name, f in tables.decode(queue.arguments).items() if name[:2] == "x-"}
    policy, operator_policy = (vhost.policy_for(queue, operator=operator) for operator in (False, True))
    for source, values in (
        ("policy", policy.definition if policy else {}),
        ("operator policy", operator_policy.definition if operator_policy else {}),
        ("argument", arguments),
    ):
        for key, value in values.items():
            option = OPTIONS.get(key)
            if not option or queue.type not in option.queue_types or option.check(value):
                continue
            if source != "argument" and not option.by_policy:
                continue
            # A negative delivery limit means none, so it is the highest.
            if key not in found or not option.lowest_wins or value % 2**64 <= found[key].value % 2**64:
                found[key] = Effective(value, source)
    if queue.type == QUORUM:
        found.setdefault("delivery-limit", Effective(QUORUM_DELIVERY_LIMIT, "default"))
    return found


def effective_settings(vhost: VhostCatalog, queue: Queue) -> QueueSettings:
    found = {} if queue.type == DELAY else explain(vhost, queue)
    return _shared_settings(tuple((key.replace("-", "_"), one.value) for key, one in found.items()))


@functools.lru_cache(maxsize=256)
def _shared_settings(values: tuple[tuple[str, Any], ...]) -> QueueSettings:
    fields = {name: value for name, value in values if name in QueueSettings.__struct_fields__}
    if fields.get("delivery_limit", 0) < 0:
        del fields["delivery_limit"]
    return QueueSettings(**fields)
