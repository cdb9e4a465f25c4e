"""Messages counted by exchange and queue. See native/route_counts.h."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Final

from broker.native import functions as lib
from broker.native._c import ffi
from broker.native._c import lib as constants

PUBLISHED: Final[int] = constants.COUNT_PUBLISHED
CONFIRMED: Final[int] = constants.COUNT_CONFIRMED
RETURNED: Final[int] = constants.COUNT_RETURNED
DROPPED: Final[int] = constants.COUNT_DROPPED
OUTCOMES: Final = (PUBLISHED, CONFIRMED, RETURNED, DROPPED)
WORKER_PAIRS_MAX: Final = 1 << 16
CHANNEL_PAIRS_MAX: Final = 1 << 10
Row = tuple[int, int, int]  # An exchange's id, an outcome or a queue's id, and the count.


def exchange_id(vhost: str, name: str) -> int:
    """The same in every worker, since connections move between them."""
    return int.from_bytes(hashlib.blake2b(ascii((vhost, name)).encode(), digest_size=8).digest())


class RouteCounts:
    __slots__ = ("_c", "_kept", "_worker")

    def __init__(self, worker: "RouteCounts | None" = None) -> None:
        """A channel's are given those of its `worker`."""
        self._c = ffi.new("route_counts *", {"used_max": CHANNEL_PAIRS_MAX if worker else WORKER_PAIRS_MAX})
        self._worker: ffi.CData = worker._c if worker else ffi.NULL
        self._kept = 0

    def __del__(self, free: Callable[["ffi.CData"], None] = lib.route_counts_free) -> None:
        free(self._c)

    def await_confirms(self) -> None:
        self._c.confirming = True

    def answer(self, count: int, acked: bool) -> None:
        lib.route_counts_answer(self._c, self._worker, count, acked)

    def rows(self) -> list[Row]:
        if not self._c.used:
            return []
        words = ffi.unpack(ffi.cast("uint64_t *", self._c.slots), 3 * self._c.capacity)
        return [row for row in zip(words[::3], words[1::3], words[2::3], strict=True) if row[1]]

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            lib.route_counts_add(self._c, *row)

    @property
    def has_doubled(self) -> bool:
        """Since the last `replace`."""
        return bool(self._c.used >= 2 * self._kept + CHANNEL_PAIRS_MAX)

    def replace(self, rows: list[Row]) -> None:
        lib.route_counts_clear(self._c)
        self.add(rows)
        self._kept = len(rows)
