"""Runs named workloads on each broker in turn and sets the results side by side."""

import secrets
import statistics
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import astuple, dataclass, field, replace

from perf import report
from perf.client import Client
from perf.clusters import running_cluster
from perf.errors import PerfError
from perf.load import OWN_ID, Load, count_queued, declare, delete_queues
from perf.nodes import BROKERS, Node, Setup
from perf.report import figure
from perf.traffic import Traffic, in_background
from perf.workloads import GROUPS, Workload

# The start of each run, while windows fill and buffers grow, is not measured.
RAMP_SHARE = 0.1
WARM_UP_SHARE = 0.5


@dataclass(frozen=True)
class Result:
    rate: float
    p50_us: float
    p99_us: float
    broker_cpu_us: float
    generator_cpu_us: float

    def cells(self) -> list[str]:
        return [figure(value) for value in astuple(self)]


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
    tls = any(workload.tls for workload in workloads)
    with ExitStack() as stack:
        clusters = {
            one: stack.enter_context(running_cluster(setup, one, size, tls=tls)) for one in setup.brokers
        }
        for broker, nodes in clusters.items():
            comparison.brokers[broker] = BrokerResults(nodes[0].product)
        for workload in workloads:
            runs, failures = _measure(clusters, workload, seconds, repeats)
            for broker, results in comparison.brokers.items():
                if broker in failures:
                    results.failures[workload.name] = failures[broker]
                    say(f"{broker} {workload.name}: failed: {failures[broker]}")
                    continue
                results.runs[workload.name] = runs[broker]
                median = results.medians[workload.name] = median_of(runs[broker])
                line = "{} msg/s, p50 {} µs, p99 {} µs, CPU per message {} µs, generator {} µs"
                say(f"{broker} {workload.name}: {line.format(*median.cells())}")
    return comparison


def median_of(runs: Iterable[Result]) -> Result:
    return Result(*map(statistics.median, zip(*map(astuple, runs), strict=True)))


def _measure(
    clusters: dict[str, list[Node]], workload: Workload, seconds: float, repeats: int
) -> tuple[dict[str, list[Result]], dict[str, str]]:
    """Each broker's runs, or its failure. They alternate, so that a machine's slow minute hits both."""
    runs: dict[str, list[Result]] = {broker: [] for broker in clusters}
    failures: dict[str, str] = {}
    for length_s in [seconds * WARM_UP_SHARE] + [seconds] * repeats:
        for broker, nodes in clusters.items():
            if broker in failures:
                continue
            if not nodes[0].running:
                nodes[0].start()
            try:
                runs[broker].append(_run_once(nodes, workload, length_s))
            except PerfError as error:
                failures[broker] = str(error)
    return {broker: of_broker[1:] for broker, of_broker in runs.items()}, failures


def _run_once(nodes: list[Node], workload: Workload, seconds: float) -> Result:
    """On fresh queues and connections, so that one lucky placement cannot decide the median."""
    node = nodes[0]
    loads = [workload.load, workload.beside] if workload.beside else [workload.load]
    with Client(node.address) as admin:
        try:
            for load in loads:
                declare(admin, load)
            with in_background(node.address, workload.beside) if workload.beside else nullcontext() as beside:
                return sample(nodes, admin, workload, seconds, beside)
        finally:
            if node.running:
                with Client(node.address) as cleaner:
                    for load in loads:
                        delete_queues(cleaner, load)


