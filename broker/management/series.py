"""The recent past of every object's figures, in bounded memory."""

from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Final

LONG_DEPTH: Final = 721  # An hour at the default interval.
USUAL_DEPTH: Final = 121
SHORT_DEPTH: Final = 14  # What findings need, and all that is kept of busy objects past the budget.
POINTS_BUDGET: Final = 100_000  # About 10 MB.


@dataclass(frozen=True)
class Sum:
    """A key that reads as the sum of others."""

    keys: tuple[Hashable, ...]


class _Series:
    """A point is added only when a figure changes, so an idle object holds one."""

    __slots__ = ("changed_ms", "ticks", "values")

    def __init__(self) -> None:
        self.changed_ms = 0
        self.ticks = array("q")
        self.values = array("q")  # The figures of each point, one point after another.


class History:
    def __init__(self) -> None:
        self.tick = -1  # The number of the latest sample.
        self._times_ms: deque[int] = deque(maxlen=LONG_DEPTH)
        self._series: dict[Hashable, _Series] = {}
        self._points = 0

    def advance(self, unix_ms: int) -> None:
        self.tick += 1
        self._times_ms.append(unix_ms)

    def time_ms(self, ago: int) -> int:
        return self._times_ms[-1 - ago]

    def seconds(self, ago: int) -> float:
        """Between that sample and the latest."""
        return max(self.time_ms(0) - self.time_ms(ago), 1) / 1000

    def record(self, key: Hashable, figures: Sequence[int], *, long: bool = False) -> None:
        """At most once for each key and tick."""
        width, point = len(figures), array("q", figures)
        if not (series := self._series.get(key)):
            series = self._series[key] = _Series()
            series.changed_ms = self.time_ms(0)
            if self.tick:  # It is new, so it began at nothing.
                series.ticks.append(self.tick - 1)
                series.values.extend([0] * width)
                self._points += 1
        if series.values[-width:] == point:
            return
        series.changed_ms = self.time_ms(0)
        series.ticks.append(self.tick)
        series.values.extend(point)
        depth = SHORT_DEPTH if self._points > POINTS_BUDGET else USUAL_DEPTH
        surplus = max(0, len(series.ticks) - (LONG_DEPTH if long else depth))
        del series.ticks[:surplus], series.values[: surplus * width]
        self._points += 1 - surplus

    def forget(self, key: Hashable) -> None:
        if series := self._series.pop(key, None):
            self._points -= len(series.ticks)

    def forget_past(self) -> None:
        """Of every key. Only the latest sample stays."""
        self._times_ms = deque(list(self._times_ms)[-1:], LONG_DEPTH)

    def idle_since_ms(self, key: Hashable, figures: Sequence[int]) -> int | None:
        """When its figures became these. None unless a whole interval has passed since."""
        series = self._series.get(key)
        if (
            not series
            or series.ticks[-1] == self.tick
            or series.values[-len(figures) :] != array("q", figures)
        ):
            return None
        return series.changed_ms

    def depth(self, key: Hashable) -> int:
        """How many samples are known, counting back from the latest."""
        if isinstance(key, Sum):
            return max(map(self.depth, key.keys), default=0)
        series = self._series.get(key)
        return min(self.tick - series.ticks[0] + 1, len(self._times_ms)) if series else 0

    def at(self, key: Hashable, ago: int) -> Sequence[int]:
        """`ago` is less than the depth."""
        if isinstance(key, Sum):
            known = (self.at(part, ago) for part in key.keys if ago < self.depth(part))
            return list(map(sum, zip(*known, strict=True)))
        series = self._series[key]
        width, point = len(series.values) // len(series.ticks), bisect_right(series.ticks, self.tick - ago)
        return series.values[(point - 1) * width : point * width]

    def rates(self, key: Hashable, span: int = 1) -> list[float] | None:
        """Over the last `span` intervals. None if nothing changed, or that is unknown."""
        series = self._series.get(key)
        if (series and series.ticks[-1] <= self.tick - span) or span >= self.depth(key):
            return None
        seconds, pairs = self.seconds(span), zip(self.at(key, 0), self.at(key, span), strict=True)
        return [round((new - old) / seconds, 1) for new, old in pairs]
