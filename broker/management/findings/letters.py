"""Dead letters that cannot leave their queue."""

from collections.abc import Iterator

from broker.management.findings.finding import SHORT_WINDOW, WARNING, Finding, Subject, counted
from broker.management.mirror import Mirror, Name
from broker.management.series import History


class LetterWatch:
    def __init__(self, mirror: Mirror, history: History) -> None:
        self._mirror, self._history = mirror, history
        self._first_ticks: dict[Name, int] = {}

    def examine(self, changed: set[Name]) -> Iterator[Finding]:
        tick, queues = self._history.tick, self._mirror.queues
        self._first_ticks = {
            name: self._first_ticks.get(name, tick)
            for name in changed | self._first_ticks.keys()
            if name in queues and queues[name].sample.report.obstacle
        }
        for name, first in self._first_ticks.items():
            if tick - first >= SHORT_WINDOW:
                report = queues[name].sample.report
                summary = (
                    f"Queue '{name[1]}' in vhost '{name[0]}' keeps "
                    f"{counted(report.dead_letters, 'dead letter')} until there is {report.obstacle}."
                )
                remedy = (
                    "They are safe, and go on by themselves. "
                    "Drain the target or raise its limit, or bind a queue to the dead-letter exchange."
                )
                subject, node = Subject("queue", *name), queues[name].node
                yield Finding("letters_waiting", WARNING, summary, remedy, subject, node, report.dead_letters)
