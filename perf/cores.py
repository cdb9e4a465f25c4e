"""What grows with the number of workers. These are counts and CPU time, so few cores can show them."""

import itertools
import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pamqp import commands

from perf import report, workloads
from perf.client import Client, close_all
from perf.load import Load, Queue, Shape, declare, delete_queues
from perf.nodes import Node, Setup, temporary_node
from perf.runs import SAMPLED_WITHIN_S
from perf.traffic import STALL_S, Traffic, in_background
from perf.workloads import MIB

WORKERS = (2, 16, 32)
CALM_S, CALM_CPU_US = 0.5, 10_000
# All are multiplied by the scale.
IDLE_S = 5.0
DURABLE_MESSAGES = 300_000
LONE_MESSAGES = 1000
QUEUES = 500
HUGE_S = 3.0

LONE_RATE = 1000
HUGE_SIZE = 128 * MIB

Figures = Iterator[tuple[str, float]]
Runs = dict[str, dict[int, list[float]]]  # By label, and then by the number of workers.


@dataclass(frozen=True)
class Spent:
    seconds: float
    cpu_us: float
    wake_ups: int


class Meter:
    """Counts what a node's threads spend from its making on. One that ends meanwhile is left out."""

    def __init__(self, node: Node) -> None:
        self._node, self._began = node, time.monotonic()
        self._before = dict(self._by_thread())

    def read(self) -> Spent:
        cpu_ns = waits = 0
        for thread, (its_cpu_ns, its_waits) in self._by_thread():
            cpu_ns_before, waits_before = self._before.get(thread, (0, 0))
            cpu_ns += its_cpu_ns - cpu_ns_before
            waits += its_waits - waits_before
        return Spent(time.monotonic() - self._began, cpu_ns / 1000, waits)

    def _by_thread(self) -> Iterator[tuple[Path, tuple[int, int]]]:
        """A thread is woken once for each time that it chose to wait."""
        for process in self._node.processes():
            for thread in Path(f"/proc/{process.pid}/task").glob("*"):
                with suppress(OSError):
                    cpu_ns = (thread / "schedstat").read_text().split()[0]
                    (waits,) = re.findall(
                        r"\nvoluntary_ctxt_switches:\s*(\d+)", (thread / "status").read_text()
                    )
                    yield thread, (int(cpu_ns), int(waits))


def _await_calm(node: Node) -> None:
    """What is left of the start must not count."""
    for _ in range(round(STALL_S / CALM_S)):
        meter = Meter(node)
        time.sleep(CALM_S)
        if meter.read().cpu_us < CALM_CPU_US:
            return


def _idle(node: Node, scale: float) -> Figures:
    meter = Meter(node)
    time.sleep(IDLE_S * scale)
    spent = meter.read()
    yield "Idle: CPU, ms a second", spent.cpu_us / 1000 / spent.seconds
    yield "Idle: wake-ups a second", spent.wake_ups / spent.seconds
    yield "Idle: memory, MiB", node.pss_bytes() / MIB
    maps = [one for process in node.processes() for one in process.memory_maps()]
    shared = {one.path: one.size for one in maps if one.path.startswith("/dev/shm/")}
    yield "Reserved in /dev/shm, MiB", sum(shared.values()) / MIB


def _run(node: Node, load: Load, count: int) -> Spent:
    with Client(node.address) as admin:
        declare(admin, load)
        with Traffic(node.address, replace(load, publish_limit=count)) as traffic:
            meter = Meter(node)
            traffic.run(stall_s=STALL_S)
            seconds = traffic.finish().seconds
            spent = meter.read()
        delete_queues(admin, load)
    return replace(spent, seconds=seconds)


def _durable(node: Node, scale: float) -> Figures:
    (workload,), count = workloads.select(("durable",)), round(DURABLE_MESSAGES * scale)
    syncs_before = node.syncs()
    spent = _run(node, workload.load, count)
    time.sleep(SAMPLED_WITHIN_S)
    yield "durable: msg/s", count / spent.seconds
    yield "durable: CPU, µs a message", spent.cpu_us / count
    yield "durable: syncs for 100,000", (node.syncs() - syncs_before) * 100_000 / count
    yield "durable: wake-ups for 100,000", spent.wake_ups * 100_000 / count


