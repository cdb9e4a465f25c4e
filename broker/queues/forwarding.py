"""Passing messages from one queue to others, so that the first can let go once they are safe."""

from collections.abc import Sequence

from broker.bounds import BOUNDS
from broker.definitions.records import Queue
from broker.native.batch import Batch
from broker.queues.context import QueueContext
from broker.scheduling import Future, spawn


class Answer(Future[tuple[bool, Sequence[int]]]):
    """A receipt that can be awaited."""

    def part_done(self, safe: bool, refused_tags: Sequence[int] = ()) -> None:
        self.resolve((safe, refused_tags))


class Shipment:
    def __init__(self, context: QueueContext, *, insist: bool) -> None:
        """A queue that is full and says so is asked again only if we `insist`. One in doubt always is."""
        self._context = context
        self._insist = insist
        self._parcels: dict[int, tuple[Queue, Batch]] = {}  # By queue id.

    def add(self, messages: Batch, position: int, queues: list[Queue]) -> None:
        for queue in queues:
            if queue.id not in self._parcels:
                self._parcels[queue.id] = (queue, Batch())
            messages.copy_to(self._parcels[queue.id][1], position, 1)

    async def send(self) -> None:
        for sending in [spawn(self._send_to(queue, parcel)) for queue, parcel in self._parcels.values()]:
            await sending

    async def _send_to(self, queue: Queue, parcel: Batch) -> None:
        while True:
            outgoing, kept, answer = Batch(), Batch(), Answer()
            parcel.lend(outgoing, kept, len(parcel), 0)
            self._context.directory.link_to(queue).enqueue(queue.id, outgoing, answer)
            safe, refused_tags = await answer
            if not safe:
                parcel = kept
            elif self._insist:
                for tag in refused_tags:
                    kept.take_tags(parcel, tag, tag + 1)
            if not parcel:
                return
            await self._context.scheduler.sleep(BOUNDS.retry_ms / 1000)
