"""Queues that fill, and queues whose messages go round."""

import heapq
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Final, NamedTuple

from broker.management.figures import QueueFigures
from broker.management.findings.finding import (
    CRITICAL,
    SHORT_WINDOW,
    WARNING,
    WINDOW,
    Finding,
    Guarded,
    OfMessages,
    OfNodes,
    Subject,
    Text,
    counted,
    duration,
    per_second,
)
from broker.management.mirror import Mirror, Name, SeenQueue
from broker.management.series import History

OF_A_KIND_MAX: Final = 20  # In one vhost.
STILL_FILLING: Final = 120  # For this many samples after its last growth: messages may only trickle.
LOOKS_IN_A_SAMPLE: Final = 10  # At resting queues. Each may cost a read from disk.
BEHIND_COUNT_MIN: Final = 20
BEHIND_SHARE_MIN: Final = 0.05  # Of what comes in.
REDELIVERED_COUNT_MIN: Final = 6
REDELIVERED_SHARE_MIN: Final = 0.2
DISK_SIZE_OF_AN_ENTRY: Final = 64  # Roughly, beside its body.
ALARM_SOON_S: Final = 3600
ALARM_FAR_S: Final = 365 * 86_400


class Origin(NamedTuple):
    """Where a dead letter last died, and why."""

    queue: str
    reason: str


class _Growth(NamedTuple):
    first_tick: int
    last_tick: int


def _left(figures: QueueFigures) -> int:
    return figures.deliver_no_ack + figures.get_no_ack + figures.ack + figures.discard


