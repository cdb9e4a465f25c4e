"""Connections and queues come and go under steady load, while the broker's resources are watched."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from pamqp import commands

from perf import report
from perf.address import Address
from perf.client import Client, close_all
from perf.load import Load, Queue, Shape, declare, delete_queues
from perf.nodes import BROKERS, Setup, temporary_node
from perf.report import figure
from perf.traffic import STALL_S, Traffic, in_background
from perf.workloads import KIB, MIB, acked, pairs

# Each cycle leaves sockets in TIME_WAIT; at this pace they cannot use up the ephemeral ports.
CYCLE_S = 0.05
SHAPES = (Shape(100), Shape(100), Shape(KIB, persistent=True), Shape(8 * KIB, persistent=True))
STEADY = replace(acked(pairs("steady", SHAPES, 4)), confirm_window=1000)


@dataclass(frozen=True)
class Sample:
    seconds: float
    messages: int
    cycles: int
    memory_mib: float
    descriptors: float
    disk_mib: float


def soak(
    setup: Setup, broker: str, *, seconds: float, interval_s: float, rate: float, say: Callable[[str], None]
) -> list[Sample]:
    steady = replace(STEADY, publish_rate=rate / len(STEADY.publishers))
    samples: list[Sample] = []
    cycles = itertools.count(1)
    with temporary_node(setup, broker, management=True) as node:
        node.start()
        with Client(node.address) as admin:
            declare(admin, steady)
        with in_background(node.address, steady) as traffic:
            began = time.monotonic()
            while not traffic.failed and (not samples or samples[-1].seconds < seconds):
                cycle = next(cycles)
                _churn(node.address, cycle)
                time.sleep(max(0, began + cycle * CYCLE_S - time.monotonic()))
                elapsed = time.monotonic() - began
                if elapsed < min(seconds, (len(samples) + 1) * interval_s):
                    continue
                resources = node.pss_bytes() / MIB, node.descriptors(), node.disk_bytes() / MIB
                samples.append(sample := Sample(elapsed, traffic.totals().delivered, cycle, *resources))
                say(
                    f"{broker} {sample.seconds:.0f} s: {sample.messages:,} messages, {cycle:,} cycles, "
                    f"memory {sample.memory_mib:.1f} MiB, {sample.descriptors:.0f} descriptors, "
                    f"disk {sample.disk_mib:.1f} MiB"
                )
    return samples


def _churn(address: Address, cycle: int) -> None:
    """One short life of a queue. Odd cycles end it untidily: with a backlog, and sockets just dropped."""
    untidy = cycle % 2 == 1
    name = f"perf.churn.{cycle}"
    load = Load(
        shapes=SHAPES,
        exchange="amq.topic",
        queues=(Queue(name, (f"{name}.#",)),),
        publishers=((f"{name}.event",),),
        consumers=(name,),
        confirm_window=20,
        ack_every=1,
        publish_limit=40,
        consume_limit=10 if untidy else 0,
        copies=0 if untidy else 1,
    )
    admin = Client(address)
    try:
        admin.call(commands.Queue.Declare(exclusive=True), commands.Queue.DeclareOk)
        declare(admin, load)
        with Traffic(address, load) as traffic:
            traffic.run(stall_s=STALL_S)
            traffic.finish()
        delete_queues(admin, load)
    finally:
        close_all([admin], politely=not untidy)


def render(brokers: dict[str, list[Sample]]) -> str:
    """The median of each quarter of the run: what leaks keeps growing after the first."""
    measures = {"memory, MiB": "memory_mib", "descriptors": "descriptors", "disk, MiB": "disk_mib"}
    rows = []
    for broker, samples in brokers.items():
        edges = [len(samples) * quarter // 4 for quarter in range(5)]
        quarters = [samples[start : max(end, start + 1)] for start, end in itertools.pairwise(edges)]
        for label, name in measures.items():
            medians = (statistics.median(getattr(sample, name) for sample in part) for part in quarters)
            rows.append([f"{BROKERS[broker].__name__}: {label}", *map(figure, medians)])
    return report.table(["Quarter of the run", "First", "Second", "Third", "Last"], rows)
