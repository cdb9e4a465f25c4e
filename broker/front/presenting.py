"""What a client sees of a message: no BCC header, and none of ours that it has no room for."""

from typing import Final

from broker.amqp.properties import Properties, without_headers
from broker.native.batch import BLIND_KEYS, Batch, Envelope

# What the broker adds to messages, in the order in which it gives them up.
_ADDED_HEADERS: Final = (
    tuple(f"x-{end}-death-{part}" for end in ("first", "last") for part in ("exchange", "queue", "reason")),
    ("timestamp_in_ms", "x-routed-by", "x-delay"),
    ("x-delivery-count",),
    ("x-death",),
)


def visible_properties(envelope: Envelope) -> bytes:
    return (
        without_headers(envelope.properties, ["BCC"]) if envelope.flags & BLIND_KEYS else envelope.properties
    )


def present(messages: Batch, size_max: int) -> bool:
    """Rewrites those that need it. Returns whether any lost a header to fit `size_max`."""
    if messages.remove_blind_keys() <= size_max:
        return False
    is_cut = False
    for position in range(len(messages)):
        envelope = messages.envelope(position)
        if len(envelope.properties) > size_max and (fitted := _fitted(envelope.properties, size_max)):
            messages.rewrite(position, envelope.exchange, envelope.key, fitted)
            is_cut = True
    return is_cut


def _fitted(encoded: bytes, size_max: int) -> bytes | None:
    """None if the publisher's own part is too large. That goes out whole, as it does in RabbitMQ."""
    properties = Properties(encoded)
    headers = properties.headers()
    for names in _ADDED_HEADERS:
        headers = {name: field for name, field in headers.items() if name not in names}
        properties.set_headers(headers)
        if not headers:
            del properties.values["headers"]
        if len(fitted := properties.encode()) <= size_max:
            return fitted
    return None
