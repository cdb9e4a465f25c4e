"""Arguments and routing keys in a definitions file.

JSON has no timestamps, decimals or bytes, and a headers binding that lost them would route otherwise. So
where the JSON would not give the same table back, an export adds its bytes in base64, which RabbitMQ ignores.
"""

import base64
from typing import Any

from broker.amqp import tables
from broker.amqp.errors import FrameError, PreconditionFailed
from broker.definitions import plain, topology
from broker.native.tables import count_values


def _portable(value: Any) -> Any:
    """RabbitMQ imports no null, and writes this word for one. Tools may sort keys, so none has an order."""
    if isinstance(value, dict):
        return {key: _portable(item) for key, item in sorted(value.items())}
    if isinstance(value, list):
        return list(map(_portable, value))
    return "undefined" if value is None else value


def argument_fields(table: bytes) -> plain.Row:
    if not table:
        return {"arguments": {}}
    shown = _portable(plain.table(table))
    try:
        again = plain.encoded_table(shown)
        if again == table or topology.canonical_arguments(again) == topology.canonical_arguments(table):
            return {"arguments": shown}
    except PreconditionFailed:
        pass  # It has grown past a limit by being spelled out.
    return {"arguments": shown, "exact_arguments": base64.b64encode(table).decode()}


def routing_key_fields(key: bytes) -> plain.Row:
    shown = plain.text(key)
    exact = {} if shown.encode() == key else {"exact_routing_key": base64.b64encode(key).decode()}
    return {"routing_key": shown, **exact}


def describes(table: bytes, shown: dict[str, Any]) -> bool:
    """False once someone has edited the JSON."""
    # An export adds x-queue-type to what a client may send.
    if len(table) > plain.ARGUMENTS_SIZE_MAX and count_values(table) > tables.ARGUMENT_VALUES_MAX + 1:
        return False
    try:
        return bool(_portable(plain.table(table)) == shown)
    except FrameError:
        return False
