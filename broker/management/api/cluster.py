"""The overview, nodes and findings."""

import platform
from typing import Final

import msgspec
from starlette.responses import Response

from broker import PRODUCT, RABBITMQ_VERSION, VERSION
from broker.definitions.records import DELAYED_EXCHANGE
from broker.definitions.topology import EXCHANGE_TYPES
from broker.management import monitor
from broker.management.answering import as_json
from broker.management.api import details
from broker.management.api.call import ADMINISTRATOR, MONITORING, Call, Row, only
from broker.management.api.clients import current
from broker.management.api.details import Details
from broker.management.api.routes import endpoint
from broker.management.figures import PublishFigures, QueueFigures, summed
from broker.management.findings import Finding
from broker.management.mirror import Mirror
from broker.management.series import Sum
from broker.node import protocol
from broker.node.application import DRAINED
from broker.node.samples import NodeSample, ProcessSample

_EXCHANGE_TYPES: Final = [
    {"name": name, "description": f"{name} exchange", "enabled": True}
    for name in (*EXCHANGE_TYPES, DELAYED_EXCHANGE)
]


class _ClusterName(msgspec.Struct):
    name: str


def _totals(call: Call, mirror: Mirror) -> Row:
    """Of everything, or of the user's own vhosts."""
    adding = Details(call, with_samples=True)
    if call.user.has(MONITORING):
        scopes: list[str | None] = [None]
        queues, publishes = QueueFigures(*summed(mirror.queues_by_type().values())), mirror.publishes()
    else:
        scopes = list(call.user.vhosts)
        queues = QueueFigures(
            *summed(one for vhost, one in mirror.queues_by_vhost().items() if vhost in scopes)
        )
        publishes = PublishFigures(
            *summed(one for vhost, one in mirror.publishes_by_vhost().items() if vhost in scopes)
        )
    of_queues, of_publishes = (
        Sum(tuple((kind, scope) for scope in scopes)) for kind in ("queues", "publishes")
    )
    stats = adding.add({}, of_queues, details.DELIVERIES, queues)
    return {
        "queue_totals": adding.add({}, of_queues, details.LENGTHS, queues),
        "message_stats": adding.add(stats, of_publishes, details.PUBLISHES, publishes),
        "churn_rates": Details(call).add({}, monitor.CHURN, details.CHURN, mirror.churn()),
    }


async def _object_totals(call: Call, mirror: Mirror) -> Row:
    user = call.user
    connections = [seen.report for seen in mirror.connections.values() if user.sees_client(seen.report.user)]
    exchanges = await call.perform("count_exchanges")
    vhosts = set(filter(user.sees, exchanges))
    queues = [seen.sample for (vhost, _), seen in mirror.queues.items() if vhost in vhosts]
    return {
        "connections": len(connections),
        "channels": sum(len(one.channels) for one in connections),
        "exchanges": sum(exchanges[vhost] for vhost in vhosts),
        "queues": mirror.own.queue_count if user.has(MONITORING) else len(queues),
        "consumers": sum(queue.report.consumers for queue in queues),
    }


@endpoint("GET", "overview")
async def overview(call: Call) -> Row:
    listeners = await call.perform("list_listeners") if call.user.has(MONITORING) else []
    mirror, node = await call.monitor.refresh(), call.backend.node_name
    prefix = call.backend.management.path_prefix
    return {
        "product_name": PRODUCT,
        "product_version": VERSION,
        "rabbitmq_version": RABBITMQ_VERSION,
        "management_version": RABBITMQ_VERSION,
        "erlang_version": "none",
        "erlang_full_version": f"none (Python {platform.python_version()})",
        "cluster_name": mirror.nodes[node].cluster_name,
        "node": node,
        "rates_mode": "basic",
        "disable_stats": False,
        "enable_queue_totals": False,
        "statistics_db_event_queue": 0,
        "default_queue_type": call.backend.settings.default_queue_type,
        "exchange_types": _EXCHANGE_TYPES,
        "listeners": [
            one | {"ip_address": one["interface"].strip("[]"), "socket_opts": {}} for one in listeners
        ],
        "contexts": [
            {
                "node": one["node"],
                "description": one["purpose"],
                "path": prefix or "/",
                "port": str(one["port"]),
            }
            for one in listeners
            if one["protocol"] in ("http", "https")
        ],
        **_totals(call, mirror),
        "object_totals": await _object_totals(call, mirror),
    }


