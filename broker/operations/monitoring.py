"""Samples for a monitor, and what the management process has found in them."""

import contextlib
import os
import resource
from collections.abc import Iterator
from typing import TYPE_CHECKING, Final, TypeVar

import msgspec
import psutil
import trio

from broker.calls import protocol
from broker.calls.operations import Perform
from broker.calls.samples import NodeSample, ProcessSample, SampleUsage, SampleWorker
from broker.cluster.placement import why_stalled
from broker.ipc.control import Request
from broker.ipc.trio_control import gather
from broker.node.application import Application
from broker.node.children import Child
from broker.node.management_host import ManagementHost, ReportFindings
from broker.node.persistent_store import sample_losses
from broker.operations.cluster.redundancy import sample_redundancy
from broker.operations.cluster.replication import queues_and_states
from broker.operations.policies import get_cluster_name
from broker.operations.table import Row, node_operation, operation
from broker.reports import UsageReport

if TYPE_CHECKING:
    from broker.node.supervisor import Supervisor


R = TypeVar("R")
# A stalled disk or process is when a monitor is needed most, so it does not wait for them.
STORE_PATIENCE_S: Final = 0.5
WORKER_PATIENCE_S: Final = 5.0
NODE_PATIENCE_S: Final = 7.0


async def _answers_within(seconds: float, children: list[Child], request: Request[R]) -> dict[str, R]:
    asked = {child.name: child.control.channel.call(request) for child in children if child.control}
    with trio.move_on_after(seconds):
        await gather(asked.values())
    return {name: answer.result() for name, answer in asked.items() if answer.done and not answer.error}


def _host(node: "Supervisor") -> ManagementHost | None:
    return next((one for one in node.services if isinstance(one, ManagementHost)), None)


def _sample_processes(app: Application) -> Iterator[ProcessSample]:
    places = [("supervisor", "supervisor", os.getpid(), 0)]
    places += [(one.name, one.role, one.process.pid, one.restarts) for one in app.children if one.process]
    memory = app.alarms.memory_by_pid()
    for name, role, pid, restarts in places:
        with contextlib.suppress(psutil.Error, KeyError):
            process = psutil.Process(pid)
            yield ProcessSample(
                name, role, pid, restarts, memory[pid], sum(process.cpu_times()[:2]), process.num_fds()
            )


def _stalled_queues(app: Application) -> list[tuple[str, str, str]]:
    if not (member := app.member):
        return []
    view = member.view
    live = set(view.live)
    causes = ((queue, why_stalled(state, live, view.name_of)) for queue, state in queues_and_states(member))
    return [(queue.vhost, queue.name, cause) for queue, cause in causes if cause and not queue.kind.is_hidden]


@node_operation
async def sample(
    node: "Supervisor", *, marks: list[int], with_processes: bool = True, own_only: bool = False
) -> list[NodeSample]:
    """One for each node that answers, this one first. Without `with_processes` it is cheaper, and has
    no stores or stalled queues either."""
    with node.while_running() as app:
        host = _host(node)
        asked = app.stores if with_processes else []
        stores = await _answers_within(STORE_PATIENCE_S, asked, protocol.ReportStore())
        workers = await _answers_within(WORKER_PATIENCE_S, app.workers, SampleWorker(marks))
        own = NodeSample(
            name=app.environment.node_name,
            cluster_name=await get_cluster_name(app),
            uptime_s=trio.current_time() - node.started_at_s,
            cores=len(os.sched_getaffinity(0)),
            plugins=sorted(node.loaded.settings.plugins.enabled),
            alarms=app.alarms.active,
            memory_limit=app.alarms.memory_limit,
            disk_free=app.alarms.disk_free(),
            disk_free_limit=app.alarms.disk_free_limit,
            fd_limit=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
            queues_created=host.queues_created if host else 0,
            queues_deleted=host.queues_deleted if host else 0,
            processes=list(_sample_processes(app)) if with_processes else [],
            vhosts=list(app.registry.catalog.vhosts),
            queue_count=sum(len(vhost.queues) for vhost in app.registry.catalog.vhosts.values()),
            suspensions=sorted(app.suspensions),
            members=list(app.mode.node_names().values()),
            stalled=_stalled_queues(app) if with_processes else [],
            silent=[one.name for one in (*asked, *app.workers) if one.name not in {*stores, *workers}],
            stores=stores,
            workers=list(workers.values()),
            tls=app.tls.statuses,
            unknown_queues=app.unknown_queues.summary,
            strays=node.clustering.describe_strays() if node.local else [],
            lost=await sample_losses(app, app.mode, stores),
        )
        if own_only:
            return [own]
        own.ram_nodes = app.mode.ram_nodes()
        if with_processes and app.member:
            with trio.move_on_after(WORKER_PATIENCE_S):
                own.redundancy = await sample_redundancy(app, app.member)
        call = Perform("sample", {"marks": marks, "with_processes": with_processes, "own_only": True})
        others = await app.mode.ask_others(call, NODE_PATIENCE_S)
        return [own, *(msgspec.convert(answer[0], NodeSample) for answer in others.values())]


@operation
async def sample_usage(app: Application) -> list[UsageReport]:
    """Of this node's workers."""
    return list((await _answers_within(WORKER_PATIENCE_S, app.workers, SampleUsage())).values())


@operation
async def sample_exchanges(app: Application) -> list[tuple[str, str, str, int]]:
    """The vhost, name, type and number of bindings of each but the default ones."""
    return [
        (vhost.name, name, exchange.type, len(vhost.bindings_from.get(name, ())))
        for vhost in app.registry.catalog.vhosts.values()
        for name, exchange in vhost.exchanges.items()
        if name
    ]


@node_operation
async def list_findings(node: "Supervisor") -> list[Row] | None:
    """None if no management process is watching."""
    with node.while_running():
        host = _host(node)
        if host and host.child and host.child.control:
            return await host.child.control.ask(ReportFindings())
        return None
