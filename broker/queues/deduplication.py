"""Keeps a second message with the same x-deduplication-header out of a queue while the first is in it."""

import hashlib
from typing import Final

from broker.amqp import tables
from broker.amqp.properties import header
from broker.native.batch import Batch

HEADER: Final = "x-deduplication-header"


def _key(messages: Batch, position: int) -> bytes | None:
    field = header(messages.envelope(position).properties, HEADER)
    if not field or field.value is None:
        return None
    value = b"%d" % field.value if field.type in tables.INTEGER_TYPES else field.encoded
    return hashlib.blake2b(value, digest_size=16).digest()


class Deduplication:
    def __init__(self) -> None:
        self._present: set[bytes] = set()
        self._by_index: dict[int, bytes] = {}

    def drop_repeats(self, messages: Batch) -> None:
        """Leaves the others, in order."""
        offered, seen = messages.take(), set()
        while offered:
            key = _key(offered, 0)
            if key is not None and (key in self._present or key in seen):
                offered.drop(1)
            else:
                seen.add(key)
                offered.move_to(messages, 1)

    def remember(self, entries: Batch) -> None:
        for position in range(len(entries)):
            if (key := _key(entries, position)) is not None:
                self._present.add(key)
                self._by_index[entries.entry(position).log_index] = key

    def forget(self, entries: Batch) -> None:
        for position in range(len(entries)):
            if key := self._by_index.pop(entries.entry(position).log_index, None):
                self._present.discard(key)

    def forget_range(self, first: int, end: int) -> None:
        for index in [index for index in self._by_index if first <= index < end]:
            self._present.discard(self._by_index.pop(index))
