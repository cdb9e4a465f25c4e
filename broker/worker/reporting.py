"""Reads a worker's state into reports. It runs only when someone asks."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec

from broker import reports
from broker.bounds import BOUNDS
from broker.front.channel import Channel
from broker.front.context import FrontContext
from broker.front.subscription import Subscription
from broker.protocols.connection import Connection, Connections, Phase
from broker.queues.host import QueueHost
from broker.scheduling import Future, Scheduler, spawn
from broker.worker.links import WorkerLinks

T = TypeVar("T")
R = TypeVar("R")


async def in_turns(scheduler: Scheduler, items: Iterable[T], act: Callable[[T], R | None]) -> list[R]:
    """Clients are served between its slices, so an item may be gone when its turn comes."""
    results: list[R] = []

    def visit(item: T) -> None:
        if (result := act(item)) is not None:
            results.append(result)

    await scheduler.in_turns(list(items), BOUNDS.slice_count, visit)
    return results


def report_queues(host: QueueHost, ids: Iterable[int] | None) -> Future[list[reports.QueueReport]]:
    def report(queue_id: int) -> reports.QueueReport | None:
        return host.hosted[queue_id].report() if queue_id in host.hosted else None

    return spawn(in_turns(host.context.scheduler, host.hosted if ids is None else ids, report))


def report_connections(connections: Connections) -> Future[list[reports.ConnectionReport]]:
    def report(connection: Connection) -> reports.ConnectionReport | None:
        return report_connection(connection) if connection.is_writable else None

    return spawn(in_turns(connections.context.scheduler, connections, report))


def report_connection(connection: Connection) -> reports.ConnectionReport:
    transport, traffic = connection.transport, connection.socket.traffic()
    client, terms = connection.client, connection.terms
    states = {Phase.STARTING: "starting", Phase.OPEN: connection.flow.state}
    return reports.ConnectionReport(
        id=connection.id,
        worker=connection.context.worker,
        name=connection.name,
        state=states.get(connection.phase, "closing"),
        vhost=client.vhost.name if client else "",
        user=connection.user,
        mechanism=terms.mechanism,
        host=transport.local.host,
        port=transport.local.port,
        peer_host=transport.peer.host,
        peer_port=transport.peer.port,
        tls=transport.tls_report(),
        connected_at_ms=connection.connected_at_ms,
        heartbeat=terms.heartbeat,
        frame_max=terms.frame_max,
        channel_max=terms.channel_max,
        client_properties=terms.client_properties,
        bytes_in=traffic.bytes_in,
        bytes_out=traffic.bytes_out,
        reads=traffic.reads,
        writes=traffic.writes,
        memory=connection.memory(),
        send_pending=connection.socket.backlog,
        channels=[_report_channel(client.id, one) for one in client.channels.values() if not one.released]
        if client
        else [],
    )


def _report_channel(connection_id: int, channel: Channel) -> reports.ChannelReport:
    publisher, consumers = channel.publisher, channel.consumers
    held = Counter[Subscription]()
    for run in consumers.ledger:
        held[run.subscription] += run.end - run.first
    return reports.ChannelReport(
        connection=connection_id,
        number=channel.number,
        confirm=publisher.confirms is not None,
        transactional=channel.is_transactional,
        prefetch=consumers.prefetch,
        global_prefetch=consumers.shared_prefetch,
        unacknowledged=held.total(),
        unconfirmed=publisher.confirms.unconfirmed if publisher.confirms else 0,
        uncommitted=publisher.uncommitted.count if publisher.uncommitted else 0,
        acks_uncommitted=sum(run.end - run.first for run, _ in consumers.uncommitted or ()),
        publishes=publisher.counters,
        deliveries=msgspec.structs.replace(
            consumers.counters,
            redelivered=sum(one.redelivered for one in consumers.by_queue.values()),
            got_nothing=sum(one.got_nothing for one in consumers.by_queue.values()),
        ),
        consumers=[_report_consumer(one, held[one]) for one in consumers.by_tag.values()],
    )


def _report_consumer(subscription: Subscription, unacknowledged: int) -> reports.ConsumerReport:
    return reports.ConsumerReport(
        id=subscription.id,
        tag=subscription.options.tag,
        queue_id=subscription.queue.id,
        queue=subscription.queue.name,
        no_ack=subscription.options.no_ack,
        exclusive=subscription.options.exclusive,
        prefetch=subscription.prefetch,
        arguments=subscription.options.arguments,
        unacknowledged=unacknowledged,
        settled=subscription.settled,
        timeout_ms=round(1000 * subscription.timeout_s),
    )


def report_worker(front: FrontContext, links: WorkerLinks) -> reports.WorkerReport:
    deaths, by_reason = front.host.context.dead_lettered, Counter[str]()
    for (reason, _, strategy), count in deaths.items():
        by_reason[reason] += count * (strategy != "disabled")
    sizes, size_sum = front.routes.cache.sizes()
    return reports.WorkerReport(
        number=front.worker,
        front=front.counters,
        publishes=front.past_publishes,
        past_queues=front.host.past_counters,
        dead_lettered=dict(by_reason),
        exchanges=[(*name, *tally.read()) for name, tally in front.routes.tallies.items()],
        ring_fill={name: ring.unread / ring.capacity for name, ring in links.rings.items()},
        deaths=[(*kind, count) for kind, count in deaths.items()],
        sizes=sizes,
        size_sum=size_sum,
    )


def count_usage(connections: Connections, vhost: str, user: str) -> tuple[int, int, int]:
    clients = connections.clients()
    of_user = [one for one in clients if one.principal.name == user]
    of_vhost = sum(one.vhost.name == vhost for one in clients)
    return of_vhost, len(of_user), sum(len(one.channels) for one in of_user)
