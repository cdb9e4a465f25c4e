"""A queue's consumers, and whose turn it is."""

import bisect
from collections import OrderedDict, deque
from typing import Protocol

from broker.bounds import BOUNDS
from broker.definitions.records import Queue
from broker.native.batch import ALL, Batch
from broker.queues.links import ConsumerSink, Notice, Subscribe


class ConsumedQueue(Protocol):
    """What a consumer needs of its queue, whatever the kind."""

    record: Queue

    def settle(self, consumer: "Consumer", first: int, end: int, outcome: int) -> None: ...

    def offer_turn(self, consumer: "Consumer") -> None:
        """It may have room again."""

    def review_room(self, consumer: "Consumer") -> None:
        """It may have more room, or less."""

    def serve_now(self, consumer: "Consumer") -> None: ...

    def unsubscribe(self, consumer: "Consumer") -> bool:
        """Returns whether it was subscribed. It keeps what it holds."""

    def forget(self, consumer: "Consumer") -> None: ...


class Consumer:
    __slots__ = (
        *("id", "queue", "sink", "no_ack", "priority", "exclusive", "prefetch", "shared", "granted"),
        *("window", "held", "held_count", "delivered", "in_rotation", "awaits_grant", "cancelled"),
        "place",
    )

    def __init__(
        self, queue: ConsumedQueue, request: Subscribe, sink: ConsumerSink, held_max: int = ALL
    ) -> None:
        self.id = request.consumer_id
        self.queue = queue
        self.sink = sink
        self.no_ack = request.no_ack
        self.priority = request.priority
        self.exclusive = request.exclusive
        self.prefetch = request.prefetch or held_max
        self.shared = request.shared_prefetch and not request.no_ack
        self.granted = 0  # By its channel, if the channel's consumers share a prefetch count.
        self.window = BOUNDS.delivery_window
        self.held = Batch()  # Delivered and not settled, tagged by the count of its deliveries.
        self.held_count = 0
        self.delivered = 0
        self.in_rotation = False
        self.awaits_grant = False
        self.cancelled = False
        self.place = 0  # In line. It rises with each subscription, also from one leader to the next.

    def resume(self, delivered: int, uncredited: int) -> None:
        """From where an earlier leader left it."""
        self.delivered, self.window = delivered, BOUNDS.delivery_window - uncredited

    def redirect(self, sink: ConsumerSink) -> None:
        self.sink = sink

    def hold(self, entries: Batch) -> None:
        self.held_count += len(entries)
        entries.move_to(self.held)

    def has_room(self) -> bool:
        return self.held_count < self.prefetch and self.window > 0

    def credit(self, size: int) -> None:
        self.window += size
        self.queue.offer_turn(self)

    def grant(self, count: int) -> None:
        """What it cannot use at once goes back to its channel."""
        self.granted, self.awaits_grant = count, False
        self.queue.serve_now(self)
        self.granted = 0
        self.sink.notify(Notice.GRANT_SPENT)

    def set_prefetch(self, count: int) -> None:
        self.prefetch = count
        self.queue.review_room(self)

    def share_prefetch(self, shared: bool) -> None:
        self.shared, self.awaits_grant = shared, False
        self.queue.review_room(self)

    def cancel(self) -> bool:
        """Returns whether it was subscribed."""
        self.cancelled = True
        return self.queue.unsubscribe(self)


class _Rank:
    """The consumers of one priority."""

    __slots__ = ("members", "rotation")

    def __init__(self) -> None:
        self.members: OrderedDict[Consumer, None] = OrderedDict()
        self.rotation: deque[Consumer] = deque()


class Consumers:
    __slots__ = (
        "_priorities",
        "_ranks",
        "_ready",
        "_single_active",
        "_yields",
        "active",
        "members",
        "rotation",
    )

    def __init__(self, single_active: bool, yields_to_priority: bool) -> None:
        self.members: dict[Consumer, None] = {}
        self.active: Consumer | None = None  # With a single active consumer.
        # Those of the highest priority that had room, in the order of their turns.
        self.rotation: deque[Consumer] | tuple[()] = ()
        self._ranks: dict[int, _Rank] = {}
        self._priorities: list[int] = []  # Sorted, as are those with a rotation:
        self._ready: list[int] = []
        self._single_active = single_active
        self._yields = yields_to_priority

    def line_up(self) -> None:
        """Puts them in the order of their places. An active one that was outranked finishes what it holds."""
        members = sorted(self.members, key=lambda consumer: consumer.place)
        for rank in self._ranks.values():
            rank.rotation.clear()
        self._ready, self.rotation = [], ()
        for consumer in members:
            consumer.in_rotation = False
            self._ranks[consumer.priority].members.move_to_end(consumer)
        self.members = dict.fromkeys(members)
        if self._single_active:
            self.active = next((consumer for consumer in members if consumer.held_count), None)
        for consumer in members:
            self.offer(consumer)

    def add(self, consumer: Consumer, place: int) -> None:
        consumer.place = place
        if self._single_active and not self._yields:
            consumer.priority = 0
        self.members[consumer] = None
        if consumer.priority not in self._ranks:
            self._ranks[consumer.priority] = _Rank()
            bisect.insort(self._priorities, consumer.priority)
        self._ranks[consumer.priority].members[consumer] = None
        if self.active and self._successor() is not self.active:
            self.rest(self.active)
        self.offer(consumer)

    def remove(self, consumer: Consumer) -> None:
        consumer.cancelled = True
        self.rest(consumer)
        peers = self._ranks[consumer.priority].members
        del self.members[consumer], peers[consumer]
        if not peers:
            del self._ranks[consumer.priority]
            del self._priorities[bisect.bisect_left(self._priorities, consumer.priority)]
        if consumer is self.active:
            self.active = None
        if self._single_active:
            self.offer(consumer)

    def _successor(self) -> Consumer:
        """The oldest of the highest priority."""
        return next(iter(self._ranks[self._priorities[-1]].members))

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
        if consumer.has_room():
            consumer.in_rotation = True
            rotation = self._ranks[consumer.priority].rotation
            if not rotation:
                bisect.insort(self._ready, consumer.priority)
                self.rotation = self._ranks[self._ready[-1]].rotation
            rotation.append(consumer)

    def rest(self, consumer: Consumer) -> None:
        if consumer.in_rotation:
            consumer.in_rotation = False
            rotation = self._ranks[consumer.priority].rotation
            rotation.remove(consumer)
            if not rotation:
                self._ready.remove(consumer.priority)
                self.rotation = self._ranks[self._ready[-1]].rotation if self._ready else ()
