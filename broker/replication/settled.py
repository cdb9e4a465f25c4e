"""Deliveries that were settled in one way, kept until no later leader could lack that."""

from collections.abc import Callable
from typing import Final

from broker.native import claims
from broker.native.batch import Batch
from broker.queues.links import Counts
from broker.scheduling import Future, Scheduler, Timer

CHECKPOINT_S: Final = 1.0
CHECKPOINT_COUNT: Final = 32_768
CLAIMS_IN_A_REQUEST: Final = 65_536


class Settled:
    __slots__ = ("_checking", "_checkpoint", "_count", "_earlier", "_scheduler", "_timer", "entries")

    def __init__(self, scheduler: Scheduler, checkpoint: Callable[[], Future[Counts] | None]) -> None:
        """`checkpoint` asks the leader, if there is one, to commit what it has been sent."""
        self._scheduler, self._checkpoint = scheduler, checkpoint
        self.entries = Batch()
        self._earlier = Batch()  # Those that a checkpoint was asked for.
        self._count = 0
        self._checking: Future[Counts] | None = None
        self._timer: Timer | None = None

    def __bool__(self) -> bool:
        return bool(self.entries or self._earlier)

    def batches(self) -> list[Batch]:
        return [self._earlier, self.entries]

    def note(self, count: int) -> None:
        """Call this once they are in `entries`, and on their way to the leader."""
        self._count += count
        if self._count >= CHECKPOINT_COUNT:
            self._count = 0
            self._scheduler.soon(self._check)
        elif not self._timer:
            self._check_later()

    def _check_later(self) -> None:
        if not self._timer:
            self._timer = self._scheduler.later(CHECKPOINT_S, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._check()

    def _check(self) -> None:
        if self._checking or not self or not (checking := self._checkpoint()):
            return
        self.entries.move_to(self._earlier)
        self._checking, self._count = checking, 0
        checking.then(lambda: self._on_checked(checking))

    def _on_checked(self, checking: Future[Counts]) -> None:
        if self._checking is checking:
            self._checking = None
            if not checking.error:
                self._earlier.drop()
            if self:
                self._check_later()

    def pack(self, *, more_returns: int) -> list[bytes]:
        """For a new leader, whose checkpoint is the one that counts from now on."""
        self._checking = None
        self.entries.move_to(self._earlier)
        if self._earlier:
            self._check_later()
        # Of two claims to one entry the first gets it, and the later return has the higher count.
        return claims.pack(self._earlier, CLAIMS_IN_A_REQUEST, more_returns, reverse=True)

    def clear(self) -> None:
        self._checking = None
        for entries in self.batches():
            entries.drop()
