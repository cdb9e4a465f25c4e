"""How long a quorum queue on three nodes confirms nothing after its leader's node fails."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace

from perf import report
from perf.client import Client
from perf.clusters import running_cluster
from perf.errors import PerfError
from perf.load import declare
from perf.nodes import BROKERS, Node, Setup
from perf.traffic import Traffic
from perf.workloads import BY_NAME

FAULTS: dict[str, Callable[[Node], None]] = {"kill -9": Node.kill, "freeze": Node.freeze}
RATE = 1000
WARM_UP_S = 3.0
STEP_S = 0.005
PATIENCE_S = 90.0

# The seconds that each run took, by fault and broker.
Pauses = dict[str, dict[str, list[float]]]


def measure(setup: Setup, repeats: int, say: Callable[[str], None]) -> Pauses:
    """Each node fails in turn, so that three runs have the founder too, which is apt to lead etcd."""
    pauses: Pauses = {fault: {broker: [] for broker in setup.brokers} for fault in FAULTS}
    for broker in setup.brokers:
        with running_cluster(setup, broker, 3) as nodes:
            for fault, inflict in FAULTS.items():
                for turn in range(repeats):
                    leader, survivor = nodes[turn % 3], nodes[(turn + 1) % 3]
                    pause_s = _pause_s(leader, survivor, inflict)
                    pauses[fault][broker].append(pause_s)
                    say(f"{broker} {fault}: confirms resumed after {pause_s:.2f} s")
    return pauses


def _pause_s(leader: Node, survivor: Node, inflict: Callable[[Node], None]) -> float:
    load = BY_NAME["quorum"][0].load
    name = f"perf.failover.{time.monotonic_ns()}"
    queues = (replace(load.queues[0], name=name),)
    load = replace(load, queues=queues, publishers=((name,),), consumers=(), copies=0, window=0)
    # Both brokers put a new queue's leader on the node that declares it.
    with Client(leader.address) as client:
        declare(client, load)
    with Traffic(survivor.address, replace(load, publish_rate=RATE)) as traffic:
        traffic.run(WARM_UP_S)
        # The fault is timed from its beginning, and takes a moment, in which nothing is published.
        began = time.monotonic()
        inflict(leader)
        before = traffic.totals().published
        while traffic.totals().confirmed <= before:
            traffic.run(STEP_S)
            if time.monotonic() - began > PATIENCE_S:
                raise PerfError(f"nothing was confirmed for {PATIENCE_S:.0f} s")
        pause_s = time.monotonic() - began
        traffic.finish()
    leader.kill()
    leader.start()
    return pause_s


def render(pauses: Pauses) -> str:
    rows = [
        [fault, BROKERS[broker].__name__, *(f"{pick(runs):.2f}" for pick in (statistics.median, min, max))]
        for fault, brokers in pauses.items()
        for broker, runs in brokers.items()
    ]
    table = report.table(["Leader's node", "Broker", "Median, s", "Least, s", "Most, s"], rows)
    return f"The time until confirms resume, on {report.machine()}.\n\n{table}"
