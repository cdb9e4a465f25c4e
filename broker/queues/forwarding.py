"""Passing messages from one queue to others, so that the first can let go once they are safe."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from broker.bounds import BOUNDS
from broker.definitions.records import Queue
from broker.native.batch import Batch
from broker.queues.context import QueueContext
from broker.queues.links import KEPT_IF_REFUSED
from broker.scheduling import Future


class Answer(Future[tuple[bool, Sequence[int]]]):
    """A receipt that can be awaited."""

    def part_done(self, safe: bool, refused_tags: Sequence[int] = ()) -> None:
        self.resolve((safe, refused_tags))


class Untaken(NamedTuple):
    queue: Queue
    positions: list[int]
    is_full: bool  # Or else they are in doubt.


class Shipment:
    def __init__(self, context: QueueContext, messages: Batch) -> None:
        self._context, self._messages = context, messages
        self._parcels: dict[int, tuple[Queue, list[int]]] = {}  # Positions in `messages`, by queue id.

    def add(self, position: int, queues: Iterable[Queue]) -> None:
        for queue in queues:
            if queue.id not in self._parcels:
                self._parcels[queue.id] = (queue, [])
            self._parcels[queue.id][1].append(position)

    async def attempt(self, *, insist: bool) -> list[Untaken]:
        """What a full queue refuses is done with, unless we `insist`."""
        first_tag = KEPT_IF_REFUSED if insist else 0
        parcels, self._parcels = self._parcels.values(), {}
        answers = [self._send(queue, positions, first_tag) for queue, positions in parcels]
        untaken = []
        for (queue, positions), answer in zip(parcels, answers, strict=True):
            safe, refused_tags = await answer
            if not safe:
                untaken.append(Untaken(queue, positions, False))
            elif insist and refused_tags:
                untaken.append(Untaken(queue, [positions[tag - first_tag] for tag in refused_tags], True))
        return untaken

    async def send(self) -> None:
        """Tries again for as long as any is in doubt."""
        while in_doubt := await self.attempt(insist=False):
            self._parcels = {one.queue.id: (one.queue, one.positions) for one in in_doubt}
            await self._context.scheduler.sleep(BOUNDS.retry_ms / 1000)

    def _send(self, queue: Queue, positions: list[int], first_tag: int) -> Answer:
        parcel, outgoing, answer = self._messages.copy_of(positions), Batch(), Answer()
        parcel.lend(outgoing, Batch(), len(parcel), first_tag)
        self._context.directory.link_to(queue).enqueue(queue.id, outgoing, answer)
        return answer
