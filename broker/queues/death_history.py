"""The headers that tell where a dead letter has been: x-death, x-first-death-* and x-last-death-*."""

from typing import Any, NamedTuple

from broker.amqp import tables


class Death(NamedTuple):
    queue: str
    reason: str
    unix_s: int
    new_key: str | None  # The queue's dead-letter routing key.


class Deceased(NamedTuple):
    """All that a message's new headers depend on."""

    exchange: bytes
    key: bytes
    headers: bytes
    expiration: bytes | None
    # As in RabbitMQ, a history that a publisher sent counts for nothing. It could fake a cycle.
    died_before: bool


class History(NamedTuple):
    headers: bytes
    # Where it has been since a consumer last rejected it. Going there again would never end.
    visited: set[str]


def record_death(message: Deceased, death: Death) -> History:
    fields = tables.decode(message.headers)
    headers: dict[str, Any] = dict(fields)
    exchange = tables.to_text(message.exchange)
    copied_to = fields["CC"].value if "CC" in fields and fields["CC"].type == "A" else []
    newest: dict[str, Any] = {
        "count": 1,
        "reason": death.reason,
        "queue": death.queue,
        "time": tables.timestamp(death.unix_s),
        "exchange": exchange,
        "routing-keys": [tables.to_text(message.key), *(key for key in copied_to if key.type == "S")],
    }
    if message.expiration is not None:
        newest["original-expiration"] = tables.to_text(message.expiration)

    others, since_rejection = [], death.reason != "rejected"
    visited = {death.queue} if since_rejection else set()
    for item in fields["x-death"].value if message.died_before else ():
        queue, reason = item.value["queue"].value, item.value["reason"].value
        if since_rejection := since_rejection and reason != "rejected":
            visited.add(queue)
        if (queue, reason) == (death.queue, death.reason):
            newest = {**item.value, "count": item.value["count"].value + 1}
        else:
            others.append(item)
    headers["x-death"] = [newest, *others]
    for which in ("last",) if message.died_before else ("first", "last"):
        for part, value in (("exchange", exchange), ("queue", death.queue), ("reason", death.reason)):
            headers[f"x-{which}-death-{part}"] = value
    if death.new_key is not None:
        headers.pop("CC", None)
    return History(tables.encode(headers), visited)
