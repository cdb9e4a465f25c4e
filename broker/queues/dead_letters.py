"""Messages on their way from a queue to its dead-letter exchange.

They stay in their queue's log until every target has them safely, so a crash can repeat one and
cannot lose one.
"""

import logging
from collections import deque
from typing import TYPE_CHECKING, Final

from broker.amqp import tables
from broker.native.batch import Batch
from broker.queues.context import QueueContext
from broker.queues.death_history import record_death
from broker.queues.forwarding import RETRY_S, Shipment
from broker.queues.storage import by_lane
from broker.scheduling import spawn

if TYPE_CHECKING:
    from broker.queues.queue import MessageQueue

log = logging.getLogger("leveret.queue")

SHIPMENT_COUNT_MAX: Final = 256  # Each is rewritten in Python, and other clients wait meanwhile.
SHIPMENT_SIZE_MAX: Final = 2 << 20
SHIPMENTS_MAX: Final = 4
BACKLOG_SIZE_MAX: Final = 8 << 20
NEXT_TURN_S: Final = 1e-6


class DeadLetters:
    def __init__(self, context: QueueContext, queue: "MessageQueue") -> None:
        self._context = context
        self._queue = queue
        self.waiting: deque[tuple[str, Batch]] = deque()
        self._waiting_size = 0
        self._shipments = 0
        self._running = False
        self._warned_of_cycle = False

    @property
    def congested(self) -> bool:
        """The queue then stops expiring and dropping, which leaves its messages free to be on disk."""
        return self._waiting_size > BACKLOG_SIZE_MAX

    def add(self, entries: Batch, reason: str) -> None:
        self._waiting_size += entries.size
        self.waiting.extend((reason, part) for _, part in by_lane(entries))
        self._start()

    def _start(self) -> None:
        if not self._running:
            self._running = True
            self._context.scheduler.soon(lambda: spawn(self._run()))

    async def _run(self) -> None:
        shipped = 0
        while self.waiting and self._shipments < SHIPMENTS_MAX and not self._queue.removed:
            reason, entries = self.waiting[0]
            size = entries.size
            if count := entries.count_within(SHIPMENT_COUNT_MAX, SHIPMENT_SIZE_MAX):
                self._shipments += 1
                spawn(self._ship(entries.take(count), reason))
            else:
                await self._queue.storage.restore(entries)
            self._waiting_size -= size - entries.size
            if not entries:
                self.waiting.popleft()
            if (shipped := shipped + count) >= SHIPMENT_COUNT_MAX:
                shipped = 0
                await self._context.scheduler.sleep(NEXT_TURN_S)
        self._running = False

    async def _ship(self, entries: Batch, reason: str) -> None:
        queue = self._queue
        while not queue.removed and not (shipment := self._address(entries, reason)):
            await self._context.scheduler.sleep(RETRY_S)
        if not queue.removed:
            assert shipment
            await shipment.send()
            queue.retire(entries)
            queue.wake()
        self._shipments -= 1
        self._start()

    def _address(self, entries: Batch, reason: str) -> Shipment | None:
        """None if they must wait for somewhere to go."""
        record, settings = self._queue.record, self._queue.settings
        insist = settings.dead_letter_strategy == "at-least-once"
        shipment = Shipment(self._context, insist=insist)
        if (exchange := settings.dead_letter_exchange) is None:
            return shipment
        letters, unix_s = Batch(), self._context.scheduler.unix_ms // 1000
        entries.copy_to(letters)
        for position in range(len(letters)):
            envelope = letters.envelope(position)
            try:
                letter = record_death(envelope, record.name, reason, settings.dead_letter_routing_key, unix_s)
                letters.rewrite(position, tables.to_bytes(exchange), letter.key, letter.properties)
            except ValueError as error:
                log.error("%s dropped a dead letter whose headers cannot be extended: %s", record, error)
                continue
            targets = self._context.directory.resolve(record.vhost, exchange, letters.envelope(position))
            if insist and not targets:
                return None
            onward = [target for target in targets or () if target.name not in letter.visited]
            if targets and len(onward) < len(targets) and not self._warned_of_cycle:
                self._warned_of_cycle = True
                log.warning("%s drops dead letters that go round a cycle with no rejection in it", record)
            shipment.add(letters, position, onward)
        return shipment
