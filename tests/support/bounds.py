"""Buffers so small that a few dozen messages reach every bound."""

import json

TINY = {
    "publish_credit": 4000,
    "billed_after_size": 1000,
    "parked_size": 20_000,
    "postponed_settles": 30,
    "send_backlog": 2000,
    "delivery_window": 4000,
    "head_size_consumed": 6000,
    "head_size_unconsumed": 3000,
    "read_size": 1000,
    "dead_letters_size": 4000,
    "shipment_count": 5,
    "shipment_size": 2000,
    "shipments": 2,
    "retry_ms": 50,
    "released_count": 12,
    "released_size": 5000,
    "reads": 2,
    "slice_count": 3,
}


def bounds(**values):
    """The `env` of a node that has these."""
    return {"LEVERET_TEST_BOUNDS": json.dumps(values)}
