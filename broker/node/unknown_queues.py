"""Stored messages of queues that the definitions lack, and that are not known to have been deleted.

That happens when the definitions are older than the store. The messages stay where they are, out of any
client's reach, until the definitions have their queue again or the operator deletes them.
"""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Final

import msgspec
import trio

from broker.calls.queue_states import IDENTITY_BIT
from broker.calls.store_calls import UNKNOWN_QUEUES_REMEDY, Deletions
from broker.cluster import files
from broker.definitions.catalog import Catalog
from broker.definitions.records import Change, Queue
from broker.node.queue_names import QueueNames
from broker.process.errors import StartError

log = logging.getLogger("leveret.store")

NAMED_MAX: Final = 10  # In the summary.


class UnknownQueue(msgspec.Struct, frozen=True):
    id: int
    messages: int
    queue: Queue | None  # As it was declared, if that is on record.
    was_replicated: bool

    def __str__(self) -> str:
        name = self.queue or f"the queue with id {self.id:x}"
        return f"{name} ({self.messages:,} message{'s' * (self.messages != 1)})"


def stored_ids(queue_ids: Iterable[int]) -> set[int]:
    return {queue_id | bit for queue_id in queue_ids for bit in (0, IDENTITY_BIT)}


def load(path: Path) -> list[UnknownQueue]:
    """As of the last start, the largest first. Raises StartError."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[UnknownQueue])
    except FileNotFoundError:
        return []
    except (OSError, msgspec.MsgspecError) as error:
        raise StartError(
            f"cannot read {path}, which lists queues whose messages are kept: {error}. Without that file a "
            "member of a cluster deletes them"
        ) from error


class UnknownQueues:
    def __init__(self, path: Path, names_path: Path, deleted: set[int] | None, nursery: trio.Nursery) -> None:
        """`deleted` is None if the definitions are known to have had every queue that the store has."""
        self._path, self._names = path, QueueNames(names_path)
        self._saved, self._nursery = load(self._path), nursery
        self.kept = {one.id: one for one in self._saved}
        self._deleted, self._has_begun = deleted, False

    async def note(self, changes: list[Change]) -> None:
        """A watcher of the definitions."""
        for change in changes:
            if not isinstance(queue := change.record, Queue):
                continue
            if queue.stored:
                self._names.note(queue.id, None if change.removed else queue)
            if change.removed and self._deleted is not None:
                self._deleted.add(queue.id)
            if self.kept.pop(queue.id, None):
                await self._save_if_possible()

    def deletions(self, catalog: Catalog) -> Deletions:
        if self._deleted is None:
            return Deletions(stored_ids(self.kept.keys() - catalog.queues_by_id.keys()), is_inverted=True)
        # A defined queue is not live in the store once its replica has moved to another node.
        return Deletions(stored_ids({*self._deleted, *catalog.queues_by_id}))

    async def take(self, catalog: Catalog, counts: dict[int, int]) -> set[int]:
        """Of a store that has just opened. Returns what it need not keep. Raises StartError."""
        if self._has_begun:
            return set()
        defined = [queue for queue in catalog.queues_by_id.values() if queue.stored]
        records = await self._names.begin(defined, counts)
        records |= {one.id: one.queue for one in self.kept.values() if one.queue}
        ids = sorted((one for one in counts if not one & IDENTITY_BIT), key=counts.__getitem__, reverse=True)
        self.kept = {
            one: UnknownQueue(one, counts[one], records.get(one), one | IDENTITY_BIT in counts) for one in ids
        }
        try:
            await self._save()
        except OSError as error:
            raise StartError(f"cannot write {self._path}: {error.strerror}") from error
        self._deleted, self._has_begun = None, True  # The store now takes only queues that are defined.
        self._nursery.start_soon(self._names.run)
        if self.kept:
            log.error("The message store keeps %s. %s", self.summary, UNKNOWN_QUEUES_REMEDY)
        for one in list(self.kept.values())[NAMED_MAX:]:
            log.error("Also unknown: %s", one)
        return counts.keys() - stored_ids(ids)

    async def forget(self, queue_ids: Iterable[int]) -> None:
        for queue_id in queue_ids:
            self.kept.pop(queue_id, None)
        await self._save_if_possible()

    @property
    def summary(self) -> str:
        if not (kept := list(self.kept.values())):
            return ""
        more = [f"{len(kept) - NAMED_MAX:,} more"] * (len(kept) > NAMED_MAX)
        return "messages of queues that are not defined: " + ", ".join([*map(str, kept[:NAMED_MAX]), *more])

    async def _save(self) -> None:
        if (kept := list(self.kept.values())) != self._saved:
            if kept:
                await trio.to_thread.run_sync(files.replace, self._path, msgspec.json.encode(kept))
            else:
                await trio.to_thread.run_sync(files.remove, self._path)
            self._saved = kept

    async def _save_if_possible(self) -> None:
        """A file that lists too much is corrected by the next start."""
        try:
            await self._save()
        except OSError as error:
            log.warning("cannot write %s: %s", self._path, error.strerror)
