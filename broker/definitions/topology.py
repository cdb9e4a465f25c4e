"""The rules for declaring, binding and deleting queues and exchanges.

Whoever asks has had their permissions checked already. Each rule raises an AmqpError or makes its
changes in the Edit.
"""

from collections.abc import Iterable, Iterator
from typing import Final

import msgspec

from broker.amqp import tables
from broker.amqp.errors import AccessRefused, PreconditionFailed, ResourceLocked
from broker.definitions import arguments, node_rules
from broker.definitions.catalog import VhostCatalog
from broker.definitions.edit import Edit
from broker.definitions.exchange_types import EXCHANGE_TYPES
from broker.definitions.kinds import CLASSIC, DELAY, KINDS, QUEUE_TYPES
from broker.definitions.records import DELAYED_EXCHANGE, Binding, Exchange, Queue

GENERATED_PREFIX: Final = "amq.gen-"
NAME_SIZE_MAX: Final = 255
# RabbitMQ has heard of these even while their plugins are off.
_INVALID_EXCHANGE_TYPES: Final = ("", "x-consistent-hash", "x-random", "x-jms-topic")


def is_standard(exchange: str) -> bool:
    """The broker makes it, and no client may."""
    return not exchange or exchange.startswith("amq.")


def refuse_default_exchange(*names: str) -> None:
    if "" in names:
        raise AccessRefused("operation not permitted on the default exchange")


def refuse_reserved_name(kind: str, name: str) -> None:
    if name.startswith("amq."):
        raise AccessRefused(f"{kind} name '{name}' contains reserved prefix 'amq.*'")


def _size_problem(what: str, value: bytes) -> str | None:
    if len(value) > NAME_SIZE_MAX:
        return f"the {what} is {len(value)} bytes long; the limit is {NAME_SIZE_MAX}"
    return None


def _check_size(what: str, value: bytes) -> None:
    if problem := _size_problem(what, value):
        raise PreconditionFailed(problem)


def require_exclusive_access(queue: Queue, connection: int) -> None:
    if queue.exclusive_to not in (0, connection):
        raise _locked(queue)


def _locked(queue: Queue) -> ResourceLocked:
    return ResourceLocked(
        f"cannot obtain exclusive access to locked {queue}. It could be originally declared on another "
        "connection or the exclusive property value does not match that of the original declaration."
    )


def _require_same(existing: Queue | Exchange, wanted: Queue | Exchange, *fields: str) -> None:
    for name in fields:
        if (current := getattr(existing, name)) != (received := getattr(wanted, name)):
            raise arguments.inequivalent(
                existing, name, *(f"'{arguments.shown(v)}'" for v in (received, current))
            )


def _obstacles(queue: Queue, kind: str) -> list[str]:
    """To its being of that kind."""
    if not KINDS[kind].must_be_lasting:
        return []
    obstacles = {
        "auto-delete": queue.auto_delete,
        "exclusive-owner": bool(queue.exclusive_to),
        "non-durable": not queue.durable,
    }
    found = [f"invalid property '{name}' for {queue}" for name, present in obstacles.items() if present]
    if queue.name.startswith(GENERATED_PREFIX):
        return [f"Cannot declare a server-named queue for type rabbit_{kind}_queue", *found]
    return found


def typed_queue(vhost: VhostCatalog, queue: Queue, node_default: str) -> Queue:
    """With its type settled."""
    asked = tables.decode(queue.arguments).get("x-queue-type")
    if not asked or asked.value in (None, "undefined"):
        kind = vhost.record.default_queue_type or node_default
        kind = CLASSIC if _obstacles(queue, kind) else kind
    elif (kind := asked.plain) not in QUEUE_TYPES:
        if existing := vhost.queues.get(queue.name):
            texts = f"'{arguments.shown(kind)}'", f"'{existing.type}'"
            raise arguments.inequivalent(existing, "x-queue-type", *texts)
        raise PreconditionFailed(arguments.invalid_queue_type(queue, asked))
    return msgspec.structs.replace(queue, type=kind)


def queue_problems(queue: Queue) -> Iterator[tuple[str, bool]]:
    """Why it cannot be made, as `arguments.problems` gives them."""
    if problem := _size_problem("queue name", queue.name.encode()):
        yield problem, True
    yield from arguments.problems(queue)
    yield from ((obstacle, True) for obstacle in _obstacles(queue, queue.type))


def _check_queue(queue: Queue) -> None:
    for problem, _ in queue_problems(queue):
        raise PreconditionFailed(problem)


def with_queue_type(vhost: VhostCatalog, queue: Queue, node_default: str) -> Queue:
    """The queue as it would be made. As in RabbitMQ, only a new one is checked; another is just compared."""
    queue = typed_queue(vhost, queue, node_default)
    if queue.name not in vhost.queues:
        _check_queue(queue)
    return queue


def require_equivalent_queue(existing: Queue, wanted: Queue, *, relaxed: bool = False) -> None:
    """`relaxed` lets an application go on declaring as classic a queue that has become a quorum queue."""
    if relaxed and wanted.type == existing.kind.relaxed_from:
        return arguments.require_same(existing, wanted, arguments.MUST_MATCH_IF_RELAXED)
    if existing.exclusive_to != wanted.exclusive_to:
        raise _locked(existing)
    # No exclusive queue outlives its connection, durable or not.
    _require_same(existing, wanted, *(() if existing.exclusive_to else ("durable",)), "auto_delete")
    if existing.type != wanted.type:
        raise arguments.inequivalent(existing, "x-queue-type", f"'{wanted.type}'", f"'{existing.type}'")
    arguments.require_same(existing, wanted, arguments.MUST_MATCH[existing.type])


