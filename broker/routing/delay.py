"""How long a message asks a delayed exchange to hold it."""

from typing import Final

from broker.amqp import tables
from broker.amqp.properties import Properties
from broker.definitions.queue_settings import TTL_MS_MAX
from broker.native import relaying
from broker.native.batch import Batch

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


def delays_ms(messages: Batch, first: int, end: int) -> list[int]:
    """`delay_ms` of each. Only the unusual ones have their headers decoded."""
    numbers = relaying.header_integers(messages, first, end - first, DELAY_HEADER.encode())
    return [
        number
        if 0 <= number <= TTL_MS_MAX
        else delay_ms(Properties(messages.envelope(at).properties).headers())
        for at, number in enumerate(numbers, first)
    ]
