"""Queues."""

import logging
from typing import Any

from broker.calls import protocol
from broker.calls.operations import Perform
from broker.definitions import accounts, plain, queue_settings, topology
from broker.definitions.catalog import VhostCatalog
from broker.definitions.edit import Edit
from broker.definitions.records import Queue
from broker.node.application import Application
from broker.operations.across import ask_all_workers, ask_owner
from broker.operations.clients import process_id
from broker.operations.cluster.members import other_node
from broker.operations.cluster.replication import placement_row, worker_of
from broker.operations.scope import vhosts_named
from broker.operations.slicing import map_in_slices
from broker.operations.table import Row, operation
from broker.queues import links
from broker.queues.counters import QueueCounters
from broker.reports import QueueReport

log = logging.getLogger("leveret.queue")

_NO_REPORT = QueueReport(0, utilisation=0)


def message_stats(counters: QueueCounters) -> Row:
    """Totals since the queue's worker started."""
    return {
        "publish": counters.published,
        "deliver": counters.delivered,
        "deliver_no_ack": counters.delivered_no_ack,
        "get": counters.got,
        "get_no_ack": counters.got_no_ack,
        "get_empty": counters.got_nothing,
        "deliver_get": counters.delivered + counters.delivered_no_ack + counters.got + counters.got_no_ack,
        "redeliver": counters.redelivered,
        "ack": counters.acknowledged,
    }


def _quorum_fields(vhost: VhostCatalog, queue: Queue, report: QueueReport) -> Row:
    limit = queue_settings.effective_settings(vhost, queue).delivery_limit
    return {
        "delivery_limit": "unlimited" if limit is None else limit,
        "messages_ready_high": report.ready_high,
        "messages_ready_normal": report.ready - report.ready_high,
        "messages_ready_returned": report.ready_returned,
    }


def queue_row(
    app: Application, vhost: VhostCatalog, queue: Queue, report: QueueReport | None, typed: bool = False
) -> Row:
    """Without a report, the queue's worker is being restarted, or its node is down."""
    state, report = ("running", report) if report else ("down", _NO_REPORT)
    policy, operator_policy = (vhost.policy_for(queue, operator=operator) for operator in (False, True))
    in_memory = report.ready_in_memory + report.unacknowledged_in_memory
    body_size = report.ready_body_size + report.unacknowledged_body_size
    placement = placement_row(app, queue)
    node = placement["node"]
    if report is not _NO_REPORT and placement["stalled"]:
        state = "minority"
    if not (app.member or typed or queue.kind.has_majority):
        placement = {"node": node, "pid": placement["pid"]}
    if queue.kind.has_majority:
        placement |= _quorum_fields(vhost, queue, report)
    return plain.queue(queue, typed=typed) | {
        **placement,
        "id": queue.id,
        "worker": worker_of(app, queue),
        "state": state,
        "exclusive": bool(queue.exclusive_to),
        "owner_pid": process_id(node, queue.exclusive_to) if queue.exclusive_to else None,
        "internal": False,
        "internal_owner": False,
        "policy": policy and policy.name,
        "operator_policy": operator_policy and operator_policy.name,
        "effective_policy_definition": queue_settings.policy_definition(vhost, queue),
        "messages": report.ready + report.unacknowledged,
        "messages_ready": report.ready,
        "messages_unacknowledged": report.unacknowledged,
        "messages_ready_ram": report.ready_in_memory,
        "messages_unacknowledged_ram": report.unacknowledged_in_memory,
        "messages_ram": in_memory,
        "message_bytes": body_size,
        "message_bytes_ready": report.ready_body_size,
        "message_bytes_unacknowledged": report.unacknowledged_body_size,
        "message_bytes_ram": report.body_size_in_memory,
        "messages_paged_out": report.ready + report.unacknowledged - in_memory,
        "message_bytes_paged_out": body_size - report.body_size_in_memory,
        "messages_persistent": report.persistent,
        "message_bytes_persistent": report.persistent_body_size,
        "messages_dlx": report.dead_letters,
        "message_bytes_dlx": report.dead_letters_body_size,
        "head_message_timestamp": report.head_timestamp,
        "disk_reads": report.disk_reads,
        "disk_writes": report.disk_writes,
        "memory": report.memory,
        "consumers": report.consumers,
        "consumer_capacity": report.consumer_utilisation,
        "consumer_utilisation": report.consumer_utilisation,
        "oldest_enqueued_ms": report.oldest_enqueued_ms,
        "message_stats": message_stats(report.counters),
    }


