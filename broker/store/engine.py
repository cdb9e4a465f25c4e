"""The store's parts, and the operations that need them all."""

from collections import defaultdict

from broker.native.batch import Batch
from broker.native.disk import Disk
from broker.native.index_set import joined_ranges, sorted_pairs
from broker.native.record_file import Kind
from broker.native.stored_entry import Selection
from broker.store.bodies import Bodies
from broker.store.directory import Directory
from broker.store.index import QueueIndex, merge_logs
from broker.store.journal import Journal
from broker.store.reserve import Reserve
from broker.store.segments import Segments


class Engine:
    def __init__(self, disk: Disk, *, durable: bool, embed_below: int, file_size_limit: int) -> None:
        self.embed_below = embed_below
        self.directory = Directory(disk, durable=durable)
        self.reserve = Reserve(self.directory)
        self.journal = Journal(self.directory, self.reserve)
        self.bodies = Bodies(self.directory, self.reserve, file_size_limit)
        self.segments = Segments(self.directory, self.reserve, file_size_limit)
        self.index = QueueIndex(self.segments)
        self.entries_written = 0
        # Payloads by log, that are yet to be applied. A turn's cost the store far less as one.
        self.settles: defaultdict[int, list[bytes]] = defaultdict(list)
        self.returns: defaultdict[int, list[bytes]] = defaultdict(list)

    def apply_gathered(self) -> None:
        while self.returns:
            log, payloads = self.returns.popitem()
            self.set_returns(log, b"".join(payloads))
        while self.settles:
            log, payloads = self.settles.popitem()
            self.settle(log, b"".join(payloads))

    def save_arrived(self) -> None:
        """Bodies are synced before the entries that name them. After an OSError nothing has moved."""
        saved = dict(self.bodies.save(self.index.arrived, self.embed_below))
        self.journal.commit(saved, sync=True)
        self.entries_written += sum(map(len, saved.values()))
        self.index.arrived.clear()
        merge_logs(saved, self.index.journaled)

    def read(self, log: int, wanted: Selection) -> tuple[Batch, int]:
        entries, end = self.index.read(log, wanted)
        self.load_bodies(log, entries)
        return entries, end

    def load_bodies(self, log: int, entries: Batch) -> None:
        if lost := self.bodies.load(log, entries):
            self.settle(log, lost)

    def settle(self, log: int, ranges: bytes) -> None:
        ranges = joined_ranges(ranges)
        self.index.settle(log, ranges)
        self.journal.note(Kind.SETTLE, log, ranges)

    def set_returns(self, log: int, counts: bytes) -> None:
        counts = sorted_pairs(counts)
        self.index.set_returns(log, counts)
        self.journal.note(Kind.RETURNS, log, counts)

    def delete(self, queue: int) -> None:
        self.index.delete(queue)
        self.journal.note(Kind.DELETE, queue)

    def close(self) -> None:
        self.journal.close()
        self.bodies.writer.close()
        self.segments.writer.close()
        self.directory.close()
