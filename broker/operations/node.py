"""The node as a whole: its state, its limits, its settings and its log."""

import contextlib
import logging
import os
import platform
import resource
import ssl
from typing import TYPE_CHECKING

import psutil
import trio

from broker import PRODUCT, RABBITMQ_VERSION, VERSION
from broker.amqp.errors import PreconditionFailed
from broker.calls import protocol
from broker.config import render
from broker.config.limits import parse_disk_free_limit, parse_memory_watermark
from broker.ipc.trio_control import gather
from broker.node.application import DRAINED, Application
from broker.operations.log import list_log_files
from broker.operations.plugins import list_feature_flags
from broker.operations.policies import get_cluster_name
from broker.operations.table import Row, node_operation, operation

if TYPE_CHECKING:
    from broker.node.supervisor import Supervisor

log = logging.getLogger("leveret.node")

_PURPOSES = {
    "amqp": "AMQP 0-9-1",
    "amqp/ssl": "AMQP 0-9-1 over TLS",
    "http": "HTTP API",
    "https": "HTTP API over TLS (HTTPS)",
    "http/prometheus": "Prometheus exporter API over HTTP",
    "https/prometheus": "Prometheus exporter API over TLS (HTTPS)",
    "clustering": "inter-node communication",
}


@node_operation
async def ping(node: "Supervisor") -> Row:
    state = {"running": node.is_running, "starting": node.is_starting}
    suspensions = sorted(node.application.suspensions) if node.application else []
    return {"pid": os.getpid(), "rabbitmq_version": RABBITMQ_VERSION, "suspensions": suspensions, **state}


@node_operation
async def stop(node: "Supervisor") -> int:
    """Returns the process to wait for."""
    node.ask_to_exit()
    return os.getpid()


@node_operation
async def stop_app(node: "Supervisor") -> None:
    await node.stop_application()


@node_operation
async def start_app(node: "Supervisor") -> None:
    await node.restart_application()


@operation
async def list_listeners(app: Application) -> list[Row]:
    return [
        {
            "node": app.environment.node_name,
            "protocol": one.protocol,
            "interface": f"[{one.address[0]}]" if ":" in one.address[0] else one.address[0],
            "port": one.address[1],
            "purpose": _PURPOSES.get(one.protocol, one.protocol),
        }
        for one in app.listeners
    ]


@operation
async def list_alarms(app: Application) -> list[Row]:
    by_node = {app.environment.node_name: app.alarms.active} | app.mode.others_alarms()
    return [
        {"type": "resource_limit", "resource": name, "node": node}
        for node, names in by_node.items()
        for name in names
    ]


@operation
async def list_faults(app: Application) -> list[str]:
    """What keeps the node from serving its vhosts in full."""
    faults = [f"{child.name} is not running" for child in app.children if not child.control]
    stores = await gather(app.tell(app.stores, protocol.ReportStore()))
    return faults + [f"messages cannot be stored: {store.failing}" for store in stores if store.failing]


def _open_files(pids: list[int]) -> int:
    count = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            count += psutil.Process(pid).num_fds()
    return count


