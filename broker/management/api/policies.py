"""Policies and parameters."""

from typing import Any

import msgspec
from starlette.responses import Response

from broker.definitions.policies import OPERATOR_POLICIES_FIXED, OPERATOR_POLICY, VHOST_LIMITS
from broker.management.answering import Refusal
from broker.management.api.call import ADMINISTRATOR, POLICYMAKER, Call, Row, made, only
from broker.management.api.routes import endpoint


class _Policy(msgspec.Struct, rename="kebab"):
    pattern: str
    definition: dict[str, Any]
    apply_to: str = "all"
    priority: int = 0


class _Parameter(msgspec.Struct):
    value: Any


def _serve_policies(path: str, *, operator: bool) -> None:
    writer, kind = (ADMINISTRATOR, OPERATOR_POLICY) if operator else (POLICYMAKER, "policy")

    @endpoint("GET", path, path + "/{vhost}")
    async def list_policies(call: Call, vhost: str | None = None) -> list[Row]:
        return call.visible(await call.perform("list_policies", vhost=vhost, operator=operator))

    @endpoint("GET", path + "/{vhost}/{name}")
    async def get_policy(call: Call, vhost: str, name: str) -> Row:
        return only(await list_policies(call, vhost), name=name)

    @endpoint("PUT", path + "/{vhost}/{name}", tag=writer)
    async def put_policy(call: Call, **names: str) -> Response:
        _require_right_to_change(call, kind)
        given = msgspec.structs.asdict(await call.body(_Policy))
        return made(await call.perform("set_policy", operator=operator, **names, **given))

    @endpoint("DELETE", path + "/{vhost}/{name}", tag=writer)
    async def delete_policy(call: Call, **names: str) -> None:
        _require_right_to_change(call, kind)
        await call.perform("clear_policy", operator=operator, **names)


_serve_policies("policies", operator=False)
_serve_policies("operator-policies", operator=True)


# Parameters


@endpoint("GET", "parameters", "parameters/{component}", "parameters/{component}/{vhost}", tag=POLICYMAKER)
async def list_parameters(call: Call, **names: str) -> list[Row]:
    """They may hold passwords, so monitoring is not enough."""
    return [row for row in await call.perform("list_parameters", **names) if call.user.sees(row["vhost"])]


@endpoint("GET", "parameters/{component}/{vhost}/{name}", tag=POLICYMAKER)
async def get_parameter(call: Call, name: str, **names: str) -> Row:
    return only(await list_parameters(call, **names), name=name)


def _require_right_to_change(call: Call, what: str) -> None:
    if what in (OPERATOR_POLICY, VHOST_LIMITS, "cluster_name") and not call.user.has(ADMINISTRATOR):
        raise Refusal(401, f"only an administrator may change {what}")
    if what == OPERATOR_POLICY and call.backend.management.operator_policy_changes_disabled:
        raise Refusal(405, OPERATOR_POLICIES_FIXED)


@endpoint("PUT", "parameters/{component}/{vhost}/{name}", tag=POLICYMAKER)
async def put_parameter(call: Call, **names: str) -> Response:
    _require_right_to_change(call, names["component"])
    return made(await call.perform("set_parameter", value=(await call.body(_Parameter)).value, **names))


@endpoint("DELETE", "parameters/{component}/{vhost}/{name}", tag=POLICYMAKER)
async def delete_parameter(call: Call, **names: str) -> None:
    _require_right_to_change(call, names["component"])
    await call.perform("clear_parameter", **names)


@endpoint("GET", "global-parameters", tag=POLICYMAKER)
async def list_global_parameters(call: Call) -> list[Row]:
    return list(await call.perform("list_global_parameters"))


@endpoint("GET", "global-parameters/{name}", tag=POLICYMAKER)
async def get_global_parameter(call: Call, name: str) -> Row:
    return only(await list_global_parameters(call), name=name)


@endpoint("PUT", "global-parameters/{name}", tag=POLICYMAKER)
async def put_global_parameter(call: Call, name: str) -> Response:
    _require_right_to_change(call, name)
    return made(
        await call.perform("set_global_parameter", name=name, value=(await call.body(_Parameter)).value)
    )


@endpoint("DELETE", "global-parameters/{name}", tag=POLICYMAKER)
async def delete_global_parameter(call: Call, name: str) -> None:
    _require_right_to_change(call, name)
    await call.perform("clear_global_parameter", name=name)
