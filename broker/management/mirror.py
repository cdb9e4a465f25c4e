"""The broker's present state, pieced together from samples of what has changed."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from broker.calls.samples import NodeSample, QueueSample, WorkerSample
from broker.front.context import LOCAL_ID_BITS
from broker.management import figures
from broker.management.figures import ChurnFigures, PublishFigures, QueueFigures, summed
from broker.native.routes import SIZE_BOUNDS
from broker.queues.counters import QueueCounters
from broker.reports import ChannelReport, ConnectionReport, DroppedReport

Name = tuple[str, str]  # A vhost, and a name in it.
_COUNTED_OF_QUEUES: Final = ("disk_reads", "disk_writes")
_COUNTED_OF_CONNECTIONS: Final = ("bytes_in", "bytes_out", "reads", "writes")


class SeenQueue(NamedTuple):
    node: str
    sample: QueueSample
    figures: QueueFigures


class SeenConnection(NamedTuple):
    node: str
    report: ConnectionReport


def channel_name(connection: ConnectionReport, channel: ChannelReport) -> str:
    return f"{connection.name} ({channel.number})"


@dataclass
class _Worker:
    last: WorkerSample
    queues: dict[int, SeenQueue] = field(default_factory=dict)
    connections: dict[int, ConnectionReport] = field(default_factory=dict)
    publishes: PublishFigures = field(default_factory=PublishFigures)
    exchanges: dict[Name, int] = field(default_factory=dict)  # How many each has taken,
    routed: dict[Name, int] = field(default_factory=dict)  # and how many it has put in queues.

    def count_publishes(self) -> PublishFigures:
        live = (channel.publishes for one in self.connections.values() for channel in one.channels)
        counted = [self.last.report.publishes, *(counters for counters in live if counters.published)]
        return PublishFigures(*summed(map(figures.of_publishes, counted)))

    def churn(self) -> ChurnFigures:
        front = self.last.report.front
        return ChurnFigures(
            front.connections_opened,
            front.connections_closed,
            front.channels_opened,
            front.channels_closed,
            front.queues_declared,
        )


class Mirror:
    """Totals only grow, also when a queue is deleted or a worker is restarted."""

    def __init__(self) -> None:
        self.nodes: dict[str, NodeSample] = {}
        self.queues: dict[Name, SeenQueue] = {}
        self.connections: dict[str, SeenConnection] = {}
        self.counted = Counter[str]()  # Totals of objects that come and go, as far as they were seen.
        self.counted_by_vhost: defaultdict[str, Counter[str]] = defaultdict(Counter)
        # Whoever follows changes empties these. A name that is gone may have come back since.
        self.changed_queues: set[Name] = set()
        self.changed_connections: set[str] = set()
        self.gone: set[tuple[str, ...]] = set()
        self._workers: dict[tuple[str, int], _Worker] = {}
        self._dead_workers: dict[int, _Worker] = {}  # By serial.
        self._past_queues: defaultdict[str, QueueFigures] = defaultdict(QueueFigures)  # By vhost.
        self._vhost_publishes: defaultdict[str, PublishFigures] = defaultdict(PublishFigures)
        self._vhost_published = Counter[str]()

    @property
    def own(self) -> NodeSample:
        return next(iter(self.nodes.values()))

    @property
    def marks(self) -> list[int]:
        return [worker.last.mark for worker in self._workers.values()]

    def samples(self, node: str | None = None) -> Iterator[WorkerSample]:
        return (worker.last for (of, _), worker in self._workers.items() if node in (None, of))

    def load_of(self, node: str, number: int) -> tuple[int, int]:
        """A worker's connections and queues."""
        worker = self._workers.get((node, number))
        return (len(worker.connections), len(worker.queues)) if worker else (0, 0)

    def channels(self) -> Iterator[tuple[SeenConnection, ChannelReport]]:
        return ((seen, channel) for seen in self.connections.values() for channel in seen.report.channels)

    def forget_changes(self) -> None:
        self.changed_queues, self.changed_connections, self.gone = set(), set(), set()

    # Taking samples in

    def take(self, nodes: list[NodeSample]) -> None:
        known, self.nodes = self.nodes, {node.name: node for node in nodes}
        for place in [place for place in self._workers if place[0] not in self.nodes]:
            self._bury(self._workers.pop(place))
        left: list[ConnectionReport] = []
        for node in nodes:
            if last := known.get(node.name):
                node.stores = last.stores | node.stores
                if not node.processes:
                    node.processes, node.stalled = last.processes, last.stalled
            for sample in node.workers:
                worker = self._worker_of(node.name, sample)
                self._take_queues(node.name, worker, sample)
                self._take_exchanges(worker, sample)
                left += map(worker.connections.pop, worker.connections.keys() & sample.gone_connections)
                for report in sample.connections:
                    worker.connections[report.id] = report
                    self._take_connection(node.name, report)
                worker.publishes = worker.count_publishes()
                sample.queues, sample.connections = [], []
        for report in left:  # Last, since it may only have moved to another worker.
            self._drop_connection(report)

    def _worker_of(self, node: str, sample: WorkerSample) -> _Worker:
        place = (node, sample.report.number)
        self._dead_workers.pop(sample.mark >> LOCAL_ID_BITS, None)  # Its node was only out of reach.
        worker = self._workers.setdefault(place, _Worker(sample))
        if worker.last.mark >> LOCAL_ID_BITS != sample.mark >> LOCAL_ID_BITS:
            self._bury(worker)
            worker = self._workers[place] = _Worker(sample)
        elif sample.follows is None:
            sample.gone_queues = list(worker.queues.keys() - {one.report.id for one in sample.queues})
            sample.gone_connections = list(worker.connections.keys() - {one.id for one in sample.connections})
        worker.last = sample
        return worker

    def _take_queues(self, node: str, worker: _Worker, sample: WorkerSample) -> None:
        for queue_id in worker.queues.keys() & sample.gone_queues:
            self._drop_queue(worker.queues.pop(queue_id))
        for queue in sample.queues:
            last = worker.queues.get(queue.report.id)
            self._count(_COUNTED_OF_QUEUES, queue.vhost, queue.report, last and last.sample.report)
            seen = worker.queues[queue.report.id] = SeenQueue(node, queue, figures.of_queue(queue.report))
            name = (queue.vhost, queue.name)
            if name in self.queues and self.queues[name].sample.report.id != queue.report.id:
                self.gone.add(("queue", *name))
            self.queues[name] = seen
            self.changed_queues.add(name)

    def _take_exchanges(self, worker: _Worker, sample: WorkerSample) -> None:
        taken = {(vhost, name): count for vhost, name, count, _ in sample.report.exchanges}
        for name, count in taken.items():
            self._vhost_published[name[0]] += max(0, count - worker.exchanges.get(name, 0))
        routed = {(vhost, name): count for vhost, name, _, count in sample.report.exchanges}
        self.counted["routed"] += sum(max(0, n - worker.routed.get(name, 0)) for name, n in routed.items())
        worker.exchanges, worker.routed = taken, routed

    def _take_connection(self, node: str, report: ConnectionReport) -> None:
        last = self.connections.get(report.name)
        self._count(_COUNTED_OF_CONNECTIONS, report.vhost, report, last and last.report)
        before = {one.number: one for one in last.report.channels} if last else {}
        growths = []
        for channel in report.channels:
            grown, old = figures.of_publishes(channel.publishes), before.pop(channel.number, None)
            if old and old.publishes.published <= grown.publish:
                grown = _minus(grown, figures.of_publishes(old.publishes))
            elif old:  # Another channel has taken its number.
                self.gone.add(("channel", channel_name(report, channel)))
            growths.append(grown)
        self.gone.update(("channel", channel_name(report, channel)) for channel in before.values())
        totals = self._vhost_publishes
        totals[report.vhost] = PublishFigures(*summed([totals[report.vhost], *growths]))
        self.connections[report.name] = SeenConnection(node, report)
        self.changed_connections.add(report.name)

    def _count(self, fields: tuple[str, ...], vhost: str, new: object, old: object | None) -> None:
        for name in fields:
            growth = max(0, getattr(new, name) - getattr(old, name, 0))
            self.counted[name] += growth
            self.counted_by_vhost[vhost][name] += growth

    def _drop_queue(self, seen: SeenQueue) -> None:
        name, past = (seen.sample.vhost, seen.sample.name), self._past_queues
        past[name[0]] = QueueFigures(*summed([past[name[0]], seen.figures.without_levels()]))
        if self.queues.get(name) is seen:
            del self.queues[name]
            self.gone.add(("queue", *name))

    def _drop_connection(self, report: ConnectionReport) -> None:
        if (seen := self.connections.get(report.name)) and seen.report is report:
            del self.connections[report.name]
            self.gone.add(("connection", report.name))
            self.gone.update(("channel", channel_name(report, channel)) for channel in report.channels)

    def _bury(self, worker: _Worker) -> None:
        past = worker.last.report.past_queues
        for seen in worker.queues.values():
            self._drop_queue(seen)
            past.setdefault(seen.sample.type, QueueCounters()).add(seen.sample.report.counters)
        for report in worker.connections.values():
            self._drop_connection(report)
        self._dead_workers[worker.last.mark >> LOCAL_ID_BITS] = _Worker(
            worker.last, publishes=worker.publishes
        )

    # Totals

    def _all_workers(self) -> list[_Worker]:
        return [*self._workers.values(), *self._dead_workers.values()]

    def publishes(self) -> PublishFigures:
        return PublishFigures(*summed(worker.publishes for worker in self._all_workers()))

    def churn(self) -> ChurnFigures:
        return ChurnFigures(*summed(worker.churn() for worker in self._all_workers()))._replace(
            queue_created=self.own.queues_created,
            queue_deleted=self.own.queues_deleted,
        )

    def logins(self) -> tuple[int, int]:
        """Those that succeeded, and those that failed."""
        fronts = [worker.last.report.front for worker in self._all_workers()]
        return sum(one.logins_succeeded for one in fronts), sum(one.logins_failed for one in fronts)

    def deaths(self) -> Counter[tuple[str, str, str]]:
        """By reason, queue type and dead-letter strategy."""
        reports = (worker.last.report for worker in self._all_workers())
        return sum((Counter({row[:3]: row[3] for row in one.deaths}) for one in reports), Counter())

    def sizes(self) -> tuple[list[int], int]:
        """How many published bodies fell in each range that SIZE_BOUNDS marks out, and their bytes."""
        reports = [worker.last.report for worker in self._all_workers() if worker.last.report.sizes]
        counts = summed([[0] * (len(SIZE_BOUNDS) + 1), *(one.sizes for one in reports)])
        return list(counts), sum(one.size_sum for one in reports)

    def queues_by_type(self) -> dict[str, QueueFigures]:
        rows = defaultdict(list)
        for worker in self._all_workers():
            for kind, counters in worker.last.report.past_queues.items():
                rows[kind].append(figures.of_counters(counters))
        for seen in self.queues.values():
            rows[seen.sample.type].append(seen.figures)
        return {kind: QueueFigures(*summed(of_kind)) for kind, of_kind in rows.items()}

    def queues_by_vhost(self) -> dict[str, QueueFigures]:
        rows = defaultdict(list, {vhost: [past] for vhost, past in self._past_queues.items()})
        for (vhost, _), seen in self.queues.items():
            rows[vhost].append(seen.figures)
        return {vhost: QueueFigures(*summed(of_vhost)) for vhost, of_vhost in rows.items()}

    def publishes_by_vhost(self) -> dict[str, PublishFigures]:
        """Exchanges know also of channels that came and went between samples."""
        dropped = Counter[str]()
        for report in self.dropped().values():
            dropped[report.vhost] += report.count
        return {
            vhost: self._vhost_publishes[vhost]._replace(publish=count, drop_unroutable=dropped[vhost])
            for vhost, count in self._vhost_published.items()
        }

    def keep_vhosts(self, names: set[str]) -> None:
        totals = (self._past_queues, self._vhost_publishes, self._vhost_published, self.counted_by_vhost)
        gone = {vhost for by_vhost in totals for vhost in by_vhost} - names
        for by_vhost in totals:
            for vhost in gone:
                by_vhost.pop(vhost, None)

    def exchanges(self) -> dict[Name, tuple[int, int]]:
        """Messages in and out."""
        totals: dict[Name, tuple[int, int]] = {}
        for sample in self.samples():
            for vhost, name, taken, routed in sample.report.exchanges:
                so_far = totals.get((vhost, name), (0, 0))
                totals[vhost, name] = (so_far[0] + taken, so_far[1] + routed)
        return totals

    def dropped(self) -> dict[Name, DroppedReport]:
        totals: dict[Name, DroppedReport] = {}
        for one in sorted(
            (one for sample in self.samples() for one in sample.dropped), key=lambda r: r.count
        ):
            name = (one.vhost, one.exchange)
            count = one.count + (totals[name].count if name in totals else 0)
            totals[name] = DroppedReport(*name, count, one.key, one.connection, one.user)
        return totals


def _minus(new: PublishFigures, old: PublishFigures) -> PublishFigures:
    return PublishFigures(*(a - b for a, b in zip(new, old, strict=True)))
