"""How much each buffer on the message path holds. Sizes are bytes.

Faults hide where a bound is reached, so tests shrink them: LEVERET_TEST_BOUNDS is a JSON object.
"""

import os
from typing import Final

import msgspec


class Bounds(msgspec.Struct, forbid_unknown_fields=True):
    # A connection's
    publish_credit: int = 4 << 20  # What queues and stores have yet to answer for.
    billed_after_size: int = 256 << 10  # Without confirms, a receipt is asked for only after this much.
    parked_size: int = 512 << 10
    postponed_settles: int = 4096  # Deliveries whose acks wait behind parked publishes.
    send_backlog: int = 1 << 20  # Consumers get credit while the socket has less than this to send.
    # Replies and returns need no credit, so a client that reads none of them is itself not read.
    unread_replies: int = 8 << 20
    stalled_holder_ms: int = 30_000  # For how long one that makes no progress may hold the memory alarm.

    # A queue's
    delivery_window: int = 2 << 20  # What it sends to a consumer before it hears that the socket took it.
    head_size_consumed: int = 24 << 20  # Ready messages in memory. The rest go to disk.
    head_size_unconsumed: int = 8 << 20
    read_size: int = 1 << 20
    dead_letters_size: int = 16 << 20  # On their way. Publishers are slowed from an eighth of it.
    shipment_count: int = 256  # Each message is rewritten in Python, and other clients wait meanwhile.
    shipment_size: int = 2 << 20
    shipments: int = 4
    retry_ms: int = 1000  # For a shipment that was not taken.
    released_count: int = 16_384  # A release of delayed messages sweeps the log once, so more is cheaper.
    released_size: int = 16 << 20
    backups: int = 65_536  # Persistent repeats of transient messages.

    # A worker's
    reads: int = 8  # From a store at once, so that thousands of queues do not all have one on its way.
    idle_link_ms: int = 60_000  # A link to another node's worker is closed after one or two of these.
    slice_count: int = 250  # Queues or definitions that a long job handles in one turn.


BOUNDS: Final = msgspec.json.decode(os.environ.get("LEVERET_TEST_BOUNDS", "{}"), type=Bounds)
