"""Reads a worker's state into reports. It runs only when someone asks."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec

from broker import reports
from broker.amqp.properties import Properties
from broker.bounds import BOUNDS
from broker.front.channel import Channel
from broker.front.connection import Connection, Phase
from broker.front.context import FrontContext
from broker.front.subscription import Subscription
from broker.native.batch import ALL, IN_PERSISTENT, Batch
from broker.queues.host import QueueHost
from broker.queues.queue import MessageQueue
from broker.scheduling import Future, Scheduler, slices, spawn
from broker.worker.links import WorkerLinks

T = TypeVar("T")
R = TypeVar("R")


async def in_turns(scheduler: Scheduler, items: Iterable[T], act: Callable[[T], R | None]) -> list[R]:
    """Clients are served between its slices, so an item may be gone when its turn comes."""
    results: list[R] = []
    for number, piece in enumerate(slices(list(items), BOUNDS.slice_count)):
        if number:
            await scheduler.next_turn()
        results += (result for item in piece if (result := act(item)) is not None)
    return results


def report_queues(host: QueueHost, ids: Iterable[int] | None) -> Future[list[reports.QueueReport]]:
    def report(queue_id: int) -> reports.QueueReport | None:
        return report_queue(host.queues[queue_id]) if queue_id in host.queues else None

    return spawn(in_turns(host.context.scheduler, host.queues if ids is None else ids, report))


def report_connections(front: FrontContext) -> Future[list[reports.ConnectionReport]]:
    def report(connection: Connection) -> reports.ConnectionReport | None:
        return report_connection(connection) if connection.is_writable else None

    return spawn(in_turns(front.scheduler, front.connections.values(), report))


def _is_resident(batch: Batch) -> bool:
    """Its first message."""
    return bool(batch.count_within(1, ALL))


def _head_timestamp(queue: MessageQueue, fronts: list[Batch]) -> int | None:
    """As in RabbitMQ, the lower of those of the next message and of the oldest that awaits its ack."""
    held = (holder.held for holder in queue.holders.values() if holder.held_count)
    oldest = min(held, key=lambda batch: batch.entry().log_index, default=None)
    heads = (one.envelope() for one in (oldest, *fronts[:1]) if one and _is_resident(one))
    stamps = (Properties(head.properties).values.get("timestamp") for head in heads)
    return min((stamp for stamp in stamps if stamp is not None), default=None)


def count_ready_in_memory(queue: MessageQueue) -> int:
    count = sum(len(lane.returned) + len(lane.fresh) for lane in queue.backlog.lanes)
    return min(count, queue.dropping.ready_count())


def count_letters(queue: MessageQueue) -> int:
    """With the messages that are over its limit, and have yet to be read and sent."""
    if not (letters := queue.dead_letters):
        return 0
    return letters.count + queue.backlog.count - queue.dropping.ready_count()


def report_queue(queue: MessageQueue) -> reports.QueueReport:
    backlog, consumers, holders = queue.backlog, queue.consumers, queue.holders.values()
    fronts = [front for lane in backlog.lanes if (front := lane.returned or lane.fresh)]
    batches, letters, ready = queue.batches(), queue.dead_letters, queue.dropping.ready_count()
    resident = [batch.measure_resident() for batch in batches]
    stored = [batch.measure(IN_PERSISTENT) for batch in batches]
    stored += [lane.spilled_in(IN_PERSISTENT) for lane in backlog.lanes if lane.spills]
    held_in_memory = sum(holder.held.measure_resident().messages for holder in holders if holder.held_count)
    held_count = sum(holder.held_count for holder in holders)
    return reports.QueueReport(
        id=queue.record.id,
        ready=ready,
        unacknowledged=held_count,
        ready_body_size=backlog.body_size,
        unacknowledged_body_size=sum(holder.held.body_size for holder in holders),
        ready_in_memory=count_ready_in_memory(queue),
        memory=queue.memory(),
        consumers=len(consumers.members),
        consumers_with_room=sum(one.in_rotation and one.has_room() for one in consumers.members),
        active_consumer=consumers.active.id if consumers.active else None,
        oldest_enqueued_ms=min((front.entry().enqueued_ms for front in fronts), default=None),
        counters=queue.counters,
        persistent=sum(totals.messages for totals in stored),
        persistent_body_size=sum(totals.body_size for totals in stored),
        body_size_in_memory=sum(totals.body_size for totals in resident),
        head_timestamp=_head_timestamp(queue, fronts),
        disk_reads=queue.storage.read_count,
        disk_writes=queue.storage.written_count,
        utilisation=queue.utilisation(),
        unacknowledged_on_disk=held_count - held_in_memory,
        dead_letters=count_letters(queue),
        dead_letters_body_size=backlog.parking.body_size if backlog.parking else 0,
        obstacle=letters.obstacle if letters else None,
        ready_high=sum(lane.count for lane in backlog.lanes if lane.number),
        ready_returned=sum(len(lane.returned) for lane in backlog.lanes),
        is_head_on_disk=backlog.count > 0 and not (fronts and _is_resident(fronts[0])),
    )


def report_connection(connection: Connection) -> reports.ConnectionReport:
    transport, traffic = connection.transport, connection.socket.traffic()
    states = {Phase.STARTING: "starting", Phase.OPEN: connection.flow.state}
    return reports.ConnectionReport(
        id=connection.id,
        worker=connection.context.worker,
        name=connection.name,
        state=states.get(connection.phase, "closing"),
        vhost=connection.vhost.name if connection.vhost else "",
        user=connection.user,
        mechanism=connection.mechanism,
        host=transport.local.host,
        port=transport.local.port,
        peer_host=transport.peer.host,
        peer_port=transport.peer.port,
        tls=transport.tls_report(),
        connected_at_ms=connection.connected_at_ms,
        heartbeat=connection.heartbeat,
        frame_max=connection.frame_max,
        channel_max=connection.channel_max,
        client_properties=connection.client_properties,
        bytes_in=traffic.bytes_in,
        bytes_out=traffic.bytes_out,
        reads=traffic.reads,
        writes=traffic.writes,
        memory=connection.memory(),
        send_pending=connection.socket.backlog,
        channels=[
            _report_channel(channel) for channel in connection.channels.values() if not channel.released
        ],
    )


def _report_channel(channel: Channel) -> reports.ChannelReport:
    publisher, consumers, transaction = channel.publisher, channel.consumers, channel.publisher.transaction
    held = Counter[Subscription]()
    for run in channel.ledger:
        held[run.subscription] += run.end - run.first
    return reports.ChannelReport(
        connection=channel.connection.id,
        number=channel.number,
        confirm=publisher.confirms is not None,
        transactional=transaction is not None,
        prefetch=consumers.prefetch,
        global_prefetch=consumers.shared_prefetch,
        unacknowledged=held.total(),
        unconfirmed=publisher.confirms.unconfirmed if publisher.confirms else 0,
        uncommitted=transaction.uncommitted if transaction else 0,
        acks_uncommitted=sum(run.end - run.first for run, _ in transaction.settled) if transaction else 0,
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
        tag=subscription.tag,
        queue_id=subscription.queue.id,
        queue=subscription.queue.name,
        no_ack=subscription.no_ack,
        exclusive=subscription.exclusive,
        prefetch=subscription.prefetch,
        arguments=subscription.arguments,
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


def count_usage(front: FrontContext, vhost: str, user: str) -> tuple[int, int, int]:
    live = [one for one in front.connections.values() if one.vhost and one.phase <= Phase.OPEN]
    of_user = [one for one in live if one.user == user]
    of_vhost = sum(one.vhost is not None and one.vhost.name == vhost for one in live)
    return of_vhost, len(of_user), sum(len(one.channels) for one in of_user)
