"""Trims the journal: writes its live entries to segments, takes a checkpoint, and deletes dead files.

No file is deleted before a synced checkpoint does without it.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Final

from broker.native.batch import ALL, Batch
from broker.native.disk import ReadError
from broker.native.stored_body import BODY_USE, uses_by_file
from broker.native.stored_entry import count_within, stored_size
from broker.store.checkpoint import Checkpoint, write_checkpoint
from broker.store.chunk import CHUNK_SIZE, SEGMENT_ENTRIES, SMALL_CHUNK_SIZE, Chunk, segment_start
from broker.store.directory import File, Role
from broker.store.engine import Engine
from broker.store.index import merge_logs
from broker.store.manifest import Manifest, manifest_of
from broker.store.reserve import RESERVE_FILE_SIZE_MIN, RESERVE_FILES

LOGS_PER_STEP: Final = 128
SMALL_CHUNKS_JOINED_MIN: Final = 3
# Consumers that keep up settle what is in flight within this time, and then it is never written.
GRACE_SECONDS: Final = 0.02
GRACE_SIZE_MAX: Final = 2 << 20

# A job does one bounded step at a time, and yields the seconds to wait before the next.
Job = Iterator[float]


class Trimmer:
    def __init__(self, engine: Engine, replay_from: int) -> None:
        self._engine = engine
        self.replay_from = replay_from
        # Of the last checkpoint that this process wrote.
        self.checkpoint = 0
        self.manifest = Manifest()
        self.fresh: list[Chunk] = []  # Written since.
        self.progress = 0.0  # Of the running trim. It stays below 1.

    def trim(self, *, busy: bool) -> Job:
        journal, index = self._engine.journal, self._engine.index
        replay_from = journal.roll()
        merge_logs(index.journaled, index.outgoing)
        if not busy:
            journal.drop_spare()
        journal.open()
        self.progress, total = 0, 1 + sum(map(len, index.outgoing.values()))
        is_small = len(index.outgoing) <= LOGS_PER_STEP and size_of(index.outgoing) < GRACE_SIZE_MAX
        yield GRACE_SECONDS if busy and is_small else 0
        while index.outgoing:
            self.progress += self._write_some() / total
            yield 0
        self._checkpoint(replay_from, busy=busy)
        if not self._engine.reserve.in_use:
            self._engine.reserve.shrink()
            self._engine.reserve.refill()

    def free_space(self) -> Job:
        """For a full disk: deletes the dead files, and needs no more room than the reserve has."""
        engine = self._engine
        engine.journal.drop_spare()
        held = size_of(engine.index.journaled) + size_of(engine.index.outgoing)
        journals = engine.directory.having(Role.JOURNAL)
        if not held and (len(journals) > 1 or engine.journal.entries):
            yield from self.trim(busy=False)
        elif (
            0 < held <= RESERVE_FILE_SIZE_MIN // 2
            and len(engine.reserve) >= RESERVE_FILES - 1
            and sum(file.size for file in journals) > 3 * engine.reserve.file_size
        ):
            # A few entries must not pin a large journal.
            engine.segments.writer.open(engine.reserve.take())
            yield from self.trim(busy=False)
        elif self.dead_files():
            self._checkpoint(self.replay_from, busy=False)

    def dead_files(self) -> list[File]:
        index = self._engine.index
        dead = [
            file for file in self._engine.directory.having(Role.INDEX, Role.BODIES) if not file.referenced
        ]
        if not any(file.role is Role.BODIES for file in dead):
            return dead
        in_memory = [*index.journaled.values(), *index.outgoing.values()]
        used = {number for entries in in_memory for number, _ in BODY_USE.iter_unpack(uses_by_file(entries))}
        return [file for file in dead if file.number not in used]

    def _checkpoint(self, replay_from: int, *, busy: bool) -> None:
        engine = self._engine
        directory, segments = engine.directory, engine.segments
        if not engine.reserve.in_use:
            # Otherwise replay could bring back a settled entry whose body we are about to delete.
            engine.journal.commit({}, sync=True)
        dead = self.dead_files()
        if busy:
            dead = [file for file in dead if file not in (segments.writer.file, engine.bodies.writer.file)]
        released = {file.number: file.released for file in directory.having(Role.BODIES) if file.released}
        manifest = manifest_of(directory, replay_from, set(dead))
        written = write_checkpoint(
            directory,
            engine.reserve,
            Checkpoint(
                replay_from, segments.chunks(), released, directory.unheeded, manifest, directory.losses
            ),
        )
        self.replay_from, self.checkpoint, self.manifest = replay_from, written.number, manifest
        self.fresh = []
        for file in dead:
            if file.role is Role.BODIES:
                engine.bodies.seal(file)
            elif file is segments.writer.file:
                segments.writer.close()
        for file in directory.having(Role.CHECKPOINT):
            if file is not written:
                engine.reserve.retire(file)
        for file in directory.having(Role.JOURNAL):
            if file.number < replay_from:
                engine.journal.retire(file, reuse=busy)
        for file in dead:
            directory.discard(file)

    def _write_some(self) -> int:
        """Returns how many outgoing entries it wrote."""
        outgoing, segments = self._engine.index.outgoing, self._engine.segments
        room = CHUNK_SIZE
        pieces: list[tuple[int, Batch]] = []
        counts: list[int] = []
        replaced: list[Chunk] = []
        for log, entries in list(islice(outgoing.items(), LOGS_PER_STEP)):
            start = segment_start(entries.entry(0).log_index)
            size_max = min(CHUNK_SIZE, segments.file_size_limit)
            counts.append(count_within(entries, min(start + SEGMENT_ENTRIES, ALL), size_max))
            piece = Batch()
            entries.copy_to(piece, 0, counts[-1])
            for chunk in self._small_chunks_to_join(log, start, stored_size(piece)):
                with suppress(ReadError):
                    segments.load(chunk)[0].merge_into(piece)
                    replaced.append(chunk)
            pieces.append((log, piece))
            room -= stored_size(piece)
            if room <= 0:
                break
        for chunk, count in zip(segments.write(pieces), counts, strict=True):
            segments.add(chunk)
            self.fresh.append(chunk)
            outgoing[chunk.log].drop(count)
            if not outgoing[chunk.log]:
                del outgoing[chunk.log]
        for chunk in replaced:
            segments.discard(chunk)
        return sum(counts)

    def _small_chunks_to_join(self, log: int, start: int, size: int) -> list[Chunk]:
        """Slow queues would gather a chunk for each trim. Joining only those of like size keeps their
        number, and how often an entry is rewritten, logarithmic."""
        joined = []
        for chunk in reversed(list(self._engine.segments.overlapping(log, start, start + SEGMENT_ENTRIES))):
            if chunk.stored > min(SMALL_CHUNK_SIZE, 2 * size) or size >= CHUNK_SIZE:
                break
            joined.append(chunk)
            size += chunk.stored
        return joined if len(joined) >= SMALL_CHUNKS_JOINED_MIN else []


def size_of(place: dict[int, Batch]) -> int:
    return sum(map(stored_size, place.values()))
