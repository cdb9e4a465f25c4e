"""Exchanges and bindings. Those that a user makes go through a worker: see `declaring`."""

from broker.definitions import plain, topology
from broker.definitions.edit import Edit
from broker.definitions.records import Binding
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
