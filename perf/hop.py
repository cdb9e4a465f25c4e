"""What a ring costs: the same traffic with its clients in the queue's worker, and in the other one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from perf import report, runs, workloads
from perf.client import Client, close_all
from perf.load import declare, delete_queues
from perf.nodes import Node, Setup, temporary_node
from perf.workloads import Workload

WORKLOADS = ("transient", "pingpong", "large")
HOPS = 2  # To the queue, and back.
# A new connection goes to the worker that has fewest, so half of these outweigh a workload's own.
IDLE_CONNECTIONS = 16


@dataclass(frozen=True)
class Cost:
    workload: str
    near: runs.Result
    far: runs.Result


def measure(setup: Setup, seconds: float, repeats: int, say: Callable[[str], None]) -> list[Cost]:
    costs = []
    with temporary_node(replace(setup, workers=2, handoff=False), "leveret") as node:
        node.start()
        for workload in workloads.select(WORKLOADS):
            rounds = [[_run(node, workload, seconds, near) for near in (True, False)] for _ in range(repeats)]
            costs.append(Cost(workload.name, *map(runs.median_of, zip(*rounds, strict=True))))
            say(f"{workload.name}: {costs[-1].near.rate:,.0f} msg/s, and {costs[-1].far.rate:,.0f} by ring")
    return costs


def _run(node: Node, workload: Workload, seconds: float, near: bool) -> runs.Result:
    with Client(node.address) as admin:
        declare(admin, workload.load)
        owner = int(node.control("list_queues", "--silent", "worker"))
        with _steered_to(node, owner if near else 1 - owner):
            result = runs.sample([node], admin, workload, seconds)
        delete_queues(admin, workload.load)
    return result


@contextmanager
def _steered_to(node: Node, worker: int) -> Iterator[None]:
    idle = [Client(node.address) for _ in range(IDLE_CONNECTIONS)]
    try:
        workers = node.workers_by_client_port()
        close_all([client for client in idle if workers[client.socket.getsockname()[1]] == worker])
        yield
    finally:
        close_all(idle, politely=False)


def render(costs: list[Cost]) -> str:
    header = ["Workload", "CPU near, µs", "CPU far, µs", "Each hop, µs", "p50 near, µs", "p50 far, µs"]
    rows = []
    for cost in costs:
        near, far = cost.near.broker_cpu_us, cost.far.broker_cpu_us
        figures = (near, far, (far - near) / HOPS, cost.near.p50_us, cost.far.p50_us)
        rows.append([cost.workload, *map(report.figure, figures)])
    return report.table(header, rows)
