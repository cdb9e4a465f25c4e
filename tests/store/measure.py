"""Measures the store alone, without rings or sockets. Only time spent inside the store counts.

python -m tests.store.measure DIRECTORY flow|backlog MESSAGES BODY_SIZE BATCH [QUEUES]
"""

import sys
import tempfile
import time
from pathlib import Path

import psutil

from broker.ipc.store_protocol import ToStore, log_id
from broker.native.batch import ALL, tune_allocator
from tests.store.client import ENQUEUED_MS, EPOCH, Client, batch_of


class Meter:
    def __init__(self, client, name):
        self.client, self.name = client, name
        self.cpu = self.memory = 0
        self.turns, self.steps = [], []
        self.started = time.monotonic()

    def turn(self, action):
        store = self.client.store
        cpu, started = time.process_time(), time.monotonic()
        action()
        store.commit()
        committed = time.monotonic()
        store.work(committed)
        self.steps.append(time.monotonic() - committed)
        self.turns.append(committed - started)
        self.cpu += time.process_time() - cpu
        if len(self.turns) % 7 == 1:
            self.memory = max(self.memory, resident())

    def report(self, messages, idle):
        turns, steps = sorted(self.turns), sorted(self.steps)
        print(
            f"{self.name}: {self.cpu / messages * 1e6:.2f} us CPU a message, "
            f"{sum(turns) + sum(steps):.1f} s, median turn {turns[len(turns) // 2] * 1e3:.2f} ms, "
            f"work() p99 {steps[len(steps) * 99 // 100] * 1e3:.1f} ms and max {steps[-1] * 1e3:.1f} ms, "
            f"idle + {(self.memory - idle) / 2**20:.1f} MiB, "
            f"{self.client.disk_usage() / 2**20:.0f} MiB on disk"
        )


def resident():
    return psutil.Process().memory_info().rss


def measure(client, workload, messages, body_size, batch, queues=1):
    idle, body = resident(), b"x" * body_size
    logs = [log_id(queue, 0) for queue in range(queues)]
    share = max(1, batch // queues)
    appends = ((log, first) for first in range(0, messages // queues, share) for log in logs)
    meter = Meter(client, workload)
    while group := [item for _, item in zip(range(batch // share), appends, strict=False)]:
        batches = [batch_of([body] * share) for _ in group]
        for entries, (_, first) in zip(batches, group, strict=True):
            entries.stamp(first, EPOCH, ENQUEUED_MS)

        def send(group=group, batches=batches):
            for entries, (log, first) in zip(batches, group, strict=True):
                client.change(ToStore.APPEND, log, entries=entries)
                if workload == "flow" and first:
                    client.settle(log, (first - share, first))

        meter.turn(send)
    meter.report(messages, idle)

    started = time.monotonic()
    client.restart()
    held = sum(summary.messages for queue in range(queues) for summary in client.open(queue).values())
    print(f"recovered and opened {held} messages in {time.monotonic() - started:.2f} s")

    meter = Meter(client, "drain")
    unread = dict.fromkeys(logs, 0)

    def drain():
        log, first = unread.popitem()
        _, end = client.read(log, first, ALL, 1000, 1 << 20)
        client.settle(log, (first, end))
        if end < ALL:
            unread[log] = end

    while unread:
        meter.turn(drain)
    client.now = time.monotonic()
    client.rest()
    meter.report(held, idle)


if __name__ == "__main__":
    tune_allocator()
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as directory:
        measure(Client(Path(directory)), sys.argv[2], *map(int, sys.argv[3:]))
