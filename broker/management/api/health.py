"""Health checks: 200 with {"status": "ok"}, or 503 with the reason."""

import ssl
import time
from typing import Any, Final

from starlette.responses import Response

from broker.management.answering import Refusal, as_json
from broker.management.api.call import MONITORING, Call, Row, converted
from broker.management.api.clients import current
from broker.management.api.routes import endpoint

_CHECKS: Final = "health/checks/"
_UNITS_S: Final = {"days": 86_400, "weeks": 7 * 86_400, "months": 30 * 86_400, "years": 365 * 86_400}
_PROTOCOLS: Final = {
    **dict.fromkeys(("amqp091", "amqp0.9.1", "amqp0-9-1", "amqp0_9_1"), "amqp"),
    **dict.fromkeys(("amqps", "amqp+tls", "amqp+ssl", "amqp/tls"), "amqp/ssl"),
    **dict.fromkeys(("management", "http_api", "management_ui"), "http"),
    "prometheus": "http/prometheus",
}


def _verdict(problem: str | None, **facts: Any) -> Response:
    if problem:
        return as_json({"status": "failed", "reason": problem, **facts}, 503)
    return as_json({"status": "ok", **facts})


def _alarm_verdict(alarms: list[Row]) -> Response:
    return _verdict("There are alarms in effect", alarms=alarms) if alarms else _verdict(None)


@endpoint("GET", _CHECKS + "alarms")
async def alarms(call: Call) -> Response:
    return _alarm_verdict(await call.perform("list_alarms"))


@endpoint("GET", _CHECKS + "local-alarms")
async def local_alarms(call: Call) -> Response:
    return _alarm_verdict(
        [one for one in await call.perform("list_alarms") if one["node"] == call.backend.node_name]
    )


@endpoint("GET", "healthchecks/node/{name}", tag=MONITORING)
@endpoint("GET", "healthchecks/node", "aliveness-test/{vhost}")
@endpoint("GET", *(_CHECKS + name for name in ("virtual-hosts", "is-in-service", "ready-to-serve-clients")))
@endpoint("GET", _CHECKS + "metadata-store/initialized", _CHECKS + "metadata-store/initialized/with-data")
async def serving(call: Call, vhost: str | None = None, name: str | None = None) -> Response:
    """A worker has just answered, and the stores can write."""
    if not (node := (await current(call, vhost)).nodes.get(name or call.backend.node_name)):
        return _verdict(f"node {name} is not running")
    if node.suspensions:
        return _verdict("; ".join(node.suspensions))
    if not node.workers:
        return _verdict("no worker answers")
    return _verdict(next((store.failing for store in node.stores.values() if store.failing), None))


@endpoint("GET", _CHECKS + "node-is-quorum-critical", _CHECKS + "node-is-mirror-sync-critical")
async def quorum_critical(call: Call) -> Response:
    if queues := await call.perform("list_quorum_critical"):
        return _verdict("There are queues that would stop if this node did", queues=queues)
    return _verdict(None)


async def _own_listeners(call: Call) -> list[Row]:
    return [one for one in await call.perform("list_listeners") if one["node"] == call.backend.node_name]


@endpoint("GET", _CHECKS + "port-listener/{port}")
async def port_listener(call: Call, port: str) -> Response:
    wanted, ports = converted(port, int), [one["port"] for one in await _own_listeners(call)]
    return (
        _verdict(None, port=wanted)
        if wanted in ports
        else _verdict("No active listener", missing=wanted, ports=ports)
    )


@endpoint("GET", _CHECKS + "protocol-listener/{names}")
async def protocol_listener(call: Call, names: str) -> Response:
    wanted = [_PROTOCOLS.get(name, name) for name in names.lower().split(",")]
    active = [one["protocol"] for one in await _own_listeners(call)]
    if missing := [name for name in wanted if name not in active]:
        return _verdict("No active listener", missing=missing, protocols=active)
    return _verdict(None, protocols=wanted)


def _expires_s(path: str) -> int:
    """Of the first certificate in the file. The standard library decodes one in no other way."""
    decoded = ssl._ssl._test_decode_cert(path)  # type: ignore[attr-defined]
    return ssl.cert_time_to_seconds(decoded["notAfter"])


@endpoint("GET", _CHECKS + "certificate-expiration/{within}/{unit}")
async def certificate_expiration(call: Call, within: str, unit: str) -> Response:
    if unit not in _UNITS_S:
        raise Refusal(400, f"the unit must be one of {', '.join(_UNITS_S)}")
    settings, deadline_s = call.backend.settings, int(time.time()) + converted(within, int) * _UNITS_S[unit]
    options = [
        one.ssl_options for one in (*call.backend.management.listeners, *settings.prometheus.listeners)
    ]
    options += [settings.ssl_options] if settings.ssl_listeners else []
    paths = sorted({path for one in options if one for path in (one.certfile, one.cacertfile) if path})
    try:
        expiries = {path: _expires_s(path) for path in paths}
    except OSError as error:
        return _verdict(f"a certificate cannot be read: {error}")
    expired = [
        {
            "node": call.backend.node_name,
            "certfile": path,
            "expires_on": time.strftime("%F %T", time.gmtime(at_s)),
        }
        for path, at_s in expiries.items()
        if at_s <= deadline_s
    ]
    return _verdict("Certificates expiring", expired=expired) if expired else _verdict(None)
