"""The log lines that say what damage has cost."""

import logging
import struct
from typing import Final

from broker.ipc.store_protocol import INDEX_RANGE, LANE_BITS
from broker.native.record_file import Kind, Reader
from broker.native.stored_entry import Run

ENTRY_START: Final = struct.Struct("<12xB3xQQ")  # kind, log, index
RANGES_SHOWN: Final = 20

logger = logging.getLogger("leveret.store")


def count_of(ranges: bytes) -> int:
    return sum(max(0, end - first) for first, end in INDEX_RANGE.iter_unpack(ranges))


def report_skipped(path: object, reader: Reader, run: Run) -> None:
    guess = ""
    if start := reader.peek(run.offset, ENTRY_START.size):
        kind, log, index = ENTRY_START.unpack(start)
        queue, lane = divmod(log, 1 << LANE_BITS)
        if kind in (Kind.ENTRY, Kind.REFERENCE):
            guess = f", which seem to start with index {index} of queue id {queue}, lane {lane}"
        elif kind == Kind.SETTLE:
            guess = f", which seem to start with acknowledgements for queue id {queue}, lane {lane}"
    logger.warning("%s: skipped %d damaged or torn bytes at offset %d%s", path, run.size, run.offset, guess)


def report_lost(path: object, log: int, ranges: bytes) -> None:
    spans = list(INDEX_RANGE.iter_unpack(ranges))
    shown = [str(first) if end == first + 1 else f"{first}-{end - 1}" for first, end in spans[:RANGES_SHOWN]]
    queue, lane = divmod(log, 1 << LANE_BITS)
    logger.error(
        "%s is damaged or missing: lost %d message(s) of queue id %d, lane %d, at index %s",
        path,
        count_of(ranges),
        queue,
        lane,
        ", ".join(shown + ["..."] * (len(spans) > RANGES_SHOWN)),
    )
