"""A worker's samples. An idle queue or connection costs one comparison, and is not sent.

Each change is noted under the mark of the sample that saw it, so any number of monitors can follow.
"""

import copy
from collections import deque
from typing import Final, NamedTuple

from broker.front.context import FrontContext
from broker.node import worker_reports
from broker.node.samples import QueueSample, SampleWorker, WorkerSample
from broker.node.worker_links import WorkerLinks
from broker.queues.queue import MessageQueue
from broker.reports import QueueReport

GONE_MAX: Final = 4096  # A monitor that has missed more gets a complete sample.


class _Seen(NamedTuple):
    mark: int
    report: QueueReport
    next_index: int


def _may_differ(queue: MessageQueue, seen: _Seen) -> bool:
    """Much cheaper than a report. A recovery, a requeue, a purge and a page-out move no counter."""
    last, backlog, consumers = seen.report, queue.backlog, queue.consumers
    if last.counters != queue.counters or last.consumers != len(consumers.members):
        return True
    if seen.next_index != backlog.lanes[0].next_index:
        return True
    if consumers.active and consumers.active.id != last.active_consumer:
        return True
    if not (last.ready or last.unacknowledged or queue.storage.replication or len(backlog.lanes) > 1):
        return False
    in_memory = sum(len(lane.returned) + len(lane.fresh) for lane in backlog.lanes)
    return (last.ready, last.ready_in_memory) != (backlog.count, in_memory)


class Sampler:
    def __init__(self, front: FrontContext, links: WorkerLinks) -> None:
        self._front, self._links = front, links
        self._mark = self._followable_from = next(front.ids)
        self._queues: dict[int, _Seen] = {}
        self._connections: dict[int, tuple[int, object]] = {}
        self._gone: deque[tuple[int, int, bool]] = deque()  # The mark, the id, and whether it is a queue's.

    def take(self, call: SampleWorker) -> WorkerSample:
        front, previous = self._front, self._mark
        self._mark = next(front.ids)
        self._look_at_queues()
        self._look_at_connections()
        while len(self._gone) > GONE_MAX:
            self._followable_from = self._gone.popleft()[0]
        follows = next((mark for mark in call.marks if self._followable_from <= mark <= previous), None)
        after = follows or 0
        gone = [(which, is_queue) for mark, which, is_queue in self._gone if follows and mark > follows]
        return WorkerSample(
            mark=self._mark,
            follows=follows,
            report=worker_reports.report_worker(front, self._links),
            queues=[
                _sample_queue(front.host.queues[report.id], report)
                for mark, report, _ in self._queues.values()
                if mark > after
            ],
            gone_queues=[which for which, is_queue in gone if is_queue],
            connections=[
                worker_reports.report_connection(front.connections[which])
                for which, (mark, _) in self._connections.items()
                if mark > after
            ],
            gone_connections=[which for which, is_queue in gone if not is_queue],
            dropped=list(front.switchboard.dropped.values()),
            departed=list(front.departed),
        )

    def _look_at_queues(self) -> None:
        host, known = self._front.host, self._queues
        for queue_id in known.keys() - host.queues.keys():
            del known[queue_id]
            self._gone.append((self._mark, queue_id, True))
        suspects = [
            queue_id
            for queue_id, queue in host.queues.items()
            if queue_id not in known or _may_differ(queue, known[queue_id])
        ]
        for report in worker_reports.report_queues(host, suspects):
            report.counters = copy.copy(report.counters)
            known[report.id] = _Seen(self._mark, report, host.queues[report.id].backlog.lanes[0].next_index)

    def _look_at_connections(self) -> None:
        known, self._connections = self._connections, {}
        for one in self._front.connections.values():
            if one.is_writable and one.vhost:
                signs, last = (one.socket.traffic(), one.flow.state), known.pop(one.id, None)
                self._connections[one.id] = last if last and last[1] == signs else (self._mark, signs)
        self._gone.extend((self._mark, which, False) for which in known)


def _sample_queue(queue: MessageQueue, report: QueueReport) -> QueueSample:
    record, settings = queue.record, queue.settings
    limited = settings.max_length is not None or settings.max_length_bytes is not None
    waiting_room = queue.backlog.may_expire and settings.dead_letter_exchange is not None
    return QueueSample(record.vhost, record.name, record.type, report, limited, waiting_room)
