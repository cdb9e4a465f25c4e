"""How long each large job holds up other clients, and what it costs, at two sizes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from perf import bystanders, report
from perf.bystanders import Wait
from perf.clusters import running_cluster
from perf.errors import PerfError
from perf.jobs import JOBS
from perf.nodes import Node, Setup
from perf.report import figure

GROWTH = 10  # The larger size over the smaller.
WINDOW_S = 0.5
REST_MAX_S = 20.0
IDLE_CORES = 0.1


@dataclass
class Result:
    job: str
    count: int
    seconds: float = 0
    cpu_seconds: float = 0
    waits: dict[str, Wait] = field(default_factory=dict)
    failure: str = ""


@dataclass
class _Bench:
    nodes: list[Node]
    result: Result

    def _cpu_seconds(self) -> float:
        return sum(node.cpu_seconds() for node in self.nodes)

    def _cores_in_use(self) -> float:
        before = self._cpu_seconds()
        time.sleep(WINDOW_S)
        return (self._cpu_seconds() - before) / WINDOW_S

    def _await_rest(self, cores: float) -> None:
        """Stores and workers may go on after the client has its answer."""
        deadline = time.monotonic() + REST_MAX_S
        while self._cores_in_use() > cores + IDLE_CORES and time.monotonic() < deadline:
            pass

    @contextmanager
    def watched(self, starting: Node | None = None) -> Iterator[None]:
        if not starting:
            self.nodes[0].request("GET", "whoami")  # The first request loads the HTTP API's code.
        self._await_rest(0)
        before = self._cpu_seconds()
        start_s = starting.start() if starting else 0
        with bystanders.watching(self.nodes[0]) as self.result.waits:
            cores = IDLE_CORES if starting else self._cores_in_use()
            began_s, before = time.monotonic(), before if starting else self._cpu_seconds()
            yield
            self.result.seconds = start_s + time.monotonic() - began_s
            self._await_rest(cores)
            self.result.cpu_seconds = self._cpu_seconds() - before


def measure(
    setup: Setup, names: list[str], count: int | None, nodes: int, say: Callable[[str], None]
) -> list[Result]:
    results = []
    for name in names:
        job = JOBS[name]
        for size in (max(1, (count or job.count) // GROWTH), count or job.count):
            results.append(result := Result(name, size))
            try:
                with running_cluster(setup, "leveret", max(nodes, job.nodes)) as cluster:
                    job.run(_Bench(cluster, result), size)
            except (PerfError, OSError) as error:
                result.failure = str(error)
            say(f"{name} {size:,}: {result.failure or ', '.join(_cells(result))}")
    return results


def _cells(result: Result) -> list[str]:
    if result.failure:
        return ["failed"] * (2 + len(bystanders.PAUSES_S))
    waits = (f"{wait.ms:,.0f} ({wait.cpu_ms:,.0f})" for wait in result.waits.values())
    return [figure(result.seconds), figure(result.cpu_seconds), *waits]


def render(results: list[Result]) -> str:
    header = ["Job", "Size", "Time, s", "CPU, s", *(f"{kind.title()}, ms" for kind in bystanders.PAUSES_S)]
    table = report.table(header, [[one.job, f"{one.count:,}", *_cells(one)] for one in results])
    legend = "The longest wait of each bystander, and in brackets the most CPU used within one wait."
    return f"{legend}\nOn {report.machine()}.\n\n{table}"
