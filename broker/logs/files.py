"""A log file that several processes append to, and rotate."""

import contextlib
import fcntl
import logging
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise
from typing import Final

from broker.config.schedule import parse_schedule
from broker.config.settings import Rotation
from broker.logs.background import start_thread
from broker.logs.outputs import Output

LATE_WRITES_S: Final = 1.0  # Another process may have been about to write when the file was rotated.
_MODE: Final = 0o640


class SharedFile(Output):
    """Appends each record with one write. Whichever process finds the file due rotates it, under a lock."""

    def __init__(self, path: str, rotation: Rotation) -> None:
        self._path = path
        self._size_max = rotation.size
        self._schedule = parse_schedule(rotation.date) if rotation.date else None
        self._old_paths = [f"{path}.{number}" for number in range(rotation.count)]
        self._compress = rotation.compress
        self._descriptor = self._open()
        super().__init__()

    def reopen(self) -> None:
        with contextlib.suppress(OSError):  # The old file is better than none.
            stale, self._descriptor = self._descriptor, self._open()
            os.close(stale)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
        super().close()

    def _open(self) -> int:
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, _MODE)

    def _write(self, record: logging.LogRecord, text: str) -> None:
        if self._was_moved():
            self.reopen()
        if self._is_due():
            with contextlib.suppress(OSError):  # A file that cannot be rotated still takes the record.
                self._rotate()
            self.reopen()
        os.write(self._descriptor, f"{text}\n".encode())

    def _was_moved(self) -> bool:
        try:
            return not os.path.samestat(os.stat(self._path), os.fstat(self._descriptor))
        except OSError:
            return True

    def _is_due(self) -> bool:
        if not self._size_max and not self._schedule:
            return False
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            return False
        if self._schedule and status.st_mtime < self._schedule.latest(datetime.now()).timestamp():
            return True
        return 0 < self._size_max <= status.st_size

    @contextlib.contextmanager
    def _names_locked(self) -> Iterator[None]:
        directory = os.open(os.path.dirname(self._path), os.O_RDONLY)
        try:
            fcntl.flock(directory, fcntl.LOCK_EX)
            yield
        finally:
            os.close(directory)

    def _rotate(self) -> None:
        with self._names_locked():
            if self._was_moved():
                return None
            if not self._old_paths:
                return os.unlink(self._path)
            for suffix in ("", ".gz"):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(self._old_paths[-1] + suffix)
                for newer, older in reversed(list(pairwise(self._old_paths))):
                    with contextlib.suppress(FileNotFoundError):
                        os.replace(newer + suffix, older + suffix)
            os.replace(self._path, self._old_paths[0])
            if self._compress:
                descriptor = os.open(self._old_paths[0], os.O_RDONLY)
                start_thread(lambda: self._replace_with_archive(descriptor))

    def _replace_with_archive(self, descriptor: int) -> None:
        """If this fails or is cut short, the file stays as it is."""
        import gzip

        time.sleep(LATE_WRITES_S)
        with (
            contextlib.suppress(OSError),
            open(descriptor, "rb") as old,
            tempfile.TemporaryFile(dir=os.path.dirname(self._path)) as archive,
        ):
            with gzip.GzipFile("", "wb", fileobj=archive) as compressor:
                shutil.copyfileobj(old, compressor)
            archive.seek(0)
            with self._names_locked():  # Later rotations may have moved it on.
                for path in filter(os.path.exists, self._old_paths):
                    if os.path.samestat(os.stat(path), os.fstat(descriptor)):
                        with open(
                            os.open(f"{path}.gz", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, _MODE), "wb"
                        ) as kept:
                            shutil.copyfileobj(archive, kept)
                        os.unlink(path)
