"""What workers and message stores say to each other over their rings.

A record is an operation, four unsigned 64-bit arguments, a payload and a batch of entries.

A *log* is one ordered list of entries: a queue has one for each priority. Entries are named by
(log, index). Indexes have gaps, and may come in any order.

Each change carries a sequence number that rises by one along its link. The worker keeps a change
until SAFE covers it, and sends what is left again, in order, to a restarted store, so every change
must be harmless to repeat. A question sees every change sent before it, safe or not.
"""

import enum
import struct
from typing import Final, Protocol

from broker.native.batch import Batch

LANE_BITS: Final = 8
LAST_LANE: Final = (1 << LANE_BITS) - 1
QUEUE_ID_BITS: Final = 55

INDEX_RANGE: Final = struct.Struct("<QQ")  # first, end
LOG_RANGE: Final = struct.Struct("<QQQ")  # log, first, end
RETURN_COUNT: Final = struct.Struct("<QQ")  # index, how often it was returned in all
# log, an index above all that the log holds, live entries, their Entry.size, their Entry.body_size
LOG_SUMMARY: Final = struct.Struct("<QQQQQ")


def log_id(queue_id: int, lane: int) -> int:
    return queue_id << LANE_BITS | lane


class ToStore(enum.IntEnum):
    APPEND = 32  # sequence, log; entries, sorted by index
    SETTLE = 33  # sequence, log; payload of INDEX_RANGE, which may be wide and name what is not there
    RETURNS = 34  # sequence, log; payload of RETURN_COUNT, to come back in Entry.returns
    DELETE = 35  # sequence, queue id: all its logs
    BARRIER = 36  # sequence: not SAFE until the changes before it are synced, settles too
    OPEN = 37  # request, queue id
    READ = 38  # request, log, first index, end index; payload READ_LIMITS
    INVENTORY = 39  # request, queue id


READ_LIMITS: Final = struct.Struct("<QQ")  # entries, and their total size (the last may overdraw it)


class FromStore(enum.IntEnum):
    # sequence: appends up to it are synced (transient: written), and other changes at least written.
    SAFE = 48
    # Writes fail. The store holds what it was sent, serves reads from that too, and keeps trying on
    # fresh files. The worker nacks what waits for SAFE, and until RESUMED sends only entries that it
    # cannot nack, within their publishers' credit.
    FAILING = 49
    RESUMED = 50
    OPENED = 51  # request; payload of LOG_SUMMARY, one for each log of the queue that the store knows
    # request, next index; entries sorted by index, flagged with nothing but this store's IN_ flag.
    # They are all the live, undamaged ones in [first index, next index), and next index > first index.
    # It is the end index when nothing more is there.
    LOADED = 52
    INVENTORIED = 53  # request; payload of LOG_RANGE, sorted: exactly the live entries of the queue's logs
    DAMAGED = 54  # log: it has lost entries. This comes ahead of any answer that lacks them.
    # This start found damage or a torn write, which may have cost any change, a settle too. It comes first.
    STARTED_DAMAGED = 55


class RecordSink(Protocol):
    """The sending end of a link. Neither call blocks or fails."""

    def send(
        self, operation: int, a: int = 0, b: int = 0, c: int = 0, d: int = 0, payload: bytes = b""
    ) -> None: ...

    def send_entries(self, operation: int, a: int, b: int, entries: Batch) -> None:
        """Empties `entries`."""
