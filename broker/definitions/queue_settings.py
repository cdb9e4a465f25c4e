"""The one place where a queue's arguments and policies become its effective settings."""

import functools
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import msgspec

from broker.amqp import tables
from broker.definitions.catalog import VhostCatalog
from broker.definitions.kinds import CLASSIC, KINDS, QUEUE_TYPES, QUORUM
from broker.definitions.records import Policy, Queue

TTL_MS_MAX: Final = 315_360_000_000  # Ten years, as in RabbitMQ.
_REMEMBERED_SIZE_MAX: Final = 1024  # Of arguments.

# Says what is wrong with a value, if anything is.
Check = Callable[[Any], str | None]


def _integer(lowest: int, highest: int = 2**63 - 1) -> Check:
    def check(value: Any) -> str | None:
        if type(value) is not int:
            return f"expected an integer, got {value!r}"
        return None if lowest <= value <= highest else f"{value} is not between {lowest} and {highest}"

    return check


def one_of(*words: str) -> Check:
    return lambda value: None if value in words else f"expected one of {', '.join(words)}, got {value!r}"


def _short_text(value: Any) -> str | None:
    if not isinstance(value, str):
        return f"expected a string, got {value!r}"
    return None if len(tables.to_bytes(value)) <= 255 else "it is longer than 255 bytes"


def _boolean(value: Any) -> str | None:
    return None if isinstance(value, bool) else f"expected a boolean, got {value!r}"


class Option(NamedTuple):
    check: Check
    queue_types: tuple[str, ...] = QUEUE_TYPES  # Those that take the argument.
    by_policy: bool = True
    lowest_wins: bool = False  # Otherwise an argument beats a policy.
    must_match: tuple[str, ...] = QUEUE_TYPES  # When a queue of such a type is declared again.
    # How RabbitMQ checks the argument, if it does, and what it says of a value of the right type.
    takes: type | None = None
    if_zero: str = ""
    if_invalid: str = ""


def _count(lowest: int = 0, highest: int = 2**63 - 1, **traits: Any) -> Option:
    return Option(_integer(lowest, highest), takes=int, **traits)


def _word(*words: str, **traits: Any) -> Option:
    return Option(one_of(*words), takes=str, **traits)


_ZERO: Final = "{value_zero,0}"
_TOO_LARGE: Final = "{value_too_large,%(value)s}"
# By policy key, in the order in which RabbitMQ finds faults. The argument is the same with "x-" in front.
OPTIONS: Final = {
    "expires": _count(1, TTL_MS_MAX, lowest_wins=True, if_zero=_ZERO, if_invalid=_TOO_LARGE),
    "message-ttl": _count(0, TTL_MS_MAX, lowest_wins=True, if_invalid=_TOO_LARGE),
    "dead-letter-exchange": Option(_short_text, takes=str),
    "dead-letter-routing-key": Option(_short_text, takes=str),
    "dead-letter-strategy": _word(
        "at-most-once", "at-least-once", queue_types=(QUORUM,), if_invalid="invalid_dlx_strategy"
    ),
    "max-length": _count(lowest_wins=True),
    "max-length-bytes": _count(lowest_wins=True),
    "max-priority": _count(
        0, 255, queue_types=(CLASSIC,), by_policy=False, if_invalid="{max_value_exceeded,%(value)s}"
    ),
    "overflow": _word("drop-head", "reject-publish", "reject-publish-dlx", if_invalid="invalid_overflow"),
    "queue-mode": _word(
        "default", "lazy", queue_types=(CLASSIC,), if_invalid="\"unsupported queue mode '%(value)s'\""
    ),
    "single-active-consumer": Option(_boolean, by_policy=False, takes=bool),
    "delivery-limit": Option(_integer(-(2**63)), (QUORUM,), lowest_wins=True),
    "consumer-timeout": Option(_integer(0), must_match=()),
    "message-deduplication": Option(_boolean, must_match=()),
    # Checked and kept, with no effect on one node.
    "queue-version": _count(
        1, 2, queue_types=(CLASSIC,), if_invalid="\"unsupported queue version '%(value)s'\""
    ),
    "queue-leader-locator": _word(
        "client-local", "balanced", "random", "least-leaders", if_invalid="invalid_queue_locator_arg"
    ),
    "quorum-initial-group-size": _count(1, queue_types=(QUORUM,), by_policy=False, if_zero=_ZERO),
    "max-in-memory-length": _count(must_match=(QUORUM,)),
    "max-in-memory-bytes": _count(must_match=(QUORUM,)),
}
# Whoever gives one of these counts on a stream's retention.
STREAM_ARGUMENTS: Final = ("x-max-age", "x-stream-max-segment-size-bytes", "x-initial-cluster-size")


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


