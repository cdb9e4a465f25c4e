"""Alarms, failing nodes and disks, stalled queues and processes, and connection churn."""

from collections import Counter
from collections.abc import Iterator
from typing import Final

from broker.calls.store_calls import UNKNOWN_QUEUES_REMEDY
from broker.management.figures import ChurnFigures
from broker.management.findings.alarms import describe_alarms
from broker.management.findings.clients import growth
from broker.management.findings.finding import (
    CRITICAL,
    SHORT_WINDOW,
    WARNING,
    WINDOW,
    Finding,
    Subject,
    duration,
    per_second,
)
from broker.management.findings.replicas import describe_redundancy
from broker.management.mirror import Mirror
from broker.management.series import History

CHURN_RATE_MIN: Final = 10.0  # Connections a second. Probes and cron jobs stay below it.
CHURN_COUNT_MIN: Final = 5  # In each half of the window, so that one deployment is not churn.


def examine(mirror: Mirror, history: History) -> Iterator[Finding]:
    for node in mirror.nodes.values():
        subject = Subject("node", None, node.name)
        if node.alarms:
            yield Finding("alarm", CRITICAL, *describe_alarms(mirror, node), subject, node.name)
        if cause := next((store.failing for store in node.stores.values() if store.failing), None):
            summary = (
                f"Node {node.name} cannot write messages to disk, and refuses those that need it: {cause}."
            )
            remedy = "Free space, or mend the disk. The node keeps trying, and goes on by itself."
            yield Finding("disk_failing", CRITICAL, summary, remedy, subject, node.name)
        if node.unknown_queues:
            summary = f"Node {node.name} keeps {node.unknown_queues}."
            yield Finding("unknown_queues", WARNING, summary, UNKNOWN_QUEUES_REMEDY, subject, node.name)
    yield from _churn(mirror, history)
    yield from _of_cluster(mirror)


def _of_cluster(mirror: Mirror) -> Iterator[Finding]:
    own = mirror.own
    for name, problem, remedy in own.strays:
        yield Finding(
            "second_cluster", CRITICAL, f"{problem}.", f"{remedy}.", Subject("node", None, name), name
        )
    for name in own.members:
        if name not in mirror.nodes:
            summary = f"Node {name} does not answer {own.name}: it is stopped, or cut off."
            summary += describe_redundancy(own.redundancy)
            remedy = "Start it, or mend the network. If it is gone for good, use forget_cluster_node."
            yield Finding("node_down", CRITICAL, summary, remedy, Subject("node", None, name), name)
    for vhost, name, cause in own.stalled:
        summary = f"Queue '{name}' in vhost '{vhost}' cannot serve: {cause}."
        remedy = "Bring back the nodes that hold it. It goes on by itself."
        yield Finding("queue_stalled", CRITICAL, summary, remedy, Subject("queue", vhost, name), own.name)


def _churn(mirror: Mirror, history: History) -> Iterator[Finding]:
    (grown, seconds), (lately, _) = (growth(history, ("churn",), window) for window in (WINDOW, SHORT_WINDOW))
    whole, late = (min(ChurnFigures(*one)[:2]) for one in (grown, lately))
    if min(late, whole - late) < CHURN_COUNT_MIN or whole < CHURN_RATE_MIN * seconds:
        return
    departed = Counter(
        (node, *client)
        for node in mirror.nodes
        for sample in mirror.samples(node)
        for client in sample.departed
    )
    for (node, user, host), _ in departed.most_common(1):
        summary = (
            f"Connections are opened and closed at {per_second(whole / seconds)}, "
            f"mostly by user '{user}' from {host}."
        )
        remedy = "Keep one connection open and reuse it. If the broker closes them, the log says why."
        yield Finding("connection_churn", WARNING, summary, remedy, Subject("node", None, node), node)


class SilenceWatch:
    def __init__(self, mirror: Mirror, history: History) -> None:
        self._mirror, self._history = mirror, history
        self._since: dict[tuple[str, str], tuple[int, int]] = {}  # The tick and the time.

    def examine(self) -> Iterator[Finding]:
        now = (self._history.tick, self._history.time_ms(0))
        silent = [(node.name, process) for node in self._mirror.nodes.values() for process in node.silent]
        self._since = {place: self._since.get(place, now) for place in silent}
        for node in self._mirror.nodes.values():
            if stalled := [
                name for name in node.silent if now[0] - self._since[node.name, name][0] >= WINDOW
            ]:
                seconds = (now[1] - max(self._since[node.name, name][1] for name in stalled)) / 1000
                summary = (
                    f"On {node.name}, {' and '.join(stalled)} gave no timely answer for {duration(seconds)}."
                )
                remedy = "For a store, look at the disk. Otherwise, at swapping and load."
                yield Finding(
                    "unresponsive", CRITICAL, summary, remedy, Subject("node", None, node.name), node.name
                )
