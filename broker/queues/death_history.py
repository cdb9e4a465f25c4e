"""The headers that tell where a dead letter has been: x-death, x-first-death-* and x-last-death-*."""

import functools
import itertools
from typing import Final, NamedTuple

from broker.amqp import tables
from broker.amqp.properties import Properties
from broker.definitions.queue_settings import QueueSettings
from broker.native import relaying
from broker.native.batch import DEAD_LETTER, MORE_KEYS, REKEYED, Batch
from broker.routing.delay import DELAY_HEADER, delay_ms

# Together these keep the history within the 1 MiB that properties may have above the largest frame.
ROUTING_KEYS_SIZE_MAX: Final = 64 << 10
HISTORY_SIZE_MAX: Final = 512 << 10
_ROUTED_BY: Final = ("CC", "BCC", DELAY_HEADER)
# All that a death reads or writes.
DEATH_HEADERS: Final = relaying.header_names(
    "x-death",
    *_ROUTED_BY,
    *(f"x-{which}-death-{part}" for which in ("first", "last") for part in ("exchange", "queue", "reason")),
)
# The names and type letters of fields.
_DEATHS: Final = tables.short_string(b"x-death") + b"A"
_ROUTING_KEYS: Final = tables.short_string(b"routing-keys") + b"A"
_ORIGINAL_EXPIRATION: Final = tables.short_string(b"original-expiration") + b"S"


class Rewrite(NamedTuple):
    """What like messages get when they die."""

    route: tuple[bytes, bytes]
    headers: bytes  # In place of `DEATH_HEADERS`.
    flags: int
    # Where they have been since a consumer last rejected them. Going there again would never end.
    visited: set[str]
    is_routed_by_key: bool  # They have no header that bears on their way.

    def write(self, letters: Batch, first: int, count: int) -> None:
        # Left in place, the expiration would strike again wherever it goes.
        route, headers, flags, _, _ = self
        relaying.splice(
            letters, first, count, DEATH_HEADERS, headers, route=route, keeps_expiration=False, flags=flags
        )


def record_death(abridged: bytes, queue: str, settings: QueueSettings, reason: str, unix_s: int) -> Rewrite:
    """For a message that is abridged to `DEATH_HEADERS`."""
    exchange, key, encoded, flags = relaying.envelope_of(abridged)
    values, new_key = Properties(encoded).values, settings.dead_letter_routing_key
    fields = tables.decode(values["headers"]) if values["headers"] else {}
    # As in RabbitMQ, a history that a publisher sent counts for nothing. It could fake a cycle.
    died_before = bool(flags & DEAD_LETTER)
    newest, latest = _common_parts(exchange, queue, reason, unix_s, died_before)
    keys = b"S" + tables.long_string(key) + _joined(_copied_to(fields, flags))
    newest += _ROUTING_KEYS + tables.long_string(keys)
    if "expiration" in values:
        newest += _ORIGINAL_EXPIRATION + tables.long_string(values["expiration"])

    others, since_rejection = [], reason != "rejected"
    visited = {queue} if since_rejection else set()
    for item in fields["x-death"].value if died_before else ():
        its_queue, its_reason = item.value["queue"].value, item.value["reason"].value
        if since_rejection := since_rejection and its_reason != "rejected":
            visited.add(its_queue)
        if (its_queue, its_reason) == (queue, reason):
            newest = tables.encode({**item.value, "count": item.value["count"].value + 1})
        else:
            others.append(item)
    deaths = b"F" + tables.long_string(newest) + _joined(others and _within(others, HISTORY_SIZE_MAX))

    if new_key is not None:
        fields.pop("BCC", None)
    kept = {
        name: one
        for name, one in fields.items()
        if name in _ROUTED_BY or (died_before and name.startswith("x-first-"))
    }
    return Rewrite(
        (
            tables.to_bytes(settings.dead_letter_exchange or ""),
            key if new_key is None else tables.to_bytes(new_key),
        ),
        (tables.encode(kept) if kept else b"") + _DEATHS + tables.long_string(deaths) + latest,
        DEAD_LETTER if new_key is None else DEAD_LETTER | REKEYED,
        visited,
        not (flags & MORE_KEYS or delay_ms(fields)),
    )


@functools.lru_cache(maxsize=256)
def _common_parts(
    exchange: bytes, queue: str, reason: str, unix_s: int, died_before: bool
) -> tuple[bytes, bytes]:
    """Encoding is most of the cost, and messages that differ in key or expiration share these.

    They are the start of a new entry in x-death, and the headers that name the first and last death.
    """
    place = {"exchange": tables.to_text(exchange), "queue": queue, "reason": reason}
    time = tables.timestamp(unix_s)
    entry = {"count": 1, "reason": reason, "queue": queue, "time": time, "exchange": place["exchange"]}
    ends = ("last",) if died_before else ("first", "last")
    named = {f"x-{which}-death-{part}": value for which in ends for part, value in place.items()}
    return tables.encode(entry), tables.encode(named)


def _joined(items: list[tables.Field]) -> bytes:
    return b"".join([item.encoded for item in items])


def _copied_to(fields: tables.Table, flags: int) -> list[tables.Field]:
    if flags & REKEYED or "CC" not in fields or fields["CC"].type != "A":
        return []
    return _within([key for key in fields["CC"].value if key.type == "S"], ROUTING_KEYS_SIZE_MAX)


def _within(items: list[tables.Field], size_max: int) -> list[tables.Field]:
    sizes = itertools.accumulate(len(item.encoded) for item in items)
    return [item for item, size in zip(items, sizes, strict=True) if size <= size_max]
