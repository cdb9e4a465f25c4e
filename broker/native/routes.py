"""The cache of routing answers, which sorts a run of messages into outboxes. See native/routes.h."""

import itertools
from collections.abc import Sequence
from typing import Final

from broker.native import functions as lib
from broker.native._c import ffi
from broker.native.batch import Batch
from broker.native.route_counts import RouteCounts
from broker.native.route_names import RouteNames

SIZE_BOUNDS: Final = (100, 1000, 10_000, 100_000, 1_000_000, 10_000_000, 50_000_000, 100_000_000)
READERS_MAX: Final = lib.READERS_MAX
GRANTS_SIZE_MAX: Final = 8 << 20
PLANS_SIZE_MAX: Final = 40 << 20
_ids: Final = itertools.count(1)


class Tally:
    """Messages into and out of one exchange."""

    __slots__ = ("_c",)

    def __init__(self, exchange_id: int) -> None:
        self._c = ffi.new("tally *", {"id": exchange_id})

    def read(self) -> tuple[int, int]:
        return self._c.messages_in, self._c.messages_out


class Scope:
    """Someone's rights in a vhost. What is remembered as allowed holds for one scope."""

    __slots__ = ("__weakref__", "_id", "rights_id", "vhost")

    def __init__(self, vhost: str, rights_id: str) -> None:
        self.vhost, self.rights_id = vhost, rights_id
        self.forget()

    def forget(self) -> None:
        self._id = next(_ids)


class Reading:
    """What an exchange and those behind it read of a message. It must live as long as the cache."""

    __slots__ = ("_c", "_held", "sees_headers")

    def __init__(self) -> None:
        self._c = ffi.new("route_reading *")
        self._held: object = None  # What C points at.
        self.sees_headers = False

    def begin(
        self,
        tally: Tally,
        whole_key: bool,
        keys: Sequence[RouteNames],
        words: Sequence[RouteNames],
        headers: Sequence[RouteNames],
    ) -> None:
        """At most READERS_MAX of each."""
        c = self._c
        for readers, names in (c.keys, keys), (c.words, words), (c.headers, headers):
            readers.count = len(names)
            readers.names[0 : len(names)] = [one._c for one in names]
        c.id, c.counts, c.whole_key = next(_ids), tally._c, whole_key
        self._held, self.sees_headers = (tally, keys, words, headers), bool(headers)

    def forget(self) -> None:
        """With every answer that was given under it."""
        self._c.id, self._held = 0, None


class RouteCache:
    def __init__(self) -> None:
        self.counts = RouteCounts()
        fields = {
            "totals": self.counts._c,
            "size_bounds": SIZE_BOUNDS,
            "grants": {"size_max": GRANTS_SIZE_MAX},
            "plans": {"size_max": PLANS_SIZE_MAX},
        }
        self._c = ffi.gc(ffi.new("routes *", fields), lib.routes_free)
        self._touched = self._c.touched

    @property
    def plans_size(self) -> int:
        return self._c.plans.size

    def sizes(self) -> tuple[list[int], int]:
        """How many bodies fell in each range that SIZE_BOUNDS marks out, and their bytes."""
        return list(self._c.sizes), self._c.size_sum

    def set_outbox(self, number: int, outbox: Batch, queue_id: int) -> None:
        """The caller keeps it alive while answers lead to it. Number 0 gets what has nowhere to go."""
        lib.routes_set_outbox(self._c, number, outbox._c, queue_id)
        self._touched = self._c.touched  # It may have moved.

    def forget_uncounted(self) -> None:
        """The answers that lead to an outbox with no queue's id."""
        lib.routes_forget_uncounted(self._c)

    def remember(
        self,
        scope: Scope,
        key_is_checked: bool,
        reading: Reading,
        messages: Batch,
        outboxes: Sequence[int],
        picks_one: bool,
    ) -> None:
        lib.routes_remember(
            self._c, scope._id, key_is_checked, reading._c, messages._c, outboxes, len(outboxes), picks_one
        )

    def place(
        self, messages: Batch, tag: int, outboxes: Sequence[int], tally: Tally, channel: RouteCounts
    ) -> None:
        lib.routes_place(self._c, messages._c, tag, outboxes, len(outboxes), tally._c, channel._c)

    def scatter(
        self, scope: Scope, messages: Batch, count: int, first_tag: int, stop_flags: int, channel: RouteCounts
    ) -> int:
        return lib.routes_scatter(self._c, scope._id, messages._c, count, first_tag, stop_flags, channel._c)

    def take_touched(self) -> list[int]:
        count = lib.routes_take_touched(self._c)
        return [self._touched[0]] if count == 1 else ffi.unpack(self._touched, count) if count else []
