"""Measures the CPU time of an empty turn in a worker with the rings of a node of that many workers.

python -m tests.worker.measure_turn 2 16 32
"""

import statistics
import sys
import time

from broker.ipc import rings
from broker.native.link import RingLink
from broker.native.poller import Poller

TURNS, REPEATS = 20_000, 15


def turn_ns(poller):
    """As a worker that is about to sleep, which is the most that a turn asks of the rings."""
    began = time.thread_time_ns()
    for _ in range(TURNS):
        poller.poll(0)
        poller.flush()
        poller.prepare_to_sleep()
    return (time.thread_time_ns() - began) / TURNS


def main(counts):
    pollers = {workers: Poller() for workers in counts}
    links = [
        RingLink(poller, rings.create_link(1 << 16), True, print)
        for workers, poller in pollers.items()
        for _ in range(workers - 1 + rings.STORES)
    ]
    rounds = [list(map(turn_ns, pollers.values())) for _ in range(REPEATS)]
    for workers, times in zip(counts, zip(*rounds, strict=True), strict=True):
        print(f"{workers} workers: {statistics.median(times):.0f} ns")
    for link in links:
        link.close()


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])))
