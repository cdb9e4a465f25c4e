import random

import pytest

from broker.bounds import BOUNDS
from broker.replication import ranges
from broker.scheduling import Scheduler, spawn


def as_ranges(indexes):
    starts = (index for index in sorted(indexes) if index - 1 not in indexes)
    ends = (index + 1 for index in sorted(indexes) if index + 1 not in indexes)
    return list(zip(starts, ends, strict=True))


@pytest.mark.parametrize(("ours", "theirs"), [(0.5, 0.5), (1, 0.5), (0.5, 1), (0.5, 0), (0, 0.5)])
def test_scattered_sets_are_subtracted_over_several_turns(ours, theirs):
    chance, scheduler = random.Random(0).random, Scheduler()
    one, other = ({n for n in range(20 * BOUNDS.slice_count) if chance() < share} for share in (ours, theirs))

    left = spawn(ranges.subtract(as_ranges(one), as_ranges(other), scheduler))
    while not left.done:
        scheduler.elapsed_s += 1
        scheduler.run_due()

    assert left.result() == as_ranges(one - other)
    assert scheduler.turn >= 3 or not one
