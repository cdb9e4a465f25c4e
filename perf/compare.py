"""Runs named workloads on each broker in turn."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from perf import report
from perf.clusters import running_cluster
from perf.errors import PerfError
from perf.nats import Nats
from perf.nodes import Node, Setup, temporary_node
from perf.runs import Result, median_of, run_once
from perf.workloads import Workload

WARM_UP_SHARE = 0.5
# Beside the brokers: Leveret on a workload's baseline.
BASELINE = "baseline"


@dataclass
class BrokerResults:
    product: str = ""
    medians: dict[str, Result] = field(default_factory=dict)
    runs: dict[str, list[Result]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    machine: str
    seconds: float
    repeats: int
    brokers: dict[str, BrokerResults] = field(default_factory=dict)
    nodes: int = 1


class _Entrant(NamedTuple):
    nodes: list[Node]
    workload: Workload


class _Brokers:
    """Started when first needed. Those that only one workload needs are stopped after it."""

    def __init__(self, setup: Setup, size: int, tls: bool, stack: ExitStack) -> None:
        self._setup, self._size, self._tls, self._stack = setup, size, tls, stack
        self._shared: dict[str, list[Node]] = {}

    def entrants(self, workload: Workload, own: ExitStack) -> dict[str, _Entrant]:
        setup = self._setup
        wanted = {name: (name, workload.on(name)) for name in setup.brokers if workload.runs_on(name)}
        if workload.baseline and "leveret" in wanted:
            wanted[BASELINE] = "leveret", workload.baseline
        if workload.is_plain and setup.nats_server:
            wanted["nats"] = "nats", workload
        return {label: _Entrant(self._nodes(name, one, own), one) for label, (name, one) in wanted.items()}

    def _nodes(self, broker: str, workload: Workload, own: ExitStack) -> list[Node]:
        if workload.workers or workload.nodes > self._size:
            setup = replace(self._setup, workers=workload.workers or self._setup.workers)
            size = max(workload.nodes, self._size)
            return own.enter_context(running_cluster(setup, broker, size, management=workload.counts_syncs))
        if broker not in self._shared:
            self._shared[broker] = self._start(broker)
        return self._shared[broker]

    def _start(self, broker: str) -> list[Node]:
        if broker != "nats":
            return self._stack.enter_context(running_cluster(self._setup, broker, self._size, tls=self._tls))
        node = self._stack.enter_context(temporary_node(self._setup, Nats))
        node.start()
        return [node]


def compare(
    setup: Setup,
    workloads: list[Workload],
    seconds: float,
    repeats: int,
    size: int,
    say: Callable[[str], None],
) -> Comparison:
    """In a cluster of `size` nodes, the clients are all on the first."""
    comparison = Comparison(report.machine(), seconds, repeats, nodes=size)
    with ExitStack() as stack:
        brokers = _Brokers(setup, size, any(workload.tls for workload in workloads), stack)
        for workload in workloads:
            with ExitStack() as own:
                entrants = brokers.entrants(workload, own)
                runs, failures = _measure(entrants, seconds, repeats)
            for label, (nodes, _) in entrants.items():
                results = comparison.brokers.setdefault(label, BrokerResults(nodes[0].product))
                if label in failures:
                    results.failures[workload.name] = failures[label]
                    say(f"{label} {workload.name}: failed: {failures[label]}")
                    continue
                results.runs[workload.name] = runs[label]
                median = results.medians[workload.name] = median_of(runs[label])
                line = "{} msg/s, p50 {} µs, p99 {} µs, CPU per message {} µs, generator {} µs"
                say(f"{label} {workload.name}: {line.format(*median.cells())}")
    return comparison


def _measure(
    entrants: dict[str, _Entrant], seconds: float, repeats: int
) -> tuple[dict[str, list[Result]], dict[str, str]]:
    """The runs of each, or its failure. They alternate, so that a machine's slow minute hits all."""
    runs: dict[str, list[Result]] = {label: [] for label in entrants}
    failures: dict[str, str] = {}
    for length_s in [seconds * WARM_UP_SHARE] + [seconds] * repeats:
        for label, (nodes, workload) in entrants.items():
            if label in failures:
                continue
            if not nodes[0].running:
                nodes[0].start()
            try:
                runs[label].append(run_once(nodes, workload, length_s))
            except PerfError as error:
                failures[label] = str(error)
    return {label: of_one[1:] for label, of_one in runs.items()}, failures