def _lone(node: Node, scale: float) -> Figures:
    """Each message has a turn to itself, and finds its worker asleep."""
    count = round(LONE_MESSAGES * scale)
    spent = _run(node, replace(workloads.firehose("lone"), publish_rate=LONE_RATE), count)
    yield "A lone message: CPU, µs", spent.cpu_us / count
    yield "A lone message: wake-ups", spent.wake_ups / count


def _declares(node: Node, scale: float) -> Figures:
    count = round(QUEUES * scale)
    queues = tuple(Queue(f"perf.cores.{number}", (f"key.{number}",)) for number in range(count))
    load = Load(shapes=(), exchange="perf.cores", queues=queues)
    with Client(node.address) as client:
        meter, began = Meter(node), time.monotonic()
        declare(client, load)
        seconds = time.monotonic() - began
        # Every worker has the queues before one is deleted, so no work is left out.
        client.call(commands.Queue.Delete(queue=queues[0].name), commands.Queue.DeleteOk)
        declaring, meter = meter.read(), Meter(node)
        delete_queues(client, load)
        deleting = meter.read()
    yield "Declare and bind: ms", seconds * 1000 / count
    yield "Declare and bind: CPU, ms", declaring.cpu_us / 1000 / count
    yield "Declare and bind: wake-ups", declaring.wake_ups / count
    yield "Delete: CPU, ms", deleting.cpu_us / 1000 / count
    yield "Delete: wake-ups", deleting.wake_ups / count


@contextmanager
def _steered_to(node: Node, worker: int, workers: int, clients: int) -> Iterator[None]:
    """A new connection goes to the worker that has fewest."""
    idle = [Client(node.address) for _ in range(workers * (clients + 1))]
    try:
        by_port = node.workers_by_client_port()
        close_all([client for client in idle if by_port[client.socket.getsockname()[1]] == worker])
        yield
    finally:
        close_all(idle, politely=False)


def _huge(node: Node, scale: float) -> Figures:
    """Huge messages and small ones cross the same two rings, to different queues."""
    workers = sum(name.startswith("worker") for name in node.pids_by_name())
    huge = replace(workloads.pairs("huge", (Shape(HUGE_SIZE),)), window=1)
    small = replace(workloads.firehose("small"), publish_rate=LONE_RATE)
    with Client(node.address) as admin:
        # Queues go to the workers in turn, so the first and the last are worker 0's.
        for load in (huge, workloads.pairs("between", (), workers - 1), small):
            declare(admin, load)
    with _steered_to(node, workers - 1, workers, clients=4), Traffic(node.address, small) as traffic:
        meter = Meter(node)
        with in_background(node.address, huge) as beside:
            traffic.run(HUGE_S * scale)
            latency = traffic.finish().latency
        spent, count = meter.read(), beside.totals().delivered
    p50_us, p99_us = latency.percentiles_us(50, 99)
    yield "128 MiB: CPU, ms a message", spent.cpu_us / 1000 / count
    yield "Small ones beside it: p50, ms", p50_us / 1000
    yield "Small ones beside it: p99, ms", p99_us / 1000


ROWS: dict[str, Callable[[Node, float], Figures]] = {
    "idle": _idle,
    "durable": _durable,
    "lone": _lone,
    "declares": _declares,
    "huge": _huge,
}


def measure(
    setup: Setup, rows: list[str], counts: list[int], scale: float, repeats: int, say: Callable[[str], None]
) -> Runs:
    """Each run has a fresh node, and the sizes take turns, so that a machine's slow minute hits all."""
    runs: Runs = {}
    for row, workers in itertools.product(rows, counts * repeats):
        # The clients of `huge` must stay away from their queues.
        own_setup = replace(setup, workers=workers, handoff=row != "huge")
        with temporary_node(own_setup, "leveret", management=True) as node:
            node.start()
            _await_calm(node)
            for label, value in ROWS[row](node, scale):
                runs.setdefault(label, {}).setdefault(workers, []).append(value)
                say(f"{workers} workers: {label}: {report.figure(value)}")
    return runs


def render(runs: Runs) -> str:
    counts = list(next(iter(runs.values())))
    rows = [
        [label, *(report.figure(statistics.median(values)) for values in by_count.values())]
        for label, by_count in runs.items()
    ]
    return report.table(["Workers", *map(str, counts)], rows)
