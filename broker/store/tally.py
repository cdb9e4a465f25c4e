"""The tally says what the store held a moment ago. It lies beside the store's directory, to outlast it.

It claims only what is synced, so one that is out of date, torn or missing raises no alarm. That is why
no commit has to wait for it.
"""

import math
from contextlib import suppress
from typing import Final

import msgspec

from broker.native.batch import ALL
from broker.native.disk import Disk
from broker.native.record_file import FILE_HEAD_SIZE, Appender, Kind, Reader
from broker.native.stored_entry import ranges_of, read_runs
from broker.store.engine import Engine
from broker.store.manifest import Manifest, list_journals
from broker.store.trimming import Trimmer

SUFFIX: Final = ".tally"
# A tally takes time for each log, which commits wait for. These keep that short, and under 1% in all.
INTERVAL_SECONDS: Final = 0.25
LOGS_PER_INTERVAL: Final = 1000
JOURNALED_LOGS_MAX: Final = 4096


class Tally(msgspec.Struct, array_like=True):
    checkpoint: int = 0  # Its file's number, or 0 before the first.
    manifest: Manifest = msgspec.field(default_factory=Manifest)
    is_final: bool = False  # The store was closed with it.
    # These are by log.
    ends: dict[int, int] = {}
    checkpointed: dict[int, int] = {}  # How many live entries the checkpoint has.
    journaled: dict[int, bytes] = {}  # The ranges of those that only the journal has.


class TallyFile:
    def __init__(self, disk: Disk, store_name: str) -> None:
        self._disk = disk
        self._name = store_name + SUFFIX
        self._appender = Appender()
        self.existed = False

    def read(self) -> Tally | None:
        try:
            fd = self._disk.open_to_read(self._name)
        except FileNotFoundError:
            return None
        self.existed = True
        try:
            run = next(read_runs(Reader(self._disk, fd, self._name, FILE_HEAD_SIZE, ALL), 1, 1), None)
        finally:
            self._disk.close(fd)
        return (
            msgspec.msgpack.decode(run.payload, type=Tally) if run and run.kind is Kind.CHECKPOINT else None
        )

    def write(self, tally: Tally, *, sync: bool) -> None:
        """In place, which a full disk allows too."""
        fd = self._disk.open_to_write(self._name, direct=False)
        try:
            self._appender.start(self._disk, fd, self._name)
            self._appender.add(Kind.CHECKPOINT, msgspec.msgpack.encode(tally))
            self._appender.write()
            if sync:
                self._appender.sync()
        finally:
            self._disk.close(fd)


class TallyKeeper:
    def __init__(self, file: TallyFile, engine: Engine, trimmer: Trimmer, *, is_new_store: bool) -> None:
        self._file, self._engine, self._trimmer = file, engine, trimmer
        self._is_new_store = is_new_store
        self._is_synced = False
        # As they were at the last tally.
        self._bytes_written = -1
        self._checkpoint = 0
        self._due_at = -math.inf

    @property
    def _may_write(self) -> bool:
        """The old tally is the only evidence of a loss until a checkpoint has recorded that."""
        return self._engine.directory.durable and (self._is_new_store or self._trimmer.checkpoint > 0)

    def step(self, now: float) -> float | None:
        if self._engine.directory.bytes_written == self._bytes_written or not self._may_write:
            return None
        if now < self._due_at and self._checkpoint == self._trimmer.checkpoint:
            return self._due_at - now
        self._due_at = now + INTERVAL_SECONDS * (1 + len(self._engine.index.ends) / LOGS_PER_INTERVAL)
        with suppress(OSError):
            self.write()
        return None

    def write(self, *, is_final: bool = False) -> None:
        directory = self._engine.directory
        if not (self._may_write and directory.synced_below):  # A tally proves that there was a journal.
            return
        self._bytes_written, self._checkpoint = directory.bytes_written, self._trimmer.checkpoint
        # The first replaces a final one, which must not come back after a power cut.
        sync = is_final or not self._is_synced
        self._file.write(self._count(is_final), sync=sync)
        if sync:
            directory.sync_own_name()  # That syncs the directory which the tally is in.
            self._is_synced = True

    def _count(self, is_final: bool) -> Tally:
        index, trimmer = self._engine.index, self._trimmer
        checkpointed = index.segments.counts
        journaled: dict[int, bytes] = {}
        if is_final or len(index.journaled) + len(index.outgoing) + len(trimmer.fresh) <= JOURNALED_LOGS_MAX:
            checkpointed = dict(checkpointed)
            for chunk in trimmer.fresh:
                if chunk.count:
                    checkpointed[chunk.log] -= chunk.count
                    journaled[chunk.log] = journaled.get(chunk.log, b"") + chunk.live_ranges()
            for log, entries in (*index.outgoing.items(), *index.journaled.items()):
                journaled[log] = journaled.get(log, b"") + ranges_of(entries)
        journals = list_journals(self._engine.directory, trimmer.replay_from)
        manifest = msgspec.structs.replace(trimmer.manifest, journals=journals)
        return Tally(trimmer.checkpoint, manifest, is_final, index.ends, checkpointed, journaled)
