"""Holds what recovery found against the manifest and the tally, and counts what is missing.

Of what is whole it reads only the ends of the newest files. It changes no file.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import Final

from broker.ipc.store_protocol import LANE_BITS, LAST_LANE, log_id
from broker.native.batch import Batch
from broker.native.index_set import joined_ranges
from broker.native.stored_body import BODY_USE, select_beyond, uses_by_file
from broker.native.stored_entry import ranges_of
from broker.store.damage import count_of
from broker.store.directory import Role
from broker.store.engine import Engine
from broker.store.recovery import Recovered
from broker.store.tally import Tally

BLOCK_SIZE: Final = 4096
LAST_BODIES_SIZE_MAX: Final = 64 << 10


class Audit:
    def __init__(
        self, engine: Engine, recovered: Recovered, tally: Tally | None, live_queues: set[int] | None
    ) -> None:
        self._engine, self._directory = engine, engine.directory
        self._recovered, self._live_queues = recovered, live_queues
        if recovered.checkpoint and not recovered.manifest:
            tally = None  # A version that keeps no tally has run since.
        self.is_empty = not self._directory.having(Role.JOURNAL, Role.CHECKPOINT, Role.INDEX, Role.BODIES)
        self._manifest, self._listed_at = recovered.manifest, recovered.checkpoint
        self._journals = dict(recovered.manifest.journals if recovered.manifest else {})
        # Entries may have gone in good order since a tally that is older than the checkpoint.
        self._tally = tally if tally and tally.checkpoint >= recovered.checkpoint else None
        if self._tally:
            self._manifest, self._listed_at = self._tally.manifest, self._tally.checkpoint
        for number, size in tally.manifest.journals.items() if tally else ():
            if number >= recovered.replay_from:
                self._journals[number] = max(size, self._journals.get(number, 0))
        self._directory.retire_number(max([self._listed_at, *self._journals]))
        self.lacks_journal = False

    def check_history(self, *, has_run: bool) -> None:
        """`has_run`: something outside the directory shows that there was a store in it."""
        directory, extents = self._directory, self._recovered.journals
        missing = [self._name(number, Role.JOURNAL) for number in self._journals if number not in extents]
        if not (self._manifest or extents) and (has_run or not self.is_empty):
            missing = ["the journal"]
        self.lacks_journal = bool(missing)
        found = {number: size for number, size in self._journals.items() if number in extents}
        cut = [self._name(n, Role.JOURNAL) for n, size in found.items() if extents[n].end < size]
        holed = [self._name(n, Role.JOURNAL) for n, size in found.items() if extents[n].whole_until < size]
        unlisted = self._missing_with_checkpoint()
        if not (missing or holed or unlisted):
            return
        directory.damaged = max(1, directory.damaged)
        lost = self._count_lost(self._tally, lacks_index=bool(unlisted)) if self._tally else {}
        is_exact = bool(self._tally and (self._tally.is_final or not (missing or cut)))
        is_exact &= not unlisted or self.is_empty
        if missing or lost or not is_exact:
            for name in [directory.disk.directory.name] if self.is_empty else missing + holed + unlisted:
                directory.losses.blame(name)
            for log, count in lost.items():
                directory.losses.add(log, count)
            directory.losses.is_exact &= is_exact

    def _name(self, number: int, role: Role) -> str:
        return self._directory.path(number, role).name

    def _is_shorter(self, number: int, size: int) -> bool:
        file = self._directory.files.get(number)
        return file is None or file.size < size

    def _missing_with_checkpoint(self) -> list[str]:
        """A lost checkpoint costs nothing if all the index files that it listed are known to be there."""
        if not self._manifest:
            return ["the checkpoint"] if self._recovered.is_rebuilt else []
        if self._listed_at == self._recovered.checkpoint:
            return []
        short = [n for n, size in self._manifest.indexes.items() if self._is_shorter(n, size)]
        names = [self._name(number, Role.INDEX) for number in short]
        is_outdated = self._recovered.checkpoint > 0  # Index files that came after it were not read.
        return [self._name(self._listed_at, Role.CHECKPOINT), *names] if names or is_outdated else []

    def _count_lost(self, tally: Tally, *, lacks_index: bool) -> dict[int, int]:
        index, recovered = self._engine.index, self._recovered
        lost = {}
        for log in tally.ends if lacks_index else tally.journaled:
            queue = log >> LANE_BITS
            if queue in recovered.deleted or not (self._live_queues is None or queue in self._live_queues):
                continue
            journaled, present = tally.journaled.get(log, b""), index.live_ranges(log)
            count = _count_outside(journaled, b"".join([present, *recovered.settled.get(log, [])]))
            if lacks_index:
                # Acknowledged entries have come back and fill the count up, but not the log's end.
                held = tally.checkpointed.get(log, 0) + count_of(journaled)
                behind = min(held, tally.ends[log] - index.ends.get(log, 0))
                count = max(count, held - count_of(present), behind)
            if count:
                lost[log] = count
        return lost

    def check_files(self) -> None:
        self._check_index_files()
        self._check_body_files()
        if self._engine.embed_below < BLOCK_SIZE:  # A larger message always makes its file grow.
            self._check_last_bodies()

    def drop_deleted_queues(self, is_deleted: Callable[[int], bool]) -> dict[int, int]:
        """Returns the other queues that are not live and hold messages, with their number. They stay."""
        index, unknown = self._engine.index, {}
        for queue in index.queues() - self._live_queues if self._live_queues is not None else ():
            counts = {log: count_of(index.live_ranges(log)) for log in index.logs_of(queue)}
            if (count := sum(counts.values())) and not is_deleted(queue):
                # One entry in the last lane is the delivered mark, unless it is all that there is.
                has_mark = count > 1 and counts.get(log_id(queue, LAST_LANE)) == 1
                unknown[queue] = count - has_mark
            else:
                self._engine.delete(queue)
        return unknown

    def _check_index_files(self) -> None:
        segments, files = self._engine.segments, self._directory.files
        newest = self._directory.having(Role.INDEX)[-1:]
        for chunk in segments.chunks():
            file = files.get(chunk.file)
            if file is None:
                segments.lose(chunk, spared=b"")
            # A file grows by blocks, so a copy of the one being written can have its size and lack its end.
            elif chunk.offset + chunk.length > file.size - (BLOCK_SIZE if file in newest else 0):
                segments.load(chunk)

    def _check_body_files(self) -> None:
        index, segments = self._engine.index, self._engine.segments
        listed = self._manifest.bodies if self._manifest else {}
        short = {number for number, size in listed.items() if self._is_shorter(number, size)}
        lost: defaultdict[tuple[int, int], list[bytes]] = defaultdict(list)
        for log, entries in index.journaled.items():
            self._find_lost_bodies(log, entries, lost)
        for chunk in [chunk for chunk in segments.chunks() if chunk.bodies]:
            uses = BODY_USE.iter_unpack(chunk.bodies)
            if any(number in short or number not in self._directory.files for number, _ in uses):
                self._find_lost_bodies(chunk.log, segments.load(chunk)[0], lost)
        for (number, log), parts in lost.items():
            self._directory.retire_number(number)
            ranges = joined_ranges(b"".join(parts))
            if not self._was_deleted(number):
                self._directory.note_loss(number, Role.BODIES, log, ranges)
            # Not in the journal: until a checkpoint has the loss, each start must find it again.
            index.settle(log, ranges)

    def _check_last_bodies(self) -> None:
        """As for index files, the size says nothing of the last block."""
        index, segments = self._engine.index, self._engine.segments
        for file in self._directory.having(Role.BODIES)[-1:]:
            users = [chunk for chunk in segments.chunks() if segments.uses(chunk, file.number)]
            loaded = ((chunk.log, segments.load(chunk)[0]) for chunk in users if chunk.count)
            for log, entries in chain(list(index.journaled.items()), loaded):
                last = select_beyond(entries, file.number, max(0, file.size - BLOCK_SIZE))
                if last.size <= LAST_BODIES_SIZE_MAX and (lost := self._engine.bodies.load(log, last)):
                    index.settle(log, lost)

    def _find_lost_bodies(self, log: int, entries: Batch, lost: dict[tuple[int, int], list[bytes]]) -> None:
        for number, _ in BODY_USE.iter_unpack(uses_by_file(entries)):
            file = self._directory.files.get(number)
            if beyond := select_beyond(entries, number, file.size if file else 0):
                lost[number, log].append(ranges_of(beyond))

    def _was_deleted(self, number: int) -> bool:
        """As garbage. Its entries come back if their acknowledgements were lost, or never fitted the disk."""
        manifest = self._manifest
        return manifest is not None and number < self._listed_at and number not in manifest.bodies


def _count_outside(ranges: bytes, others: bytes) -> int:
    """How many indexes of `ranges` are in none of `others`."""
    return count_of(joined_ranges(ranges + others)) - count_of(joined_ranges(others))
