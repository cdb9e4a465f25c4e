"""Health checks: 200 with {"status": "ok"}, or 503 with the reason."""

import time
from typing import Any, Final

from starlette.responses import Response

from broker.calls.samples import NodeSample
from broker.management.answering import Refusal, as_json, not_found
from broker.management.api.call import MONITORING, Call, Row, User, converted
from broker.management.api.routes import endpoint

_CHECKS: Final = "health/checks/"
_LEADERLESS: Final = _CHECKS + "quorum-queues-without-elected-leaders/"
_NO_LEADER: Final = "Detected quorum queues without an elected leader"
_RESOURCES: Final = {"disk": "disk space"}
_UNITS_S: Final = {"days": 86_400, "weeks": 7 * 86_400, "months": 365 * 86_400 // 12, "years": 365 * 86_400}
_PROTOCOLS: Final = {
    **dict.fromkeys(("amqp091", "amqp0.9.1", "amqp0-9-1", "amqp0_9_1"), "amqp"),
    **dict.fromkeys(("amqps", "amqp+tls", "amqp+ssl", "amqp/tls"), "amqp/ssl"),
    **dict.fromkeys(("management", "http_api", "management_ui", "ui", "http1", "http1.1"), "http"),
    **dict.fromkeys(("cli", "distribution"), "clustering"),
    "prometheus": "http/prometheus",
}


def _verdict(problem: str | None, **facts: Any) -> Response:
    if problem:
        return as_json({"status": "failed", "reason": problem, **facts}, 503)
    return as_json({"status": "ok", **facts})


def _alarm_verdict(alarms: list[Row], where: str) -> Response:
    rows = [
        {"node": one["node"], "resource": _RESOURCES.get(one["resource"], one["resource"])} for one in alarms
    ]
    return _verdict(f"There are alarms in effect {where}", alarms=rows) if rows else _verdict(None)


@endpoint("GET", _CHECKS + "alarms")
async def alarms(call: Call) -> Response:
    return _alarm_verdict(await call.perform("list_alarms"), "in the cluster")


@endpoint("GET", _CHECKS + "local-alarms")
async def local_alarms(call: Call) -> Response:
    own = [one for one in await call.perform("list_alarms") if one["node"] == call.backend.node_name]
    return _alarm_verdict(own, "on the node")


def _store_problem(call: Call, node: NodeSample | None) -> str | None:
    """The cause may name a file, which is not for everyone."""
    cause = next((store.failing for store in node.stores.values() if store.failing), None) if node else None
    return cause and "messages cannot be stored" + (f": {cause}" if call.user.has(MONITORING) else "")


async def _own_service(call: Call) -> Row:
    service: Row = await call.perform("describe_service")
    own = call.monitor.mirror.nodes.get(call.backend.node_name)
    return service | {"problem": service["problem"] or _store_problem(call, own)}


@endpoint("GET", _CHECKS + "is-in-service", tag=None)
@endpoint("GET", "healthchecks/node", _CHECKS + "virtual-hosts")
@endpoint("GET", "aliveness-test/{vhost}", may_enter=User.watches)
async def serving(call: Call, vhost: str | None = None) -> Response:
    """A worker has just answered, and the stores can write."""
    if vhost is not None and not await call.perform("has_vhost", name=vhost):
        raise not_found()
    return _verdict((await _own_service(call))["problem"])


@endpoint("GET", "healthchecks/node/{name}")
async def node_serving(call: Call, name: str) -> Response:
    mirror = await call.monitor.refresh()
    if name not in mirror.own.members:
        raise not_found()
    if not (node := mirror.nodes.get(name)):
        return _verdict(f"node {name} is not running")
    problem = "; ".join(node.suspensions) or (None if node.workers else "no worker answers")
    return _verdict(problem or _store_problem(call, node))


def _limit_verdict(call: Call, connections: int) -> Response:
    if (limit := call.backend.settings.connection_max) is not None and connections >= limit:
        return _verdict("node connection limit is reached", connections=connections)
    return _verdict(None)


@endpoint("GET", _CHECKS + "below-node-connection-limit", tag=None)
async def below_connection_limit(call: Call) -> Response:
    return _limit_verdict(call, (await _own_service(call))["connections"])


@endpoint("GET", _CHECKS + "ready-to-serve-clients", tag=None)
async def ready_to_serve(call: Call) -> Response:
    if (service := await _own_service(call))["problem"]:
        return _verdict(service["problem"])
    if not any(one["protocol"].startswith("amqp") for one in await _own_listeners(call)):
        return _verdict("no active listeners for AMQP/AMQPS")
    return _limit_verdict(call, service["connections"])


@endpoint("GET", _CHECKS + "reached-target-cluster-size", tag=None)
async def reached_cluster_size(call: Call) -> Response:
    size = await call.perform("cluster_size")
    if size["online"] >= size["target"]:
        return _verdict(None)
    return _verdict(
        "target cluster size not reached: {online} of {target} nodes are online".format(**size), **size
    )


@endpoint("GET", _CHECKS + "metadata-store/initialized")
async def has_definitions(call: Call) -> Response:
    return _verdict(await call.perform("check_metadata_store"))


@endpoint("GET", _CHECKS + "metadata-store/initialized/with-data")
async def has_vhosts(call: Call) -> Response:
    return _verdict(await call.perform("check_metadata_store", with_data=True))


def _queue_verdict(call: Call, problem: str, queues: list[Row]) -> Response:
    """It fails for everyone, and names only the queues that the user may see."""
    named = [one for one in queues if not one["virtual_host"] or call.user.sees(one["virtual_host"])]
    return _verdict(problem, queues=named) if queues else _verdict(None)


@endpoint("GET", _CHECKS + "node-is-quorum-critical", _CHECKS + "node-is-mirror-sync-critical")
async def quorum_critical(call: Call) -> Response:
    if not await call.perform("is_clustered"):
        return _verdict(None, reason="single node cluster")
    problem = "There are quorum queues that would lose their quorum if the target node is shut down"
    return _queue_verdict(call, problem, await call.perform("list_quorum_critical"))


@endpoint("GET", _LEADERLESS + "all-vhosts", _LEADERLESS + "vhost/{vhost}", may_enter=User.watches)
async def leaderless(call: Call, vhost: str | None = None) -> Response:
    queues = await call.perform("list_leaderless_queues", vhost=vhost)
    return _queue_verdict(call, _NO_LEADER, queues)


@endpoint("GET", _LEADERLESS + "all-vhosts/pattern/{pattern}")
@endpoint("GET", _LEADERLESS + "vhost/{vhost}/pattern/{pattern}", may_enter=User.watches)
async def leaderless_by_name(call: Call, pattern: str, vhost: str | None = None) -> Response:
    queues = await call.perform("list_leaderless_queues", vhost=vhost, pattern=pattern)
    # By trying patterns, anyone could spell out a name from the verdicts.
    return _queue_verdict(call, _NO_LEADER, [one for one in queues if call.user.watches(one["virtual_host"])])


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
    active = sorted({one["protocol"] for one in await _own_listeners(call)})
    if missing := [name for name in wanted if name not in active]:
        return _verdict("No active listener", missing=missing, protocols=active)
    return _verdict(None, protocols=active)


def _expiring(listener: Row, deadline_s: int) -> Row | None:
    dates = {
        f"{option}_expires_on": [
            time.strftime("%F %T", time.gmtime(one["not_after"]))
            for one in listener["certificates"]
            if one["option"] == option and one["not_after"] <= deadline_s
        ]
        for option in ("certfile", "cacertfile")
    }
    shown = ("node", "protocol", "interface", "port", "certfile", "cacertfile")
    return {name: listener[name] for name in shown} | dates if any(dates.values()) else None


@endpoint("GET", _CHECKS + "certificate-expiration/{within}/{unit}")
async def certificate_expiration(call: Call, within: str, unit: str) -> Response:
    """Of what is served, which may not be what the files hold."""
    if (unit := unit.lower()) not in _UNITS_S:
        raise Refusal(400, f"the unit must be one of {', '.join(_UNITS_S)}")
    deadline_s = int(time.time()) + converted(within, int) * _UNITS_S[unit]
    expired = [row for one in await call.perform("list_certificates") if (row := _expiring(one, deadline_s))]
    return _verdict("Certificates expiring", expired=expired) if expired else _verdict(None)
