"""Measures what acknowledgements and return counts cost the store alone, and how long they hold it.

python -m tests.store.measure_changes DIRECTORY MESSAGES PER_RECORD...
"""

import random
import sys
import tempfile
import time
from pathlib import Path

from broker.ipc.store_protocol import INDEX_RANGE, RETURN_COUNT, ToStore, log_id
from broker.native.batch import tune_allocator
from tests.store.client import Client, batch_of

LOG, BYSTANDER = log_id(1, 0), log_id(2, 0)
RECORDS_PER_TURN = 100


def shuffled(indexes):
    return random.Random(0).sample(indexes, len(indexes))


def settles(indexes):
    return ToStore.SETTLE, b"".join(INDEX_RANGE.pack(index, index + 1) for index in indexes)


def returns(indexes):
    return ToStore.RETURNS, b"".join(RETURN_COUNT.pack(index, 1) for index in indexes)


WORKLOADS = {
    "all acks, shuffled": lambda count: settles(shuffled(range(count))),
    "every other ack, shuffled": lambda count: settles(shuffled(range(0, count, 2))),
    "returns, in order": lambda count: returns(range(count)),
    "returns, shuffled": lambda count: returns(shuffled(range(count))),
}


def measure(client, name, messages, per_record):
    batch = batch_of([b"x" * 100] * 1000)
    for first in range(0, messages, 1000):
        client.append(LOG, first, batch)
        client.step()
    client.rest()
    operation, payload = WORKLOADS[name](messages)
    size = per_record * INDEX_RANGE.size
    records = [payload[at : at + size] for at in range(0, len(payload), size)]
    per_turn = max(1, RECORDS_PER_TURN // per_record)
    turns, began, cpu = [], time.monotonic(), time.process_time()
    wait, longest_cpu = 0, 0
    while records or wait is not None:
        started, started_cpu = time.monotonic(), time.process_time()
        if records:
            for _ in range(min(per_turn, len(records))):
                client.change(operation, LOG, records.pop())
            client.publish(BYSTANDER, range(len(turns), len(turns) + 1))
        elif wait:
            began -= wait
        wait = client.store.work(client.now + time.monotonic() - began)
        turns.append(time.monotonic() - started)
        longest_cpu = max(longest_cpu, time.process_time() - started_cpu)
    print(
        f"{name}, {per_record} a record: {time.process_time() - cpu:.2f} s CPU, "
        f"longest turn {max(turns) * 1e3:.0f} ms ({longest_cpu * 1e3:.0f} ms CPU)"
    )
    client.store.close()


if __name__ == "__main__":
    tune_allocator()
    for per_record in map(int, sys.argv[3:]):
        for name in WORKLOADS:
            with tempfile.TemporaryDirectory(dir=sys.argv[1]) as directory:
                measure(Client(Path(directory, "store")), name, int(sys.argv[2]), per_record)
