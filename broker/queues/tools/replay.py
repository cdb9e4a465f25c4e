"""Moves dead letters back to the queues in which they last died.

Each is held like an unacknowledged delivery until its destination has it safely, so a crash can
repeat one and cannot lose one.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Final

from broker.amqp import tables
from broker.amqp.errors import AmqpError
from broker.amqp.properties import Properties
from broker.bounds import BOUNDS
from broker.definitions.records import Queue
from broker.native.batch import Batch
from broker.native.client import ACK
from broker.queues.consumers import Consumer
from broker.queues.context import QueueContext
from broker.queues.links import KEPT_IF_REFUSED, Notice, QueueGone, Subscribe, Sync
from broker.queues.queue import MessageQueue
from broker.queues.shipment import send
from broker.queues.storage import by_lane

SKIPPED_MAX: Final = 10_000  # They are all held until the replay ends.


class Collector:
    """A consumer's sink that keeps what it is given."""

    def __init__(self) -> None:
        self.messages = Batch()

    def deliver(self, messages: Batch, count: int, size: int) -> None:
        messages.move_to(self.messages)

    def notify(self, notice: Notice) -> None:
        pass


class Replay:
    def __init__(
        self, context: QueueContext, queue: MessageQueue, queues: Mapping[str, Queue], consumer_id: int
    ) -> None:
        """`queues` are those of its vhost, by name."""
        self._context, self._queue, self._queues = context, queue, queues
        self._taken = Collector()
        self._holder = Consumer(queue, Subscribe(queue.record.id, consumer_id, no_ack=False), self._taken)
        self.replayed = Counter[str]()  # By destination.
        self.skipped = Counter[str]()  # By reason.

    async def run(self, count_max: int) -> None:
        """Raises QueueGone. What arrives meanwhile is left, or a message that dies again could go round."""
        queue, holder = self._queue, self._holder
        end = min(count_max, queue.counts().messages)
        try:
            while holder.delivered < end and self.skipped.total() < SKIPPED_MAX:
                first = holder.delivered
                await self._take(min(end - first, BOUNDS.shipment_count))
                if holder.delivered == first:
                    break
                for destination, (parcel, tags) in self._address(self._taken.messages, first).items():
                    await self._send(destination, parcel, tags)
                if (
                    holder.held.measure_resident().size > BOUNDS.dead_letters_size
                    and not self._context.transient.failing
                ):
                    queue.storage.page_out(holder.held)
                await self._context.scheduler.next_turn()
        finally:
            self._put_back()
        await queue.storage.sync()

    async def _take(self, count: int) -> None:
        taken = self._taken.messages
        for wanted in range(1, count + 1):
            if self._queue.removed:
                raise QueueGone
            self._holder.cancelled = False
            await self._queue.get(self._holder)
            if len(taken) < wanted or taken.size > BOUNDS.shipment_size:
                return

    def _address(self, letters: Batch, first_tag: int) -> dict[Queue, tuple[Batch, list[int]]]:
        """Empties `letters` into a parcel for each destination, with the tags under which they are held."""
        parcels: defaultdict[Queue, tuple[Batch, list[int]]] = defaultdict(lambda: (Batch(), []))
        for tag in range(first_tag, first_tag + len(letters)):
            try:
                parcel, tags = parcels[self._turn_back(letters)]
            except ValueError as problem:
                self.skipped[str(problem)] += 1
                letters.drop(1)
            else:
                letters.move_to(parcel, 1)
                tags.append(tag)
        return parcels

    def _turn_back(self, letters: Batch) -> Queue:
        """Gives the first the exchange and key that it died with. Raises ValueError if it cannot go."""
        properties = letters.envelope().properties
        if not (history := Properties(properties).headers().get("x-death")):
            raise ValueError("it has no x-death header")
        match history.plain:
            case [{"queue": str(name), "exchange": str(exchange), "routing-keys": [str(key), *_]}, *_] if (
                max(len(tables.to_bytes(text)) for text in (name, exchange, key)) <= 255
            ):
                if name == self._queue.record.name:
                    raise ValueError("it died in this very queue")
                if name not in self._queues:
                    raise ValueError(f"queue '{tables.to_bytes(name).decode(errors='replace')}' is gone")
                letters.rewrite(0, tables.to_bytes(exchange), tables.to_bytes(key), properties)
                return self._queues[name]
        raise ValueError("its x-death header is malformed")

    async def _send(self, destination: Queue, parcel: Batch, tags: list[int]) -> None:
        link = self._context.directory.link_to(destination)
        safe, refused_tags = await send(self._context.directory, destination, parcel, KEPT_IF_REFUSED)
        try:
            await link.request(Sync(destination.id))  # A queue that has just gone calls everything safe.
        except (QueueGone, AmqpError):
            safe = False
        if not safe:
            self.skipped[f"queue '{destination.name}' did not confirm it"] += len(tags)
            return
        refused = {tag - KEPT_IF_REFUSED for tag in refused_tags}
        for position, tag in enumerate(tags):
            if position in refused:
                self.skipped[f"queue '{destination.name}' is full"] += 1
            else:
                self._queue.settle(self._holder, tag, tag + 1, ACK)
                self.replayed[destination.name] += 1

    def _put_back(self) -> None:
        """Unlike a requeue, this does not flag them or count towards a delivery limit."""
        queue = self._queue
        queue.holders.pop(self._holder.id, None)
        for number, part in by_lane(self._holder.held):
            queue.backlog.take_back(number, part)
        queue.wake()
