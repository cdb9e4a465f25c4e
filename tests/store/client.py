"""A stand-in for a worker, which drives a StoreService in this process."""

import functools
import hashlib
import itertools
from typing import NamedTuple

from broker.ipc.store_protocol import INDEX_RANGE, LOG_SUMMARY, READ_LIMITS, RETURN_COUNT, FromStore, ToStore
from broker.native.batch import ALL, PERSISTENT, Batch
from broker.store.service import StoreService

PROPERTIES = b"\x10\x00\x02"  # Delivery mode 2.
EPOCH = 7
ENQUEUED_MS = 1_700_000_000_000
DEFAULTS = {
    "durable": True,
    "embed_below": 4096,
    "file_size_limit": 16 << 20,
    "max_journal_entries": 32768,
    "live_queues": None,
}


class Summary(NamedTuple):
    end: int
    messages: int
    size: int
    body_size: int


@functools.lru_cache(4096)
def body_for(index, size):
    return hashlib.shake_128(b"%d" % index).digest(size)


def batch_of(bodies):
    batch = Batch()
    for body in bodies:
        batch.add(b"exchange", b"key", PROPERTIES, body, PERSISTENT)
    return batch


def bodies_of(batch):
    return {batch.entry(position).log_index: batch.body(position) for position in range(len(batch))}


class Client:
    def __init__(self, directory, **options):
        self.directory = directory
        self.options = DEFAULTS | options
        self.now = 0.0
        self.sequence = self.safe = 0
        self.failing = False
        self.replies = {}
        self.damaged_logs = set()
        self.started_damaged = False
        self._requests = itertools.count(1)
        self.store = StoreService(directory, **self.options)

    def send(self, operation, a=0, b=0, c=0, d=0, payload=b""):
        if operation == FromStore.SAFE:
            assert self.safe <= a <= self.sequence
            self.safe = a
        elif operation in (FromStore.OPENED, FromStore.INVENTORIED):
            self.replies[a] = payload
        elif operation == FromStore.DAMAGED:
            self.damaged_logs.add(a)
        elif operation == FromStore.STARTED_DAMAGED:
            self.started_damaged = True
        else:
            self.failing = {FromStore.FAILING: True, FromStore.RESUMED: False}[operation]

    def send_entries(self, operation, a, b, entries):
        assert operation == FromStore.LOADED
        self.replies[a] = entries.take(), b

    def restart(self, **options):
        """Closing writes nothing but unsaved changes, so recovery does what it does after a kill."""
        self.store.close()
        self.options |= options
        self.store = StoreService(self.directory, **self.options)

    def change(self, operation, subject=0, payload=b"", entries=None):
        self.sequence += 1
        self.store.handle(self, operation, self.sequence, subject, 0, 0, payload, entries or Batch())

    def append(self, log, first, batch):
        entries = Batch()
        batch.copy_to(entries)
        entries.stamp(first, EPOCH, ENQUEUED_MS)
        self.change(ToStore.APPEND, log, entries=entries)

    def publish(self, log, indexes, size=100):
        """Appends and commits a range of indexes, and returns their bodies."""
        bodies = {index: body_for(index, size) for index in indexes}
        self.append(log, indexes[0], batch_of(bodies.values()))
        self.store.commit()
        return bodies

    def settle(self, log, *ranges):
        self.change(ToStore.SETTLE, log, b"".join(INDEX_RANGE.pack(*span) for span in ranges))

    def set_returns(self, log, counts):
        self.change(ToStore.RETURNS, log, b"".join(RETURN_COUNT.pack(*item) for item in counts.items()))

    def ask(self, operation, subject, first=0, end=0, payload=b""):
        request = next(self._requests)
        self.store.handle(self, operation, request, subject, first, end, payload, Batch())
        self.work_until(lambda: request in self.replies)
        return self.replies.pop(request)

    def open(self, queue):
        rows = LOG_SUMMARY.iter_unpack(self.ask(ToStore.OPEN, queue))
        return {log: Summary(*rest) for log, *rest in rows}

    def read(self, log, first=0, end=ALL, count=ALL, size=ALL):
        return self.ask(ToStore.READ, log, first, end, READ_LIMITS.pack(count, size))

    def read_all(self, log, count=ALL, size=ALL):
        found, first = Batch(), 0
        while first < ALL:
            entries, following = self.read(log, first, ALL, count, size)
            assert following > first
            assert len(entries) <= count
            assert entries.count_below(first) == 0
            assert entries.count_below(following) == len(entries)
            entries.move_to(found)
            first = following
        return found

    def contents(self, log, **limits):
        entries = self.read_all(log, **limits)
        bodies = bodies_of(entries)
        assert list(bodies) == sorted(bodies)
        assert len(bodies) == len(entries)
        return bodies

    def step(self):
        """One turn of the hosting process, on a clock that skips waits. False once the store is idle."""
        self.store.commit()
        wait = self.store.work(self.now)
        self.now += 1e-6 + (wait or 0)
        return wait is not None

    def work_until(self, condition):
        for _ in range(100_000):
            if condition():
                return
            self.step()
        raise AssertionError("the store never got there")

    def rest(self):
        self.work_until(lambda: not self.step())

    def files(self, suffix=""):
        return sorted(self.directory.glob(f"*{suffix}"))

    def disk_usage(self, *suffixes):
        return sum(path.stat().st_size for suffix in suffixes or [""] for path in self.files(suffix))
