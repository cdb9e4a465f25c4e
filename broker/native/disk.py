"""The store's only way to a disk: one flat directory. The crash simulation puts its own in its place."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

from broker.native._c import ffi, lib

FILE_MODE: Final = 0o600
PROBE_NAME: Final = "probe"
PROBE_SIZE: Final = 4096


class ReadError(OSError):
    """It says nothing about whether the disk can be written."""


def check_read(number: int) -> None:
    if number:
        raise ReadError(number, os.strerror(number))


def check(number: int) -> None:
    if number:
        raise OSError(number, os.strerror(number))


def is_media_error(error: OSError) -> bool:
    found: bool = lib.disk_is_media_error(error.errno or 0)
    return found


class Disk:
    """Every method raises OSError. Reads, writes and file syncs are made from C, through `calls`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.calls = ffi.new("disk_calls *", lib.disk_system_calls()[0])

    @contextmanager
    def skipping_unreadable(self) -> Iterator[None]:
        """Bad sectors read as zeros meanwhile. A disk that is gone altogether may come back with
        everything, so it must first take a write."""
        try:
            self._write_probe()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        self.calls.skips_unreadable = True
        try:
            yield
        finally:
            self.calls.skips_unreadable = False

    def _write_probe(self) -> None:
        fd = self.open_to_write(PROBE_NAME, direct=False)
        try:
            check(-self.calls.write(fd, ffi.new("char[]", PROBE_SIZE), PROBE_SIZE, 0))
            self.sync(fd)
        finally:
            self.close(fd)
            self.unlink(PROBE_NAME)

    def make_directory(self) -> None:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def sizes(self) -> dict[str, int]:
        if not self.directory.exists():
            return {}
        with os.scandir(self.directory) as found:
            return {file.name: file.stat().st_size for file in found}

    def open_to_read(self, name: str) -> int:
        return os.open(self.directory / name, os.O_RDONLY)

    def open_to_write(self, name: str, *, direct: bool) -> int:
        """Creates the file, or opens it as it is to be overwritten."""
        fd = os.open(self.directory / name, os.O_WRONLY | os.O_CREAT, FILE_MODE)
        if direct:
            lib.disk_prefer_direct(fd)
        return fd

    def close(self, fd: int) -> None:
        os.close(fd)

    def allocate(self, fd: int, size: int) -> None:
        check(lib.disk_allocate(fd, size))

    def rename(self, name: str, new_name: str) -> None:
        os.rename(self.directory / name, self.directory / new_name)

    def unlink(self, name: str) -> None:
        (self.directory / name).unlink(missing_ok=True)

    def sync(self, fd: int) -> None:
        check(-self.calls.sync(fd))

    def sync_directory(self, *, parent: bool = False) -> None:
        fd = os.open(self.directory.parent if parent else self.directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
