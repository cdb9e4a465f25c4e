"""Appends to one file of a role at a time."""

from contextlib import suppress

from broker.native.record_file import FILE_HEAD_SIZE, Appender
from broker.store.directory import Directory, File, Role
from broker.store.reserve import Reserve


class Writer:
    def __init__(self, directory: Directory, reserve: Reserve, role: Role) -> None:
        self._directory = directory
        self._reserve = reserve
        self._role = role
        self._fd = -1
        self._written = self._synced = self._kept = FILE_HEAD_SIZE
        self._is_listed = False
        self.appender = Appender()
        self.file: File | None = None

    def open(self, reused: File | None = None, *, cached: bool = False) -> File:
        self.close()
        self.file, self._fd = self._directory.create(self._role, reused, cached=cached)
        self.appender.start(self._directory.disk, self._fd, self.file.name)
        self._written = self._synced = self._kept = FILE_HEAD_SIZE
        self._is_listed = False
        return self.file

    def save(self, *, sync: bool = True) -> None:
        """Writes what was added. After an OSError the caller must abandon the file."""
        if self.file is None:
            return
        size = self.appender.size
        if size > self._written:
            self.appender.write()
            self._directory.bytes_written += size - self._written
            self._written = size
            self.file.size = max(self.file.size, size)
        if sync and size > self._synced:
            self._directory.sync(self.appender.sync)
            self._synced = self.file.synced_size = size
            self.sync_name()
        self._kept = size

    def sync_name(self) -> None:
        if not self._is_listed:
            self._directory.sync(self._directory.disk.sync_directory)
            self._directory.synced_below = self._directory.next_number
            self._is_listed = True

    def close(self) -> None:
        if self.file is not None:
            self.file = None
            # Some file systems repeat a write error here. It was dealt with when the sync reported it.
            with suppress(OSError):
                self._directory.disk.close(self._fd)

    def abandon(self) -> None:
        """Linux may mark pages clean after a failed sync. A retry could then succeed without writing
        them, so a file is never written again after an error."""
        file = self.file
        self.close()
        if file is not None and self._kept == FILE_HEAD_SIZE and not file.is_in_manifest:
            with suppress(OSError):
                self._reserve.retire(file)
