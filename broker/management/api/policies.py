"""Policies, parameters and definitions."""

import email.parser
from typing import Any, Final
from urllib.parse import quote

import msgspec
from starlette.responses import Response

from broker.amqp.errors import NotFound
from broker.definitions.policies import OPERATOR_POLICY, VHOST_LIMITS
from broker.management.answering import Refusal, as_json
from broker.management.api.call import ADMINISTRATOR, POLICYMAKER, Call, Row, made, only
from broker.management.api.routes import endpoint

FORM_FIELDS_MAX: Final = 16


class _Policy(msgspec.Struct, rename="kebab"):
    pattern: str
    definition: dict[str, Any]
    apply_to: str = "all"
    priority: int = 0


class _Parameter(msgspec.Struct):
    value: Any


def _serve_policies(path: str, *, operator: bool) -> None:
    writer = ADMINISTRATOR if operator else POLICYMAKER

    @endpoint("GET", path, path + "/{vhost}")
    async def list_policies(call: Call, vhost: str | None = None) -> list[Row]:
        return call.visible(await call.perform("list_policies", vhost=vhost, operator=operator))

    @endpoint("GET", path + "/{vhost}/{name}")
    async def get_policy(call: Call, vhost: str, name: str) -> Row:
        return only(await list_policies(call, vhost), name=name)

    @endpoint("PUT", path + "/{vhost}/{name}", tag=writer)
    async def put_policy(call: Call, **names: str) -> Response:
        given = msgspec.structs.asdict(await call.body(_Policy))
        return made(await call.perform("set_policy", operator=operator, **names, **given))

    @endpoint("DELETE", path + "/{vhost}/{name}", tag=writer)
    async def delete_policy(call: Call, **names: str) -> None:
        await call.perform("clear_policy", operator=operator, **names)


_serve_policies("policies", operator=False)
_serve_policies("operator-policies", operator=True)


# Parameters


@endpoint("GET", "parameters", "parameters/{component}", "parameters/{component}/{vhost}", tag=POLICYMAKER)
async def list_parameters(call: Call, **names: str) -> list[Row]:
    """They may hold passwords, so monitoring is not enough."""
    return [row for row in await call.perform("list_parameters", **names) if call.user.governs(row["vhost"])]


@endpoint("GET", "parameters/{component}/{vhost}/{name}", tag=POLICYMAKER)
async def get_parameter(call: Call, name: str, **names: str) -> Row:
    return only(await list_parameters(call, **names), name=name)


def _require_right_to_change(call: Call, component: str) -> None:
    if component in (OPERATOR_POLICY, VHOST_LIMITS) and not call.user.has(ADMINISTRATOR):
        raise Refusal(401, f"only an administrator may change {component}")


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


@endpoint("PUT", "global-parameters/{name}", tag=ADMINISTRATOR)
async def put_global_parameter(call: Call, name: str) -> Response:
    return made(
        await call.perform("set_global_parameter", name=name, value=(await call.body(_Parameter)).value)
    )


@endpoint("DELETE", "global-parameters/{name}", tag=ADMINISTRATOR)
async def delete_global_parameter(call: Call, name: str) -> None:
    await call.perform("clear_global_parameter", name=name)


# Definitions


@endpoint("GET", "definitions", "all-configuration", "definitions/{vhost}", tag=ADMINISTRATOR)
async def export_definitions(call: Call, vhost: str | None = None) -> Response:
    name = call.request.query_params.get("download")
    headers = {"content-disposition": f"attachment; filename={quote(name, safe='')}"} if name else None
    return as_json(await call.perform("export_definitions", vhost=vhost), headers=headers)


def _uploaded_file(content_type: str, form: bytes) -> bytes:
    """Of `curl -F file=@definitions.json`."""
    if form.count(b"\n--") > FORM_FIELDS_MAX:
        raise Refusal(400, f"the form has more than {FORM_FIELDS_MAX} fields")
    head = f"content-type: {content_type}\r\n\r\n".encode("latin-1")
    for part in email.parser.BytesParser().parsebytes(head + form).walk():
        content = part.get_payload(decode=True)
        if part.get_param("name", header="content-disposition") == "file" and isinstance(content, bytes):
            return content
    raise Refusal(400, "the form has no field named 'file'")


@endpoint("POST", "definitions", "all-configuration", "definitions/{vhost}", tag=ADMINISTRATOR)
async def import_definitions(call: Call, vhost: str | None = None) -> None:
    body, content_type = await call.raw_body(), call.request.headers.get("content-type", "")
    if content_type.startswith("multipart/form-data"):
        body = _uploaded_file(content_type, body)
    if vhost is not None:
        await call.perform("list_vhosts", name=vhost)
    try:
        await call.perform("import_definitions", documents=[body], vhost=vhost)
    except NotFound as error:  # It is something that the document names.
        raise Refusal(400, error.reason) from None
