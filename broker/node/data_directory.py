"""A node's data directory: its lock, and what lies where."""

import fcntl
import os
import shutil
import time
from pathlib import Path
from typing import Final

import msgspec
import psutil

from broker.node.errors import StartError

LOCK_WAIT_S: Final = 10.0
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
        self.transient_store = self.path / "msg_store_transient"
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
        except OSError as error:
            raise StartError(f"cannot use the data directory {path}: {error.strerror}") from error

    def _make(self) -> None:
        missing = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for made in missing:
            _sync(made.parent)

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

    def empty_transient_store(self) -> None:
        if self.transient_store.exists():
            shutil.rmtree(self.transient_store)

    def erase(self) -> None:
        """Definitions go first: messages without them are dropped by the next start."""
        for path in (self.definitions, self._marks, *self.path.glob(self.definitions.name + "-*")):
            path.unlink(missing_ok=True)
        for store in filter(Path.exists, (self.persistent_store, self.transient_store)):
            shutil.rmtree(store)
        _sync(self.path)

    def save_delivered_marks(self, marks: dict[int, int]) -> None:
        unfinished = self._marks.with_suffix(".new")
        unfinished.write_bytes(msgspec.msgpack.encode(marks))
        _sync(unfinished)
        unfinished.rename(self._marks)

    def take_delivered_marks(self) -> dict[int, int]:
        """They hold for one start only. Without them every recovered message counts as redelivered."""
        if not self._marks.exists():
            return {}
        data = self._marks.read_bytes()
        self._marks.unlink()
        _sync(self.path)
        try:
            return msgspec.msgpack.decode(data, type=dict[int, int])
        except msgspec.DecodeError:
            return {}


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _is_running(pid: str) -> bool:
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except (ValueError, psutil.Error):
        return False
