"""The headers that tell where a dead letter has been: x-death, x-first-death-* and x-last-death-*."""

import itertools
from typing import Any, Final, NamedTuple

from broker.amqp import tables
from broker.amqp.properties import Properties
from broker.definitions.queue_settings import QueueSettings
from broker.native import relaying
from broker.native.batch import DEAD_LETTER, REKEYED, Batch
from broker.routing.delay import DELAY_HEADER

# Together these keep the history within the 1 MiB that properties may have above the largest frame.
ROUTING_KEYS_SIZE_MAX: Final = 64 << 10
HISTORY_SIZE_MAX: Final = 512 << 10
# All that a death reads or writes. x-delay is among them since a delayed exchange routes by it.
DEATH_HEADERS: Final = relaying.header_names(
    *("x-death", "CC", "BCC", DELAY_HEADER),
    *(f"x-{which}-death-{part}" for which in ("first", "last") for part in ("exchange", "queue", "reason")),
)


class Deceased(NamedTuple):
    """All that a message's new headers depend on."""

    reason: str
    exchange: bytes
    key: bytes
    headers: bytes
    expiration: bytes | None
    flags: int


class History(NamedTuple):
    headers: bytes
    # Where it has been since a consumer last rejected it. Going there again would never end.
    visited: set[str]


class Rewrite(NamedTuple):
    """What like messages get when they die."""

    route: tuple[bytes, bytes]
    history: History
    flags: int

    def write(self, letters: Batch, first: int, count: int) -> None:
        # Left in place, the expiration would strike again wherever it goes.
        headers, route = self.history.headers, self.route
        relaying.splice(
            letters,
            first,
            count,
            DEATH_HEADERS,
            headers,
            route=route,
            keeps_expiration=False,
            flags=self.flags,
        )


def record_death(abridged: bytes, queue: str, settings: QueueSettings, reason: str, unix_s: int) -> Rewrite:
    """For a message that is abridged to `DEATH_HEADERS`."""
    exchange, key, encoded, flags = relaying.envelope_of(abridged)
    values, new_key = Properties(encoded).values, settings.dead_letter_routing_key
    message = Deceased(reason, exchange, key, values["headers"], values.get("expiration"), flags)
    history = _history(message, queue, unix_s, is_rekeyed=new_key is not None)
    to = tables.to_bytes(settings.dead_letter_exchange or "")
    if new_key is None:
        return Rewrite((to, key), history, DEAD_LETTER)
    return Rewrite((to, tables.to_bytes(new_key)), history, DEAD_LETTER | REKEYED)


def _history(message: Deceased, queue: str, unix_s: int, *, is_rekeyed: bool) -> History:
    fields, reason = tables.decode(message.headers), message.reason
    headers: dict[str, Any] = dict(fields)
    exchange = tables.to_text(message.exchange)
    newest: dict[str, Any] = {
        "count": 1,
        "reason": reason,
        "queue": queue,
        "time": tables.timestamp(unix_s),
        "exchange": exchange,
        "routing-keys": [tables.to_text(message.key), *_copied_to(fields, message.flags)],
    }
    if message.expiration is not None:
        newest["original-expiration"] = tables.to_text(message.expiration)

    # As in RabbitMQ, a history that a publisher sent counts for nothing. It could fake a cycle.
    died_before = bool(message.flags & DEAD_LETTER)
    others, since_rejection = [], reason != "rejected"
    visited = {queue} if since_rejection else set()
    for item in fields["x-death"].value if died_before else ():
        its_queue, its_reason = item.value["queue"].value, item.value["reason"].value
        if since_rejection := since_rejection and its_reason != "rejected":
            visited.add(its_queue)
        if (its_queue, its_reason) == (queue, reason):
            newest = {**item.value, "count": item.value["count"].value + 1}
        else:
            others.append(item)
    headers["x-death"] = [newest, *_within(others, HISTORY_SIZE_MAX)]
    for which in ("last",) if died_before else ("first", "last"):
        for part, value in (("exchange", exchange), ("queue", queue), ("reason", reason)):
            headers[f"x-{which}-death-{part}"] = value
    if is_rekeyed:
        headers.pop("BCC", None)
    return History(tables.encode(headers), visited)


def _copied_to(fields: tables.Table, flags: int) -> list[tables.Field]:
    if flags & REKEYED or "CC" not in fields or fields["CC"].type != "A":
        return []
    return _within([key for key in fields["CC"].value if key.type == "S"], ROUTING_KEYS_SIZE_MAX)


def _within(items: list[tables.Field], size_max: int) -> list[tables.Field]:
    sizes = itertools.accumulate(len(item.encoded) for item in items)
    return [item for item, size in zip(items, sizes, strict=True) if size <= size_max]
