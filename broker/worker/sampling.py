"""A worker's samples. An idle queue or connection costs one comparison, and is not sent.

Each change is noted under the mark of the sample that saw it, so any number of monitors can follow.
"""

from collections import deque
from typing import Final, NamedTuple

from broker.calls.samples import QueueSample, SampleWorker, WorkerSample
from broker.protocols.connection import Connection, Connections
from broker.queues.hosted import HostedQueue
from broker.reports import ConnectionReport
from broker.scheduling import Future, spawn
from broker.worker import reporting
from broker.worker.links import WorkerLinks

GONE_MAX: Final = 4096  # A monitor that has missed more gets a complete sample.


class _Seen(NamedTuple):
    mark: int
    sample: QueueSample


class Sampler:
    def __init__(self, connections: Connections, links: WorkerLinks) -> None:
        self._open, self._front, self._links = connections, connections.context, links
        self._mark = self._followable_from = next(self._front.ids)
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
        await reporting.in_turns(front.scheduler, front.host.hosted.values(), self._look_at_queue)
        connections = await reporting.in_turns(
            front.scheduler, self._open, lambda one: self._look_at_connection(one, after)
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

    def _look_at_queue(self, queue: HostedQueue) -> None:
        seen = self._queues.get(queue.record.id)
        if sample := queue.sample(seen.sample if seen else None):
            self._queues[queue.record.id] = _Seen(self._mark, sample)

    def _look_at_connection(self, connection: Connection, after: int) -> ConnectionReport | None:
        if not (connection.is_writable and connection.client):
            return None
        signs, last = (
            (connection.socket.traffic(), connection.flow.state, connection.memory()),
            self._connections.get(connection.id),
        )
        if not last or last[1] != signs:
            last = self._connections[connection.id] = (self._mark, signs)
        return reporting.report_connection(connection) if last[0] > after else None

    def _current(self, report: ConnectionReport) -> ConnectionReport:
        connection = self._open.by_id[report.id]
        for one in report.channels:
            channel = connection.client and connection.client.channels.get(one.number)
            if not channel or channel.publisher.counters is not one.publishes:
                return reporting.report_connection(connection)
        return report

    def _note_gone(self) -> None:
        for queue_id in self._queues.keys() - self._front.host.hosted.keys():
            del self._queues[queue_id]
            self._gone.append((self._mark, queue_id, True))
        for which in self._connections.keys() - {one.id for one in self._open if one.is_writable}:
            del self._connections[which]
            self._gone.append((self._mark, which, False))
