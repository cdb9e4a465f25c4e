"""The cache of routing answers, which sorts a run of messages into outboxes. See native/routes.h."""

from collections.abc import Sequence

from broker.native import functions as lib
from broker.native._c import ffi
from broker.native.batch import Batch


class Tally:
    """Messages into and out of one exchange."""

    __slots__ = ("_c",)

    def __init__(self) -> None:
        self._c = ffi.new("tally *")

    def read(self) -> tuple[int, int]:
        return self._c.messages_in, self._c.messages_out


class RouteCache:
    def __init__(self) -> None:
        self._c = ffi.gc(ffi.new("routes *"), lib.routes_free)
        self._touched = self._c.touched
        # C points at these for as long as it remembers anything.
        self._outboxes: list[Batch] = []
        self._tallies: set[Tally] = set()

    @property
    def remembers(self) -> bool:
        return bool(self._c.plans_size)

    def forget(self) -> None:
        lib.routes_forget(self._c)
        self._outboxes.clear()
        self._tallies.clear()

    def add_outbox(self, outbox: Batch) -> int:
        """The first one added gets what has nowhere to go."""
        self._outboxes.append(outbox)
        number: int = lib.routes_add_outbox(self._c, outbox._c)
        self._touched = self._c.touched  # It may have moved.
        return number

    def place(
        self, scope: int, messages: Batch, tag: int, outboxes: Sequence[int], tally: Tally, remember: bool
    ) -> None:
        self._tallies.add(tally)
        lib.routes_place(self._c, scope, messages._c, tag, outboxes, len(outboxes), tally._c, remember)

    def scatter(self, scope: int, messages: Batch, count: int, first_tag: int, stop_flags: int) -> int:
        sent: int = lib.routes_scatter(self._c, scope, messages._c, count, first_tag, stop_flags)
        return sent

    def take_touched(self) -> list[int]:
        count = lib.routes_take_touched(self._c)
        return [self._touched[0]] if count == 1 else ffi.unpack(self._touched, count) if count else []
