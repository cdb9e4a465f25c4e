"""How long a quorum queue on three nodes confirms nothing after one of them fails."""

import json
import signal
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import psutil

from perf import report
from perf.client import Client
from perf.clusters import running_cluster
from perf.errors import PerfError
from perf.load import declare
from perf.nodes import BROKERS, Leveret, Node, Setup
from perf.traffic import Traffic
from perf.workloads import BY_NAME

# Frozen first, so that no process can react to the death of another.
KILL, FREEZE = (signal.SIGSTOP, signal.SIGKILL), (signal.SIGSTOP,)


class Fault(NamedTuple):
    signals: tuple[signal.Signals, ...]
    leads_queue: bool
    leads_etcd: bool


FAULTS = {
    "kill -9 of the leader's node": Fault(KILL, leads_queue=True, leads_etcd=False),
    "kill -9 of the leader's node, which leads etcd": Fault(KILL, leads_queue=True, leads_etcd=True),
    "kill -9 of a follower's node": Fault(KILL, leads_queue=False, leads_etcd=False),
    "kill -9 of a follower's node, which leads etcd": Fault(KILL, leads_queue=False, leads_etcd=True),
    "freeze of the leader's node": Fault(FREEZE, leads_queue=True, leads_etcd=False),
}
RATE = 1000
WARM_UP_S = 3.0
STEP_S = 0.005
PATIENCE_S = 90.0

# The seconds that each run took, by fault and broker.
Pauses = dict[str, dict[str, list[float]]]


def measure(setup: Setup, repeats: int, say: Callable[[str], None]) -> Pauses:
    """RabbitMQ has no etcd, and so is spared the faults that name it."""
    pauses: Pauses = {name: {} for name in FAULTS}
    for broker in setup.brokers:
        with running_cluster(setup, broker, 3) as nodes:
            for name, fault in FAULTS.items():
                for turn in range(repeats if isinstance(nodes[0], Leveret) or not fault.leads_etcd else 0):
                    pause_s = _pause_s(fault, *_cast(nodes, fault, turn))
                    pauses[name].setdefault(broker, []).append(pause_s)
                    say(f"{broker}, {name}: confirms resumed after {pause_s:.2f} s")
    return pauses


def _cast(nodes: list[Node], fault: Fault, turn: int) -> tuple[Node, Node, Node]:
    """The node that fails, the one that leads the queue, and the publisher's."""
    candidates = nodes
    if isinstance(nodes[0], Leveret):
        etcd_leader = json.loads(nodes[0].control("cluster_status", "--formatter", "json"))["etcd"]["leader"]
        candidates = [node for node in nodes if (node.name == etcd_leader) == fault.leads_etcd]
    if not candidates:
        raise PerfError("etcd has no leader")
    victim = candidates[turn % len(candidates)]
    survivor, third = (node for node in nodes if node is not victim)
    return victim, victim if fault.leads_queue else third, survivor


def _pause_s(fault: Fault, victim: Node, leader: Node, survivor: Node) -> float:
    load = BY_NAME["quorum"][0].load
    name = f"perf.failover.{time.monotonic_ns()}"
    queues = (replace(load.queues[0], name=name),)
    load = replace(load, queues=queues, publishers=((name,),), consumers=(), copies=0, window=0)
    # Both brokers put a new queue's leader on the node that declares it.
    with Client(leader.address) as client:
        declare(client, load)
    with Traffic(survivor.address, replace(load, publish_rate=RATE)) as traffic:
        traffic.run(WARM_UP_S)
        processes, began = victim.processes(), time.monotonic()
        for number in fault.signals:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        before = traffic.totals().published
        while traffic.totals().confirmed <= before:
            traffic.run(STEP_S)
            if time.monotonic() - began > PATIENCE_S:
                raise PerfError(f"nothing was confirmed for {PATIENCE_S:.0f} s")
        pause_s = time.monotonic() - began
        traffic.finish()
    victim.kill()
    victim.start()
    return pause_s


def render(pauses: Pauses) -> str:
    rows = [
        [fault, BROKERS[broker].__name__, *(f"{pick(runs):.2f}" for pick in (statistics.median, min, max))]
        for fault, brokers in pauses.items()
        for broker, runs in brokers.items()
    ]
    table = report.table(["Fault", "Broker", "Median, s", "Least, s", "Most, s"], rows)
    return f"The time until confirms resume, on {report.machine()}.\n\n{table}"
