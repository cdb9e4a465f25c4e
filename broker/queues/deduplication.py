"""Keeps a second message with the same x-deduplication-header out of a queue while the first is in it.

A repeat is confirmed, so the queue must have it as safely as it asks. A persistent repeat of a transient
original is written to the log as a *backup*, which nothing delivers unless a restart loses the original.
"""

from collections.abc import Iterable
from typing import Final

from broker.bounds import BOUNDS
from broker.native.batch import PERSISTENT, Batch
from broker.native.key_index import KeyIndex
from broker.native.pageable import PageableMemory
from broker.queues.lane import Lane
from broker.queues.storage import LANE_SHIFT, QueueStorage

HEADER: Final = b"x-deduplication-header"
RUN_MAX: Final = 1024


class Deduplication:
    __slots__ = ("_keys", "_storage", "backups")

    def __init__(self, storage: QueueStorage, memory: PageableMemory) -> None:
        self._storage = storage
        self._keys = KeyIndex(HEADER, memory)
        self.backups: dict[int, int] = {}  # Indexes, by the original's.

    @property
    def memory(self) -> int:
        return self._keys.resident_size

    def count_new(self, messages: Batch) -> int:
        """From the front. They must be added or refused before the rest can be judged."""
        return self._keys.count_new(messages, RUN_MAX)

    def absorb(self, repeat: Batch, lanes: Iterable[Lane]) -> bool:
        """False if it cannot be had as safely as it asks."""
        storage, original = self._storage, self._keys.find(repeat)
        assert original
        if original.is_durable or not (original.repeat_is_persistent and storage.keeps_any(PERSISTENT)):
            return True
        if len(self.backups) >= BOUNDS.backups:
            return False
        lane = next(one for one in lanes if one.number == original.log_index >> LANE_SHIFT)
        self.backups[original.log_index] = lane.next_index
        self._keys.mark_durable(repeat)
        storage.keep_hidden(repeat, lane.next_index)
        lane.next_index += 1
        return True

    def remember(self, entries: Batch) -> None:
        """Once those that must outlive a restart have been written."""
        self._keys.add(entries)

    def forget(self, entries: Batch) -> None:
        self._keys.remove(entries)
        if len(self.backups) > len(entries):
            self._drop_backups(entries.entry(position).log_index for position in range(len(entries)))
        elif self.backups:
            self._drop_backups(list(self.backups))

    def forget_range(self, first: int, end: int) -> None:
        self._keys.remove_range(first, end)
        self._drop_backups(list(self.backups))

    def forget_all(self) -> None:
        self._keys.clear()
        self._drop_backups(list(self.backups))

    def close(self) -> None:
        """The backups stay in the log."""
        self.backups = {}
        self._keys.clear()

    def _drop_backups(self, originals: Iterable[int]) -> None:
        gone = [index for index in originals if index in self.backups and index not in self._keys]
        self._storage.settle_hidden([self.backups.pop(index) for index in gone])