@endpoint("GET", "cluster-name")
async def get_cluster_name(call: Call) -> Row:
    return {"name": await call.perform("get_cluster_name")}


@endpoint("PUT", "cluster-name", tag=ADMINISTRATOR)
async def put_cluster_name(call: Call) -> None:
    await call.perform(
        "set_global_parameter", name="cluster_name", value=(await call.body(_ClusterName)).name
    )


def _process_row(call: Call, node: NodeSample, process: ProcessSample) -> Row:
    rates, is_worker = (
        call.monitor.history.rates(("cpu", node.name, process.pid)),
        process.role == protocol.WORKER,
    )
    load = call.monitor.mirror.load_of(node.name, int(process.name.split()[1])) if is_worker else (None, None)
    row = msgspec.structs.asdict(process)
    del row["cpu_s"]
    return row | {
        "cpu": round(rates[0] / 1000, 3) if rates else 0.0,
        "connections": load[0],
        "queues": load[1],
    }


def _node_row(call: Call, node: NodeSample, adding: Details) -> Row:
    mirror = call.monitor.mirror
    row = {
        "name": node.name,
        "running": True,
        "being_drained": DRAINED in node.suspensions,
        "partitions": [],
        "uptime": round(1000 * node.uptime_s),
        "os_pid": next((str(process.pid) for process in node.processes), ""),
        "processors": node.cores,
        "enabled_plugins": node.plugins,
        "mem_limit": node.memory_limit,
        "mem_alarm": "memory" in node.alarms,
        "memory": {process.name: process.memory for process in node.processes},
        "disk_free_limit": node.disk_free_limit,
        "disk_free_alarm": "disk" in node.alarms,
        "fd_total": node.fd_limit,
        "sockets_used": sum(seen.node == node.name for seen in mirror.connections.values()),
        "sockets_total": node.fd_limit,
        "proc_used": len(node.processes),
        "proc_total": 1 << 20,  # Nothing limits them. Checks divide by this, so it is Erlang's default.
        "run_queue": 0,
        "processes": [_process_row(call, node, process) for process in node.processes],
    }
    return adding.add(row, ("node", node.name), details.NODE, (node.memory, node.disk_free, node.fd_used))


async def _node_rows(call: Call, adding: Details) -> list[Row]:
    mirror = await call.monitor.refresh()
    down = [name for name in mirror.own.members if name not in mirror.nodes]
    rows = [_node_row(call, node, adding) for node in mirror.nodes.values()]
    rows += [{"name": name, "running": False, "processes": []} for name in down]
    return [row | {"type": "ram" if row["name"] in mirror.own.ram_nodes else "disc"} for row in rows]


@endpoint("GET", "nodes", tag=MONITORING)
async def list_nodes(call: Call) -> list[Row]:
    return await _node_rows(call, Details(call))


@endpoint("GET", "nodes/{name}", tag=MONITORING)
async def get_node(call: Call, name: str) -> Row:
    return only(await _node_rows(call, Details(call, with_samples=True)), name=name)


@endpoint("GET", "feature-flags", tag=MONITORING)
async def list_feature_flags(call: Call) -> list[Row]:
    return list(await call.perform("list_feature_flags"))


@endpoint("PUT", "feature-flags/{name}/enable", tag=ADMINISTRATOR)
async def enable_feature_flag(call: Call, name: str) -> None:
    await call.perform("enable_feature_flag", name=name)


@endpoint("GET", "shovels", "shovels/{vhost}", "federation-links", "federation-links/{vhost}")
@endpoint("GET", "extensions", "deprecated-features", "deprecated-features/used")
async def list_what_leveret_lacks(call: Call, vhost: str | None = None) -> list[Row]:
    await current(call, vhost)
    return []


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