@operation
async def list_queues(
    app: Application,
    *,
    vhost: str | None = None,
    name: str | None = None,
    among: list[tuple[str, str]] | None = None,
    typed: bool = False,
) -> list[Row]:
    """`among` picks by vhost and name. With `typed`, arguments are [name, type, value] triples."""
    if among is None:
        chosen = [
            (each, queue)
            for each in vhosts_named(app, vhost)
            for queue in (each.queues.values() if name is None else [each.queue(name)])
        ]
    else:
        places = ((app.registry.catalog.vhosts.get(where), which) for where, which in among)
        chosen = [(each, each.queues[which]) for each, which in places if each and which in each.queues]
    ids = None if vhost is None and among is None else [queue.id for _, queue in chosen]
    reports = {
        one.id: one for _, some in await ask_all_workers(app, protocol.ReportQueues(ids)) for one in some
    }

    def row(place: tuple[VhostCatalog, Queue]) -> Row | None:
        each, queue = place
        is_living = queue.id in app.registry.catalog.queues_by_id
        return queue_row(app, each, queue, reports.get(queue.id), typed) if is_living else None

    return await map_in_slices(row, chosen)


@operation
async def declare_queue(
    app: Application,
    *,
    vhost: str,
    name: str,
    durable: bool = True,
    auto_delete: bool = False,
    arguments: dict[str, Any] | None = None,
    node: str | None = None,
) -> bool:
    """With a `node`, it is as if a client of that node had declared it."""
    if node and (other := other_node(app, node)):
        given = {"vhost": vhost, "name": name, "durable": durable, "auto_delete": auto_delete}
        return bool(await other.ask(Perform("declare_queue", given | {"arguments": arguments})))
    queue = Queue(
        vhost, name, durable=durable, auto_delete=auto_delete, arguments=plain.encoded_table(arguments)
    )

    def rule(edit: Edit) -> bool:
        catalog = edit.catalog.vhost(vhost)
        if name not in catalog.queues:
            accounts.check_name("queue", name)
            topology.refuse_reserved_name("queue", name)
        return topology.declare_queue(
            edit, topology.with_queue_type(catalog, queue, app.settings.default_queue_type)
        )

    return await app.registry.change(rule)


@operation
async def purge_queue(app: Application, *, vhost: str, name: str) -> int:
    """Returns how many messages went. Unacknowledged ones stay."""
    queue = app.registry.catalog.vhost(vhost).queue(name)
    count = await ask_owner(app, queue, protocol.ActOnQueue(links.Purge(queue.id)))
    log.info("Purged %d messages from %s", count, queue)
    return count


@operation
async def delete_queue(
    app: Application, *, vhost: str, name: str, if_empty: bool = False, if_unused: bool = False
) -> int:
    """Returns how many messages were ready."""
    queue = app.registry.catalog.vhost(vhost).queue(name)
    if (cause := placement_row(app, queue)["stalled"]) and not (if_empty or if_unused):
        await app.registry.change(lambda edit: topology.delete_queue(edit, queue.id))
        log.warning("Deleted %s, which was stalled: %s", queue, cause)
        return 0
    count = await ask_owner(app, queue, protocol.ActOnQueue(links.Delete(queue.id, if_unused, if_empty)))
    log.info("Deleted %s with %d messages", queue, count)
    return count
