"""The rules for declaring, binding and deleting queues and exchanges.

Whoever asks has had their permissions checked already. Each rule raises an AmqpError or makes its
changes in the Edit.
"""

from collections.abc import Iterable
from typing import Any, Final

import msgspec

from broker.amqp import tables
from broker.amqp.errors import AccessRefused, PreconditionFailed, ResourceLocked
from broker.definitions import queue_settings
from broker.definitions.catalog import VhostCatalog
from broker.definitions.edit import Edit
from broker.definitions.records import CLASSIC, DELAY, DELAYED_EXCHANGE, QUORUM, Binding, Exchange, Queue

EXCHANGE_TYPES: Final = ("direct", "fanout", "topic", "headers", "x-local-random")
MATCH_MODES: Final = ("all", "any", "all-with-x", "any-with-x")
GENERATED_PREFIX: Final = "amq.gen-"
NAME_SIZE_MAX: Final = 255
_QUEUE_ARGUMENTS: Final = tuple(
    "x-" + key for key, option in queue_settings.OPTIONS.items() if option.must_match
)
_EXCHANGE_ARGUMENTS: Final = ("alternate-exchange", "x-delayed-type")


def refuse_default_exchange(*names: str) -> None:
    if "" in names:
        raise AccessRefused("operation not permitted on the default exchange")


def refuse_reserved_name(kind: str, name: str) -> None:
    if name.startswith("amq."):
        raise AccessRefused(f"{kind} name '{name}' contains reserved prefix 'amq.*'")


def _check_size(what: str, value: bytes) -> None:
    if len(value) > NAME_SIZE_MAX:
        raise PreconditionFailed(f"the {what} is {len(value)} bytes long; the limit is {NAME_SIZE_MAX}")


def require_exclusive_access(queue: Queue, connection: int) -> None:
    if queue.exclusive_to not in (0, connection):
        raise _locked(queue)


def _locked(queue: Queue) -> ResourceLocked:
    return ResourceLocked(
        f"cannot obtain exclusive access to locked {queue}. It could be originally declared on another "
        "connection or the exclusive property value does not match that of the original declaration."
    )


def _inequivalent(subject: Queue | Exchange, name: str, received: str, current: str) -> PreconditionFailed:
    return PreconditionFailed(
        f"inequivalent arg '{name}' for {subject}: received {received} but current is {current}"
    )


def _shown(value: Any) -> str:
    return f"'{str(value).lower() if isinstance(value, bool) else value}'"


def _require_same(
    existing: Queue | Exchange, wanted: Queue | Exchange, fields: Iterable[str], arguments: Iterable[str]
) -> None:
    for name in fields:
        if getattr(existing, name) != getattr(wanted, name):
            raise _inequivalent(
                existing, name, _shown(getattr(wanted, name)), _shown(getattr(existing, name))
            )
    if existing.arguments == wanted.arguments:
        return
    current, received = tables.decode(existing.arguments), tables.decode(wanted.arguments)
    for name in arguments:
        old, new = current.get(name), received.get(name)
        if old and new and type(old.value) is type(new.value):
            if old.plain != new.plain:
                raise _inequivalent(existing, name, _shown(new.plain), _shown(old.plain))
        elif old or new:
            texts = [
                f"the value {_shown(field.plain)} of type '{tables.TYPE_NAMES[field.type]}'"
                if field
                else "none"
                for field in (new, old)
            ]
            raise _inequivalent(existing, name, *texts)


