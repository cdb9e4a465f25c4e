"""How long a message asks a delayed exchange to hold it."""

from typing import Final

from broker.amqp import tables
from broker.definitions.queue_settings import TTL_MS_MAX

DELAY_HEADER: Final = "x-delay"


def delay_ms(headers: tables.Table) -> int:
    """0 unless the header is a positive number, or a string that spells one."""
    field = headers.get(DELAY_HEADER)
    if not field or (field.type not in tables.INTEGER_TYPES and field.type not in "fdS"):
        return 0
    try:
        return max(0, min(round(float(field.value)), TTL_MS_MAX))
    except (ValueError, OverflowError):
        return 0
