"""Messages on their way from a queue to its dead-letter exchange.

They stay in their queue's log until every target has them safely, so a crash can repeat one and
cannot lose one.
"""

import logging
from collections import deque
from typing import TYPE_CHECKING, Final

from broker.amqp import tables
from broker.amqp.properties import Properties
from broker.bounds import BOUNDS
from broker.definitions.records import Queue
from broker.native.batch import DEAD_LETTER, ENTRY_OVERHEAD, Batch
from broker.queues.context import QueueContext
from broker.queues.death_history import Death, Deceased, History, record_death
from broker.queues.forwarding import Shipment
from broker.queues.storage import by_lane
from broker.scheduling import spawn

if TYPE_CHECKING:
    from broker.queues.queue import MessageQueue

log = logging.getLogger("leveret.queue")

STRANDED_RETRIES_PER_S: Final = 1000


class DeadLetters:
    def __init__(self, context: QueueContext, queue: "MessageQueue") -> None:
        self._context = context
        self._queue = queue
        self._due: deque[tuple[str, Batch]] = deque()  # With the reason.
        self._due_size = 0
        # At-least-once letters that have no route yet, by reason. They must not hold up the rest.
        self._stranded: dict[str, Batch] = {}
        self._retry_set = False
        self._shipments = 0
        self._running = False
        self._outlives_queue = False
        self._warned: set[str] = set()

    @property
    def waiting(self) -> list[tuple[str, Batch]]:
        """What is still its queue's to hand over."""
        return [] if self._outlives_queue else [*self._due, *self._stranded.items()]

    @property
    def congested(self) -> bool:
        """The queue then stops expiring and dropping, which leaves its messages free to be on disk."""
        return (
            self._due_size + ENTRY_OVERHEAD * sum(map(len, self._stranded.values()))
            > BOUNDS.dead_letters_size
        )

    def add(self, entries: Batch, reason: str) -> None:
        if deduplication := self._queue.backlog.deduplication:
            deduplication.forget(entries)  # A letter may be back before it is retired.
        self._due_size += entries.size
        self._due.extend((reason, part) for _, part in by_lane(entries))
        self._start()

    def outlive_queue(self) -> None:
        """The queue is being deleted. What has died already, and is in memory, still goes out."""
        self._outlives_queue = True

    def _start(self) -> None:
        if not self._running:
            self._running = True
            self._context.scheduler.soon(lambda: spawn(self._run()))

    async def _run(self) -> None:
        queue = self._queue
        while (
            self._due and self._shipments < BOUNDS.shipments and (self._outlives_queue or not queue.removed)
        ):
            reason, first = self._due[0]
            if entries := self._gather(reason):
                self._shipments += 1
                spawn(self._ship(entries, reason))
                await self._context.scheduler.next_turn()
            elif first:
                size = first.size
                if queue.removed:
                    first.drop(1)
                else:
                    await queue.storage.restore(first)
                self._due_size -= size - first.size
        self._running = False

    def _gather(self, reason: str) -> Batch:
        """Letters that died one by one travel together, or each would cost a sync."""
        entries, due = Batch(), self._due
        while due and due[0][0] == reason:
            source = due[0][1]
            room = BOUNDS.shipment_count - len(entries), max(0, BOUNDS.shipment_size - entries.size)
            source.move_to(entries, source.count_within(*room))
            if source:
                break
            due.popleft()
        self._due_size -= entries.size
        return entries

    async def _ship(self, entries: Batch, reason: str) -> None:
        await self._address(entries, reason).send()
        if (strategy := self._queue.settings.dead_letter_strategy) == "at-least-once":
            self._context.dead_lettered["confirmed", self._queue.record.type, strategy] += len(entries)
        if not self._queue.removed:
            self._queue.retire(entries)
            self._queue.wake()
        self._shipments -= 1
        self._start()

    def _address(self, entries: Batch, reason: str) -> Shipment:
        """Takes those out of `entries` that must wait for somewhere to go."""
        record, settings = self._queue.record, self._queue.settings
        insist = settings.dead_letter_strategy == "at-least-once"
        shipment = Shipment(self._context, insist=insist)
        if (exchange := settings.dead_letter_exchange) is None:
            return shipment
        unix_s = self._context.scheduler.unix_ms // 1000
        death = Death(record.name, reason, unix_s, settings.dead_letter_routing_key)
        letters, unrouted = Batch(), set()
        entries.copy_to(letters)
        known: dict[Deceased, History] = {}
        for position in range(len(letters)):
            try:
                visited = _rewrite(letters, position, exchange, death, known)
            except ValueError as error:
                log.error("%s dropped a dead letter whose headers cannot be extended: %s", record, error)
                continue
            if targets := self._context.directory.resolve(record.vhost, exchange, letters.envelope(position)):
                shipment.add(letters, position, self._without_cycles(targets, visited))
            elif insist:
                unrouted.add(position)
        if unrouted:
            self._strand(entries, unrouted, reason)
        return shipment

    def _without_cycles(self, targets: list[Queue], visited: set[str]) -> list[Queue]:
        onward = [target for target in targets if target.name not in visited]
        if len(onward) < len(targets):
            self._warn_once("drops dead letters that go round a cycle with no rejection in it")
        return onward

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            log.warning("%s %s", self._queue.record, problem)

    def _strand(self, entries: Batch, positions: set[int], reason: str) -> None:
        self._warn_once("keeps dead letters until its dead-letter exchange has a route for them")
        everyone, stranded = entries.take(), Batch()
        for position in range(len(everyone)):
            everyone.move_to(stranded if position in positions else entries, 1)
        stranded.strip()
        stranded.move_to(self._stranded.setdefault(reason, Batch()))
        if not self._retry_set:
            self._retry_set = True
            spawn(self._retry_stranded())

    async def _retry_stranded(self) -> None:
        waited_s = 0.0
        while waited_s <= sum(map(len, self._stranded.values())) / STRANDED_RETRIES_PER_S:
            await self._context.scheduler.sleep(BOUNDS.retry_ms / 1000)
            waited_s += BOUNDS.retry_ms / 1000
        stranded, self._stranded, self._retry_set = self._stranded, {}, False
        for reason, entries in () if self._queue.removed else stranded.items():
            self.add(entries, reason)


def _rewrite(
    letters: Batch, position: int, exchange: str, death: Death, known: dict[Deceased, History]
) -> set[str]:
    """Returns the queues that it must not go to."""
    envelope = letters.envelope(position)
    properties = Properties(envelope.properties)
    # Left in place, the expiration would strike again wherever it goes.
    headers, expiration = properties.values.get("headers", b""), properties.values.pop("expiration", None)
    message = Deceased(
        envelope.exchange, envelope.key, headers, expiration, bool(envelope.flags & DEAD_LETTER)
    )
    if message not in known:
        known[message] = record_death(message, death)
    properties.values["headers"], visited = known[message]
    key = envelope.key if death.new_key is None else tables.to_bytes(death.new_key)
    letters.rewrite(position, tables.to_bytes(exchange), key, properties.encode(), DEAD_LETTER)
    return visited
