"""One transaction on the catalog."""

import msgspec

from broker.amqp.errors import PreconditionFailed
from broker.config.settings import Settings
from broker.definitions.catalog import Catalog
from broker.definitions.records import Change, Queue, Record


class Placement:
    """Spreads queues evenly over the workers."""

    def __init__(self, workers: int) -> None:
        self._loads = [0] * workers

    def place(self, queue: Queue) -> Queue:
        if queue.owner is not None:
            return queue
        return msgspec.structs.replace(queue, owner=self._loads.index(min(self._loads)))

    def count(self, queue: Queue, change: int) -> None:
        assert queue.owner is not None
        self._loads[queue.owner] += change


class Edit:
    """Changes that stand or fall together. Each is visible in `catalog` as soon as it is made."""

    def __init__(self, catalog: Catalog, placement: Placement, settings: Settings | None = None) -> None:
        self.catalog = catalog
        self.settings = settings or Settings()  # Of the node that makes the change.
        self.changes: list[Change] = []
        self._undo: list[Change] = []
        self._placement = placement

    def put(self, record: Record) -> None:
        if isinstance(record, Queue):
            record = self._placement.place(record)
        self._make(Change(record))

    def remove(self, record: Record) -> None:
        """Only this record. The rules in `topology` and `accounts` remove what depends on one."""
        self._make(Change(record, removed=True))

    def roll_back(self) -> None:
        while self._undo:
            self._apply(self._undo.pop())
        self.changes.clear()

    def _make(self, change: Change) -> None:
        self._undo.append(self._apply(change))
        self.changes.append(change)

    def _apply(self, change: Change) -> Change:
        if isinstance(change.record, Queue):
            self._placement.count(change.record, -1 if change.removed else 1)
        return self.catalog.apply(change)


def require_encodable(changes: list[Change]) -> None:
    """What cannot reach the disk and the workers must not be in the catalog either."""
    try:
        msgspec.msgpack.decode(msgspec.msgpack.encode(changes), type=list[Change])
    except (msgspec.MsgspecError, UnicodeError, OverflowError, TypeError, RecursionError) as error:
        raise PreconditionFailed(f"a name or value cannot be stored: {error}") from error
