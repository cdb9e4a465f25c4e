"""Consumers that hold all they may, and acknowledge nothing."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Final, NamedTuple

from broker.amqp.errors import resource
from broker.management.findings.finding import (
    CRITICAL,
    WARNING,
    WINDOW,
    Finding,
    Guarded,
    OfClient,
    Subject,
    Text,
    counted,
    duration,
)
from broker.management.mirror import Mirror, Name
from broker.management.series import History
from broker.reports import ChannelReport, ConnectionReport, ConsumerReport

HELD_WITHOUT_LIMIT_MIN: Final = 10  # With no prefetch count, fewer may be just slow work.


class _Hold(NamedTuple):
    settled: int
    tick: int
    unix_ms: int


class _Stuck(NamedTuple):
    connection: ConnectionReport
    consumer: ConsumerReport
    prefetch: int
    seconds: float


def _is_full(channel: ChannelReport, consumer: ConsumerReport) -> bool:
    if not (consumer.prefetch or channel.global_prefetch):
        return consumer.unacknowledged >= HELD_WITHOUT_LIMIT_MIN
    return (
        0 < consumer.prefetch <= consumer.unacknowledged
        or 0 < channel.global_prefetch <= channel.unacknowledged
    )


class ConsumerWatch:
    def __init__(self, mirror: Mirror, history: History) -> None:
        self._mirror, self._history = mirror, history
        self._holds: dict[tuple[str, int], _Hold] = {}

    def examine(self) -> Iterator[Finding]:
        tick, now_ms, before = self._history.tick, self._history.time_ms(0), self._holds
        self._holds = {}
        stuck: defaultdict[Name, list[_Stuck]] = defaultdict(list)
        for (node, connection), channel in self._mirror.channels():
            for consumer in channel.consumers:
                if not (consumer.unacknowledged and _is_full(channel, consumer)):
                    continue
                hold = before.get((node, consumer.id))
                if not hold or hold.settled != consumer.settled:
                    hold = _Hold(consumer.settled, tick, now_ms)
                self._holds[node, consumer.id] = hold
                if tick - hold.tick >= WINDOW:
                    prefetch = consumer.prefetch or channel.global_prefetch
                    stuck[connection.vhost, consumer.queue].append(
                        _Stuck(connection, consumer, prefetch, (now_ms - hold.unix_ms) / 1000)
                    )
        for name in stuck.keys() & self._mirror.queues.keys():
            if finding := self._describe(name, stuck[name]):
                yield finding

    def _describe(self, name: Name, stuck: list[_Stuck]) -> Finding | None:
        queue, worst = self._mirror.queues[name], max(stuck, key=lambda one: one.seconds)
        report, held = queue.sample.report, worst.consumer.unacknowledged
        if held == 1 and not report.ready:
            return None  # One long job, and nothing waits for it.
        holds = f"its whole prefetch of {worst.prefetch:,}" if worst.prefetch else counted(held, "message")
        client, tag = OfClient(worst.connection.user), worst.consumer.tag.decode(errors="replace")
        summary = (
            f" of {resource('queue', name[1], name[0])} "
            f"holds {holds} and has acknowledged nothing for {duration(worst.seconds)}."
        )
        if len(stuck) > 1:
            summary += f" The same goes for {counted(len(stuck) - 1, 'other consumer')}."
        if report.ready:
            summary += f" Waiting behind: {counted(report.ready, 'message')}."
        told: Text = [Guarded(client, f"Consumer '{tag}'", "A consumer"), summary]
        remedy: Text = [
            "Check that the consumer is not hung and that it acknowledges. Closing its connection",
            Guarded(client, f", {worst.connection.name},"),
            " puts its messages back in the queue.",
        ]
        severity = CRITICAL if report.ready and len(stuck) >= report.consumers else WARNING
        return Finding(
            "stuck_consumer", severity, told, remedy, Subject("queue", *name), queue.node, report.ready
        )
