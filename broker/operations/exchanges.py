"""Exchanges and bindings."""

from typing import Any, Literal

from broker.amqp.errors import NotFound
from broker.definitions import plain, topology
from broker.definitions.edit import Edit
from broker.definitions.records import Binding, Exchange
from broker.definitions.requests import DeleteExchange
from broker.definitions.steps import in_steps
from broker.ipc.trio_control import wait_for
from broker.node.application import Application
from broker.operations.scope import vhosts_named
from broker.operations.slicing import map_in_slices
from broker.operations.table import Row, operation


@operation
async def list_exchanges(
    app: Application, *, vhost: str | None = None, name: str | None = None, typed: bool = False
) -> list[Row]:
    rows = []
    for each in vhosts_named(app, vhost):
        for exchange in each.exchanges.values() if name is None else [each.exchange(name)]:
            policy = each.policy_for(exchange)
            rows.append(plain.exchange(exchange, typed=typed) | {"policy": policy and policy.name})
    return rows


@operation
async def declare_exchange(
    app: Application,
    *,
    vhost: str,
    name: str,
    type: str,
    durable: bool = True,
    auto_delete: bool = False,
    internal: bool = False,
    arguments: dict[str, Any] | None = None,
) -> bool:
    exchange = Exchange(vhost, name, type, durable, auto_delete, internal, plain.encoded_table(arguments))
    return await app.registry.change(lambda edit: topology.declare_exchange(edit, exchange))


@operation
async def delete_exchange(app: Application, *, vhost: str, name: str, if_unused: bool = False) -> None:
    def rule(edit: Edit) -> None:
        edit.catalog.vhost(vhost).exchange(name)
        topology.delete_exchange(edit, vhost, name, if_unused)

    whole = DeleteExchange(vhost, name, if_unused)
    await wait_for(in_steps(app.registry, whole, lambda: app.registry.propose(rule)))


@operation
async def list_bindings(app: Application, *, vhost: str | None = None, typed: bool = False) -> list[Row]:
    """The default exchange's are among them."""
    bindings: list[Binding] = []
    for each in vhosts_named(app, vhost):
        implied = (Binding(each.name, "", "queue", name, name.encode()) for name in each.queues)
        bindings += [*implied, *each.bindings()]
    return await map_in_slices(lambda one: plain.binding(one, typed=typed), bindings)


@operation
async def bind(
    app: Application,
    *,
    vhost: str,
    source: str,
    destination_type: Literal["queue", "exchange"],
    destination: str,
    routing_key: str = "",
    arguments: dict[str, Any] | None = None,
) -> None:
    binding = Binding(
        vhost, source, destination_type, destination, routing_key.encode(), plain.encoded_table(arguments)
    )
    await app.registry.change(lambda edit: topology.bind(edit, binding))


@operation
async def unbind(
    app: Application,
    *,
    vhost: str,
    source: str,
    destination_type: Literal["queue", "exchange"],
    destination: str,
    routing_key: str = "",
    arguments: dict[str, Any] | None = None,
) -> None:
    """The key and the arguments are as `list_bindings` shows them."""

    def rule(edit: Edit) -> None:
        topology.refuse_default_exchange(source)
        for one in edit.catalog.vhost(vhost).bindings_to.get((destination_type, destination), ()):
            shown = (one.source, plain.text(one.routing_key), plain.table(one.arguments))
            if shown == (source, routing_key, arguments or {}):
                return topology.unbind(edit, one)
        raise NotFound(f"no such binding from '{source}' to '{destination}' in vhost '{vhost}'")

    await app.registry.change(rule)