def require_room(vhost: VhostCatalog, queue: Queue) -> None:
    if 0 <= (limit := vhost.record.limits.get("max-queues", -1)) <= len(vhost.queues):
        raise PreconditionFailed(
            f"cannot declare queue '{queue.name}': queue limit in vhost '{vhost.name}' ({limit}) is reached"
        )


def declare_queue(edit: Edit, queue: Queue) -> bool:
    """`queue` comes from `with_queue_type`. Returns whether it is new."""
    vhost = edit.catalog.vhost(queue.vhost)
    if existing := vhost.queues.get(queue.name):
        require_equivalent_queue(
            existing, queue, relaxed=edit.settings.quorum_relaxed_checks_on_redeclaration
        )
        return False
    _check_queue(queue)  # It may have existed when the worker looked.
    require_room(vhost, queue)
    node_rules.admit_queue(edit.settings, edit.catalog, queue)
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
    if existing.type != wanted.type:
        # RabbitMQ quotes a type with a hyphen twice.
        types = (f"''{one.type}''" if "-" in one.type else f"'{one.type}'" for one in (wanted, existing))
        raise arguments.inequivalent(existing, "type", *types)
    _require_same(existing, wanted, "durable", "auto_delete", "internal")
    own = ("x-delayed-type",) if existing.type == DELAYED_EXCHANGE else ()
    arguments.require_same(existing, wanted, ("alternate-exchange", *own))


def check_exchange(exchange: Exchange, vhost: VhostCatalog) -> None:
    """As in RabbitMQ, one that exists is only compared."""
    if exchange.type not in (*EXCHANGE_TYPES, DELAYED_EXCHANGE):
        word = "invalid" if exchange.type in _INVALID_EXCHANGE_TYPES else "unknown"
        raise PreconditionFailed(f"{word} exchange type '{exchange.type}'")
    refuse_default_exchange(exchange.name)
    if exchange.name in vhost.exchanges:
        return
    refuse_reserved_name("exchange", exchange.name)
    _check_size("exchange name", exchange.name.encode())
    if routing_type(exchange) not in EXCHANGE_TYPES:
        raise PreconditionFailed(
            f"invalid arg 'x-delayed-type' for {exchange}: it must be one of {', '.join(EXCHANGE_TYPES)}"
        )
    alternate = tables.decode(exchange.arguments).get("alternate-exchange")
    if alternate and alternate.type != "S":
        raise PreconditionFailed(arguments.invalid_exchange_name(exchange, "alternate-exchange", alternate))


def declare_exchange(edit: Edit, exchange: Exchange) -> bool:
    """Returns whether it is new."""
    vhost = edit.catalog.vhost(exchange.vhost)
    check_exchange(exchange, vhost)
    if existing := vhost.exchanges.get(exchange.name):
        require_equivalent_exchange(existing, exchange)
        return False
    node_rules.admit_exchange(edit.settings, edit.catalog, exchange, routing_type(exchange))
    if exchange.type == DELAYED_EXCHANGE:
        edit.put(Queue(exchange.vhost, exchange.name, type=DELAY, durable=exchange.durable))
    edit.put(exchange)
    return True


def delete_exchange(edit: Edit, vhost_name: str, name: str, if_unused: bool = False) -> None:
    vhost = edit.catalog.vhost(vhost_name)
    refuse_default_exchange(name)
    if name.startswith("amq."):
        raise AccessRefused(f"deletion of system exchange '{name}' in vhost '{vhost_name}' not allowed")
    if exchange := vhost.exchanges.get(name):
        if if_unused and name in vhost.bindings_from:
            raise PreconditionFailed(f"{exchange} in use")
        _remove_bindings(edit, _bindings_of(vhost, name), [exchange])


def _bindings_of(vhost: VhostCatalog, exchange: str) -> list[Binding]:
    return [*vhost.bindings_from.get(exchange, ()), *vhost.bindings_to.get(("exchange", exchange), ())]


def _remove_bindings(edit: Edit, bindings: list[Binding], exchanges: Iterable[Exchange] = ()) -> None:
    """An auto-delete exchange goes with its last binding, which may take others along.

    The exchanges go last, so that no binding is ever without an end.
    """
    doomed = dict.fromkeys(exchanges)
    while bindings:
        binding = bindings.pop()
        vhost = edit.catalog.vhost(binding.vhost)
        if not is_bound(vhost, binding):
            continue
        edit.remove(binding)
        source = vhost.exchanges[binding.source]
        if source.auto_delete and source.name not in vhost.bindings_from and source not in doomed:
            doomed[source] = None
            bindings += _bindings_of(vhost, source.name)
    for exchange in doomed:
        hidden = edit.catalog.vhost(exchange.vhost).hidden_queues("exchange", exchange.name)
        edit.remove(exchange)
        for queue in hidden:
            edit.remove(queue)


def canonical_arguments(table: bytes) -> bytes:
    """The same bytes for the same table, whatever its order and the widths of its integers."""
    fields = sorted(tables.decode(table).items())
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
    EXCHANGE_TYPES[routing_type(vhost.exchanges[binding.source])].matcher.check(binding)
    if not is_bound(vhost, binding):
        edit.put(binding)


def unbind(edit: Edit, binding: Binding, connection: int = 0) -> None:
    vhost = edit.catalog.vhost(binding.vhost)
    destinations = vhost.queues if binding.destination_type == "queue" else vhost.exchanges
    if binding.source in vhost.exchanges and binding.destination in destinations:
        _remove_bindings(edit, [as_stored(vhost, binding, connection)])
