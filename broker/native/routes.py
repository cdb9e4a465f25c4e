"""The cache of routing answers, which sorts a run of messages into outboxes. See native/routes.h."""

from collections.abc import Sequence
from typing import Final

from broker.native import functions as lib
from broker.native._c import ffi
from broker.native.batch import Batch
from broker.native.route_counts import RouteCounts

SIZE_BOUNDS: Final = (100, 1000, 10_000, 100_000, 1_000_000, 10_000_000, 50_000_000, 100_000_000)


class Tally:
    """Messages into and out of one exchange."""

    __slots__ = ("_c",)

    def __init__(self, exchange_id: int) -> None:
        self._c = ffi.new("tally *", {"id": exchange_id})

    def read(self) -> tuple[int, int]:
        return self._c.messages_in, self._c.messages_out


class RouteCache:
    def __init__(self) -> None:
        self.counts = RouteCounts()
        fields = {"totals": self.counts._c, "size_bounds": SIZE_BOUNDS}
        self._c = ffi.gc(ffi.new("routes *", fields), lib.routes_free)
        self._touched = self._c.touched
        # C points at these for as long as it remembers anything.
        self._outboxes: list[Batch] = []
        self._tallies: set[Tally] = set()

    @property
    def remembers(self) -> bool:
        return bool(self._c.plans_size)

    def sizes(self) -> tuple[list[int], int]:
        """How many bodies fell in each range that SIZE_BOUNDS marks out, and their bytes."""
        return list(self._c.sizes), self._c.size_sum

    def forget(self) -> None:
        lib.routes_forget(self._c)
        self._outboxes.clear()
        self._tallies.clear()

    def add_outbox(self, outbox: Batch, queue_id: int) -> int:
        """The first one added gets what has nowhere to go."""
        self._outboxes.append(outbox)
        number: int = lib.routes_add_outbox(self._c, outbox._c, queue_id)
        self._touched = self._c.touched  # It may have moved.
        return number

    def place(
        self,
        scope: int,
        messages: Batch,
        tag: int,
        outboxes: Sequence[int],
        tally: Tally,
        remember: bool,
        channel: RouteCounts | None,
    ) -> None:
        self._tallies.add(tally)
        counts = channel._c if channel else ffi.NULL
        lib.routes_place(
            self._c, scope, messages._c, tag, outboxes, len(outboxes), tally._c, remember, counts
        )

    def scatter(
        self, scope: int, messages: Batch, count: int, first_tag: int, stop_flags: int, channel: RouteCounts
    ) -> int:
        sent: int = lib.routes_scatter(self._c, scope, messages._c, count, first_tag, stop_flags, channel._c)
        return sent

    def take_touched(self) -> list[int]:
        count = lib.routes_take_touched(self._c)
        return [self._touched[0]] if count == 1 else ffi.unpack(self._touched, count) if count else []
