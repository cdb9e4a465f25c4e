"""How a broker copes with size: long backlogs, many connections, many queues, and restarts."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from pamqp import commands

from perf import report
from perf.client import Client, close_all
from perf.errors import PerfError
from perf.load import Load, Queue, Shape, count_queued, declare
from perf.nodes import BROKERS, Node, Setup, temporary_node
from perf.report import figure
from perf.traffic import STALL_S, Traffic
from perf.workloads import KIB, MIB, pairs

SETTLE_S = 1.0
MEMORY_SAMPLE_S = 0.1
DISK_RETURN_S = 15.0
DISK_SLACK_MIB = 32


@dataclass(frozen=True)
class Figure:
    """Less is better. The target is `at_most`, or else a share of RabbitMQ's figure."""

    label: str
    value: float
    at_most: float | None = None
    share: float | None = None


@dataclass
class BrokerFigures:
    product: str = ""
    figures: list[Figure] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)


def _start(node: Node, _count: int) -> Iterator[Figure]:
    yield Figure("Start to first handshake, s", node.start(), at_most=1)


def _idle(node: Node, _count: int) -> Iterator[Figure]:
    node.start()
    yield Figure("Idle memory, MiB", _settled_pss(node) / MIB, share=1)


def _backlog(node: Node, count: int, size: int) -> Iterator[Figure]:
    # Room for a second copy, which a journal or a merge may hold.
    if (needed := 2 * count * (size + 100)) > node.free_disk_bytes():
        raise PerfError(f"this row needs {needed // MIB:,} MiB of free disk")
    name = f"{count:,} messages of {size:,} B"
    load = pairs("backlog", (Shape(size, persistent=True),))
    node.start()
    with Client(node.address) as admin:
        declare(admin, load)
    idle_pss, idle_disk = _settled_pss(node), node.disk_bytes()

    with _memory_samples(node) as samples:
        fill = replace(load, consumers=(), copies=0, confirm_window=10_000, publish_limit=count)
        with Traffic(node.address, fill) as traffic:
            traffic.run(stall_s=STALL_S)
            filled = traffic.finish()
        yield Figure(f"{name}: fill, s", filled.seconds, share=0.1)
        yield Figure(f"{name}: disk when full, MiB", (node.disk_bytes() - idle_disk) / MIB)

        node.kill()
        began = time.monotonic()
        node.start()
        with Client(node.address) as admin:
            queued = count_queued(admin, load)
        yield Figure(f"{name}: restart after kill -9, s", time.monotonic() - began, at_most=3)
        yield Figure(f"{name}: confirmed but lost", max(0, filled.confirmed - queued), at_most=0)

        drain = replace(load, publishers=(), copies=0, prefetch=1000, ack_every=1, consume_limit=queued)
        with Traffic(node.address, drain, earlier_publishers=1) as traffic:
            traffic.run(stall_s=STALL_S)
            drained = traffic.finish()
    if drained.delivered != queued or queued > count:
        raise PerfError(f"of {count:,} messages, {queued:,} were queued and {drained.delivered:,} arrived")
    yield Figure(f"{name}: drain, s", drained.seconds, share=0.1)
    yield Figure(f"{name}: peak memory above idle, MiB", (max(samples) - idle_pss) / MIB, at_most=64)

    deadline = time.monotonic() + DISK_RETURN_S
    while (
        left_mib := (node.disk_bytes() - idle_disk) / MIB
    ) > DISK_SLACK_MIB and time.monotonic() < deadline:
        time.sleep(0.2)
    yield Figure(f"{name}: disk after the drain, MiB", left_mib)


def _connections(node: Node, count: int) -> Iterator[Figure]:
    node.start()
    idle_pss = _settled_pss(node)
    clients = []
    try:
        for _ in range(count):
            clients.append(Client(node.address))
        each = (_settled_pss(node) - idle_pss) / count
    finally:
        close_all(clients, politely=False)
    yield Figure(f"{count:,} idle connections: KiB each", each / KIB, at_most=16)


