"""When a store commits: at the end of a turn, unless a worker is known to have more on its way.

A small ring brings a worker's changes in many parts, and each part would cost a sync.
"""

from collections.abc import Callable
from typing import Final, Protocol

from broker.scheduling import Scheduler, Timer

GROUP_SIZE: Final = 3 << 19  # About what the largest ring brings at once, so that one never waits.
WAIT_MAX_S: Final = 0.002


class Source(Protocol):
    @property
    def is_midway(self) -> bool: ...


class GroupCommit:
    def __init__(self, scheduler: Scheduler, commit: Callable[[], None], *, syncs: bool) -> None:
        self._scheduler, self._commit = scheduler, commit
        self._size_max = GROUP_SIZE if syncs else 0
        self._is_due = False
        self._sources: set[Source] = set()  # Of this group's entries.
        self._size = 0
        self._timer: Timer | None = None

    @property
    def is_waiting(self) -> bool:
        return self._timer is not None

    def note(self, source: Source, size: int) -> None:
        """A record has come, with entries of this size."""
        if size:
            self._size += size
            self._sources.add(source)
        if not self._is_due:
            self._is_due = True
            self._scheduler.soon(self._end_turn)

    def forget(self, source: Source) -> None:
        self._sources.discard(source)

    def _end_turn(self) -> None:
        self._is_due = False
        if self._size >= self._size_max or not any(source.is_midway for source in self._sources):
            self._end_group()
        elif not self._timer:
            self._timer = self._scheduler.later(WAIT_MAX_S, self._end_group)

    def _end_group(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._size = None, 0
        self._sources.clear()
        self._commit()