def within_bounds(key: str, value: Any) -> Any:
    """A policy may name a longer time than an argument may, which counts as the longest."""
    return min(value, TTL_MS_MAX) if key in ("expires", "message-ttl") and type(value) is int else value


def _policies(vhost: VhostCatalog, queue: Queue) -> tuple[Policy | None, Policy | None]:
    return vhost.policy_for(queue), vhost.policy_for(queue, operator=True)


def _overrules(key: str, later: Any, earlier: Any) -> bool:
    """The lowest limit wins, and a negative one is none. Of any other setting, the later source's does."""
    option = OPTIONS.get(key)
    return not (option and option.lowest_wins) or bool(later % 2**64 <= earlier % 2**64)


def policy_definition(vhost: VhostCatalog, queue: Queue) -> dict[str, Any]:
    """Its policy and its operator policy as one."""
    merged: dict[str, Any] = {}
    for policy in filter(None, _policies(vhost, queue)):
        for key, value in policy.definition.items():
            if key not in merged or _overrules(key, value, merged[key]):
                merged[key] = value
    return merged


def explain(vhost: VhostCatalog, queue: Queue) -> dict[str, Effective]:
    """Each setting that is in force, by policy key, with where it comes from."""
    return _explain(queue.type, queue.arguments, *_policies(vhost, queue))


def _explain(
    kind: str, arguments: bytes, policy: Policy | None, operator_policy: Policy | None
) -> dict[str, Effective]:
    found: dict[str, Effective] = {}
    given = {name[2:]: field.value for name, field in tables.decode(arguments).items() if name[:2] == "x-"}
    for key in KINDS[kind].policy_beats_argument:
        if any(one and one.typed and key in one.definition for one in (policy, operator_policy)):
            given.pop(key, None)
    for source, values in (
        ("policy", policy.definition if policy else {}),
        ("operator policy", operator_policy.definition if operator_policy else {}),
        ("argument", given),
    ):
        for key, asked in values.items():
            option, value = OPTIONS.get(key), within_bounds(key, asked)
            if not option or kind not in option.queue_types or option.check(value):
                continue
            if source != "argument" and not option.by_policy:
                continue
            if key not in found or _overrules(key, value, found[key].value):
                found[key] = Effective(value, source)
    for key, value in KINDS[kind].defaults:
        found.setdefault(key, Effective(value, "default"))
    return found


def effective_settings(vhost: VhostCatalog, queue: Queue) -> QueueSettings:
    work_out = _remembered_settings if len(queue.arguments) <= _REMEMBERED_SIZE_MAX else _settings
    return work_out(queue.type, queue.arguments, *_policies(vhost, queue))


def _settings(
    kind: str, arguments: bytes, policy: Policy | None, operator_policy: Policy | None
) -> QueueSettings:
    found = _explain(kind, arguments, policy, operator_policy)
    return _shared_settings(tuple((key.replace("-", "_"), one.value) for key, one in found.items()))


_remembered_settings: Final = functools.lru_cache(maxsize=1024)(_settings)


@functools.lru_cache(maxsize=256)
def _shared_settings(values: tuple[tuple[str, Any], ...]) -> QueueSettings:
    fields = {name: value for name, value in values if name in QueueSettings.__struct_fields__}
    if fields.get("delivery_limit", 0) < 0:
        del fields["delivery_limit"]
    return QueueSettings(**fields)