def with_queue_type(vhost: VhostCatalog, queue: Queue, node_default: str) -> Queue:
    """The queue as it would be made: its type settled, and its arguments checked."""
    _check_size("queue name", queue.name.encode())
    obstacles = {
        "auto-delete": queue.auto_delete,
        "exclusive-owner": bool(queue.exclusive_to),
        "non-durable": not queue.durable,
        "server-named": queue.name.startswith(GENERATED_PREFIX),
    }
    obstacle = next((name for name, present in obstacles.items() if present), None)
    default = CLASSIC if obstacle else vhost.record.default_queue_type or node_default
    asked = tables.decode(queue.arguments).get("x-queue-type")
    kind = asked.plain if asked and asked.value not in (None, "undefined") else default
    if kind not in queue_settings.QUEUE_TYPES:
        raise PreconditionFailed(
            f"invalid arg 'x-queue-type' for {queue}: "
            f"Leveret has classic and quorum queues, and none of type '{kind}'"
        )
    if kind == QUORUM and obstacle:
        raise PreconditionFailed(f"invalid property '{obstacle}' for {queue}")
    queue = msgspec.structs.replace(queue, type=kind)
    queue_settings.check_arguments(queue)
    return queue


def require_equivalent_queue(existing: Queue, wanted: Queue) -> None:
    if existing.exclusive_to != wanted.exclusive_to:
        raise _locked(existing)
    # No exclusive queue outlives its connection, durable or not.
    fields = ("auto_delete",) if existing.exclusive_to else ("durable", "auto_delete")
    _require_same(existing, wanted, fields, _QUEUE_ARGUMENTS)
    if existing.type != wanted.type:
        raise _inequivalent(existing, "x-queue-type", _shown(wanted.type), _shown(existing.type))


def declare_queue(edit: Edit, queue: Queue) -> bool:
    """`queue` comes from `with_queue_type`. Returns whether it is new."""
    vhost = edit.catalog.vhost(queue.vhost)
    if existing := vhost.queues.get(queue.name):
        require_equivalent_queue(existing, queue)
        return False
    if 0 <= (limit := vhost.record.limits.get("max-queues", -1)) <= len(vhost.queues):
        raise PreconditionFailed(
            f"cannot declare queue '{queue.name}': queue limit in vhost '{vhost.name}' ({limit}) is reached"
        )
    edit.put(queue)
    return True


def delete_queue(edit: Edit, queue_id: int) -> None:
    if queue := edit.catalog.queues_by_id.get(queue_id):
        bindings = edit.catalog.vhost(queue.vhost).bindings_to.get(("queue", queue.name), ())
        _remove_bindings(edit, list(bindings))
        edit.remove(queue)


def delete_exclusive_queues(edit: Edit, connection: int) -> None:
    for queue in list(edit.catalog.exclusive_queues.get(connection, ())):
        delete_queue(edit, queue.id)


def routing_type(exchange: Exchange) -> str:
    """A delayed exchange routes as the type that it names."""
    if exchange.type != DELAYED_EXCHANGE:
        return exchange.type
    field = tables.decode(exchange.arguments).get("x-delayed-type")
    return str(field.value) if field else ""


def require_equivalent_exchange(existing: Exchange, wanted: Exchange) -> None:
    _require_same(existing, wanted, ("type", "durable", "auto_delete", "internal"), _EXCHANGE_ARGUMENTS)


def check_exchange(exchange: Exchange) -> None:
    _check_size("exchange name", exchange.name.encode())
    if exchange.type not in (*EXCHANGE_TYPES, DELAYED_EXCHANGE):
        raise PreconditionFailed(f"invalid exchange type '{exchange.type}'")
    if routing_type(exchange) not in EXCHANGE_TYPES:
        raise PreconditionFailed(
            f"invalid arg 'x-delayed-type' for {exchange}: it must be one of {', '.join(EXCHANGE_TYPES)}"
        )
    alternate = tables.decode(exchange.arguments).get("alternate-exchange")
    if alternate and alternate.type != "S":
        raise PreconditionFailed(f"invalid arg 'alternate-exchange' for {exchange}: expected a string")


def declare_exchange(edit: Edit, exchange: Exchange) -> bool:
    """Returns whether it is new."""
    check_exchange(exchange)
    refuse_default_exchange(exchange.name)
    if existing := edit.catalog.vhost(exchange.vhost).exchanges.get(exchange.name):
        require_equivalent_exchange(existing, exchange)
        return False
    refuse_reserved_name("exchange", exchange.name)
    edit.put(exchange)
    if exchange.type == DELAYED_EXCHANGE:
        edit.put(Queue(exchange.vhost, exchange.name, type=DELAY, durable=exchange.durable))
    return True


