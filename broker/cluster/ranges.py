"""Sets of indexes, as sorted lists of [first, end)."""

from collections import defaultdict

from broker.ipc.store_protocol import LANE_BITS, LOG_RANGE

Ranges = list[tuple[int, int]]


def by_lane(inventory: bytes) -> defaultdict[int, Ranges]:
    lanes: defaultdict[int, Ranges] = defaultdict(list)
    for log, first, end in LOG_RANGE.iter_unpack(inventory):
        lanes[log % (1 << LANE_BITS)].append((first, end))
    return lanes


def subtract(ranges: Ranges, others: Ranges) -> Ranges:
    left: Ranges = []
    at = 0
    for first, end in ranges:
        while at < len(others) and others[at][0] < end:
            other_first, other_end = others[at]
            if other_first > first:
                left.append((first, other_first))
            first = max(first, other_end)
            if other_end > end:
                break
            at += 1
        if first < end:
            left.append((first, end))
    return left
