"""Findings."""

from starlette.responses import Response

from broker.management.answering import as_json
from broker.management.api.call import MONITORING, Call
from broker.management.api.clients import current
from broker.management.api.routes import endpoint
from broker.management.findings import Finding


def _may_see(call: Call, finding: Finding) -> bool:
    """An alarm stops everyone's publishers, so everyone is told."""
    subject = finding.object
    if subject.vhost is None:
        return finding.kind == "alarm" or call.user.has(MONITORING)
    if subject.type in ("connection", "channel"):
        seen = call.monitor.mirror.connections.get(subject.name.partition(" (")[0])
        return call.user.sees_client(seen.report.user if seen else "")
    return call.user.sees(subject.vhost)


@endpoint("GET", "findings", "findings/{vhost}")
async def list_findings(call: Call, vhost: str | None = None) -> Response:
    if vhost is not None:
        await current(call, vhost)
    chosen = (one for one in call.monitor.findings if vhost is None or one.object.vhost in (None, vhost))
    return as_json([one.row() for one in chosen if _may_see(call, one)])
