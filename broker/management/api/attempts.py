"""Counts logins. Workers count those over AMQP, and never start again, so a reset is only noted here."""

from typing import NamedTuple


class Logins(NamedTuple):
    succeeded: int = 0
    failed: int = 0


class Attempts:
    def __init__(self) -> None:
        self.http = Logins()
        self._at_reset: dict[int, Logins] = {}

    def count(self, *, succeeded: bool) -> None:
        self.http = Logins(self.http.succeeded + succeeded, self.http.failed + (not succeeded))

    def since_reset(self, by_worker: dict[int, Logins]) -> Logins:
        before = [self._at_reset.get(worker, Logins()) for worker in by_worker]
        return Logins(
            sum(one.succeeded for one in by_worker.values()) - sum(one.succeeded for one in before),
            sum(one.failed for one in by_worker.values()) - sum(one.failed for one in before),
        )

    def reset(self, by_worker: dict[int, Logins]) -> None:
        self._at_reset |= by_worker
