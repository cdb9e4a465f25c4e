"""The one log that takes every change first."""

import struct
from collections.abc import Mapping
from typing import Final

from broker.native.batch import Batch
from broker.native.record_file import Kind
from broker.native.stored_entry import append_entries
from broker.store.directory import Directory, File, Role
from broker.store.reserve import Reserve
from broker.store.writer import Writer

SUBJECT: Final = struct.Struct("<Q")  # The log or queue that a change's payload starts with.
PREPARED_SIZE: Final = 128 << 10


class Journal:
    def __init__(self, directory: Directory, reserve: Reserve) -> None:
        self._directory = directory
        self._reserve = reserve
        self._writer = Writer(directory, reserve, Role.JOURNAL)
        # Kept until they are synced, to be written again if their file fails.
        self._changes: list[tuple[Kind, bytes]] = []
        self._changes_written = 0
        self._spare: File | None = None
        # Since the last roll. Replay takes one step for each run.
        self.entries = self.runs = 0

    @property
    def size(self) -> int:
        return self._writer.appender.size if self._writer.file else 0

    def note(self, kind: Kind, subject: int, payload: bytes = b"") -> None:
        self._changes.append((kind, SUBJECT.pack(subject) + payload))

    def commit(self, appended: Mapping[int, Batch], *, sync: bool) -> None:
        """Changes go before entries: any that came after an entry has been applied to it already."""
        changes = self._changes[self._changes_written :]
        if not (changes or appended or (sync and self._changes)):
            return
        appender = self._writer.appender
        try:
            if self._writer.file is None:
                self.open()
            for kind, payload in changes:
                appender.add(kind, payload)
            for log, entries in appended.items():
                append_entries(appender, log, entries)
                self.entries += len(entries)
            self._writer.save(sync=sync)
        except OSError:
            self._writer.abandon()
            self._changes_written = 0
            raise
        self.runs += len(changes) + len(appended)
        if sync or not self._directory.durable:
            self._changes.clear()
        self._changes_written = len(self._changes)

    def roll(self) -> int:
        """Returns a number above those of the files that hold entries, and below those that will."""
        self.commit({}, sync=True)
        file = self._writer.file
        if file and self._reserve.in_use and not self.entries:
            return file.number
        self._writer.close()
        self.entries = self.runs = 0
        return self._directory.next_number

    def open(self) -> None:
        """Starts the next file, if need be, so that no commit has to."""
        if self._writer.file is not None:
            return
        reused, self._spare = self._spare or self._reserve.take(), None
        try:
            file = self._writer.open(reused)
            if self._directory.durable:
                self._writer.appender.prepare_ahead(file.size, PREPARED_SIZE)
            self._writer.appender.write()
            self._writer.sync_name()
        except OSError:
            self._writer.abandon()
            raise

    def retire(self, file: File, *, reuse: bool) -> None:
        """Overwriting a file syncs faster than extending one, so a busy journal alternates between two."""
        if reuse and self._spare in (None, file):
            self._spare = file
            return
        if file is self._spare:
            self._spare = None
        self._reserve.retire(file)

    def drop_spare(self) -> None:
        if self._spare:
            self.retire(self._spare, reuse=False)

    def close(self) -> None:
        self._writer.close()
