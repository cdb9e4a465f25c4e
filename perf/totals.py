"""What a run has counted. Subtracting two readings gives the interval between them."""

import math
from bisect import bisect_left
from dataclasses import dataclass, fields
from itertools import accumulate

from perf._c import lib


@dataclass(frozen=True)
class Histogram:
    counts: list[int]

    def __sub__(self, earlier: "Histogram") -> "Histogram":
        return Histogram([now - then for now, then in zip(self.counts, earlier.counts, strict=True)])

    def __bool__(self) -> bool:
        return any(self.counts)

    def percentiles_us(self, *percents: float) -> list[float]:
        """Each is the middle of its bucket, and so within 1% of the true value. Zeros when empty."""
        running = list(accumulate(self.counts))
        if not running[-1]:
            return [0.0] * len(percents)
        ranks = (max(1, math.ceil(running[-1] * percent / 100)) for percent in percents)
        return [_middle_ns(bisect_left(running, rank)) / 1000 for rank in ranks]


def _middle_ns(bucket: int) -> float:
    step_bits: int = lib.PERF_STEP_BITS
    shift = max(0, (bucket >> step_bits) - 1)
    return (bucket - (shift << step_bits) + 0.5) * (1 << shift)


@dataclass(frozen=True)
class Totals:
    seconds: float
    cpu_seconds: float  # The generator's own.
    published: int
    confirmed: int
    nacked: int
    returned: int
    received: int
    delivered: int  # The part of `received` that this load published.
    out_of_order: int
    wrong_size: int
    blocked: int
    published_digest: int
    delivered_digest: int
    latency: Histogram
    confirm_latency: Histogram

    def __sub__(self, earlier: "Totals") -> "Totals":
        return Totals(*(getattr(self, field.name) - getattr(earlier, field.name) for field in fields(self)))

    def damage(self) -> list[str]:
        """What is known to be wrong even while messages are still on their way."""
        counts = {"out of order": self.out_of_order, "of the wrong size": self.wrong_size}
        return [f"{count:,} messages arrived {how}" for how, count in counts.items() if count]

    def miscount(self, copies: int) -> list[str]:
        """What is wrong with the count once everything should have arrived."""
        refused = self.nacked + self.returned
        expected = max(0, self.published - refused) * copies
        # A nacked message may be delivered all the same.
        if not expected <= self.delivered <= self.published * copies:
            return [f"{self.delivered:,} messages arrived where {expected:,} were expected"]
        if not refused and (self.published_digest * copies - self.delivered_digest) % 2**64:
            return ["some messages were lost, and as many arrived twice"]
        return []
