"""A message store in a dict. What is not synced is lost in a crash."""

from collections import deque, namedtuple

from broker.ipc.store_protocol import INDEX_RANGE, LOG_RANGE, LOG_SUMMARY, RETURN_COUNT, FromStore, ToStore
from broker.native.batch import Batch
from broker.native.index_set import set_returns

READ_COUNT = 3  # Small, so that catching up takes many steps.
Stored = namedtuple("Stored", "batch body")


def _apply(logs, operation, subject, content):
    if operation == ToStore.APPEND:
        for index, entry in content.items():
            logs.setdefault(subject, {}).setdefault(index, entry)
    elif operation == ToStore.SETTLE:
        for first, end in INDEX_RANGE.iter_unpack(content):
            logs[subject] = {i: entry for i, entry in logs.get(subject, {}).items() if not first <= i < end}
    elif operation == ToStore.RETURNS:
        for index, returns in RETURN_COUNT.iter_unpack(content):
            if entry := logs.get(subject, {}).get(index):
                counted = entry.batch.copy_of([0])
                set_returns(counted, RETURN_COUNT.pack(index, returns))
                logs[subject][index] = Stored(counted, entry.body)
    elif operation == ToStore.DELETE:
        for log in [log for log in logs if log >> 8 == subject]:
            del logs[log]


class Disk:
    def __init__(self):
        self.synced = {}  # Entries by index, by log.
        self._unsynced = []
        self.shows_damage = False  # To the next start.

    def restart(self, random):
        """Returns the store process that opens it, after some of what was unsynced has survived."""
        self.sync(random.randint(0, len(self._unsynced)))
        self._unsynced.clear()
        return Store(self)

    def write(self, change):
        self._unsynced.append(change)

    def sync(self, count=None):
        for change in self._unsynced[:count]:
            _apply(self.synced, *change)
        del self._unsynced[:count]

    def lose(self, queue_id, body):
        for log, entries in self.synced.items():
            if log >> 8 == queue_id:
                self.synced[log] = {index: one for index, one in entries.items() if one.body != body}

    def bodies(self, queue_id):
        logs = (entries for log, entries in self.synced.items() if log >> 8 == queue_id)
        return {entry.body for entries in logs for entry in entries.values()}


class Store:
    """A RecordSink. `step` hands the client what is waiting for it."""

    def __init__(self, disk):
        self._disk = disk
        self._logs = {log: dict(entries) for log, entries in disk.synced.items()}
        self._sequence = self._safe = 0
        self._must_sync = False
        self._answers = deque()

    def send_entries(self, operation, sequence, log, entries):
        singles = [entries.take(1) for _ in range(len(entries))]
        self._change(
            operation, sequence, log, {one.entry().log_index: Stored(one, one.body()) for one in singles}
        )

    def send(self, operation, a=0, b=0, c=0, d=0, payload=b""):
        logs = sorted((log, entries) for log, entries in self._logs.items() if log >> 8 == b and entries)
        if operation == ToStore.OPEN:
            summaries = (LOG_SUMMARY.pack(log, max(found) + 1, len(found), 0, 0) for log, found in logs)
            self._answers.append((FromStore.OPENED, a, 0, b"".join(summaries), Batch()))
        elif operation == ToStore.INVENTORY:
            ranges = (LOG_RANGE.pack(log, index, index + 1) for log, found in logs for index in sorted(found))
            self._answers.append((FromStore.INVENTORIED, a, 0, b"".join(ranges), Batch()))
        elif operation == ToStore.READ:
            indexes = sorted(index for index in self._logs.get(b, {}) if c <= index < d)
            loaded = Batch()
            for index in indexes[:READ_COUNT]:
                self._logs[b][index].batch.copy_to(loaded)
            self._answers.append((FromStore.LOADED, a, [*indexes[READ_COUNT:], d][0], b"", loaded))
        else:
            self._change(operation, a, b, payload)

    def _change(self, operation, sequence, subject, content):
        self._sequence = sequence
        self._must_sync |= operation in (ToStore.APPEND, ToStore.BARRIER)
        _apply(self._logs, operation, subject, content)
        self._disk.write((operation, subject, content))

    def step(self, client):
        answers, self._answers = self._answers, deque()
        if self._sequence > self._safe:
            if self._must_sync:
                self._disk.sync()
            self._safe, self._must_sync = self._sequence, False
            answers.append((FromStore.SAFE, self._safe, 0, b"", Batch()))
        for operation, a, b, payload, entries in answers:
            client.on_record(operation, a, b, payload, entries, len(entries))
