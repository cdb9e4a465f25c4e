"""The store's files: their names, their summaries, and a bounded set of open descriptors."""

import enum
import re
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Final

from broker.native.disk import Disk, is_media_error
from broker.native.record_file import FILE_HEAD_SIZE, Kind, Reader
from broker.native.stored_entry import Run, read_runs
from broker.store.chunk import CHUNK_SIZE, SEGMENT_ENTRIES
from broker.store.damage import count_of, report_lost, report_skipped
from broker.store.losses import Losses

READ_DESCRIPTORS_MAX: Final = 32


class Role(enum.StrEnum):
    JOURNAL = "journal"
    CHECKPOINT = "checkpoint"
    INDEX = "idx"
    BODIES = "rdq"
    RESERVE = "reserve"


FILE_NAME: Final = re.compile(rf"([0-9]{{1,18}})(?:-[0-9a-f]{{8}})?\.({'|'.join(Role)})")


@dataclass(slots=True, eq=False)
class File:
    number: int
    role: Role
    name: str
    size: int = 0
    # Bytes that index chunks refer to. A shared body counts once for each queue that holds it.
    referenced: int = 0
    # How far `referenced` has fallen since the file's live bytes were last added up exactly.
    released: int = 0
    synced_size: int = 0  # By this process.
    is_in_manifest: bool = False

    def release(self, size: int) -> None:
        self.referenced -= size
        self.released += size


class Directory:
    """All files draw their numbers from one counter, so a number also tells a file's age."""

    def __init__(self, disk: Disk, *, durable: bool) -> None:
        self.disk = disk
        self.durable = durable
        self.files: dict[int, File] = {}
        self.trash: deque[str] = deque()
        self.next_number = 1
        self.synced_below = 0  # The names of files with lower numbers would outlast a power cut.
        self.syncs = 0
        self.sync_seconds = 0.0
        self.bytes_written = 0
        self.damaged = 0  # How often something was found that may once have been whole.
        # What recovery found of that. It outlasts restarts until replicas know, though its files go.
        self.unheeded = 0
        self.damaged_logs: set[int] = set()  # Those that lost entries, until the workers have been told.
        self.losses = Losses()
        self._descriptors: dict[File, int] = {}  # The least recently used comes first.

    def scan(self) -> None:
        matches = [(FILE_NAME.fullmatch(name), size) for name, size in self.disk.sizes().items()]
        found = [File(int(match[1]), Role(match[2]), match[0], size) for match, size in matches if match]
        self.files = {file.number: file for file in sorted(found, key=lambda file: file.number)}
        self.next_number = max(self.files, default=0) + 1

    def retire_number(self, number: int) -> None:
        """Of a missing file. No new one must pass for it, or clash with it if it is put back."""
        self.next_number = max(self.next_number, number + 1)

    def having(self, *roles: Role) -> list[File]:
        """Oldest first."""
        return [file for file in self.files.values() if file.role in roles]

    def path(self, number: int, role: Role) -> Path:
        file = self.files.get(number)
        return self.disk.directory / (file.name if file else f"{number:08}.{role}")

    def create(self, role: Role, reused: File | None = None, *, cached: bool = False) -> tuple[File, int]:
        """A new file and a descriptor to write it. It takes over the blocks of `reused`."""
        file = self.rename(reused, role) if reused else self._add(role)
        try:
            # Without syncs to wait for, the page cache is the faster way.
            return file, self.disk.open_to_write(file.name, direct=self.durable and not cached)
        except OSError:
            if not reused:
                del self.files[file.number]
            raise

    def rename(self, old: File, role: Role) -> File:
        file = self._add(role)
        try:
            self.disk.rename(old.name, file.name)
        except OSError:
            del self.files[file.number]
            raise
        file.size = old.size
        self._forget(old)
        return file

    def delete(self, file: File) -> None:
        self.disk.unlink(file.name)
        self._forget(file)

    def discard(self, file: File) -> None:
        """Leaves the unlinking for later: it takes milliseconds, and a purge may free thousands of files."""
        self.trash.append(file.name)
        self._forget(file)

    def unlink_one(self) -> None:
        self.disk.unlink(self.trash[0])
        self.trash.popleft()

    def descriptor(self, number: int) -> int | None:
        """Valid until the next call. None if there is no such file."""
        file = self.files.get(number)
        if file is None:
            return None
        fd = self._descriptors.pop(file, None)
        if fd is None:
            if len(self._descriptors) >= READ_DESCRIPTORS_MAX:
                self.disk.close(self._descriptors.pop(next(iter(self._descriptors))))
            try:
                fd = self.disk.open_to_read(file.name)
            except FileNotFoundError:
                return None
            except OSError as error:
                if self.disk.calls.skips_unreadable and is_media_error(error):
                    return None
                raise
        self._descriptors[file] = fd
        return fd

    def reader(self, number: int, offset: int = FILE_HEAD_SIZE, end: int | None = None) -> Reader:
        """A file that is gone reads as an empty one."""
        fd = self.descriptor(number)
        if fd is None:
            return Reader(self.disk, -1, "", 0, 0)
        file = self.files[number]
        return Reader(self.disk, fd, file.name, offset, file.size if end is None else end)

    def runs(self, file: File) -> Iterator[Run]:
        """All that is whole in the file. The rest is logged."""
        reader = self.reader(file.number)
        for run in read_runs(reader, SEGMENT_ENTRIES, CHUNK_SIZE):
            if run.kind is Kind.DAMAGE:
                # A torn tail counts, since a damaged last record looks the same. Checkpoints hold no entry.
                self.damaged += file.role is not Role.CHECKPOINT
                report_skipped(self.path(file.number, file.role), reader, run)
            else:
                yield run

    def note_loss(self, number: int, role: Role, log: int, ranges: bytes) -> None:
        path = self.path(number, role)
        report_lost(path, log, ranges)
        self.losses.blame(path.name)
        self.losses.add(log, count_of(ranges))
        self.damaged += 1
        self.damaged_logs.add(log)

    def sync(self, call: Callable[[], None]) -> None:
        """Every sync passes here, to be timed, or to be left out by the transient store."""
        if self.durable:
            started = time.perf_counter()
            call()
            self.syncs += 1
            self.sync_seconds += time.perf_counter() - started

    def sync_own_name(self) -> None:
        self.sync(partial(self.disk.sync_directory, parent=True))

    def close(self) -> None:
        while self._descriptors:
            self.disk.close(self._descriptors.popitem()[1])

    def _add(self, role: Role) -> File:
        number = self.next_number
        self.next_number += 1
        # The name salts the checksums. A publisher who could guess it could plant records in a body.
        salt = f"-{secrets.token_hex(4)}" if role in (Role.JOURNAL, Role.INDEX) else ""
        file = self.files[number] = File(number, role, f"{number:08}{salt}.{role}")
        return file

    def _forget(self, file: File) -> None:
        del self.files[file.number]
        if file in self._descriptors:
            self.disk.close(self._descriptors.pop(file))
