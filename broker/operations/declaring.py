"""What a user of the HTTP API may do. A worker declares and binds for them, as for any client."""

from typing import Any, Literal

from broker.access import needs
from broker.access.principal import StoredUser
from broker.amqp.errors import NotFound
from broker.calls import message_calls as calls
from broker.definitions import accounts, plain, topology
from broker.definitions.records import Binding, Exchange, Queue
from broker.node.application import Application
from broker.operations import queues
from broker.operations.messages import ask_any_worker
from broker.operations.table import operation

Arguments = dict[str, Any]


@operation
async def declare_exchange_as(
    app: Application,
    *,
    user: str,
    vhost: str,
    name: str,
    type: str,
    durable: bool,
    auto_delete: bool,
    internal: bool,
    arguments: Arguments,
) -> bool:
    wanted = Exchange(vhost, name, type, durable, auto_delete, internal, plain.encoded_table(arguments))
    return await ask_any_worker(app, calls.Declare(vhost, user, wanted))


@operation
async def declare_queue_as(
    app: Application,
    *,
    user: str,
    vhost: str,
    name: str,
    durable: bool,
    auto_delete: bool,
    arguments: Arguments,
    node: str | None,
) -> bool:
    accounts.check_name("queue", name)
    flags: Arguments = {"durable": durable, "auto_delete": auto_delete}
    wanted = Queue(vhost, name, arguments=plain.encoded_table(arguments), **flags)
    if not node:
        return await ask_any_worker(app, calls.Declare(vhost, user, wanted))
    catalog = app.registry.catalog
    needs.to_declare(StoredUser(catalog, user), catalog.vhost(vhost), wanted)
    return await queues.declare_queue(app, vhost=vhost, name=name, arguments=arguments, node=node, **flags)


@operation
async def bind_as(
    app: Application,
    *,
    user: str,
    vhost: str,
    source: str,
    destination_type: Literal["queue", "exchange"],
    destination: str,
    routing_key: str,
    arguments: Arguments,
    is_bound: bool,
) -> None:
    """To unbind, the key and the arguments are as `list_bindings` shows them."""
    binding = Binding(
        vhost, source, destination_type, destination, routing_key.encode(), plain.encoded_table(arguments)
    )
    if source and not is_bound:
        binding = _shown_as(app, binding, routing_key, arguments)
    await ask_any_worker(app, calls.Bind(vhost, user, binding, is_bound))


def _shown_as(app: Application, like: Binding, routing_key: str, arguments: Arguments) -> Binding:
    ends = app.registry.catalog.vhost(like.vhost).bindings_to
    for one in ends.get((like.destination_type, like.destination), ()):
        shown = (one.source, plain.text(one.routing_key), plain.table(one.arguments))
        if shown == (like.source, routing_key, arguments):
            return one
    raise NotFound(f"no such binding from '{like.source}' to '{like.destination}' in vhost '{like.vhost}'")


@operation
async def require_may_delete(app: Application, *, user: str, vhost: str, kind: str, name: str) -> None:
    catalog = app.registry.catalog
    if kind == "queue":
        topology.require_exclusive_access(catalog.vhost(vhost).queue(name), 0)
    needs.to_delete(StoredUser(catalog, user), catalog.vhost(vhost), kind, name)


@operation
async def require_may_purge(app: Application, *, user: str, vhost: str, name: str) -> None:
    catalog = app.registry.catalog
    topology.require_exclusive_access(catalog.vhost(vhost).queue(name), 0)
    needs.to_read(StoredUser(catalog, user), catalog.vhost(vhost), name)


@operation
async def require_may_read(
    app: Application, *, user: str, vhost: str, kind: str, name: str, key: str
) -> None:
    """The messages of a queue, or those that an exchange gets under this key."""
    who, found = StoredUser(app.registry.catalog, user), app.registry.catalog.vhost(vhost)
    if kind == "queue":
        needs.to_read(who, found, name)
    else:
        needs.to_read_exchange(who, found, name, key)
