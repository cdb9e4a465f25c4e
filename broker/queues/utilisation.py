"""The share of recent time in which a queue's messages did not have to wait for a consumer with room."""

import math
from typing import Final

MEMORY_S: Final = 5.0  # What lies this far back counts 1/e as much as the present.


class Utilisation:
    __slots__ = ("_share", "_since_s", "stalled")

    def __init__(self) -> None:
        self.stalled = False
        self._share = 1.0
        self._since_s = 0.0

    def note(self, stalled: bool, now_s: float) -> None:
        if stalled != self.stalled:
            self._share, self._since_s, self.stalled = self.read(now_s), now_s, stalled

    def read(self, now_s: float) -> float:
        goal = 0.0 if self.stalled else 1.0
        return goal + (self._share - goal) * math.exp((self._since_s - now_s) / MEMORY_S)
