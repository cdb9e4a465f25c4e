"""What the persistent store has lost, by the names of the queues."""

from collections.abc import Callable, Iterator, Mapping
from typing import Final

import msgspec

from broker.amqp.errors import resource
from broker.calls.queue_states import IDENTITY_BIT
from broker.definitions.catalog import VhostCatalog
from broker.definitions.queue_settings import effective_settings
from broker.definitions.records import Queue, Vhost
from broker.ipc.store_protocol import LAST_LANE
from broker.store.losses import Losses

ACCEPT_COMMAND: Final = "leveretctl accept_message_loss"


class QueueLoss(msgspec.Struct, frozen=True):
    kind: str  # "queue", or "exchange" for what a delayed exchange held.
    vhost: str
    name: str
    messages: int
    has_other_replica: bool

    def __str__(self) -> str:
        return resource(self.kind, self.name, self.vhost)


class LossReport(msgspec.Struct, frozen=True):
    files: list[str]
    is_exact: bool
    messages: int
    queue_count: int  # With those that have been deleted since, and so have no name.
    queues: list[QueueLoss]  # The worst first.

    @property
    def cause(self) -> str:
        return f"{', '.join(self.files)} {'was' if len(self.files) == 1 else 'were'} missing or damaged"

    @property
    def total(self) -> str:
        if not self.messages:
            return "no message" if self.is_exact else "an unknown number of messages"
        queues = f"{self.queue_count:,} queue{'s' * (self.queue_count != 1)}"
        return f"{_messages(self.messages)} of {queues}{'' if self.is_exact else ', and perhaps more'}"

    def describe(self, loss: QueueLoss) -> str:
        text = f"{loss} lost {'' if self.is_exact else 'about '}{_messages(loss.messages)}"
        return text + " in this replica, which is mended from the others" * loss.has_other_replica

    def lines(self) -> Iterator[str]:
        yield f"The message store lost {self.total}: {self.cause}"
        yield from map(self.describe, self.queues)


def _messages(count: int) -> str:
    return f"{count:,} message{'s' * (count != 1)}"


def _messages_lost(losses: Losses, queue_id: int, queue: Queue | None) -> int:
    """A delivered mark is no message. Only a queue with every priority has messages in the mark's lane."""
    if queue and effective_settings(VhostCatalog(Vhost(queue.vhost)), queue).max_priority == LAST_LANE:
        return losses.queues[queue_id]
    return losses.queues[queue_id] - losses.in_last_lane.get(queue_id, 0)


def name_losses(
    losses: Losses,
    queues: Mapping[int, Queue],
    has_other_replica: Callable[[int], bool],
    named_max: int | None = None,
) -> LossReport:
    ids = (queue_id for queue_id in losses.queues if not queue_id & IDENTITY_BIT)
    counts = {one: count for one in ids if (count := _messages_lost(losses, one, queues.get(one)))}
    named = [
        QueueLoss(
            queues[queue_id].kind.owner or "queue",
            queues[queue_id].vhost,
            queues[queue_id].name,
            counts[queue_id],
            has_other_replica(queue_id),
        )
        for queue_id in sorted(counts.keys() & queues.keys(), key=counts.__getitem__, reverse=True)[
            :named_max
        ]
    ]
    return LossReport(losses.files, losses.is_exact, sum(counts.values()), len(counts), named)