def delete_exchange(edit: Edit, vhost_name: str, name: str, if_unused: bool = False) -> None:
    vhost = edit.catalog.vhost(vhost_name)
    refuse_default_exchange(name)
    if name.startswith("amq."):
        raise AccessRefused(f"deletion of system exchange '{name}' in vhost '{vhost_name}' not allowed")
    if exchange := vhost.exchanges.get(name):
        if if_unused and name in vhost.bindings_from:
            raise PreconditionFailed(f"{exchange} in use")
        _remove_bindings(edit, _remove_exchange(edit, vhost, exchange))


def _remove_exchange(edit: Edit, vhost: VhostCatalog, exchange: Exchange) -> list[Binding]:
    """Returns the bindings to it, which are still to be removed."""
    for binding in list(vhost.bindings_from.get(exchange.name, ())):
        edit.remove(binding)
    if delay := vhost.delays.get(exchange.name):
        edit.remove(delay)
    edit.remove(exchange)
    return list(vhost.bindings_to.get(("exchange", exchange.name), ()))


def _remove_bindings(edit: Edit, bindings: list[Binding]) -> None:
    """An auto-delete exchange goes with its last binding, which may take others along."""
    while bindings:
        binding = bindings.pop()
        vhost = edit.catalog.vhost(binding.vhost)
        if binding not in vhost.bindings_from.get(binding.source, ()):
            continue
        edit.remove(binding)
        source = vhost.exchanges[binding.source]
        if source.auto_delete and source.name not in vhost.bindings_from:
            bindings += _remove_exchange(edit, vhost, source)


def canonical_arguments(arguments: bytes) -> bytes:
    """The same bytes for the same table, whatever its order and the widths of its integers."""
    fields = sorted(tables.decode(arguments).items())
    return tables.encode({name: f.value if f.type in tables.INTEGER_TYPES else f for name, f in fields})


def as_stored(vhost: VhostCatalog, binding: Binding, connection: int = 0) -> Binding:
    """The binding as the catalog would hold it. Raises NotFound if an end is missing."""
    refuse_default_exchange(binding.source)
    source = vhost.exchange(binding.source)
    destination: Queue | Exchange
    if binding.destination_type == "queue":
        destination = vhost.queue(binding.destination)
        require_exclusive_access(destination, connection)
    else:
        refuse_default_exchange(binding.destination)
        destination = vhost.exchange(binding.destination)
    return msgspec.structs.replace(
        binding,
        arguments=canonical_arguments(binding.arguments),
        durable=source.stored and destination.stored,
    )


def is_bound(vhost: VhostCatalog, stored: Binding) -> bool:
    return stored in vhost.bindings_from.get(stored.source, ())


def bind(edit: Edit, binding: Binding, connection: int = 0) -> None:
    vhost = edit.catalog.vhost(binding.vhost)
    binding = as_stored(vhost, binding, connection)
    _check_size("routing key", binding.routing_key)
    mode = tables.decode(binding.arguments).get("x-match")
    if mode and mode.value not in MATCH_MODES and routing_type(vhost.exchanges[binding.source]) == "headers":
        raise PreconditionFailed(
            f"Invalid x-match field value {mode.plain!r}; expected all, any, all-with-x, or any-with-x"
        )
    if not is_bound(vhost, binding):
        edit.put(binding)


def unbind(edit: Edit, binding: Binding, connection: int = 0) -> None:
    vhost = edit.catalog.vhost(binding.vhost)
    destinations = vhost.queues if binding.destination_type == "queue" else vhost.exchanges
    if binding.source in vhost.exchanges and binding.destination in destinations:
        _remove_bindings(edit, [as_stored(vhost, binding, connection)])
