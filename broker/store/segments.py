"""The queue index on disk.

The chunks of all queues share .idx files, so writing a thousand queues takes one file and one sync.
Chunks may overlap, but an index is live in only one of them. They are never changed on disk:
a settle clears a bit in memory, and the next checkpoint records it.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Final

from broker.ipc.store_protocol import INDEX_RANGE
from broker.native.batch import ALL, Batch
from broker.native.index_set import (
    PAIR_SIZE,
    mask_without,
    ranges_of_mask,
    table_with_returns,
)
from broker.native.stored_body import BODY_USE
from broker.native.stored_entry import Selection, append_entries, ranges_of, read_chunk
from broker.store.chunk import SEGMENT_ENTRIES, SMALL_CHUNK_SIZE, Chunk, segment_start
from broker.store.directory import Directory, Role
from broker.store.reserve import Reserve
from broker.store.writer import Writer

EVERYTHING: Final = Selection(0, ALL, ALL, ALL)
BOOKMARKS_MAX: Final = 4096

_first: Final = attrgetter("first")


class Segments:
    def __init__(self, directory: Directory, reserve: Reserve, file_size_limit: int) -> None:
        self._directory = directory
        self.file_size_limit = file_size_limit
        self.writer = Writer(directory, reserve, Role.INDEX)
        self.logs: dict[int, list[Chunk]] = {}  # Sorted by first index.
        self.counts: dict[int, int] = {}  # Of each log's live entries.
        self.stale: dict[Chunk, int] = {}  # With how many entries their totals were added up for.
        self._unreadable: Chunk | None = None  # The last one that was loaded, if that failed.
        # Where the last read of a chunk stopped: (index, offset).
        self._bookmarks: dict[Chunk, tuple[int, int]] = {}

    def chunks(self) -> list[Chunk]:
        return [chunk for chunks in self.logs.values() for chunk in chunks]

    def overlapping(self, log: int, first: int, end: int) -> Iterator[Chunk]:
        chunks = self.logs.get(log, [])
        for position in range(bisect_left(chunks, segment_start(first), key=_first), len(chunks)):
            chunk = chunks[position]
            if chunk.first >= end:
                return
            if chunk.end > first:
                yield chunk

    def write(self, pieces: Sequence[tuple[int, Batch]]) -> list[Chunk]:
        """Writes and syncs a chunk for each (log, entries). They count only once they are added."""
        chunks = []
        appender = self.writer.appender
        try:
            for log, entries in pieces:
                file = self.writer.file
                if file is None or appender.size >= self.file_size_limit:
                    self.writer.save()
                    # Small chunks are soon read again, one by one, to be joined.
                    file = self.writer.open(cached=entries.size < SMALL_CHUNK_SIZE)
                offset = appender.size
                append_entries(appender, log, entries)
                chunks.append(Chunk.of(log, entries, file.number, offset, appender.size - offset))
            self.writer.save()
        except OSError:
            self.writer.abandon()
            raise
        return chunks

    def add(self, chunk: Chunk) -> None:
        insort(self.logs.setdefault(chunk.log, []), chunk, key=_first)
        self.counts[chunk.log] = self.counts.get(chunk.log, 0) + chunk.count
        self._claim(chunk)
        if chunk.is_stale:
            self.stale[chunk] = chunk.count

    def discard(self, chunk: Chunk) -> None:
        if not chunk.count:
            return
        self.counts[chunk.log] -= chunk.count
        chunk.count = 0
        self._release(chunk)
        self.stale.pop(chunk, None)
        self._bookmarks.pop(chunk, None)
        chunks = self.logs[chunk.log]
        del chunks[chunks.index(chunk, bisect_left(chunks, chunk.first, key=_first))]
        if not chunks:
            del self.logs[chunk.log], self.counts[chunk.log]

    def _share_out(self, log: int, pairs: bytes, *, are_ranges: bool) -> Iterator[tuple[Chunk, bytes]]:
        """The chunks that sorted ranges or return counts touch, each with its share of them."""
        if len(pairs) == PAIR_SIZE:  # As from any consumer that acknowledges in order.
            first, end = INDEX_RANGE.unpack(pairs)
            for chunk in list(self.overlapping(log, first, end if are_ranges else first + 1)):
                yield chunk, pairs
            return
        numbers = memoryview(pairs).cast("Q")
        firsts = numbers[::2]
        # A pair covers the indexes below its bound plus the width.
        bounds, width = (numbers[1::2], 0) if are_ranges else (firsts, 1)
        at = position = 0
        # Segment by segment, passing over those that have no chunk or that no pair touches.
        while at < len(firsts):
            first = max(firsts[at], position)
            nearest = next(self.overlapping(log, first, bounds[-1] + width), None)
            if nearest is None:
                return
            position = segment_start(nearest.first) + SEGMENT_ENTRIES
            stop = bisect_left(firsts, position, at)
            for chunk in list(self.overlapping(log, first, min(position, bounds[stop - 1] + width))):
                low = bisect_right(bounds, chunk.first - width, at, stop)
                if (high := bisect_left(firsts, chunk.end, low, stop)) > low:
                    yield chunk, pairs[low * PAIR_SIZE : high * PAIR_SIZE]
            at = bisect_right(bounds, position - width, at)

    def settle(self, log: int, ranges: bytes) -> None:
        for chunk, share in self._share_out(log, ranges, are_ranges=True):
            self.clear(chunk, share)

    def clear(self, chunk: Chunk, ranges: bytes) -> None:
        live, cleared = mask_without(chunk.mask, chunk.first, chunk.end, ranges)
        if cleared >= chunk.count:
            self.discard(chunk)
        elif cleared:
            self.stale.setdefault(chunk, chunk.count)
            chunk.live = live
            chunk.count -= cleared
            self.counts[chunk.log] -= cleared
            chunk.is_stale = True

    def set_returns(self, log: int, counts: bytes) -> None:
        for chunk, share in self._share_out(log, counts, are_ranges=False):
            chunk.returns = table_with_returns(chunk.returns, chunk.first, chunk.end, share)

    def load(self, chunk: Chunk, wanted: Selection = EVERYTHING) -> tuple[Batch, int]:
        """Live entries, and the index up to which they are complete. Damaged ones stop being live."""
        index, offset = self._bookmarks.get(chunk, (0, chunk.offset))
        if wanted.first < index:
            offset = chunk.offset
        self._unreadable = chunk
        reader = self._directory.reader(chunk.file, offset, chunk.offset + chunk.length)
        mask = chunk.mask
        entries, until = read_chunk(reader, chunk.log, chunk.first, chunk.end, mask, chunk.returns, wanted)
        self._unreadable = None
        if until < chunk.end:
            if len(self._bookmarks) >= BOOKMARKS_MAX:
                self._bookmarks.clear()
            self._bookmarks[chunk] = until, reader.position
        _, expected = mask_without(mask, chunk.first, chunk.end, INDEX_RANGE.pack(wanted.first, until))
        if len(entries) < expected:
            elsewhere = INDEX_RANGE.pack(0, wanted.first) + INDEX_RANGE.pack(until, ALL)
            self.lose(chunk, elsewhere + ranges_of(entries))
        return entries, until

    def salvage(self) -> None:
        """Copies what can be read of the chunk that has just failed, so that no read goes there again."""
        if (chunk := self._unreadable) and chunk.count:
            if entries := self.load(chunk)[0]:
                self.add(*self.write([(chunk.log, entries)]))
            self.discard(chunk)

    def lose(self, chunk: Chunk, spared: bytes) -> None:
        mask, _ = mask_without(chunk.mask, chunk.first, chunk.end, spared)
        lost = ranges_of_mask(mask, chunk.first)
        self._directory.note_loss(chunk.file, Role.INDEX, chunk.log, lost)
        self.clear(chunk, lost)

    def refresh(self, chunk: Chunk) -> None:
        """Makes a stale chunk's totals exact, and with them the summaries of the files it uses."""
        entries, _ = self.load(chunk)
        if chunk.count:
            before = dict(self._uses(chunk))
            chunk.add_up(entries)
            after = dict(self._uses(chunk))
            for number, size in before.items():
                if file := self._directory.files.get(number):
                    file.release(size - after.get(number, 0))
            self.stale.pop(chunk, None)

    def uses(self, chunk: Chunk, number: int) -> bool:
        return chunk.file == number or (bool(chunk.bodies) and number in dict(self._uses(chunk)))

    @staticmethod
    def _uses(chunk: Chunk) -> list[tuple[int, int]]:
        return [(chunk.file, chunk.stored), *BODY_USE.iter_unpack(chunk.bodies)]

    def _claim(self, chunk: Chunk) -> None:
        for number, size in self._uses(chunk):
            if file := self._directory.files.get(number):
                file.referenced += size

    def _release(self, chunk: Chunk) -> None:
        for number, size in self._uses(chunk):
            if file := self._directory.files.get(number):
                file.release(size)