def _queues(node: Node, count: int) -> Iterator[Figure]:
    node.start()
    idle_pss = _settled_pss(node)
    queues = tuple(Queue(f"perf.queue.{number}", (f"key.{number}",)) for number in range(count))
    with Client(node.address) as client:
        began = time.monotonic()
        declare(client, Load(shapes=(), exchange="perf.queues", queues=queues))
        yield Figure(f"{count:,} durable queues: declare and bind, s", time.monotonic() - began, share=1)
    each = (_settled_pss(node) - idle_pss) / count
    yield Figure(f"{count:,} durable queues: KiB each", each / KIB, at_most=8)


def _connect(node: Node, count: int) -> Iterator[Figure]:
    node.start()
    times = []
    for _ in range(count):
        began = time.monotonic()
        with Client(node.address) as client:
            client.call(commands.Queue.Declare(exclusive=True), commands.Queue.DeclareOk)
        times.append(time.monotonic() - began)
    yield Figure("Connect, declare an exclusive queue, close, ms", statistics.median(times) * 1000, share=0.5)


def _settled_pss(node: Node) -> float:
    time.sleep(SETTLE_S)
    return node.pss_bytes()


@contextmanager
def _memory_samples(node: Node) -> Iterator[list[float]]:
    samples = [node.pss_bytes()]
    leave = threading.Event()

    def sample() -> None:
        while not leave.wait(MEMORY_SAMPLE_S):
            samples.append(node.pss_bytes())

    with ThreadPoolExecutor(1) as thread:
        sampler = thread.submit(sample)
        try:
            yield samples
        finally:
            leave.set()
        sampler.result()


@dataclass(frozen=True)
class Row:
    measure: Callable[[Node, int], Iterator[Figure]]
    count: int = 1
    by_default: bool = True


ROWS = {
    "start": Row(_start),
    "idle": Row(_idle),
    "backlog": Row(partial(_backlog, size=100), 1_000_000),
    "backlog-10m": Row(partial(_backlog, size=100), 10_000_000, by_default=False),
    "backlog-large": Row(partial(_backlog, size=5000), 1_000_000, by_default=False),
    "connections": Row(_connections, 10_000),
    "queues": Row(_queues, 2000),
    "queues-20k": Row(_queues, 20_000, by_default=False),
    "connect": Row(_connect, 500),
}


def measure(
    setup: Setup, names: list[str], count: int | None, say: Callable[[str], None]
) -> dict[str, BrokerFigures]:
    """Each row gets a fresh node, with management on."""
    brokers = {broker: BrokerFigures() for broker in setup.brokers}
    for broker, results in brokers.items():
        for name in names:
            with temporary_node(setup, broker, management=True) as node:
                try:
                    for found in ROWS[name].measure(node, count or ROWS[name].count):
                        results.figures.append(found)
                        say(f"{broker} {found.label}: {figure(found.value)}")
                except PerfError as error:
                    results.failures[name] = str(error)
                    say(f"{broker} {name}: failed: {error}")
                results.product = node.product or results.product
    return brokers


def render(brokers: dict[str, BrokerFigures]) -> str:
    values = {broker: {f.label: f.value for f in results.figures} for broker, results in brokers.items()}
    rows = []
    for label, goal in {f.label: f for results in brokers.values() for f in results.figures}.items():
        ours, theirs = (values.get(broker, {}).get(label) for broker in ("leveret", "rabbitmq"))
        limit, target = goal.at_most, "" if goal.at_most is None else f"{goal.at_most:g}"
        if goal.share:
            limit, target = None if theirs is None else goal.share * theirs, f"{goal.share:g}x RabbitMQ"
        reached = "" if ours is None or limit is None else "yes" if ours <= limit else "no"
        cells = [figure(found[label]) if label in found else "failed" for found in values.values()]
        rows.append([label, *cells, target, reached])
    header = ["Measure", *(BROKERS[broker].__name__ for broker in brokers), "At most", "Reached"]
    products = " and ".join(results.product or broker for broker, results in brokers.items())
    return f"{products} on {report.machine()}.\n\n{report.table(header, rows)}"