class QueueWatch:
    def __init__(
        self, mirror: Mirror, history: History, find_origin: Callable[[Name], Awaitable[Origin | None]]
    ) -> None:
        self._mirror, self._history, self._find_origin = mirror, history, find_origin
        self._unserved: dict[Name, _Growth] = {}
        self._redelivering: dict[Name, int] = {}  # The tick of the last redelivery.
        self._origins: dict[Name, Origin | None] = {}
        self._resting: dict[Name, int] = {}  # Unserved and not yet looked into: the tick of its last change.
        self._dead: dict[Name, Origin] = {}  # Unserved, with a dead letter in front.

    def _past(self, name: Name, ago: int) -> QueueFigures:
        return QueueFigures(*self._history.at(("queue", *name), ago))

    def _knows(self, name: Name, ago: int) -> bool:
        return self._history.depth(("queue", *name)) > ago

    async def examine(self, changed: set[Name]) -> list[Finding]:
        tick, queues = self._history.tick, self._mirror.queues
        behind = [name for name in changed if self._knows(name, 1) and self._note_change(name)]
        self._note_resting(changed)
        await self._look_into_resting()
        self._unserved = {
            name: growth
            for name, growth in self._unserved.items()
            if name in queues and tick - growth.last_tick < STILL_FILLING
        }
        self._redelivering = {
            name: last
            for name, last in self._redelivering.items()
            if name in queues and tick - last < SHORT_WINDOW
        }
        found = [finding for name in self._redelivering if (finding := self._loop(name))]
        unserved = [
            name for name, growth in self._unserved.items() if tick - growth.first_tick >= SHORT_WINDOW
        ]
        kinds = (unserved, behind, list(self._dead))
        filling = {name: queues[name] for names in kinds for name in self._largest(names)}
        self._origins = {
            name: origin for name, origin in (self._origins | self._dead).items() if name in filling
        }
        for name, queue in filling.items():
            if name not in self._origins:
                self._origins[name] = await self._find_origin(name)
            found.append(self._filling(name, queue))
        return found

    def _note_resting(self, changed: set[Name]) -> None:
        queues = self._mirror.queues
        for name in changed:
            sample = queues[name].sample
            is_unserved = sample.report.ready and not (sample.report.consumers or sample.waiting_room)
            if not is_unserved or not self._knows(name, 1) or self._drained(name):
                self._dead.pop(name, None)
            if is_unserved and name not in self._dead:
                self._resting[name] = self._history.tick
            else:
                self._resting.pop(name, None)
        for known in (self._resting, self._dead):
            for name in known.keys() - queues.keys():
                del known[name]

    async def _look_into_resting(self) -> None:
        """Dead letters are news for as long as they stay, also those from before a restart."""
        if any(node.silent for node in self._mirror.nodes.values()):
            return  # Each look might wait, and hold up the findings that say why.
        tick, queues = self._history.tick, self._mirror.queues
        rested = (name for name, last in self._resting.items() if tick - last >= SHORT_WINDOW)
        for name in heapq.nlargest(LOOKS_IN_A_SAMPLE, rested, key=lambda name: queues[name].figures.messages):
            del self._resting[name]
            if origin := await self._find_origin(name):
                self._dead[name] = origin

    def _drained(self, name: Name) -> bool:
        now, before = self._mirror.queues[name].figures, self._past(name, 1)
        # A queue at its limit drops old messages, and is no better served for that.
        return now.messages < before.messages or _left(now) - now.discard > _left(before) - before.discard

    def _largest(self, names: list[Name]) -> list[Name]:
        kept, counts = [], Counter[str]()
        for name in sorted(names, key=lambda name: -self._mirror.queues[name].figures.messages):
            counts[name[0]] += 1
            if counts[name[0]] <= OF_A_KIND_MAX:
                kept.append(name)
        return kept

    def _note_change(self, name: Name) -> bool:
        """Returns whether it is served, and falls behind."""
        tick, queue, before = self._history.tick, self._mirror.queues[name], self._past(name, 1)
        now = queue.figures
        if now.redeliver > before.redeliver:
            self._redelivering[name] = tick
        only_waits = queue.sample.waiting_room and not now.deliver_get
        if queue.sample.report.consumers or self._drained(name) or only_waits:
            self._unserved.pop(name, None)
            return now.messages > before.messages and now.deliver_get > 0 and self._falls_behind(name)
        if now.messages > before.messages:
            self._unserved[name] = _Growth(self._unserved.get(name, (tick,))[0], tick)
        return False

    def _falls_behind(self, name: Name) -> bool:
        if not self._knows(name, WINDOW):
            return False
        points = [self._past(name, ago) for ago in range(WINDOW, -1, -2)]
        growth, inflow = points[-1].messages - points[0].messages, points[-1].publish - points[0].publish
        steady = all(old.messages < new.messages for old, new in itertools.pairwise(points))
        return steady and growth >= max(BEHIND_COUNT_MIN, BEHIND_SHARE_MIN * inflow)

    def _filling(self, name: Name, queue: SeenQueue) -> Finding:
        key = ("queue", *name)
        span = max(1, min(WINDOW, self._history.depth(key) - 1))
        rates = QueueFigures(*self._history.rates(key, span=span) or ())
        title, holds = f"Queue '{name[1]}' in vhost '{name[0]}'", counted(queue.figures.messages, "message")
        growing = f", growing by {per_second(rates.messages)}" if rates.messages > 0 else ""
        subject = Subject("queue", *name)
        summary: Text
        if origin := self._origins[name]:
            kind = "dead_letters"
            summary = [
                f"{title} collects dead letters: it holds {holds}{growing}.",
                Guarded(
                    OfMessages(subject), f" The first came from queue '{origin.queue}' ({origin.reason})."
                ),
            ]
            remedy = "Browse them to see why they died, mend the cause, then replay or purge them."
        elif name in self._unserved:
            kind, summary = "no_consumer", f"{title} has no consumer and holds {holds}{growing}."
            remedy = "Start its consumer. If nobody needs it, delete it, or cap it with a max-length policy."
        else:
            kind = "falling_behind"
            summary = (
                f"{title} fills faster than it drains: {per_second(rates.publish)} in, "
                f"{per_second(_left(rates))} out. It holds {holds}."
            )
            remedy = "Add consumers, raise their prefetch count, or slow the publishers."
        alarm_s = self._until_alarm_s(queue, rates)
        if alarm_s < ALARM_FAR_S:
            forecast = f" At this rate the disk alarm blocks all publishers in about {duration(alarm_s)}."
            summary = [summary, Guarded(OfNodes(), forecast)]
        severity = CRITICAL if alarm_s < ALARM_SOON_S else WARNING
        return Finding(kind, severity, summary, remedy, subject, queue.node, queue.figures.messages)

    def _until_alarm_s(self, queue: SeenQueue, rates: QueueFigures) -> float:
        """A long queue is paged out, so it is the disk that it fills."""
        node, growth = (
            self._mirror.nodes.get(queue.node),
            rates.message_bytes + DISK_SIZE_OF_AN_ENTRY * rates.messages,
        )
        if not node or "disk" in node.alarms or queue.sample.limited or growth <= 0:
            return ALARM_FAR_S
        return (node.disk_free - node.disk_free_limit) / growth

    def _loop(self, name: Name) -> Finding | None:
        if not self._knows(name, WINDOW):
            return None
        points = [self._past(name, ago) for ago in (WINDOW, SHORT_WINDOW, 0)]
        # What was handed out, has not left and is not held, has come back.
        returns = [one.deliver_get - _left(one) - one.messages_unacknowledged for one in points]
        redelivered, delivered = (
            points[2].redeliver - points[0].redeliver,
            points[2].deliver_get - points[0].deliver_get,
        )
        if not returns[0] < returns[1] < returns[2] or redelivered < max(
            REDELIVERED_COUNT_MIN, REDELIVERED_SHARE_MIN * delivered
        ):
            return None
        summary = (
            f"Queue '{name[1]}' in vhost '{name[0]}' delivers the same messages again and again: "
            f"{redelivered / delivered:.0%} of its deliveries are repeats, "
            f"{per_second(redelivered / self._history.seconds(WINDOW))}."
        )
        remedy = (
            "A consumer requeues, or dies on, messages that it cannot handle. Browse the queue to see them. "
            "Reject them to a dead-letter exchange, or use a quorum queue's delivery-limit."
        )
        severity = WARNING if points[2].ack > points[0].ack else CRITICAL
        node = self._mirror.queues[name].node
        return Finding(
            "redelivery_loop", severity, summary, remedy, Subject("queue", *name), node, redelivered
        )
