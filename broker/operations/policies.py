"""Policies, operator policies, parameters and the cluster's name."""

import logging
from typing import Any

from broker.amqp.errors import NotFound
from broker.definitions import plain, policies, policy_choice
from broker.definitions.edit import Edit
from broker.definitions.records import Parameter, Policy
from broker.node.application import Application
from broker.operations.scope import vhosts_named
from broker.operations.table import Row, operation

log = logging.getLogger("leveret.node")


@operation
async def list_policies(app: Application, *, vhost: str | None = None, operator: bool = False) -> list[Row]:
    found = (one for each in vhosts_named(app, vhost) for one in each.policies.values())
    return [plain.policy(one) for one in found if one.operator == operator]


@operation
async def set_policy(
    app: Application,
    *,
    vhost: str,
    name: str,
    pattern: str,
    definition: dict[str, Any],
    apply_to: str = "all",
    priority: int | float = 0,
    operator: bool = False,
) -> bool:
    policy = policies.with_priority(
        Policy(vhost, name, pattern, definition, apply_to, operator=operator), priority
    )
    is_new = await app.registry.change(lambda edit: policies.set_policy(edit, policy))
    log.info("Set %s '%s' in vhost '%s'", "operator policy" if operator else "policy", name, vhost)
    if warning := policy_choice.unsuited_warning(name, apply_to, definition):
        log.warning("in vhost '%s', %s", vhost, warning)
    return is_new


@operation
async def clear_policy(app: Application, *, vhost: str, name: str, operator: bool = False) -> None:
    await app.registry.change(lambda edit: policies.clear_policy(edit, vhost, name, operator))
    log.info("Cleared %s '%s' in vhost '%s'", "operator policy" if operator else "policy", name, vhost)


@operation
async def list_parameters(
    app: Application, *, vhost: str | None = None, component: str | None = None
) -> list[Row]:
    found = (one for each in vhosts_named(app, vhost) for one in policies.parameters(each))
    return [plain.parameter(one) for one in found if component in (None, one.component)]


@operation
async def set_parameter(app: Application, *, vhost: str, component: str, name: str, value: Any) -> bool:
    parameter = Parameter(vhost, component, name, value)
    is_new = await app.registry.change(lambda edit: policies.set_parameter(edit, parameter))
    if warning := policies.idle_warning(parameter):
        log.warning("%s", warning)
    return is_new


@operation
async def clear_parameter(app: Application, *, vhost: str, component: str, name: str) -> None:
    await app.registry.change(lambda edit: policies.clear_parameter(edit, vhost, component, name))


@operation
async def get_cluster_name(app: Application) -> str:
    parameter = app.registry.catalog.global_parameters.get("cluster_name")
    return str(parameter.value) if parameter else app.settings.cluster_name or app.environment.node_name


@operation
async def list_global_parameters(app: Application) -> list[Row]:
    return list(map(plain.global_parameter, app.registry.catalog.global_parameters.values()))


@operation
async def set_global_parameter(app: Application, *, name: str, value: Any) -> bool:
    """The cluster's name is the parameter `cluster_name`."""
    return await app.registry.change(lambda edit: policies.set_global_parameter(edit, name, value))


@operation
async def clear_global_parameter(app: Application, *, name: str) -> None:
    def rule(edit: Edit) -> None:
        if not (parameter := edit.catalog.global_parameters.get(name)):
            raise NotFound(f"no global parameter '{name}'")
        edit.remove(parameter)

    await app.registry.change(rule)
