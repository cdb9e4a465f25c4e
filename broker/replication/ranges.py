"""Sets of indexes, as sorted lists of [first, end).

Acks in no order can leave hundreds of thousands of ranges, so the work is spread over turns.
"""

from collections import defaultdict

from broker.bounds import BOUNDS
from broker.ipc.store_protocol import LANE_BITS, LOG_RANGE
from broker.scheduling import Scheduler

Ranges = list[tuple[int, int]]


async def by_lane(inventory: bytes, scheduler: Scheduler) -> defaultdict[int, Ranges]:
    lanes: defaultdict[int, Ranges] = defaultdict(list)

    def add(found: tuple[int, ...]) -> None:
        log, first, end = found
        lanes[log % (1 << LANE_BITS)].append((first, end))

    await scheduler.in_turns(LOG_RANGE.iter_unpack(inventory), BOUNDS.slice_count, add)
    return lanes


async def subtract(ranges: Ranges, others: Ranges, scheduler: Scheduler) -> Ranges:
    left: Ranges = []
    at = 0
    for number, (first, end) in enumerate(ranges, 1):
        while at < len(others) and others[at][0] < end:
            other_first, other_end = others[at]
            if other_first > first:
                left.append((first, other_first))
            first = max(first, other_end)
            if other_end > end:
                break
            at += 1
            if not at % BOUNDS.slice_count:
                await scheduler.next_turn()
        if first < end:
            left.append((first, end))
        if not number % BOUNDS.slice_count:
            await scheduler.next_turn()
    return left
