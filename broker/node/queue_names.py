"""A second record of the stored queues, since the message store knows only their ids.

It serves to name those that the definitions have forgotten, and no message's fate depends on it. So it is
written behind the declares and without syncs, and a failure costs only names.
"""

import contextlib
import logging
import sqlite3
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Final, NoReturn

import msgspec
import trio

from broker.definitions.records import Queue

log = logging.getLogger("leveret.store")

PAUSE_S: Final = 0.05  # Lets a burst of declares share a write.


class QueueNames:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._db: sqlite3.Connection | None = None
        self._unwritten: dict[int, Queue | None] = {}
        self._due = trio.Event()
        self._has_complained = False

    def note(self, queue_id: int, queue: Queue | None) -> None:
        self._unwritten[queue_id] = queue
        self._due.set()

    async def begin(self, defined: Iterable[Queue], wanted: Collection[int]) -> dict[int, Queue]:
        """Before `run`. Returns the `wanted` that it knows, and has only the `defined` from then on."""
        written, found = await trio.to_thread.run_sync(self._read, wanted)
        by_id = {queue.id: queue for queue in defined}
        for queue_id in (written ^ by_id.keys()) - self._unwritten.keys():
            self.note(queue_id, by_id.get(queue_id))
        return found

    async def run(self) -> NoReturn:
        try:
            while True:
                await self._due.wait()
                self._due, unwritten, self._unwritten = trio.Event(), self._unwritten, {}
                try:
                    await trio.to_thread.run_sync(self._write, unwritten)
                except sqlite3.Error as error:
                    self._unwritten = unwritten | self._unwritten
                    self._complain(error)
                await trio.sleep(PAUSE_S)
        finally:
            with contextlib.suppress(sqlite3.Error):
                self._write(self._unwritten)
            self._close()

    def _connection(self) -> sqlite3.Connection:
        if not self._db:
            db = sqlite3.connect(self._path, check_same_thread=False)
            db.executescript("""
                PRAGMA synchronous = OFF;
                PRAGMA cache_size = -64;
                CREATE TABLE IF NOT EXISTS queues (id INTEGER PRIMARY KEY, record BLOB NOT NULL);
            """)
            self._db = db
        return self._db

    def _close(self) -> None:
        if self._db:
            self._db.close()
        self._db = None

    def _read(self, wanted: Collection[int]) -> tuple[set[int], dict[int, Queue]]:
        written, found = set[int](), dict[int, Queue]()
        try:
            for queue_id, record in self._connection().execute("SELECT id, record FROM queues"):
                written.add(queue_id)
                if queue_id in wanted:
                    found[queue_id] = msgspec.msgpack.decode(record, type=Queue)
        except (sqlite3.Error, msgspec.MsgspecError) as error:  # A power cut may have torn it.
            self._complain(error)
            self._close()
            with contextlib.suppress(OSError):
                self._path.unlink()
            written.clear()
        return written, found

    def _write(self, queues: dict[int, Queue | None]) -> None:
        with self._connection() as db:
            for queue_id, queue in queues.items():
                if queue:
                    record = msgspec.msgpack.encode(msgspec.structs.replace(queue, owner=None))
                    db.execute("INSERT OR REPLACE INTO queues VALUES (?, ?)", [queue_id, record])
                else:
                    db.execute("DELETE FROM queues WHERE id = ?", [queue_id])

    def _complain(self, error: Exception) -> None:
        if not self._has_complained:
            self._has_complained = True
            log.warning("%s, which only names queues in reports, is incomplete: %s", self._path, error)
