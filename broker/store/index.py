"""The queue index: every live entry of every log, wherever it is now.

An entry passes through four places, and is in one of them at a time:
    arrived     in memory only
    journaled   in memory, and in the journal
    outgoing    in memory, and in a journal file that the next checkpoint is to replace
    segments    on disk only
"""

from typing import Final

from broker.ipc.store_protocol import INDEX_RANGE, LANE_BITS, LOG_RANGE, LOG_SUMMARY, log_id
from broker.native.batch import ALL, Batch
from broker.native.index_set import drop_ranges, set_returns
from broker.native.stored_entry import Selection, ranges_of
from broker.store.chunk import Chunk
from broker.store.segments import Segments

ALL_INDEXES: Final = INDEX_RANGE.pack(0, ALL)


def merge_logs(source: dict[int, Batch], target: dict[int, Batch]) -> None:
    for log, entries in source.items():
        if log in target:
            entries.merge_into(target[log])
        else:
            target[log] = entries
    source.clear()


class QueueIndex:
    def __init__(self, segments: Segments) -> None:
        self.arrived: dict[int, Batch] = {}
        self.journaled: dict[int, Batch] = {}
        self.outgoing: dict[int, Batch] = {}
        self.segments = segments
        self._in_memory = (self.arrived, self.journaled, self.outgoing)
        self.ends: dict[int, int] = {}  # For each log, an index above all that it holds.
        self._lanes: set[int] = set()  # In use by any queue: nearly always just one.

    def queues(self) -> set[int]:
        return {log >> LANE_BITS for log in self.ends}

    def logs_of(self, queue: int) -> list[int]:
        return [log for lane in sorted(self._lanes) if (log := log_id(queue, lane)) in self.ends]

    def append(self, log: int, entries: Batch, end: int, place: dict[int, Batch]) -> None:
        """A repeated entry replaces the old one, which may not have been synced."""
        if entries.count_below(self.ends.get(log, 0)):
            self.settle(log, ranges_of(entries))
        self._extend(log, end)
        if log not in place:
            place[log] = Batch()
        entries.merge_into(place[log])

    def restore(self, chunk: Chunk) -> None:
        self._extend(chunk.log, chunk.end)
        self.segments.add(chunk)

    def settle(self, log: int, ranges: bytes) -> None:
        """They must be in order, and not overlap."""
        for place in self._in_memory:
            if (entries := place.get(log)) is not None:
                drop_ranges(entries, ranges)
                if not entries:
                    del place[log]
        if log in self.segments.logs:
            self.segments.settle(log, ranges)

    def set_returns(self, log: int, counts: bytes) -> None:
        """They must be in order."""
        for place in self._in_memory:
            if log in place:
                set_returns(place[log], counts)
        if log in self.segments.logs:
            self.segments.set_returns(log, counts)

    def delete(self, queue: int) -> None:
        for log in self.logs_of(queue):
            self.settle(log, ALL_INDEXES)
            del self.ends[log]

    def summary(self, log: int) -> bytes:
        for chunk in [chunk for chunk in self.segments.logs.get(log, []) if chunk.is_stale]:
            self.segments.refresh(chunk)
        chunks = self.segments.logs.get(log, [])
        batches = [place[log] for place in self._in_memory if log in place]
        parts: list[Chunk | Batch] = [*chunks, *batches]
        count = sum(chunk.count for chunk in chunks) + sum(map(len, batches))
        size, body_size = sum(part.size for part in parts), sum(part.body_size for part in parts)
        return LOG_SUMMARY.pack(log, self.ends[log], count, size, body_size)

    def live_ranges(self, log: int) -> bytes:
        """In no particular order."""
        on_disk = [chunk.live_ranges() for chunk in self.segments.logs.get(log, [])]
        return b"".join([*on_disk, *(ranges_of(at[log]) for at in self._in_memory if log in at)])

    def inventory(self, log: int) -> bytes:
        spans = sorted(INDEX_RANGE.iter_unpack(self.live_ranges(log)))
        return b"".join(LOG_RANGE.pack(log, *span) for span in spans)

    def read(self, log: int, wanted: Selection) -> tuple[Batch, int]:
        """Entries, large ones still as references, and the index up to which they are complete."""
        first, end, entries_max, size_max = wanted
        found = Batch()
        visited: set[Chunk] = set()
        # Loading may discard a damaged chunk, so the search starts afresh each time.
        while chunk := next(
            (c for c in self.segments.overlapping(log, first, end) if c not in visited), None
        ):
            visited.add(chunk)
            rest = Selection(first, end, entries_max, size_max)
            if found.count_below(chunk.first) == len(found):
                if len(found) >= entries_max or found.size >= size_max:
                    end = chunk.first
                    break
                rest = Selection(first, end, entries_max - len(found), size_max - found.size)
            loaded, end = self.segments.load(chunk, rest)
            loaded.merge_into(found)
            end = _trim(found, end, wanted)
        for place in self._in_memory:
            if (entries := place.get(log)) is not None:
                start, copied = entries.count_below(first), Batch()
                # One more than fits tells where the next read has to start.
                entries.copy_to(copied, start, min(entries.count_below(end) - start, entries_max + 1))
                copied.merge_into(found)
                end = _trim(found, end, wanted)
        return found, end

    def _extend(self, log: int, end: int) -> None:
        known = self.ends.get(log)
        if known is None:
            self._lanes.add(log % (1 << LANE_BITS))
        if known is None or known < end:
            self.ends[log] = end


def _trim(found: Batch, end: int, wanted: Selection) -> int:
    """Cuts `found` down to the limits, and returns the index up to which it is complete."""
    kept = found.count_within(wanted.entries_max, wanted.size_max)
    if kept < len(found):
        end = min(end, found.entry(kept).log_index)
    found.take_indexes(None, end, ALL)
    return end
