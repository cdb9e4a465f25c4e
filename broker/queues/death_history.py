"""The headers that tell where a dead letter has been: x-death, x-first-death-* and x-last-death-*."""

from typing import Any, NamedTuple

from broker.amqp import tables
from broker.amqp.properties import Properties
from broker.native.batch import Envelope


class DeadLetter(NamedTuple):
    key: bytes
    properties: bytes
    # Where it has been since a consumer last rejected it. Going there again would never end.
    visited: set[str]


def _text(entry: tables.Table, name: str) -> Any:
    return entry[name].value if name in entry and entry[name].type == "S" else None


def record_death(envelope: Envelope, queue: str, reason: str, new_key: str | None, unix_s: int) -> DeadLetter:
    properties = Properties(envelope.properties)
    fields = properties.headers()
    headers: dict[str, Any] = dict(fields)
    exchange = tables.to_text(envelope.exchange)
    copied_to = fields["CC"].value if "CC" in fields and fields["CC"].type == "A" else []
    death: dict[str, Any] = {
        "count": 1,
        "reason": reason,
        "queue": queue,
        "time": tables.timestamp(unix_s),
        "exchange": exchange,
        "routing-keys": [tables.to_text(envelope.key), *copied_to],
    }
    # Left in place, it would make the message expire again wherever it goes.
    if (expiration := properties.values.pop("expiration", None)) is not None:
        death["original-expiration"] = tables.to_text(expiration)

    history = fields["x-death"].value if "x-death" in fields and fields["x-death"].type == "A" else []
    others, visited, since_rejection = [], {queue}, reason != "rejected"
    for item in history:
        entry = item.value if item.type == "F" else {}
        since_rejection = since_rejection and _text(entry, "reason") != "rejected"
        if since_rejection:
            visited.add(_text(entry, "queue"))
        if (_text(entry, "queue"), _text(entry, "reason")) == (queue, reason):
            count = entry["count"].value if "count" in entry else 0
            death = {**entry, "count": count + 1 if type(count) is int and count < 2**62 else 1}
        else:
            others.append(item)
    headers["x-death"] = [death, *others]
    for part, value in (("exchange", exchange), ("queue", queue), ("reason", reason)):
        headers.setdefault(f"x-first-death-{part}", value)
        headers[f"x-last-death-{part}"] = value
    if new_key is not None:
        headers.pop("CC", None)
    properties.set_headers(headers)
    key = envelope.key if new_key is None else tables.to_bytes(new_key)
    return DeadLetter(key, properties.encode(), set() if reason == "rejected" else visited)
