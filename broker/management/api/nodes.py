"""Nodes, and their memory."""

import msgspec

from broker.calls import protocol
from broker.calls.samples import NodeSample, ProcessSample
from broker.front.context import LOCAL_ID_BITS
from broker.management import counts
from broker.management.answering import not_found
from broker.management.api import details, facts, memory
from broker.management.api.attempts import Logins
from broker.management.api.call import ADMINISTRATOR, MONITORING, Call, Row, only
from broker.management.api.details import Details
from broker.management.api.routes import endpoint
from broker.management.mirror import Mirror
from broker.node.application import DRAINED


class _Wishes(msgspec.Struct):
    memory: bool = False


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
        "mem_calculation_strategy": memory.STRATEGY,
        "rates_mode": facts.RATES_MODE,
        "exchange_types": facts.EXCHANGES,
        "disk_free_limit": node.disk_free_limit,
        "disk_free_alarm": "disk" in node.alarms,
        "fd_total": node.fd_limit,
        "sockets_total": node.fd_limit,
        "proc_total": 1 << 20,  # Nothing limits them. Checks divide by this, so it is Erlang's default.
        "run_queue": 0,
        "processes": [_process_row(call, node, process) for process in node.processes],
    }
    counted = counts.of_node(mirror, node)
    for group in (details.NODE_LEVELS, details.NODE_COUNTS):
        adding.add(row, ("node counts", node.name), group, counted)
    syncing_s = sum(store.sync_seconds for store in node.stores.values())
    row["io_sync_avg_time"] = round(1000 * syncing_s / max(1, counted.io_sync_count), 3)
    return adding.add(row, ("node", node.name), details.NODE, (node.memory, node.disk_free, node.fd_used))


def _facts(known: Row | None) -> Row:
    if not known:
        return {}
    return {
        **known["versions"],
        **known["files"],
        "auth_mechanisms": facts.offered("mechanism", *known["auth_mechanisms"]),
        "contexts": facts.contexts(known),
    }


async def _node_rows(call: Call, adding: Details) -> list[Row]:
    mirror = await call.monitor.refresh()
    down = [name for name in mirror.own.members if name not in mirror.nodes]
    known = await call.perform("list_node_facts")
    rows = [_node_row(call, node, adding) | _facts(known.get(node.name)) for node in mirror.nodes.values()]
    rows += [{"name": name, "running": False, "processes": []} for name in down]
    return [row | {"type": "ram" if row["name"] in mirror.own.ram_nodes else "disc"} for row in rows]


@endpoint("GET", "nodes", tag=MONITORING)
async def list_nodes(call: Call) -> list[Row]:
    return await _node_rows(call, Details(call))


@endpoint("GET", "nodes/{name}", tag=MONITORING)
async def get_node(call: Call, name: str) -> Row:
    row = only(await _node_rows(call, Details(call, with_samples=True)), name=name)
    return row | await get_memory(call, name) if call.query(_Wishes).memory else row


async def _named(call: Call, name: str) -> tuple[Mirror, NodeSample | None]:
    """None if that member does not answer."""
    mirror = await call.monitor.refresh()
    if name not in mirror.own.members:
        raise not_found()
    return mirror, mirror.nodes.get(name)


@endpoint("GET", "nodes/{name}/memory", tag=MONITORING)
async def get_memory(call: Call, name: str) -> Row:
    mirror, node = await _named(call, name)
    return {"memory": memory.in_bytes(mirror, node) if node else "not_available"}


@endpoint("GET", "nodes/{name}/memory/relative", tag=MONITORING)
async def get_relative_memory(call: Call, name: str) -> Row:
    mirror, node = await _named(call, name)
    return {"memory": memory.in_percent(mirror, node) if node else "not_available"}


@endpoint("GET", "nodes/{name}/memory/ets", "nodes/{name}/memory/ets/{owner}", tag=MONITORING)
@endpoint("GET", "nodes/{name}/memory/ets/{owner}/relative", tag=MONITORING)
async def get_erlang_tables(call: Call, name: str, owner: str = "") -> Row:
    await _named(call, name)
    return {"ets_tables_memory": "no_tables"}


@endpoint("DELETE", "reset", "reset/{name}", tag=ADMINISTRATOR)
async def forget_samples(call: Call, name: str | None = None) -> None:
    """Each node's API keeps samples of the whole cluster. This one's go."""
    if name is not None and not (await _named(call, name))[1]:
        raise not_found()
    call.monitor.history.forget_past()


async def _logins(call: Call, name: str) -> dict[str, dict[int, Logins]]:
    """By protocol, and then by the process that counted them. Only this node's API is asked."""
    mirror, _ = await _named(call, name)
    fronts = {sample.mark >> LOCAL_ID_BITS: sample.report.front for sample in mirror.samples(name)}
    counted = {
        "amqp091": {key: Logins(one.logins_succeeded, one.logins_failed) for key, one in fronts.items()}
    }
    if name == call.backend.node_name:
        counted["http"] = {-1: call.backend.attempts.http}
    return counted


@endpoint("GET", "auth/attempts/{name}", tag=MONITORING)
async def list_attempts(call: Call, name: str) -> list[Row]:
    logins = {key: call.backend.attempts.since_reset(one) for key, one in (await _logins(call, name)).items()}
    return [
        {
            "protocol": key,
            "auth_attempts": sum(one),
            "auth_attempts_failed": one.failed,
            "auth_attempts_succeeded": one.succeeded,
        }
        for key, one in logins.items()
        if any(one)
    ]


@endpoint("GET", "auth/attempts/{name}/source", tag=MONITORING)
async def list_attempts_by_source(call: Call, name: str) -> list[Row]:
    """As in RabbitMQ by default, they are not kept by address. The log has each one that failed."""
    await _named(call, name)
    return []


@endpoint("DELETE", "auth/attempts/{name}", "auth/attempts/{name}/source", tag=MONITORING)
async def reset_attempts(call: Call, name: str) -> None:
    for counted in (await _logins(call, name)).values():
        call.backend.attempts.reset(counted)
