"""Reads a classic or quorum queue into a report. It runs only when someone asks."""

import copy
from typing import Final

from broker.amqp.properties import Properties
from broker.native.batch import ALL, IN_PERSISTENT, Batch
from broker.queues.dropping import is_limited
from broker.queues.queue import MessageQueue
from broker.queues.report import QueueReport, QueueSample

WATCHED_MEMORY_MIN: Final = 1 << 20  # Below it, a fall that moves no count is not worth looking for.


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


def _count_ready_in_memory(queue: MessageQueue) -> int:
    count = sum(len(lane.returned) + len(lane.fresh) for lane in queue.backlog.lanes)
    return min(count, queue.dropping.ready_count())


def _count_letters(queue: MessageQueue) -> int:
    """With the messages that are over its limit, and have yet to be read and sent."""
    if not (letters := queue.dead_letters):
        return 0
    return letters.count + queue.backlog.count - queue.dropping.ready_count()


def report_queue(queue: MessageQueue) -> QueueReport:
    backlog, consumers, holders = queue.backlog, queue.consumers, queue.holders.values()
    fronts = [front for lane in backlog.lanes if (front := lane.returned or lane.fresh)]
    batches, letters, ready = queue.batches(), queue.dead_letters, queue.dropping.ready_count()
    resident = [batch.measure_resident() for batch in batches]
    stored = [batch.measure(IN_PERSISTENT) for batch in batches]
    stored += [lane.spilled_in(IN_PERSISTENT) for lane in backlog.lanes if lane.spills]
    held_in_memory = sum(holder.held.measure_resident().messages for holder in holders if holder.held_count)
    held_count = sum(holder.held_count for holder in holders)
    return QueueReport(
        id=queue.record.id,
        ready=ready,
        unacknowledged=held_count,
        ready_body_size=backlog.body_size,
        unacknowledged_body_size=sum(holder.held.body_size for holder in holders),
        ready_in_memory=_count_ready_in_memory(queue),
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
        dead_letters=_count_letters(queue),
        dead_letters_body_size=backlog.parking.body_size if backlog.parking else 0,
        obstacle=letters.obstacle if letters else None,
        ready_high=sum(lane.count for lane in backlog.lanes if lane.number),
        ready_returned=sum(len(lane.returned) for lane in backlog.lanes),
        is_head_on_disk=backlog.count > 0 and not (fronts and _is_resident(fronts[0])),
    )


def may_differ(queue: MessageQueue, last: QueueReport) -> bool:
    """Much cheaper than a report. A recovery, a requeue, a purge and a page-out move no counter."""
    backlog, consumers = queue.backlog, queue.consumers
    if last.counters != queue.counters or last.consumers != len(consumers.members):
        return True
    if consumers.active and consumers.active.id != last.active_consumer:
        return True
    if last.consumers and last.utilisation != queue.utilisation():
        return True
    letters = queue.dead_letters
    if letters and (last.dead_letters, last.obstacle) != (_count_letters(queue), letters.obstacle):
        return True
    if last.memory >= WATCHED_MEMORY_MIN and last.memory != queue.memory():
        return True
    if not (last.ready or last.unacknowledged or queue.storage.replication or len(backlog.lanes) > 1):
        return False
    return (last.ready, last.ready_in_memory) != (queue.dropping.ready_count(), _count_ready_in_memory(queue))


def sample_queue(queue: MessageQueue) -> QueueSample:
    record, settings, report = queue.record, queue.settings, report_queue(queue)
    report.counters = copy.copy(report.counters)
    waiting_room = queue.backlog.may_expire and settings.dead_letter_exchange is not None
    return QueueSample(record.vhost, record.name, record.type, report, is_limited(settings), waiting_room)
