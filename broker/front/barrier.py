"""Keeps a connection's acks from taking effect before the publishes that it sent earlier, on any channel.

A client acks on the strength of what it has published. Were the ack to count while the publish still
waits, the end of the connection or of the node would lose the message.
"""

import heapq
from collections.abc import Callable

from broker.scheduling import Future


class PublishBarrier:
    __slots__ = ("_futures", "_in_hand", "_parked", "_positions", "waiting")

    def __init__(self) -> None:
        # Parked calls are numbered as they come. These are the publishes, the oldest first.
        self.waiting: dict[int, None] = {}
        self._in_hand: int | None = None  # The parked call that is being made.
        self._parked = 0
        self._futures: dict[int, Future[bool]] = {}  # By the position of the call that waits.
        self._positions: list[int] = []  # The same, as a heap.

    def note_parked(self, is_publish: bool) -> int:
        """Returns its position."""
        self._parked += 1
        if is_publish:
            self.waiting[self._parked] = None
        return self._parked

    def earlier(self) -> Future[bool] | None:
        """None unless publishes from before the present call wait. Tells whether all were taken."""
        position = self._parked if self._in_hand is None else self._in_hand
        if not self.waiting or next(iter(self.waiting)) > position:
            return None
        if position not in self._futures:
            self._futures[position] = Future()
            heapq.heappush(self._positions, position)
        return self._futures[position]

    def call_at(self, position: int, call: Callable[[], bool | None]) -> None:
        """Makes a parked call. One that publishes returns whether its messages were taken."""
        outer, self._in_hand = self._in_hand, position
        is_taken = call()
        self._in_hand = outer
        if position not in self.waiting:
            return
        del self.waiting[position]
        if not is_taken:
            self._fail_from(position)
        positions = self._positions
        while positions and not (self.waiting and next(iter(self.waiting)) <= positions[0]):
            if future := self._futures.pop(heapq.heappop(positions), None):
                future.resolve(True)

    def drop_all(self) -> None:
        self.waiting.clear()
        self._fail_from(0)

    def _fail_from(self, first: int) -> None:
        for future in [self._futures.pop(position) for position in list(self._futures) if position >= first]:
            future.resolve(False)
