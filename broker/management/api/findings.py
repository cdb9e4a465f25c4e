"""Findings, with only those words that the user could also read elsewhere in the API."""

from starlette.responses import Response

from broker.amqp.errors import AccessRefused, NotFound
from broker.management.answering import as_json
from broker.management.api.call import ADMINISTRATOR, MONITORING, Call
from broker.management.api.clients import current
from broker.management.api.routes import endpoint
from broker.management.findings.finding import OfClient, OfMessages, OfNodes, OfVhost, Secret


async def _may_read(call: Call, messages: OfMessages) -> bool:
    source = messages.source
    if call.user.has(ADMINISTRATOR) or messages.sender == call.user.name:
        return True
    place = {"vhost": source.vhost or "", "kind": source.type, "name": source.name}
    try:
        await call.perform_as_user("require_may_read", key=messages.key, **place)
    except (AccessRefused, NotFound):
        return False
    return True


async def _may_see(call: Call, secret: Secret) -> bool:
    match secret:
        case OfNodes():
            return call.user.has(MONITORING)
        case OfVhost(vhost):
            return call.user.sees(vhost)
        case OfClient(user):
            return call.user.sees_client(user)
        case OfMessages():
            return await _may_read(call, secret)


@endpoint("GET", "findings", "findings/{vhost}")
async def list_findings(call: Call, vhost: str | None = None) -> Response:
    if vhost is not None:
        await current(call, vhost)
    chosen = [
        one
        for one in call.monitor.findings
        if (vhost is None or one.object.vhost in (None, vhost))
        and (one.secret is None or await _may_see(call, one.secret))
    ]
    secrets = {secret for one in chosen for secret in one.secrets()}
    seen = {secret for secret in secrets if await _may_see(call, secret)}
    return as_json([one.row(seen.__contains__) for one in chosen])
