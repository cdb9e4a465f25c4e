"""Samples the broker at a steady pace, and keeps its present, its past and what is wrong with it."""

import contextlib
import time
from collections.abc import Hashable, Sequence
from typing import Any, Final, Protocol

import msgspec
import trio

from broker.amqp.errors import AmqpError
from broker.amqp.properties import Properties
from broker.calls.message_calls import Browse, Shown, ShownMessage
from broker.calls.samples import NodeSample
from broker.definitions import plain
from broker.ipc.control import PeerGone
from broker.management import counts, figures
from broker.management.findings import Examiner, Finding, Origin
from broker.management.mirror import Mirror, Name, channel_name
from broker.management.series import History

INTERVAL_MIN_S: Final = 0.1
LOOK_PATIENCE_S: Final = 2.0
# Keys of the history, beside ("queue", vhost, name) and the like. A vhost of None is all of them.
CHURN: Final = ("churn",)


class Performer(Protocol):
    async def __call__(self, operation: str, /, **arguments: Any) -> Any:
        """Raises an AmqpError."""


class Monitor:
    def __init__(self, perform: Performer, *, own_only: bool = False) -> None:
        """One that looks at its own node only is never run, and so samples everything at each refresh."""
        self.mirror, self.history = Mirror(), History()
        self.findings: list[Finding] = []
        self._perform, self._own_only = perform, own_only
        self._examiner = Examiner(self.mirror, self.history, self._find_origin)
        self._sampling = trio.Lock()
        self._begun = self._finished = 0  # Samples.
        self._passing: set[Hashable] = set()  # The keys that are recorded afresh at each tick.

    async def refresh(self) -> Mirror:
        """Those who ask while a sample is being taken share the next one."""
        needed = self._begun + 1
        async with self._sampling:
            if self._finished < needed:
                await self._sample(with_processes=self._own_only or not self.mirror.nodes)
            if self._own_only:
                self.mirror.forget_changes()
                self.mirror.keep_vhosts(set(self.mirror.own.vhosts))
        return self.mirror

    async def _sample(self, *, with_processes: bool) -> None:
        self._begun += 1
        answer = await self._perform(
            "sample", marks=self.mirror.marks, with_processes=with_processes, own_only=self._own_only
        )
        self.mirror.take(msgspec.convert(answer, list[NodeSample]))
        self._finished = self._begun

    async def first_message(self, name: Name) -> ShownMessage | None:
        """Without its body."""
        with contextlib.suppress(AmqpError), trio.move_on_after(LOOK_PATIENCE_S):
            shown = await self._perform("browse_messages", call=Browse(name[0], None, name[1], 0, 1, 0))
            return next(iter(msgspec.convert(shown, Shown).messages), None)
        return None

    async def _find_origin(self, name: Name) -> Origin | None:
        message = await self.first_message(name)
        match message and plain.table(Properties(message.properties).values.get("headers", b"")):
            case {"x-death": [{"queue": str(queue), "reason": str(reason)}, *_]} if queue != name[1]:
                # One that last died in this very queue has been replayed.
                return Origin(queue[:255], reason[:40])
        return None

    async def run(self, interval_s: float) -> None:
        while True:
            due = trio.current_time() + max(interval_s, INTERVAL_MIN_S)
            with contextlib.suppress(AmqpError, PeerGone):  # The node is stopping.
                await self.tick()
            await trio.sleep_until(due)

    async def tick(self) -> None:
        # Findings await a look into queues, and the mirror must not change under them.
        async with self._sampling:
            await self._sample(with_processes=True)
            await self._record()

    async def _record(self) -> None:
        mirror, history = self.mirror, self.history
        history.advance(round(time.time() * 1000))
        for key in mirror.gone:
            history.forget(key)
        changed = mirror.changed_queues & mirror.queues.keys()
        for name in changed:
            history.record(("queue", *name), mirror.queues[name].figures)
        for connection_name in mirror.changed_connections & mirror.connections.keys():
            report = mirror.connections[connection_name].report
            history.record(("connection", report.name), (report.bytes_in, report.bytes_out))
            for channel in report.channels:
                both = figures.of_publishes(channel.publishes) + figures.of_deliveries(channel.deliveries)
                history.record(("channel", channel_name(report, channel)), both)
        mirror.forget_changes()
        self._record_totals()
        self.findings = await self._examiner.examine(changed)

    def _record_totals(self) -> None:
        mirror = self.mirror
        mirror.keep_vhosts(set(mirror.own.vhosts))
        long: dict[Hashable, Sequence[int]] = {
            CHURN: mirror.churn(),
            ("publishes", None): mirror.publishes(),
            ("queues", None): figures.QueueFigures(*figures.summed(mirror.queues_by_type().values())),
        }
        long |= {("queues", vhost): totals for vhost, totals in mirror.queues_by_vhost().items()}
        long |= {("publishes", vhost): totals for vhost, totals in mirror.publishes_by_vhost().items()}
        long |= counts.by_key(mirror)
        usual: dict[Hashable, Sequence[int]] = {}
        usual |= {("exchange", *name): totals for name, totals in mirror.exchanges().items()}
        usual |= {("dropped", *name): (report.count,) for name, report in mirror.dropped().items()}
        for node in mirror.nodes.values():
            usual["node", node.name] = (node.memory, node.disk_free, node.fd_used)
            usual |= {("cpu", node.name, one.pid): (round(one.cpu_s * 1000),) for one in node.processes}
            usual |= {
                ("syncing", node.name, role): (round(store.sync_seconds * 1000),)
                for role, store in node.stores.items()
            }
        for key, values in (long | usual).items():
            self.history.record(key, values, long=key in long)
        known, self._passing = self._passing, long.keys() | usual.keys()
        for key in known - self._passing:
            self.history.forget(key)
