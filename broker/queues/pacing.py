"""Slows a queue's publishers while it lets messages go more slowly than they come, by keeping receipts."""

from collections import deque
from collections.abc import Callable
from typing import Final

from broker.bounds import BOUNDS
from broker.scheduling import Scheduler, Timer

# A publisher goes on at half the speed of the departures, so the queue catches up and nobody is stopped.
DEPARTURES_FOR_AN_ARRIVAL: Final = 2


class Pacing:
    __slots__ = ("_for_letters", "_scheduler", "_timer", "_waiting", "arrived")

    def __init__(self, scheduler: Scheduler, arrived: int) -> None:
        self._scheduler = scheduler
        self.arrived = arrived  # The queue's total at the last receipt.
        # How many must have departed, and the answer that waits for it.
        self._waiting: deque[tuple[int, Callable[[], object]]] = deque()
        self._for_letters: list[Callable[[], object]] = []
        self._timer: Timer | None = None

    @property
    def is_holding(self) -> bool:
        return bool(self._waiting or self._for_letters)

    def hold(self, answer: Callable[[], object], arrived: int, departed: int) -> None:
        """The counts are totals."""
        start = max(departed, self._waiting[-1][0]) if self._waiting else departed
        self._waiting.append((start + DEPARTURES_FOR_AN_ARRIVAL * (arrived - self.arrived), answer))
        self.arrived = arrived

    def hold_letters(self, answer: Callable[[], object]) -> None:
        """For another queue's dead letters. Not for long, since that queue may be holding ours."""
        self._for_letters.append(answer)
        if not self._timer:
            self._timer = self._scheduler.later(BOUNDS.retry_ms / 1000, self.release_letters)

    def release(self, departed: int) -> None:
        while self._waiting and self._waiting[0][0] <= departed:
            self._waiting.popleft()[1]()

    def release_letters(self) -> None:
        if self._timer:
            self._timer.cancel()
        answers, self._for_letters, self._timer = self._for_letters, [], None
        for answer in answers:
            answer()
