"""A worker's samples. An idle queue or connection costs one comparison, and is not sent."""

import copy

from broker.front.context import FrontContext
from broker.node import worker_reports
from broker.node.samples import QueueSample, SampleWorker, WorkerSample
from broker.node.worker_links import WorkerLinks
from broker.queues.queue import MessageQueue
from broker.reports import ConnectionReport, QueueReport


class Sampler:
    def __init__(self, front: FrontContext, links: WorkerLinks) -> None:
        self._front, self._links = front, links
        self._mark: int | None = None
        self._queues: dict[int, QueueReport] = {}
        self._connections: dict[int, object] = {}

    def take(self, call: SampleWorker) -> WorkerSample:
        front, follows = self._front, self._mark if self._mark in call.marks else None
        if follows is None:
            self._queues, self._connections = {}, {}
        self._mark = next(front.ids)
        gone_queues = list(self._queues.keys() - front.host.queues.keys())
        for queue_id in gone_queues:
            del self._queues[queue_id]
        known = self._connections
        connections = self._changed_connections()
        return WorkerSample(
            mark=self._mark,
            follows=follows,
            report=worker_reports.report_worker(front, self._links),
            queues=self._changed_queues(),
            gone_queues=gone_queues,
            connections=connections,
            gone_connections=list(known.keys() - self._connections.keys()),
            dropped=list(front.switchboard.dropped.values()),
            departed=list(front.departed),
        )

    def _changed_queues(self) -> list[QueueSample]:
        host, known = self._front.host, self._queues
        suspects = [
            queue_id
            for queue_id, queue in host.queues.items()
            if not (last := known.get(queue_id))
            or last.counters != queue.counters
            or last.consumers != len(queue.consumers.members)
            or last.ready  # A purge or a page-out counts nothing.
            or last.unacknowledged
        ]
        changed = []
        for report in worker_reports.report_queues(host, suspects):
            if report != known.get(report.id):
                report.counters = copy.copy(report.counters)
                known[report.id] = report
                changed.append(_sample_queue(host.queues[report.id], report))
        return changed

    def _changed_connections(self) -> list[ConnectionReport]:
        known, changed = self._connections, []
        self._connections = {}
        for one in self._front.connections.values():
            if one.is_writable and one.vhost:
                signs = self._connections[one.id] = (one.socket.traffic(), one.flow.state)
                if signs != known.get(one.id):
                    changed.append(worker_reports.report_connection(one))
        return changed


def _sample_queue(queue: MessageQueue, report: QueueReport) -> QueueSample:
    record, settings = queue.record, queue.settings
    limited = settings.max_length is not None or settings.max_length_bytes is not None
    waiting_room = queue.backlog.may_expire and settings.dead_letter_exchange is not None
    return QueueSample(record.vhost, record.name, record.type, report, limited, waiting_room)
