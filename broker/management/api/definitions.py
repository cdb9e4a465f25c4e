"""Export and import."""

import email.parser
from typing import Final
from urllib.parse import quote

import msgspec
from starlette.responses import Response

from broker.amqp.errors import NotFound, PreconditionFailed
from broker.config.errors import quoted, suggestion
from broker.management.answering import Refusal, as_json
from broker.management.api.call import ADMINISTRATOR, Call, converted
from broker.management.api.routes import endpoint

FORM_FIELDS_MAX: Final = 16


class _Wishes(msgspec.Struct):
    dry_run: bool = False


@endpoint("GET", "definitions", "all-configuration", "definitions/{vhost}", tag=ADMINISTRATOR)
async def export_definitions(call: Call, vhost: str | None = None) -> Response:
    name = call.request.query_params.get("download")
    headers = {"content-disposition": f"attachment; filename={quote(name, safe='')}"} if name else None
    try:
        return as_json(await call.perform("export_definitions", vhost=vhost), headers=headers)
    except NotFound:
        raise Refusal(400, "vhost_not_found") from None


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


def _is_dry_run(call: Call) -> bool:
    """A slip in the spelling must not make it a real import."""
    given = {name.replace("-", "_"): value or "true" for name, value in call.request.query_params.items()}
    for name in given.keys() - {"dry_run"}:
        if hint := suggestion(name, ["dry_run"]):
            raise Refusal(400, f"there is no parameter {quoted(name)}{hint}")
    return converted(given, _Wishes).dry_run


@endpoint("POST", "definitions", "all-configuration", "definitions/{vhost}", tag=ADMINISTRATOR)
async def import_definitions(call: Call, vhost: str | None = None) -> Response | None:
    body, content_type = await call.raw_body(), call.request.headers.get("content-type", "")
    if content_type.startswith("multipart/form-data"):
        body = _uploaded_file(content_type, body)
    try:
        warnings = await call.perform(
            "import_definitions",
            documents=[body],
            vhost=vhost,
            dry_run=_is_dry_run(call),
            operator_policies_fixed=call.backend.management.operator_policy_changes_disabled,
        )
    except PreconditionFailed as error:
        return as_json(
            {"error": "bad_request", "reason": error.reason, "problems": error.reason.split("\n")}, 400
        )
    return as_json({"warnings": warnings}) if warnings else None
