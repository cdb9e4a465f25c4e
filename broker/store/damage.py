"""The log lines that say what damage has cost."""

import logging
from collections.abc import Sequence
from typing import Final

from broker.ipc.store_protocol import INDEX_RANGE, LANE_BITS

RANGES_SHOWN: Final = 20

logger = logging.getLogger("leveret.store")


def report_skipped(path: object, offset: int, size: int) -> None:
    logger.warning("%s: skipped %d damaged or torn bytes at offset %d", path, size, offset)


def report_lost(path: object, log: int, ranges: bytes) -> None:
    spans: Sequence[tuple[int, int]] = list(INDEX_RANGE.iter_unpack(ranges))
    shown = [str(first) if end == first + 1 else f"{first}-{end - 1}" for first, end in spans[:RANGES_SHOWN]]
    queue, lane = divmod(log, 1 << LANE_BITS)
    logger.error(
        "%s is damaged or missing: lost %d message(s) of queue id %d, lane %d, at index %s",
        path,
        sum(end - first for first, end in spans),
        queue,
        lane,
        ", ".join(shown + ["..."] * (len(spans) > RANGES_SHOWN)),
    )
