"""The timestamps of first messages that are only on disk. An old, stuck queue is just where they lie."""

from collections.abc import Iterable
from typing import Final

import trio

from broker.amqp.properties import Properties
from broker.management.mirror import Name, SeenQueue
from broker.management.monitor import Monitor

LOOKING_S_MAX: Final = 2.0  # In one scrape. The next goes on from there.


class StoredHeads:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._known: dict[Name, tuple[tuple[int, ...], int | None]] = {}  # With the state that it holds for.

    async def timestamps(self, queues: Iterable[SeenQueue]) -> dict[Name, int | None]:
        # While nothing leaves a queue or comes back to it, its first message is the same.
        states = {
            (sample.vhost, sample.name): (sample.report.id, now.publish - now.messages_ready, now.deliver_get)
            for _, sample, now in queues
            if sample.report.is_head_on_disk and sample.report.head_timestamp is None
        }
        known = self._known = {
            name: last
            for name, last in self._known.items()
            if states.get(name, last[0]) == last[0] and name in self._monitor.mirror.queues
        }
        with trio.move_on_after(LOOKING_S_MAX):
            for name in states.keys() - known.keys():
                if message := await self._monitor.first_message(name):
                    known[name] = states[name], Properties(message.properties).values.get("timestamp")
        return {name: known[name][1] for name in states.keys() & known.keys()}