@node_operation
async def status(node: "Supervisor") -> Row:
    environment, loaded = node.environment, node.loaded
    with node.while_running() as app:
        alarms, catalog = app.alarms, app.registry.catalog
        counters = [report.front for report in await app.ask_workers(protocol.ReportWorker())]
        used = alarms.memory_by_pid()
        processes = {child.name: child.process.pid for child in app.children if child.process}
        processes = {"supervisor": os.getpid(), **processes}
        watermark, total = alarms.memory_watermark, sum(used.values())
        return {
            "pid": os.getpid(),
            "node": environment.node_name,
            "os": platform.system(),
            "uptime": int(trio.current_time() - node.started_at_s),
            "is_under_maintenance": DRAINED in app.suspensions,
            "product_name": loaded.settings.product_name or PRODUCT,
            "product_version": loaded.settings.product_version or VERSION,
            "tags": list(loaded.settings.node_tags.items()),
            "crypto_lib_version": ssl.OPENSSL_VERSION,
            "rabbitmq_version": RABBITMQ_VERSION,
            "erlang_version": f"none (Python {platform.python_version()})",
            "workers": len(app.workers),
            "os_processes": processes,
            "enabled_plugin_file": environment.enabled_plugins_file,
            "active_plugins": sorted(loaded.settings.plugins.running),
            "data_directory": environment.data_dir,
            "config_files": loaded.files,
            "log_files": await list_log_files(node),
            "alarms": [one for one in await list_alarms(app) if one["node"] == environment.node_name],
            "memory": {name: used.get(pid, 0) for name, pid in processes.items()}
            | {"total": {"rss": total, "allocated": total}},
            "total_memory": alarms.total_memory,
            "vm_memory_calculation_strategy": "rss",
            "vm_memory_high_watermark_setting": {"relative": watermark.relative}
            if watermark.absolute is None
            else {"absolute": watermark.absolute},
            "vm_memory_high_watermark_limit": alarms.memory_limit,
            "file_descriptors": {
                "total_used": _open_files(app.pids()),
                "total_limit": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
            },
            "disk_free": alarms.disk_free(),
            "disk_free_limit": alarms.disk_free_limit,
            "totals": {
                "connection_count": sum(one.connections_opened - one.connections_closed for one in counters),
                "queue_count": sum(len(vhost.queues) for vhost in catalog.vhosts.values()),
                "virtual_host_count": len(catalog.vhosts),
            },
            "listeners": await list_listeners(app),
        }


async def single_node_status(app: Application) -> Row:
    node = app.environment.node_name
    versions = {"rabbitmq_name": PRODUCT, "rabbitmq_version": RABBITMQ_VERSION, "product_version": VERSION}
    return {
        "cluster_name": await get_cluster_name(app),
        "disk_nodes": [node],
        "ram_nodes": [],
        "running_nodes": [node],
        "versions": {node: versions},
        "cpu_cores": {node: len(os.sched_getaffinity(0))},
        "maintenance_status": {
            node: "marked for maintenance" if DRAINED in app.suspensions else "not under maintenance"
        },
        "partitions": {},
        "alarms": await list_alarms(app),
        "listeners": {node: await list_listeners(app)},
    }


@operation
async def describe_cluster(app: Application) -> Row:
    """The part of `cluster_status` that is the same with one node or with many."""
    return {
        "cluster_tags": list(app.settings.cluster_tags.items()),
        "feature_flags": await list_feature_flags(app),
    }


@node_operation
async def discover_peers(node: "Supervisor") -> list[str]:
    return list(node.loaded.settings.cluster.nodes)


@operation
async def set_vm_memory_high_watermark(app: Application, *, value: str, absolute: bool = False) -> None:
    try:
        app.alarms.set_limits(memory=parse_memory_watermark(value, absolute=absolute))
    except ValueError as error:
        raise PreconditionFailed(str(error)) from None
    await _in_force(app)


@operation
async def set_disk_free_limit(app: Application, *, value: str, relative: bool = False) -> None:
    try:
        app.alarms.set_limits(disk=parse_disk_free_limit(value, relative=relative))
    except ValueError as error:
        raise PreconditionFailed(str(error)) from None
    await _in_force(app)


@operation
async def watch_disk_space(app: Application, *, watch: bool) -> None:
    log.warning("Free disk space is %s", "watched again" if watch else "not watched, until the next start")
    app.alarms.watch_disk(watch)
    await _in_force(app)


async def _in_force(app: Application) -> None:
    await app.ask_workers(protocol.SetAlarms(app.alarms_in_force))
    await app.mode.publish_liveness()


@node_operation
async def environment(node: "Supervisor") -> str:
    return render.render_environment(node.effective_settings)
