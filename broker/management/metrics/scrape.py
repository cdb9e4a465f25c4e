"""What one scrape has to tell from, and the shape in which it is told."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from broker.management.figures import PublishFigures, QueueFigures, summed
from broker.management.findings import Finding
from broker.management.mirror import Mirror, Name, SeenQueue
from broker.reports import UsageReport

T = TypeVar("T")
Labels = tuple[str, ...]
Rows = Iterable[tuple[Labels, float | None]]  # A row without a value is left out.


@dataclass
class Scrape:
    mirror: Mirror  # Of this node alone.
    queues: list[SeenQueue]  # Those that were asked for.
    findings: list[Finding]
    unreachable_count: int
    http_logins: tuple[int, int]  # Those that succeeded, and those that failed.
    vhosts: frozenset[str] = frozenset()  # Those that were asked for. Empty stands for all.
    # These three cost more, and are fetched only for the metrics that need them.
    usage: list[UsageReport] = field(default_factory=list)
    exchanges: list[tuple[str, str, str, int]] = field(default_factory=list)  # vhost, name, type, bindings
    stored_head_timestamps: dict[Name, int | None] = field(default_factory=dict)

    def covers(self, vhost: str) -> bool:
        return not self.vhosts or vhost in self.vhosts

    @cached_property
    def publishes(self) -> PublishFigures:
        return self.mirror.publishes()

    @cached_property
    def by_type(self) -> dict[str, QueueFigures]:
        return {"classic": QueueFigures(), **self.mirror.queues_by_type()}

    @cached_property
    def all_queues(self) -> QueueFigures:
        """Its counters include the queues that are gone."""
        return QueueFigures(*summed(self.by_type.values()))


class Series(NamedTuple):
    """A name that ends in _total is a counter's. Nothing is computed until it is shown."""

    name: str
    meaning: str
    labels: Labels
    rows: Callable[[], Rows]
    total: Callable[[], Rows] | None = None  # What /metrics shows for all the rows, if anything.
    total_labels: Labels = ()

    def each(self, prefix: str) -> Metric:
        return self._metric(prefix, self.labels, self.rows())

    def summed(self, prefix: str) -> Metric:
        assert self.total
        return self._metric(prefix, self.total_labels, self.total())

    def _metric(self, prefix: str, labels: Labels, rows: Rows) -> Metric:
        kind = CounterMetricFamily if self.name.endswith("_total") else GaugeMetricFamily
        metric = kind(prefix + self.name, self.meaning, labels=labels)
        for values, value in rows:
            if value is not None:
                metric.add_metric(values, value)
        return metric


def listed(name: str, meaning: str, labels: Labels, rows: Rows) -> Series:
    """One that is the same on every path."""
    return Series(name, meaning, labels, lambda: rows, lambda: rows, labels)


def single(name: str, meaning: str, value: float, **labels: str) -> Series:
    return listed(name, meaning, tuple(labels), [(tuple(labels.values()), value)])


class Objects(NamedTuple, Generic[T]):
    """Things of one kind, each with the values of its labels."""

    labels: Labels
    members: list[tuple[Labels, T]]

    def series(
        self, name: str, meaning: str, read: Callable[[T], float | None], total: float | None = None
    ) -> Series:
        """A counter needs a `total`, since a sum would fall when a member goes."""

        def rows() -> Rows:
            return ((labels, read(member)) for labels, member in self.members)

        def totals() -> Rows:
            return [((), sum(value or 0 for _, value in rows()) if total is None else total)]

        return Series(name, meaning, self.labels, rows, totals)
