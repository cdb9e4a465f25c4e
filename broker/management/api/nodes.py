"""Nodes, and their memory."""

import msgspec

from broker.management.api import details
from broker.management.api.call import MONITORING, Call, Row, only
from broker.management.api.details import Details
from broker.management.api.routes import endpoint
from broker.node import protocol
from broker.node.application import DRAINED
from broker.node.samples import NodeSample, ProcessSample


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