def sample(
    nodes: list[Node], admin: Client, workload: Workload, seconds: float, beside: Traffic | None = None
) -> Result:
    node, load = nodes[0], _with_fresh_keys(workload.load)
    with Traffic(node.tls_address if workload.tls else node.address, load) as traffic:
        everything = [traffic, beside] if beside else [traffic]
        traffic.run(seconds * RAMP_SHARE)
        cpu_before, before = sum(map(Node.cpu_seconds, nodes)), [part.totals() for part in everything]
        traffic.run(seconds)
        spans = [part.totals() - start for part, start in zip(everything, before, strict=True)]
        cpu_seconds = sum(map(Node.cpu_seconds, nodes)) - cpu_before
        published = traffic.finish().published
    if not load.consumers and (queued := count_queued(admin, load)) != published:
        raise PerfError(f"{published:,} messages were confirmed, but {queued:,} are queued")

    counts = [span.delivered if load.consumers else span.confirmed for span in spans]
    if not counts[0]:
        raise PerfError(f"no message got through in {seconds:g} s")
    p50_us, p99_us = (spans[0].latency if load.consumers else spans[0].confirm_latency).percentiles_us(50, 99)
    return Result(
        rate=counts[0] / spans[0].seconds,
        p50_us=p50_us,
        p99_us=p99_us,
        broker_cpu_us=cpu_seconds * 1e6 / sum(counts),
        generator_cpu_us=sum(span.cpu_seconds for span in spans) * 1e6 / sum(counts),
    )


def _with_fresh_keys(load: Load) -> Load:
    """Message ids restart with each run, so a key made from one needs the run's own prefix too."""
    prefix = secrets.token_hex(3)
    keys = tuple(tuple(key.replace(OWN_ID, prefix + OWN_ID) for key in keys) for keys in load.publishers)
    return replace(load, publishers=keys)


def render(comparison: Comparison, workloads: list[Workload]) -> str:
    products = " and ".join(results.product for results in comparison.brokers.values())
    method = f"median of {comparison.repeats} × {comparison.seconds:g} s after a warm-up"
    if comparison.nodes > 1:
        products += f", {comparison.nodes} nodes each,"
        workloads = [replace(one, floor=None, target=one.cluster_target) for one in workloads]
    sections = [f"{products} on {comparison.machine}; {method}."]
    for group in ("main", "untidy"):
        names = {workload.name for workload in GROUPS[group]}
        if chosen := [workload for workload in workloads if workload.name in names]:
            if len(comparison.brokers) > 1:
                header = [
                    "Workload",
                    "Leveret, msg/s",
                    "RabbitMQ, msg/s",
                    "Ratio",
                    "Floor",
                    "Target",
                    "Reached",
                ]
                sections.append(report.table(header, [_ratio_row(comparison, each) for each in chosen]))
            sections.append(_detail_table(comparison, chosen))
    return "\n\n".join(sections)


def _ratio_row(comparison: Comparison, workload: Workload) -> list[str]:
    ours, theirs = (
        comparison.brokers[broker].medians.get(workload.name) for broker in ("leveret", "rabbitmq")
    )
    rates = [figure(result.rate) if result else "failed" for result in (ours, theirs)]
    floor, target = (f"{goal:g}x" if goal else "" for goal in (workload.floor, workload.target))
    ratio = reached = ""
    if workload.p99_target_us:
        target = f"p99 {workload.p99_target_us / 1000:g} ms"
        reached = "target" if ours and ours.p99_us < workload.p99_target_us else "no"
    elif workload.target and ours and theirs:
        times = ours.rate / theirs.rate
        ratio = f"{figure(times)}x"
        goals = {"target": workload.target, "floor": workload.floor}
        reached = next((name for name, goal in goals.items() if goal and times >= goal), "no")
    return [workload.name, *rates, ratio, floor, target, reached]


def _detail_table(comparison: Comparison, workloads: list[Workload]) -> str:
    header = ["Workload", "Broker", "msg/s", "p50, µs", "p99, µs", "CPU, µs/msg", "Generator, µs/msg"]
    rows = []
    for workload in workloads:
        for broker, results in comparison.brokers.items():
            median = results.medians.get(workload.name)
            cells = median.cells() if median else ["failed", "", "", "", ""]
            rows.append([workload.name, BROKERS[broker].__name__, *cells])
    return report.table(header, rows)
