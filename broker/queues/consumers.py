"""A queue's consumers, and whose turn it is."""

from collections import deque
from typing import TYPE_CHECKING

from broker.native.batch import ALL, Batch
from broker.queues.links import DELIVERY_WINDOW, ConsumerSink, Subscribe

if TYPE_CHECKING:
    from broker.queues.queue import MessageQueue


class Consumer:
    __slots__ = (
        *("id", "queue", "sink", "no_ack", "priority", "exclusive", "prefetch", "shared", "granted"),
        *("window", "held", "held_count", "delivered", "in_rotation", "awaits_grant", "cancelled"),
    )

    def __init__(self, queue: "MessageQueue", request: Subscribe, sink: ConsumerSink) -> None:
        self.id = request.consumer_id
        self.queue = queue
        self.sink = sink
        self.no_ack = request.no_ack
        self.priority = request.priority
        self.exclusive = request.exclusive
        self.prefetch = request.prefetch or ALL
        self.shared = request.shared_prefetch and not request.no_ack
        self.granted = 0  # By its channel, if the channel's consumers share a prefetch count.
        self.window = DELIVERY_WINDOW
        self.held = Batch()  # Delivered and not settled, tagged by the count of its deliveries.
        self.held_count = 0
        self.delivered = 0
        self.in_rotation = False
        self.awaits_grant = False
        self.cancelled = False


class Consumers:
    __slots__ = ("_by_priority", "_single_active", "_yields_to_priority", "active", "members", "rotation")

    def __init__(self, single_active: bool, yields_to_priority: bool) -> None:
        self.members: dict[Consumer, None] = {}
        self.active: Consumer | None = None  # With a single active consumer.
        # Those of the highest priority that have room, in the order of their turns.
        self.rotation: deque[Consumer] | tuple[()] = ()
        self._by_priority: dict[int, deque[Consumer]] = {}
        self._single_active = single_active
        self._yields_to_priority = yields_to_priority

    def is_active(self, consumer: Consumer) -> bool:
        return not self._single_active or consumer is self.active

    def add(self, consumer: Consumer) -> None:
        self.members[consumer] = None
        if consumer.priority not in self._by_priority:
            self._by_priority[consumer.priority] = deque()
            self._by_priority = dict(sorted(self._by_priority.items(), key=lambda item: -item[0]))
        if self._single_active and self.active and self._successor() is not self.active:
            self.rest(self.active)
        self.offer(consumer)

    def remove(self, consumer: Consumer) -> None:
        consumer.cancelled = True
        self.rest(consumer)
        del self.members[consumer]
        if not any(other.priority == consumer.priority for other in self.members):
            del self._by_priority[consumer.priority]
        if consumer is self.active:
            self.active = None
        if self._single_active and self.members:
            self.offer(self.active or self._successor())

    def _successor(self) -> Consumer:
        current = self.active or next(iter(self.members))
        best = (
            max(self.members, key=lambda consumer: consumer.priority) if self._yields_to_priority else current
        )
        return best if best.priority > current.priority else current

    def offer(self, consumer: Consumer) -> None:
        """Gives it turns again, if it has room."""
        if self._single_active:
            if not self.members:
                return
            consumer = self._successor()
            # The one that is outranked gets no more, and first finishes what it holds.
            if self.active and consumer is not self.active and self.active.held_count:
                return
            self.active = consumer
        if consumer.in_rotation or consumer.cancelled or consumer.awaits_grant:
            return
        if consumer.window > 0 and consumer.held_count < consumer.prefetch:
            consumer.in_rotation = True
            self._by_priority[consumer.priority].append(consumer)
            self._choose_rotation()

    def rest(self, consumer: Consumer) -> None:
        if consumer.in_rotation:
            consumer.in_rotation = False
            self._by_priority[consumer.priority].remove(consumer)
            self._choose_rotation()

    def _choose_rotation(self) -> None:
        for self.rotation in self._by_priority.values():  # noqa: B020
            if self.rotation:
                return
        self.rotation = ()
