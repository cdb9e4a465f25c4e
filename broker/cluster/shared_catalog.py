"""A member's catalog, which changes reach by two roads that keep no order between them.

Most come from etcd. Server-named exclusive queues and their bindings come straight from the node
that owns them. So a change may name something that has gone, or remove something that others need.
"""

from collections.abc import Iterable, Iterator

from broker.calls.queue_states import QueueState
from broker.cluster.placement import lone_state
from broker.definitions.catalog import Catalog
from broker.definitions.records import (
    Binding,
    Change,
    Exchange,
    GlobalParameter,
    Queue,
    Record,
    User,
    Vhost,
)
from broker.definitions.topology import GENERATED_PREFIX


def is_short_lived(queue: Queue) -> bool:
    return bool(queue.exclusive_to) and queue.name.startswith(GENERATED_PREFIX)


def bound_queue(catalog: Catalog, binding: Binding) -> Queue | None:
    vhost = catalog.vhosts.get(binding.vhost)
    return vhost.queues.get(binding.destination) if vhost and binding.destination_type == "queue" else None


def bindings_to(catalog: Catalog, queue: Queue) -> list[Binding]:
    if queue.kind.is_hidden:
        return []
    return list(catalog.vhosts[queue.vhost].bindings_to.get(("queue", queue.name), ()))


class Made:
    """What really changed."""

    def __init__(self) -> None:
        self.states: list[QueueState] = []
        self.changes: list[Change] = []
        self.own: list[Change] = []  # Those that this node must tell the others of.


class SharedCatalog:
    def __init__(self, catalog: Catalog, node_id: str) -> None:
        self._catalog, self._node_id = catalog, node_id
        self.unstored: dict[int, QueueState] = {}  # Of the queues that etcd lacks. The leader owns each.

    def owner_of(self, record: Record) -> str | None:
        queue = bound_queue(self._catalog, record) if isinstance(record, Binding) else record
        state = self.unstored.get(queue.id) if isinstance(queue, Queue) else None
        return state.leader if state else None

    def records_of(self, node: str) -> list[Queue | Binding]:
        ids = (state.queue_id for state in self.unstored.values() if state.leader == node)
        queues = [self._catalog.queues_by_id[queue_id] for queue_id in ids]
        return [*queues, *(binding for queue in queues for binding in bindings_to(self._catalog, queue))]

    def take_stored(self, changes: Iterable[Change], made: Made) -> None:
        for change in changes:
            record = change.record
            if isinstance(record, Queue) and not change.removed and record.id in self.unstored:
                del self.unstored[record.id]
                # Its owner has moved it to etcd, and the bindings that it still has follow.
                for binding in bindings_to(self._catalog, record):
                    self._make(Change(binding, removed=True), made)
            self._make(change, made)

    def take_unstored(self, node: str, changes: Iterable[Change], made: Made) -> None:
        for change in changes:
            record = change.record
            if isinstance(record, Queue) and not change.removed:
                if record.id in self._catalog.queues_by_id or not self._has_parents(record):
                    continue
                self.unstored[record.id] = lone_state(record, node)
                made.states.append(self.unstored[record.id])
            if self.owner_of(record) == node:
                self._make(change, made)

    def replace_unstored(self, node: str, records: list[Record], made: Made) -> None:
        kept = set(records)
        gone = [Change(one, removed=True) for one in reversed(self.records_of(node)) if one not in kept]
        self.take_unstored(node, [*gone, *map(Change, records)], made)

    def _make(self, change: Change, made: Made) -> None:
        record = change.record
        if not self._has_parents(record, change.removed):
            return
        if isinstance(record, Queue) and change.removed and record.id not in self._catalog.queues_by_id:
            return
        for other in list(self._dependants(record) if change.removed else self._namesakes(record)):
            self._make(Change(other, removed=True), made)
        is_own = self.owner_of(record) == self._node_id
        if self._catalog.apply(change) == change:
            return
        made.changes.append(change)
        if is_own:
            made.own.append(change)
        if isinstance(record, Queue) and change.removed:
            self.unstored.pop(record.id, None)

    def _has_parents(self, record: Record, removed: bool = False) -> bool:
        if isinstance(record, Vhost | User | GlobalParameter):
            return True
        if not (vhost := self._catalog.vhosts.get(record.vhost)):
            return False
        if removed or not isinstance(record, Binding):
            return True
        destinations = vhost.queues if record.destination_type == "queue" else vhost.exchanges
        return record.source in vhost.exchanges and record.destination in destinations

    def _dependants(self, record: Record) -> Iterator[Record]:
        if isinstance(record, Queue):
            yield from bindings_to(self._catalog, record)
        elif isinstance(record, Exchange):
            yield from self._catalog.vhosts[record.vhost].bindings_from.get(record.name, ())
        elif isinstance(record, Vhost) and (vhost := self._catalog.vhosts.get(record.name)):
            yield from reversed(list(vhost.records()))

    def _namesakes(self, record: Record) -> Iterator[Record]:
        """One that was deleted and declared again while this node was not looking."""
        if isinstance(record, Queue):
            earlier = self._catalog.vhosts[record.vhost].namespace(record.kind).get(record.name)
            if earlier and earlier.id != record.id:
                yield earlier
        elif isinstance(record, Vhost):
            existing = self._catalog.vhosts.get(record.name)
            if existing and existing.record.id != record.id:
                yield existing.record
