"""A node's data directory: its lock, and what lies where."""

import fcntl
import os
import shutil
import time
import zlib
from pathlib import Path
from typing import Final

import msgspec
import psutil

from broker.cluster import files, membership_file
from broker.process.errors import StartError
from broker.store import tally

LOCK_WAIT_S: Final = 10.0
_MARKS_VERSION: Final = 1
_MARKS_HEAD_SIZE: Final = 8
_RABBITMQ_FILES: Final = (
    *("schema.DAT", "msg_stores", "nodes_running_at_shutdown", "cluster_nodes.config"),
    *("coordination", "quorum", "node-type.txt", "LATEST.LOG", "recovery.dets"),
)


class DataDirectory:
    def __init__(self, path: str) -> None:
        """Makes it and locks it. Raises StartError."""
        self.path = Path(path)
        self.definitions = self.path / "definitions.sqlite"
        self.persistent_store = self.path / "msg_store_persistent"
        self._tally = self.persistent_store.with_suffix(tally.SUFFIX)
        self.transient_store = self.path / "msg_store_transient"
        self.queue_names = self.path / "queue-names.sqlite"
        self.unknown_queues = self.path / "unknown-queues.json"
        self._marks = self.path / "delivered.marks"
        try:
            if found := [name for name in _RABBITMQ_FILES if (self.path / name).exists()]:
                raise StartError(
                    f"{path} holds RabbitMQ's data ({found[0]}), which Leveret leaves alone; "
                    "set RABBITMQ_MNESIA_BASE to another directory"
                )
            self._make()
            self.lock_fd = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            self._lock()
            self._require_definitions()
        except OSError as error:
            raise StartError(f"cannot use the data directory {path}: {error.strerror}") from error

    def _make(self) -> None:
        missing = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for made in missing:
            files.sync(made.parent)

    def _lock(self) -> None:
        deadline = time.monotonic() + LOCK_WAIT_S
        while True:
            try:
                fcntl.flock(self.lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                # The children of a supervisor that was killed take a moment to die.
                holder = os.pread(self.lock_fd, 20, 0).decode(errors="replace").strip()
                if _is_running(holder) or time.monotonic() > deadline:
                    raise StartError(
                        f"the data directory {self.path} is in use by another node (process {holder})"
                    ) from None
                time.sleep(0.01)
        os.pwrite(self.lock_fd, b"%-19d\n" % os.getpid(), 0)

    def _require_definitions(self) -> None:
        """A start without them would find a queue for no message."""
        has_definitions = self.definitions.exists() and self.definitions.stat().st_size
        is_member = (self.path / membership_file.FILE_NAME).exists()  # Its definitions are in etcd.
        if has_definitions or is_member:
            return
        if stored := [str(path) for path in (self.persistent_store, self._tally) if path.exists()]:
            raise StartError(
                f"{self.definitions} is missing or empty, and names the queues of the stored messages; "
                f"restore it, or remove {' and '.join(stored)} to start with none"
            )
        self._marks.unlink(missing_ok=True)

    @property
    def has_had_store(self) -> bool:
        return self.persistent_store.exists() or self._tally.exists() or bool(self.read_delivered_marks())

    def empty_transient_store(self) -> None:
        if self.transient_store.exists():
            shutil.rmtree(self.transient_store)

    def erase(self) -> None:
        """What shows that there were messages goes first, and then they do, in one step. So an
        interrupted erase leaves a node that starts."""
        files.remove(self._tally)
        files.remove(self._marks)
        self.empty_transient_store()
        if self.persistent_store.exists():
            self.persistent_store.rename(self.transient_store)
            files.sync(self.path)
        for path in (
            *self.path.glob(self.definitions.name + "-*"),
            self.definitions,
            self.queue_names,
            self.unknown_queues,
        ):
            path.unlink(missing_ok=True)
        self.empty_transient_store()
        files.sync(self.path)

    def save_delivered_marks(self, marks: dict[int, int]) -> None:
        data = msgspec.msgpack.encode(marks)
        files.replace(self._marks, _marks_head(data) + data)

    def read_delivered_marks(self) -> dict[int, int]:
        """Without them every recovered message counts as redelivered, which is always safe."""
        try:
            content = self._marks.read_bytes()
        except OSError:
            return {}
        head, data = content[:_MARKS_HEAD_SIZE], content[_MARKS_HEAD_SIZE:]
        return msgspec.msgpack.decode(data, type=dict[int, int]) if head == _marks_head(data) else {}

    def forget_delivered_marks(self) -> None:
        """They hold only until the next delivery. Raises StartError."""
        try:
            if self._marks.exists():
                self._marks.unlink()
                files.sync(self.path)
        except OSError as error:
            raise StartError(f"cannot remove {self._marks}: {error.strerror}") from error


def _marks_head(data: bytes) -> bytes:
    return _MARKS_VERSION.to_bytes(4) + zlib.crc32(data).to_bytes(4)


def _is_running(pid: str) -> bool:
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except (ValueError, psutil.Error):
        return False
