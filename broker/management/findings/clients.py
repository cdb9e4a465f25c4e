"""Publishers whose messages are dropped, refused or held back."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Final

from broker.calls import protocol
from broker.management.figures import PublishFigures
from broker.management.findings.finding import (
    CRITICAL,
    LONG_WINDOW,
    SHORT_WINDOW,
    WARNING,
    WINDOW,
    Finding,
    Guarded,
    OfClient,
    OfMessages,
    OfNodes,
    Subject,
    Text,
    counted,
    duration,
)
from broker.management.mirror import Mirror, channel_name
from broker.management.series import History

DROPPED_SHARE_CRITICAL: Final = 0.1
DROPPED_COUNT_CRITICAL: Final = 10
SYNCING_SHARE_BUSY: Final = 0.5


def growth(history: History, key: Hashable, window: int) -> tuple[Sequence[int], float]:
    """Of each figure, and in how many seconds. Empty if nothing is known."""
    ago = min(window, history.depth(key) - 1)
    if ago < 1:
        return (), 0
    pairs = zip(history.at(key, 0), history.at(key, ago), strict=True)
    return [new - old for new, old in pairs], history.seconds(ago)


def unroutable(mirror: Mirror, history: History) -> Iterator[Finding]:
    for name, last in mirror.dropped().items():
        (dropped, seconds), (taken, _) = (
            growth(history, (kind, *name), LONG_WINDOW) for kind in ("dropped", "exchange")
        )
        if not dropped or dropped[0] <= 0:
            continue
        share, exchange = dropped[0] / max(dropped[0], *taken[:1], 1), name[1] or "amq.default"
        key = last.key.decode(errors="replace")
        subject = Subject("exchange", name[0], exchange)
        had_key = Guarded(OfMessages(subject, last.user, key), f"had the key '{key}' and ")
        summary: Text = [
            f"Exchange '{exchange}' in vhost '{name[0]}' dropped {counted(dropped[0], 'message')} "
            f"as unroutable in the last {duration(seconds)}, {share:.0%} of what it took.",
            Guarded(
                OfClient(last.user),
                [" The last ", had_key, f"came from user '{last.user}' on {last.connection}."],
            ),
        ]
        mend = "bind a queue with it" if name[1] else "declare a queue of that name"
        remedy = f"Correct the key, or {mend}. Publishing with the mandatory flag returns such messages."
        grave = share >= DROPPED_SHARE_CRITICAL and dropped[0] >= DROPPED_COUNT_CRITICAL
        seen = mirror.connections.get(last.connection)
        node = seen.node if seen else mirror.own.name
        yield Finding(
            "unroutable", CRITICAL if grave else WARNING, summary, remedy, subject, node, dropped[0]
        )


def refused(mirror: Mirror, history: History) -> Iterator[Finding]:
    for (node, connection), channel in mirror.channels():
        if not channel.publishes.nacked:
            continue
        name = channel_name(connection, channel)
        grown, seconds = growth(history, ("channel", name), LONG_WINDOW)
        if (count := PublishFigures(*grown[: len(PublishFigures._fields)]).nack) > 0:
            summary = (
                f"The broker refused {counted(count, 'message')} from user '{connection.user}' "
                f"on channel {name} in the last {duration(seconds)}."
            )
            remedy = (
                "A queue that it publishes to is full and set to reject-publish, or cannot write to disk. "
                "Drain that queue, or raise its limit."
            )
            subject = Subject("channel", connection.vhost, name)
            yield Finding(
                "publishes_refused", WARNING, summary, remedy, subject, node, count, connection.user
            )


class FlowWatch:
    def __init__(self, mirror: Mirror, history: History) -> None:
        self._mirror, self._history = mirror, history
        self._first_ticks: dict[str, int] = {}

    def examine(self) -> Iterator[Finding]:
        tick, connections = self._history.tick, self._mirror.connections
        self._first_ticks = {
            name: self._first_ticks.get(name, tick)
            for name, seen in connections.items()
            if seen.report.state == "flow"
        }
        for name, first in self._first_ticks.items():
            if tick - first >= WINDOW:
                node, report = connections[name]
                cause, remedy = self._cause(node)
                held = f"User '{report.user}' on {name} is held back by flow control"
                summary: Text = [held, Guarded(OfNodes(), f": {cause}"), "."]
                advice = Guarded(
                    OfNodes(), remedy, "Nothing is lost. It sends faster than the node takes messages."
                )
                subject = Subject("connection", report.vhost, name)
                yield Finding("flow", WARNING, summary, advice, subject, node, user=report.user)

    def _busy_share(self, key: Hashable) -> float:
        grown, seconds = growth(self._history, key, SHORT_WINDOW)
        return min(1, grown[0] / 1000 / seconds) if grown else 0

    def _cause(self, node: str) -> tuple[str, str]:
        if silent := self._mirror.nodes[node].silent:
            return (
                f"{silent[0]} is slow to answer",
                "Nothing is lost. Look at the disk and the machine's load.",
            )
        if (share := self._busy_share(("syncing", node, protocol.PERSISTENT_STORE))) >= SYNCING_SHARE_BUSY:
            return (
                f"it publishes faster than the disk syncs, which takes {share:.0%} of the time",
                "Nothing is lost. Use a faster disk, or transient messages where they will do.",
            )
        processes = self._mirror.nodes[node].processes
        share, busiest = max((self._busy_share(("cpu", node, one.pid)), one.name) for one in processes)
        return (
            f"its queues take messages more slowly than it sends them. The busiest process is {busiest}, "
            f"at {share:.0%} of a core",
            "Nothing is lost. Spread the load over more queues, or give the node more cores.",
        )
