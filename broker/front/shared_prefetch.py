"""One prefetch count for all the consumers of a channel, whose queues may be in several workers."""

from broker.queues.links import QueueLink
from broker.scheduling import Scheduler


class SharedPrefetch:
    def __init__(self, scheduler: Scheduler, unacknowledged: int) -> None:
        self._scheduler = scheduler
        self.count = 0  # 0 while nothing is shared.
        self._taken = unacknowledged  # With what is granted. Gets do not count.
        self._granted: dict[int, int] = {}  # And not used yet, by consumer.
        self._wanting: dict[int, QueueLink] = {}

    def set_count(self, count: int) -> None:
        self.count = count
        if not count:
            self._wanting.clear()
        self._grant_soon()

    def note_delivered(self, consumer_id: int, count: int) -> None:
        granted = self._granted.pop(consumer_id, 0)
        if granted > count:
            self._granted[consumer_id] = granted - count
        else:
            self._taken += count - granted

    def note_settled(self, count: int) -> None:
        self._taken -= count
        self._grant_soon()

    def note_wanted(self, consumer_id: int, link: QueueLink) -> None:
        self._wanting[consumer_id] = link
        self._grant_soon()

    def relink(self, consumer_id: int, link: QueueLink) -> None:
        if consumer_id in self._wanting:
            self._wanting[consumer_id] = link

    def end_grant(self, consumer_id: int) -> None:
        self.note_settled(self._granted.pop(consumer_id, 0))

    def forget(self, consumer_id: int) -> None:
        self._wanting.pop(consumer_id, None)
        self.end_grant(consumer_id)

    def _grant_soon(self) -> None:
        if self._wanting:
            self._scheduler.soon(self._grant)

    def _grant(self) -> None:
        """Shares out the room, so that the queues cannot together overfill it."""
        while self._wanting and (room := self.count - self._taken) > 0:
            share, consumer_id = max(1, room // len(self._wanting)), next(iter(self._wanting))
            link = self._wanting.pop(consumer_id)
            if consumer_id in self._granted:  # Its last grant has yet to be given back.
                self._wanting[consumer_id] = link
                return
            self._granted[consumer_id] = share
            self._taken += share
            link.grant(consumer_id, share)
