"""Lists of messages in C memory. native/batch.h and native/composing.h describe each operation."""

from collections.abc import Callable, Iterable
from typing import Final, NamedTuple

from broker.native import functions as lib
from broker.native._c import ffi

ALL: Final = 2**64 - 1
NEVER: Final = ALL

# What the scanner noticed about a message.
PERSISTENT: Final = lib.MESSAGE_PERSISTENT
MANDATORY: Final = lib.MESSAGE_MANDATORY
IMMEDIATE: Final = lib.MESSAGE_IMMEDIATE
USER_ID: Final = lib.MESSAGE_USER_ID
MORE_KEYS: Final = lib.MESSAGE_MORE_KEYS
DIRECT_REPLY: Final = lib.MESSAGE_DIRECT_REPLY
EXPIRES: Final = lib.MESSAGE_EXPIRES
HAS_PRIORITY: Final = lib.MESSAGE_HAS_PRIORITY
ODD_EXPIRATION: Final = lib.MESSAGE_ODD_EXPIRATION
DEAD_LETTER: Final = lib.MESSAGE_DEAD_LETTER
BLIND_KEYS: Final = lib.MESSAGE_BLIND_KEYS
REKEYED: Final = lib.MESSAGE_REKEYED

# What a queue noted about its entry.
REDELIVERED: Final = lib.ENTRY_REDELIVERED
IN_PERSISTENT: Final = lib.ENTRY_IN_PERSISTENT
IN_TRANSIENT: Final = lib.ENTRY_IN_TRANSIENT
ENTRY_OVERHEAD: Final = lib.ENTRY_OVERHEAD

_BATCH: Final = ffi.typeof("batch[1]")  # As "batch *" it would be two objects.
_NULL: Final = ffi.NULL


class Entry(NamedTuple):
    log_index: int
    tag: int
    enqueued_ms: int
    epoch: int
    size: int
    body_size: int
    returns: int
    flags: int


class Envelope(NamedTuple):
    """All of a message but its body."""

    exchange: bytes
    key: bytes
    properties: bytes
    flags: int


class Totals(NamedTuple):
    messages: int
    size: int
    body_size: int


class MalformedMessage(ValueError):
    def __init__(self) -> None:
        super().__init__("the message's properties are malformed, or it is too large")


def _route(exchange: bytes, key: bytes) -> bytes:
    return b"%c%b%c%b" % (len(exchange), exchange, len(key), key)


