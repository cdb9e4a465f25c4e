"""Empties files that are mostly garbage, by copying what is live in them to the current files.

A copy is synced before the index points to it, and the old file stays until a checkpoint has
recorded the move. So a crash at any step leaves one whole copy that recovery knows of.
"""

from collections.abc import Generator
from contextlib import suppress
from typing import Final

from broker.native.batch import Batch
from broker.native.disk import ReadError
from broker.native.stored_body import BODY_USE, select_by_file, uses_by_offset
from broker.native.stored_entry import ranges_of
from broker.store.chunk import CHUNK_SIZE, Chunk
from broker.store.damage import logger
from broker.store.directory import File, Role
from broker.store.engine import Engine
from broker.store.trimming import Job

CHUNKS_PER_STEP: Final = 128
CHUNKS_SEARCHED_PER_STEP: Final = 4096
GARBAGE_MIN: Final = 4096
CURRENT_FILE_GARBAGE_MIN: Final = 256 << 10


class Merger:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._segments = engine.segments
        self._referenced_before: dict[File, int] = {}
        self._counts_before: dict[Chunk, int] = {}  # Of the stale chunks that were passed over.
        self.has_postponed = False

    def merge(self) -> Job:
        for group in _in_steps(self._choose_stale()):
            for chunk in group:
                with suppress(ReadError):
                    self._segments.refresh(chunk)
            yield 0
        for file in self._choose_files():
            if not file.referenced:
                continue
            try:
                yield from self._merge_index(file) if file.role is Role.INDEX else self._merge_bodies(file)
            except ReadError as error:
                path = self._engine.directory.path(file.number, file.role)
                logger.warning("%s was not merged, because reading failed: %s", path, error.strerror)
            # The copies may have gone to a file that held only garbage, and that they now keep.
            self.has_postponed |= not file.referenced

    def _choose_stale(self) -> list[Chunk]:
        """Acks in random order touch every chunk all the time, and reading one must be worth its cost."""
        chosen, before, self._counts_before = [], self._counts_before, {}
        for chunk, added_up in self._segments.stale.items():
            if (
                chunk.bodies
                or chunk.count in (before.get(chunk), added_up)
                or chunk.count <= added_up * 3 // 4
            ):
                chosen.append(chunk)
            else:
                self._counts_before[chunk] = chunk.count
        return chosen

    def _choose_files(self) -> list[File]:
        files = [file for file in self._engine.directory.having(Role.BODIES, Role.INDEX) if file.referenced]
        # Shared bodies count several times in `referenced`, so such a file may be sparser than it looks.
        sparse = [
            file
            for file in files
            if self._is_sparse(file, file.referenced)
            or (file.role is Role.BODIES and file.released > file.size // 8)
        ]
        # A file that consumers are working through will soon be empty without our help.
        chosen = [file for file in sparse if self._referenced_before.get(file) == file.referenced]
        garbage = sum(max(0, file.size - file.referenced) for file in files)
        if garbage > max(sum(file.size for file in files) // 2, 4 * self._segments.file_size_limit):
            chosen = sparse
        self._referenced_before = {file: file.referenced for file in sparse}
        self.has_postponed = len(chosen) < len(sparse) or bool(self._counts_before)
        return sorted(chosen, key=lambda file: file.role is Role.INDEX)

    def _is_sparse(self, file: File, live: int) -> bool:
        is_current = file in (self._segments.writer.file, self._engine.bodies.writer.file)
        garbage_min = CURRENT_FILE_GARBAGE_MIN if is_current else GARBAGE_MIN
        return file.size - live > max(file.size // 2, garbage_min)

    def _find_users(self, file: File) -> Generator[float, None, list[Chunk]]:
        users = []
        chunks = self._segments.chunks()
        for start in range(0, len(chunks), CHUNKS_SEARCHED_PER_STEP):
            searched = chunks[start : start + CHUNKS_SEARCHED_PER_STEP]
            users += [chunk for chunk in searched if self._segments.uses(chunk, file.number)]
            yield 0
        return users

    def _merge_index(self, file: File) -> Job:
        segments = self._segments
        if file is segments.writer.file:
            segments.writer.close()
        for group in _in_steps((yield from self._find_users(file))):
            loaded = [(chunk.log, segments.load(chunk)[0]) for chunk in group]
            for copy in segments.write([(log, entries) for log, entries in loaded if entries]):
                segments.add(copy)
            for chunk in group:
                segments.discard(chunk)
            yield 0

    def _merge_bodies(self, file: File) -> Job:
        users = yield from self._find_users(file)
        live: dict[int, int] = {}
        file.released = 0
        for group in _in_steps(users):
            for chunk in group:
                live.update(BODY_USE.iter_unpack(uses_by_offset(self._segments.load(chunk)[0], file.number)))
            yield 0
        if not self._is_sparse(file, sum(live.values())):
            return
        self._engine.bodies.seal(file)
        # Trims ran in between, and may have added users.
        for group in _in_steps((yield from self._find_users(file))):
            while group := self._move_bodies(file, group):
                yield 0
            yield 0

    def _move_bodies(self, file: File, chunks: list[Chunk]) -> list[Chunk]:
        """Moves about a chunk's size of bodies, and returns the chunks that are not done yet."""
        engine, segments = self._engine, self._segments
        room = CHUNK_SIZE
        moving: list[tuple[Chunk, Batch]] = []
        waiting = [chunk for chunk in reversed(chunks) if chunk.count]
        while waiting and room > 0:
            chunk = waiting[-1]
            entries = select_by_file(segments.load(chunk)[0], file.number, room)
            room -= entries.size
            if room > 0:
                waiting.pop()
            engine.load_bodies(chunk.log, entries)
            if entries:
                moving.append((chunk, entries))
        saved = engine.bodies.save({place: entries for place, (_, entries) in enumerate(moving)}, 0)
        copies = segments.write([(chunk.log, saved[place]) for place, (chunk, _) in enumerate(moving)])
        for (chunk, entries), copy in zip(moving, copies, strict=True):
            segments.add(copy)
            segments.clear(chunk, ranges_of(entries))
        for chunk in chunks:
            if chunk.count and chunk.is_stale and chunk not in waiting:
                segments.refresh(chunk)
        return waiting[::-1]


def _in_steps(chunks: list[Chunk]) -> Generator[list[Chunk], None, None]:
    """Groups of bounded size, without the chunks that have died by the time of their step."""
    group: list[Chunk] = []
    size = 0
    for chunk in chunks:
        if chunk.count:
            group.append(chunk)
            size += chunk.length
        if size >= CHUNK_SIZE or len(group) >= CHUNKS_PER_STEP:
            yield group
            group, size = [], 0
    if group:
        yield group
