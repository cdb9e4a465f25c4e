"""A worker's samples. An idle queue or connection costs one comparison, and is not sent.

Each change is noted under the mark of the sample that saw it, so any number of monitors can follow.
"""

import copy
from collections import deque
from typing import Final, NamedTuple

from broker.calls.samples import QueueSample, SampleWorker, WorkerSample
from broker.front.connection import Connection
from broker.front.context import FrontContext
from broker.queues.queue import MessageQueue
from broker.reports import ConnectionReport
from broker.scheduling import Future, spawn
from broker.worker import reporting
from broker.worker.links import WorkerLinks
from broker.worker.reporting import count_letters, count_ready_in_memory

GONE_MAX: Final = 4096  # A monitor that has missed more gets a complete sample.
WATCHED_MEMORY_MIN: Final = 1 << 20  # Below it, a fall that moves no count is not worth looking for.


class _Seen(NamedTuple):
    mark: int
    sample: QueueSample
    next_index: int


def _may_differ(queue: MessageQueue, seen: _Seen) -> bool:
    """Much cheaper than a report. A recovery, a requeue, a purge and a page-out move no counter."""
    last, backlog, consumers = seen.sample.report, queue.backlog, queue.consumers
    if last.counters != queue.counters or last.consumers != len(consumers.members):
        return True
    if seen.next_index != backlog.lanes[0].next_index:
        return True
    if consumers.active and consumers.active.id != last.active_consumer:
        return True
    if last.consumers and last.utilisation != queue.utilisation():
        return True
    letters = queue.dead_letters
    if letters and (last.dead_letters, last.obstacle) != (count_letters(queue), letters.obstacle):
        return True
    if last.memory >= WATCHED_MEMORY_MIN and last.memory != queue.memory():
        return True
    if not (last.ready or last.unacknowledged or queue.storage.replication or len(backlog.lanes) > 1):
        return False
    return (last.ready, last.ready_in_memory) != (queue.dropping.ready_count(), count_ready_in_memory(queue))


class Sampler:
    def __init__(self, front: FrontContext, links: WorkerLinks) -> None:
        self._front, self._links = front, links
        self._mark = self._followable_from = next(front.ids)
        self._queues: dict[int, _Seen] = {}
        self._connections: dict[int, tuple[int, object]] = {}
        self._gone: deque[tuple[int, int, bool]] = deque()  # The mark, the id, and whether it is a queue's.
        self._last: Future[WorkerSample] | None = None

    def take(self, call: SampleWorker) -> Future[WorkerSample]:
        self._last = spawn(self._take_after(self._last, call))
        return self._last

    async def _take_after(self, last: Future[WorkerSample] | None, call: SampleWorker) -> WorkerSample:
        if last:
            await last
        front, previous = self._front, self._mark
        self._mark = next(front.ids)
        follows = next((mark for mark in call.marks if self._followable_from <= mark <= previous), None)
        after = follows or 0
        await reporting.in_turns(front.scheduler, front.host.queues.values(), self._look_at_queue)
        connections = await reporting.in_turns(
            front.scheduler, front.connections.values(), lambda one: self._look_at_connection(one, after)
        )
        # The rest is of one moment, or what went meanwhile would be counted both alive and in the past.
        self._note_gone()
        gone = [(which, is_queue) for mark, which, is_queue in self._gone if follows and mark > follows]
        while len(self._gone) > GONE_MAX:
            self._followable_from = self._gone.popleft()[0]
        return WorkerSample(
            mark=self._mark,
            follows=follows,
            report=reporting.report_worker(front, self._links),
            queues=[seen.sample for seen in self._queues.values() if seen.mark > after],
            gone_queues=[which for which, is_queue in gone if is_queue],
            connections=[self._current(one) for one in connections if one.id in self._connections],
            gone_connections=[which for which, is_queue in gone if not is_queue],
            dropped=list(front.routes.dropped.values()),
            departed=list(front.departed),
        )

    def _look_at_queue(self, queue: MessageQueue) -> None:
        seen = self._queues.get(queue.record.id)
        if not queue.removed and (not seen or _may_differ(queue, seen)):
            self._queues[queue.record.id] = _Seen(
                self._mark, _sample_queue(queue), queue.backlog.lanes[0].next_index
            )

    def _look_at_connection(self, connection: Connection, after: int) -> ConnectionReport | None:
        if not (connection.is_writable and connection.vhost):
            return None
        signs, last = (
            (connection.socket.traffic(), connection.flow.state, connection.memory()),
            self._connections.get(connection.id),
        )
        if not last or last[1] != signs:
            last = self._connections[connection.id] = (self._mark, signs)
        return reporting.report_connection(connection) if last[0] > after else None

    def _current(self, report: ConnectionReport) -> ConnectionReport:
        connection = self._front.connections[report.id]
        for one in report.channels:
            channel = connection.channels.get(one.number)
            if not channel or channel.publisher.counters is not one.publishes:
                return reporting.report_connection(connection)
        return report

    def _note_gone(self) -> None:
        for queue_id in self._queues.keys() - self._front.host.queues.keys():
            del self._queues[queue_id]
            self._gone.append((self._mark, queue_id, True))
        for which in self._connections.keys() - {
            one.id for one in self._front.connections.values() if one.is_writable
        }:
            del self._connections[which]
            self._gone.append((self._mark, which, False))


def _sample_queue(queue: MessageQueue) -> QueueSample:
    record, settings, report = queue.record, queue.settings, reporting.report_queue(queue)
    report.counters = copy.copy(report.counters)
    limited = settings.max_length is not None or settings.max_length_bytes is not None
    waiting_room = queue.backlog.may_expire and settings.dead_letter_exchange is not None
    return QueueSample(record.vhost, record.name, record.type, report, limited, waiting_room)
