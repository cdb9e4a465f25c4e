"""Where stored definitions live: one interface, and SQLite behind it on a single node."""

import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Final, NamedTuple, Protocol

import msgspec

from broker.definitions.records import Change, Queue, Record

# It stands for the whole data directory: from 2 on, queues' logs hold what a reader of 1 would misread.
FORMAT_VERSION: Final = 2
# Loading in this order puts each record after those that it refers to.
_KIND_RANKS: Final = {"vhost": 0, "user": 0, "binding": 2}
# So that a start can tell a deleted queue's messages from those of a queue that this file never knew.
# The store hears of a deletion at once, so old rows can go.
_DELETED_QUEUES: Final = (
    "CREATE TABLE IF NOT EXISTS deleted_queues (revision INTEGER, id INTEGER, PRIMARY KEY (revision, id)) "
    "WITHOUT ROWID"
)
DELETIONS_KEPT_FOR: Final = 10_000  # Revisions.


class StorageError(Exception):
    """Nothing was changed."""


class Snapshot(NamedTuple):
    revision: int  # 0 until the first commit.
    records: list[Record]


class DefinitionStorage(Protocol):
    def snapshot(self) -> Snapshot: ...

    def compare_and_swap(self, revision: int, changes: Sequence[Change]) -> int:
        """Durably makes all the changes if nothing has changed since `revision`. Returns the new one."""

    def close(self) -> None: ...


class SqliteStorage:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            # Commits run on a helper thread, one at a time.
            self._db = sqlite3.connect(path, check_same_thread=False)
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT_VERSION:
                raise StorageError(
                    f"{path} has format version {version}, and this Leveret reads up to {FORMAT_VERSION}"
                )
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA cache_size = -256")  # KiB. All reads are from the catalog.
            self._db.execute("PRAGMA synchronous = FULL")
            if not version:
                self._create()
            if version < FORMAT_VERSION:
                self._db.executescript(
                    f"BEGIN; {_DELETED_QUEUES}; PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
                )
        except sqlite3.Error as error:
            raise StorageError(f"cannot open {path}: {error}") from error

    def _create(self) -> None:
        self._db.executescript("""
            BEGIN;
            CREATE TABLE records (key BLOB PRIMARY KEY, rank INTEGER NOT NULL, record BLOB NOT NULL);
            CREATE TABLE revision (number INTEGER NOT NULL);
            INSERT INTO revision VALUES (0);
            PRAGMA user_version = 1;
            COMMIT;
        """)

    def snapshot(self) -> Snapshot:
        decoder = msgspec.msgpack.Decoder(Record)
        try:
            revision = self._db.execute("SELECT number FROM revision").fetchone()[0]
            rows = self._db.execute("SELECT record FROM records ORDER BY rank, rowid")
            return Snapshot(revision, [decoder.decode(record) for (record,) in rows])
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise StorageError(f"cannot read {self._path}: {error}") from error

    def deleted_queues(self) -> set[int]:
        try:
            return {queue_id for (queue_id,) in self._db.execute("SELECT id FROM deleted_queues")}
        except sqlite3.Error as error:
            raise StorageError(f"cannot read {self._path}: {error}") from error

    def compare_and_swap(self, revision: int, changes: Sequence[Change]) -> int:
        try:
            with self._db:
                moved = self._db.execute(
                    "UPDATE revision SET number = number + 1 WHERE number = ?", [revision]
                )
                if moved.rowcount != 1:
                    raise StorageError(f"{self._path} was changed by someone else")
                for change in changes:
                    self._write(change)
                self._note_deleted_queues(revision, changes)
        except sqlite3.Error as error:
            raise StorageError(f"cannot write {self._path}: {error}") from error
        return revision + 1

    def _note_deleted_queues(self, revision: int, changes: Sequence[Change]) -> None:
        removed = (change.record for change in changes if change.removed)
        if rows := [(revision, record.id) for record in removed if isinstance(record, Queue)]:
            self._db.execute("DELETE FROM deleted_queues WHERE revision < ?", [revision - DELETIONS_KEPT_FOR])
            self._db.executemany("INSERT OR IGNORE INTO deleted_queues VALUES (?, ?)", rows)

    def _write(self, change: Change) -> None:
        record, key = change.record, msgspec.msgpack.encode(change.record.key)
        if change.removed:
            self._db.execute("DELETE FROM records WHERE key = ?", [key])
            return
        if isinstance(record, Queue):
            record = msgspec.structs.replace(record, owner=None)
        row = [key, _KIND_RANKS.get(str(record.key[0]), 1), msgspec.msgpack.encode(record)]
        self._db.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?)", row)

    def close(self) -> None:
        self._db.close()
