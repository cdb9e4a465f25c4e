"""The messages that wait in delayed exchanges."""

from broker.calls import protocol
from broker.definitions.records import Queue
from broker.node.application import Application
from broker.operations.across import ask_all_workers
from broker.operations.cluster.replication import placement_row
from broker.operations.scope import vhosts_named
from broker.operations.slicing import map_in_slices
from broker.operations.table import Row, operation
from broker.queues.report import QueueReport

_PLACEMENT = ("leader", "members", "online", "in_sync", "minimum_in_sync", "failures_survivable")


def _row(app: Application, queue: Queue, report: QueueReport | None) -> Row:
    """Without a report, no node serves it, or an older one does, which gives none."""
    placement = placement_row(app, queue)
    problem = placement["stalled"]
    if not problem and report and report.obstacle:
        problem = f"messages that are due wait for {report.obstacle}"
    return {
        "vhost": queue.vhost,
        "name": queue.name,
        "state": "stalled" if placement["stalled"] else "running" if report else "unknown",
        "messages_delayed": report and report.ready,
        "messages_held_up": report and report.dead_letters,
        "messages_dropped": report and report.counters.discarded,
        "problem": problem,
        **{name: placement[name] for name in _PLACEMENT},
    }


@operation
async def list_delayed_exchanges(app: Application, *, vhost: str | None = None) -> list[Row]:
    queues = [queue for each in vhosts_named(app, vhost) for queue in each.delays.values()]
    answers = await ask_all_workers(app, protocol.ReportQueues([queue.id for queue in queues]))
    reports = {one.id: one for _, some in answers for one in some}
    return await map_in_slices(lambda queue: _row(app, queue, reports.get(queue.id)), queues)