class Batch:
    __slots__ = ("_c",)

    def __init__(self) -> None:
        self._c = ffi.new(_BATCH)

    def __del__(self, free: Callable[["ffi.CData"], None] = lib.batch_free) -> None:
        # ffi.gc would put one more object, and so one more cache miss, in the way of every call.
        free(self._c)

    def count(self) -> int:
        return lib.batch_count(self._c)

    __len__ = count

    @property
    def size(self) -> int:
        return lib.batch_size(self._c)

    @property
    def body_size(self) -> int:
        return lib.batch_body_size(self._c)

    def add(self, exchange: bytes, key: bytes, properties: bytes, body: bytes, flags: int = 0) -> None:
        route = _route(exchange, key)
        if not lib.batch_add(self._c, route, len(route), properties, len(properties), body, len(body), flags):
            raise MalformedMessage

    def rewrite(self, position: int, exchange: bytes, key: bytes, properties: bytes, flags: int = 0) -> None:
        route = _route(exchange, key)
        if not lib.batch_rewrite(self._c, position, route, len(route), properties, len(properties), flags):
            raise MalformedMessage

    def address_replies(self, count: int, address: bytes, properties_max: int) -> None:
        lib.batch_address_replies(self._c, count, address, len(address), properties_max)

    def remove_blind_keys(self) -> int:
        """Returns the size of the largest property list that is left."""
        return lib.batch_remove_blind_keys(self._c)

    def note_returns(self, header: bytes) -> None:
        lib.batch_note_returns(self._c, header)

    def entry(self, position: int = 0) -> Entry:
        found = lib.batch_at(self._c, position)
        if not found:
            raise IndexError(position)
        return Entry(
            found.index,
            found.tag,
            found.enqueued_ms,
            found.epoch,
            found.size,
            found.body_size,
            found.returns,
            found.flags,
        )

    def message_flags(self) -> int:
        """Of the first."""
        flags: int = self._message(0).head.flags
        return flags

    def envelope(self, position: int = 0) -> Envelope:
        message = self._message(position)
        head = message.head
        route_size = head.route_size
        data = ffi.buffer(message.bytes, route_size + head.properties_size)[:]
        key_at = data[0] + 2
        return Envelope(data[1 : key_at - 1], data[key_at:route_size], data[route_size:], head.flags)

    def body(self, position: int = 0, size_max: int = ALL) -> bytes:
        message = self._message(position)
        head = message.head
        start = message.bytes + head.route_size + head.properties_size
        return bytes(ffi.buffer(start, min(size_max, head.body_size)))

    def _message(self, position: int) -> "ffi.CData":
        found = lib.batch_at(self._c, position)
        if not found or not found.message:
            raise IndexError(position)
        return found.message

    def move_to(self, to: "Batch", count: int = ALL) -> int:
        return lib.batch_move(to._c, self._c, count)

    def take(self, count: int = ALL) -> "Batch":
        taken = Batch()
        lib.batch_move(taken._c, self._c, count)
        return taken

    def copy_to(self, to: "Batch", position: int = 0, count: int = ALL) -> int:
        return lib.batch_copy(to._c, self._c, position, count)

    def copy_of(self, positions: Iterable[int]) -> "Batch":
        copies = Batch()
        for position in positions:
            lib.batch_copy(copies._c, self._c, position, 1)
        return copies

    def drop(self, count: int = ALL) -> int:
        return lib.batch_drop(self._c, count)

    def lend(self, to: "Batch", held: "Batch", count: int, first_tag: int) -> int:
        return lib.batch_lend(to._c, held._c, self._c, count, first_tag)

    def stamp(self, first_index: int, epoch: int, now_ms: int) -> int:
        return lib.batch_stamp(self._c, first_index, epoch, now_ms)

    def mark(self, flags: int, *, below_index: int = ALL, returns: int = 0) -> None:
        lib.batch_mark(self._c, below_index, flags, returns)

    def copy_unstored(self, to: "Batch", message_flags: int, store_flag: int) -> int:
        return lib.batch_copy_unstored(to._c, self._c, message_flags, store_flag)

    def move_priorities(self, to: "Batch", lowest: int, highest: int, absent: int) -> None:
        lib.batch_move_priorities(to._c, self._c, lowest, highest, absent)

    def top_priority(self, absent: int) -> int:
        return lib.batch_top_priority(self._c, absent)

    def move_flagged(self, to: "Batch", message_flags: int) -> None:
        lib.batch_move_flagged(to._c, self._c, message_flags)

    def move_returned(self, to: "Batch", returns_min: int) -> None:
        lib.batch_move_returned(to._c, self._c, returns_min)

    def take_tags(self, to: "Batch | None", first: int, end: int) -> int:
        return lib.batch_take_tags(_NULL if to is None else to._c, self._c, first, end)

    def take_indexes(self, to: "Batch | None", first: int, end: int) -> int:
        return lib.batch_take_indexes(_NULL if to is None else to._c, self._c, first, end)

    def count_below(self, index: int) -> int:
        return lib.batch_count_below(self._c, index)

    def merge_into(self, to: "Batch") -> None:
        lib.batch_merge(to._c, self._c)

    def merge_later_into(self, to: "Batch") -> None:
        """Nothing else may add to `to`."""
        lib.batch_merge_later(to._c, self._c)

    def count_within(self, count_max: int, size: int) -> int:
        return lib.batch_count_within(self._c, count_max, size)

    def count_rising(self, count_max: int, end: int) -> int:
        return lib.batch_count_rising(self._c, count_max, end)

    def count_covering(self, body_size: int) -> int:
        return lib.batch_count_covering(self._c, body_size)

    def count_by_expiry(self, count_max: int, now_ms: int, ttl_ms: int, *, expired: bool) -> int:
        return lib.batch_count_by_expiry(self._c, count_max, now_ms, ttl_ms, expired)

    def first_deadline(self, ttl_ms: int) -> int:
        return lib.batch_first_deadline(self._c, ttl_ms)

    def measure(self, flag: int) -> Totals:
        totals = lib.batch_measure(self._c, flag)
        return Totals(totals.count, totals.size, totals.body_size)

    def ranges(self, flag: int) -> bytes:
        """Packed [first, end) pairs of unsigned 64-bit indexes."""
        pairs = ffi.new("uint64_t[]", 2 * self.count())
        return bytes(ffi.buffer(pairs, 16 * lib.batch_ranges(self._c, flag, pairs)))

    def returns(self, position: int = 0, count: int = ALL) -> bytes:
        """Packed (index, returns) pairs of unsigned 64-bit numbers."""
        count = min(count, self.count() - position)
        pairs = ffi.new("uint64_t[]", 2 * count)
        lib.batch_returns(self._c, position, count, pairs)
        return bytes(ffi.buffer(pairs))

    def measure_resident(self) -> Totals:
        totals = lib.batch_measure_resident(self._c)
        return Totals(totals.count, totals.size, totals.body_size)

    def strip(self) -> None:
        lib.batch_strip(self._c)

    def fill(self, loaded: "Batch", store_flag: int, first: int, end: int) -> int:
        return lib.batch_fill(self._c, loaded._c, store_flag, first, end)


def message_memory() -> int:
    return lib.message_memory()


def tune_allocator() -> None:
    lib.message_tune_allocator()


def trim_allocator() -> None:
    lib.message_trim_allocator()
