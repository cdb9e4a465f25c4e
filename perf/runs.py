"""One measured run of a workload on one broker."""

import itertools
import secrets
import statistics
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass, replace

from pamqp import commands

from perf.address import Address
from perf.client import Client
from perf.errors import PerfError
from perf.load import OWN_ID, Load, Queue, count_queued, declare, declare_queue, delete_queues
from perf.nats import Nats, NatsTraffic
from perf.nodes import Node
from perf.report import figure
from perf.traffic import Traffic, in_background
from perf.workloads import Workload

# The start of each run, while windows fill and buffers grow, is not measured.
RAMP_SHARE = 0.1
SAMPLED_WITHIN_S = 6.0  # A node reads its stores' counters every five seconds.


@dataclass(frozen=True)
class Result:
    rate: float
    p50_us: float
    p99_us: float
    broker_cpu_us: float
    generator_cpu_us: float
    syncs_per_1000: float = 0  # Only where the workload asks.

    def cells(self) -> list[str]:
        return [figure(value) for value in astuple(self)[:5]]


def median_of(runs: Iterable[Result]) -> Result:
    return Result(*map(statistics.median, zip(*map(astuple, runs), strict=True)))


def run_once(nodes: list[Node], workload: Workload, seconds: float) -> Result:
    """On fresh queues and connections, so that one lucky placement cannot decide the median."""
    node = nodes[0]
    if isinstance(node, Nats):
        traffic = NatsTraffic(node.address, replace(workload.load, ack_every=0))
        return _measure(nodes, traffic, workload.load, seconds)[0]
    loads = [workload.load, workload.beside] if workload.beside else [workload.load]
    with Client(node.address) as admin, ExitStack() as stack:
        stack.callback(_clean, node, loads)
        if not workload.load.publishers:
            return _time_declares(nodes, admin, workload.load)
        for load in loads:
            declare(admin, load)
        beside = None
        if workload.beside:
            beside = stack.enter_context(in_background(node.address, workload.beside))
        if workload.churn_rate:
            stack.enter_context(_churning(node.address, workload.load.exchange, workload.churn_rate))
        return sample(nodes, admin, workload, seconds, beside)


def _clean(node: Node, loads: list[Load]) -> None:
    if node.running:
        with Client(node.address) as cleaner:
            for load in loads:
                delete_queues(cleaner, load)


def sample(
    nodes: list[Node], admin: Client, workload: Workload, seconds: float, beside: Traffic | None = None
) -> Result:
    node, load = nodes[0], _with_fresh_keys(workload.load)
    syncs_before = node.syncs() if workload.counts_syncs else 0
    traffic = Traffic(node.tls_address if workload.tls else node.address, load)
    result, published = _measure(nodes, traffic, load, seconds, beside)
    if not load.consumers and (queued := count_queued(admin, load)) != published:
        raise PerfError(f"{published:,} messages were confirmed, but {queued:,} are queued")
    if workload.counts_syncs:
        time.sleep(SAMPLED_WITHIN_S)
        return replace(result, syncs_per_1000=(node.syncs() - syncs_before) * 1000 / published)
    return result


def _measure(
    nodes: list[Node], traffic: Traffic, load: Load, seconds: float, beside: Traffic | None = None
) -> tuple[Result, int]:
    """With how many were published in all."""
    with traffic:
        everything = [traffic, beside] if beside else [traffic]
        traffic.run(seconds * RAMP_SHARE)
        cpu_before, before = sum(map(Node.cpu_seconds, nodes)), [part.totals() for part in everything]
        traffic.run(seconds)
        spans = [part.totals() - start for part, start in zip(everything, before, strict=True)]
        cpu_seconds = sum(map(Node.cpu_seconds, nodes)) - cpu_before
        published = traffic.finish().published

    counts = [span.delivered if load.consumers else span.confirmed for span in spans]
    if not counts[0]:
        raise PerfError(f"no message got through in {seconds:g} s")
    p50_us, p99_us = (spans[0].latency if load.consumers else spans[0].confirm_latency).percentiles_us(50, 99)
    result = Result(
        rate=counts[0] / spans[0].seconds,
        p50_us=p50_us,
        p99_us=p99_us,
        broker_cpu_us=cpu_seconds * 1e6 / sum(counts),
        generator_cpu_us=sum(span.cpu_seconds for span in spans) * 1e6 / sum(counts),
    )
    return result, published


def _with_fresh_keys(load: Load) -> Load:
    """Message ids restart with each run, so a key made from one needs the run's own prefix too."""
    prefix = secrets.token_hex(3)
    keys = tuple(tuple(key.replace(OWN_ID, prefix + OWN_ID) for key in keys) for keys in load.publishers)
    return replace(load, publishers=keys)


def _time_declares(nodes: list[Node], client: Client, load: Load) -> Result:
    """Each queue, declared and bound, stands for a message."""
    declare(client, replace(load, queues=()))
    cpu_before, own_before = sum(map(Node.cpu_seconds, nodes)), time.thread_time()
    times = [time.monotonic()]
    for queue in load.queues:
        declare_queue(client, queue, load.exchange)
        times.append(time.monotonic())
    own_s, cpu_s = time.thread_time() - own_before, sum(map(Node.cpu_seconds, nodes)) - cpu_before
    waits = statistics.quantiles((end - start for start, end in itertools.pairwise(times)), n=100)
    count = len(load.queues)
    spent_s = (waits[49], waits[98], cpu_s / count, own_s / count)
    return Result(count / (times[-1] - times[0]), *(seconds * 1e6 for seconds in spent_s))


@contextmanager
def _churning(address: Address, exchange: str, rate: float) -> Iterator[None]:
    """Another client declares a queue, binds it to the exchange for keys of its own, and deletes it."""
    leave = threading.Event()

    def churn() -> None:
        began = time.monotonic()
        for number in itertools.count(1):
            queue = Queue(f"perf.passing.{number}", (f"passing{number}.#",))
            declare_queue(client, queue, exchange)
            client.call(commands.Queue.Delete(queue=queue.name), commands.Queue.DeleteOk)
            if leave.wait(began + number / rate - time.monotonic()):
                return

    with Client(address) as client, ThreadPoolExecutor(1) as thread:
        churner = thread.submit(churn)
        try:
            yield
        finally:
            leave.set()
        churner.result()
