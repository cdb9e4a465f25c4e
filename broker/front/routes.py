"""Joins routing to links: where messages go, remembered until a change of definitions affects it."""

from collections.abc import Container, Sequence
from typing import Final, NamedTuple, Protocol
from weakref import WeakValueDictionary

from broker.amqp import tables
from broker.amqp.errors import PreconditionFailed
from broker.amqp.properties import Properties
from broker.definitions.accounts import TRACE_EXCHANGE
from broker.definitions.catalog import Catalog, VhostCatalog
from broker.definitions.records import (
    Binding,
    Change,
    Exchange,
    Permission,
    Policy,
    Queue,
    TopicPermission,
    User,
    Vhost,
)
from broker.native.batch import MORE_KEYS, REKEYED, Batch, Envelope
from broker.native.route_counts import OUTCOMES, RouteCounts, exchange_id
from broker.native.routes import Reading, RouteCache, Scope, Tally
from broker.queues.links import Counts, QueueLink, Receipt, Release
from broker.queues.remote import RemoteLink
from broker.reports import DroppedReport
from broker.routing.replies import REPLY_ID_BIT
from broker.routing.router import Router, Way
from broker.scheduling import Future

# Nothing tells when a direct reply-to address is gone, so they are forgotten when there are this many.
REPLY_TARGETS_MAX: Final = 10_000


class Locator(Protocol):
    """Where queues are, when that may be another node."""

    reply_owner: int  # What this worker is called in direct reply-to addresses.

    def link_to(self, queue: Queue) -> QueueLink: ...

    def worker_of(self, queue: Queue) -> int | None: ...

    def pending_publishes(self) -> int: ...


class Target:
    """A queue as its publishers see it. The outbox is empty between runs."""

    __slots__ = ("link", "number", "outbox", "queue_id", "worker")

    def __init__(self, queue_id: int, link: QueueLink | None, worker: int | None, number: int) -> None:
        self.queue_id = queue_id
        self.link = link  # None: the target of what is unroutable.
        self.worker = worker  # None unless it is in this node.
        self.outbox = Batch()
        self.number = number


class Route(NamedTuple):
    queues: list[Queue]
    may_remember: bool


def is_traced(vhost: VhostCatalog) -> bool:
    """Tracing costs nothing until something is bound to get the copies."""
    return vhost.record.tracing and TRACE_EXCHANGE in vhost.bindings_from


def routing_keys(envelope: Envelope) -> list[bytes]:
    keys = [envelope.key]
    if envelope.flags & MORE_KEYS and not envelope.flags & REKEYED:
        headers = Properties(envelope.properties).headers()
        for name in filter(headers.__contains__, ("CC", "BCC")):
            if headers[name].type != "A":
                raise PreconditionFailed(f"invalid message: the {name} header must be an array of strings")
            keys += [tables.to_bytes(item.value) for item in headers[name].value if item.type == "S"]
    return keys


class Routes:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.links: dict[int | None, QueueLink] = {}  # By the owner that they lead to.
        self.cluster: Locator | None = None
        self.cache = RouteCache()
        self.targets = [Target(0, None, None, 0)]  # By number. One that is free leads nowhere too.
        self.tallies: dict[tuple[str, str], Tally] = {}  # By vhost and exchange.
        self.dropped: dict[tuple[str, str], DroppedReport] = {}  # Likewise.
        self.version = 0
        self._routers: dict[str, Router] = {}  # By vhost.
        self._spare_readings: list[Reading] = []
        self._by_queue_id: dict[int, Target] = {}
        self._free_numbers: list[int] = []
        self._reply_ids: list[int] = []
        self._scopes = WeakValueDictionary[tuple[str, str], Scope]()  # By vhost and rights.
        self.cache.set_outbox(0, self.targets[0].outbox, 0)

    def apply(self, changes: Sequence[Change]) -> None:
        """Call this only between runs, like all that forgets."""
        self.version += 1
        policed, users = set[str](), set[str]()
        for change in changes:
            record, undo = change.record, self.catalog.apply(change)
            match record:
                case User():
                    users.add(record.name)  # Its tags say which user-ids it may give.
                case Permission() | TopicPermission():
                    if scope := self._scopes.get((record.vhost, record.user)):
                        scope.forget()
                case Policy():
                    policed.add(record.vhost)
                case Vhost():
                    self._note_vhost(record, change.removed, undo)
                case Exchange() | Queue() | Binding():
                    self._note_topology(record, change, undo)
        for name in policed & self._routers.keys():
            self._routers[name].note_policies()
        for scope in self._scopes.values() if users else ():
            if scope.rights_id in users:
                scope.forget()
        if self.cache.counts.has_doubled:
            self.prune(self.cache.counts, self.exchanges_by_id())

    def _note_vhost(self, record: Vhost, removed: bool, undo: Change) -> None:
        before = undo.record
        assert isinstance(before, Vhost)
        if removed or (before.id, before.tracing) != (record.id, record.tracing):
            if router := self._routers.get(record.name):
                router.readings.forget_all()
            if removed:
                self._routers.pop(record.name, None)

    def _note_topology(self, record: Exchange | Queue | Binding, change: Change, undo: Change) -> None:
        router = self._router(vhost := self.catalog.vhosts[record.vhost])
        router.note(change, undo)
        if isinstance(record, Binding) and record.source == TRACE_EXCHANGE and is_traced(vhost):
            router.readings.forget_all()
        elif isinstance(undo.record, Queue):
            self._drop_target(undo.record.id)
        elif isinstance(record, Exchange) and change.removed:
            self.tallies.pop((record.vhost, record.name), None)
            self.dropped.pop((record.vhost, record.name), None)

    def _router(self, vhost: VhostCatalog) -> Router:
        if not (router := self._routers.get(vhost.name)):
            router = self._routers[vhost.name] = Router(vhost, self._spare_readings)
        return router

    def enter_cluster(self, locator: Locator) -> None:
        """Targets that were made before lead straight to a worker, so all are forgotten."""
        self.cluster = locator
        for router in self._routers.values():
            router.readings.forget_all()
        for queue_id in list(self._by_queue_id):
            self._drop_target(queue_id)
        self._reply_ids.clear()

    def exchanges_by_id(self) -> dict[int, Exchange]:
        exchanges = (one for vhost in self.catalog.vhosts.values() for one in vhost.exchanges.values())
        return {exchange_id(one.vhost, one.name): one for one in exchanges}

    def prune(self, counts: RouteCounts, exchanges: Container[int]) -> None:
        """Makes it forget the exchanges and queues that are gone."""
        queues = self.catalog.queues_by_id
        counts.replace(
            [row for row in counts.rows() if row[0] in exchanges and (row[1] in OUTCOMES or row[1] in queues)]
        )

    def empty_outboxes(self) -> None:
        """After a fault in the middle of a run, or the next publisher would send what it left."""
        self.cache.take_touched()
        for target in self.targets:
            target.outbox.drop()

    def trim(self) -> None:
        """Call this only between runs."""
        if len(self._reply_ids) > REPLY_TARGETS_MAX:
            self.cache.forget_uncounted()
            while self._reply_ids:
                self._drop_target(self._reply_ids.pop())

    def scope(self, vhost: str, rights_id: str) -> Scope:
        """What it was allowed is remembered for as long as someone holds it."""
        return self._scopes.setdefault((vhost, rights_id), Scope(vhost, rights_id))

    def link_to(self, queue: Queue) -> QueueLink:
        return self.cluster.link_to(queue) if self.cluster else self.links[queue.owner]

    def worker_of(self, queue: Queue) -> int | None:
        return self.cluster.worker_of(queue) if self.cluster else queue.owner

    def reach(self, workers: Container[int | None] | None) -> list[Future[Counts]]:
        """An empty request to each of these other workers, or to all. Links keep order."""
        return [
            link.request(Release([]))
            for worker, link in self.links.items()
            if isinstance(link, RemoteLink) and (workers is None or worker in workers)
        ]

    def route(self, vhost: VhostCatalog, exchange: str, envelope: Envelope, keys: Sequence[bytes]) -> Route:
        """The matchers' answer. Nothing that is remembered has a part in it."""
        queues, read_headers, _, may_remember = self._follow(vhost, exchange, envelope, keys)
        if not may_remember:
            may_remember = len(keys) == 1 and bool(self._router(vhost).choices(exchange))
        elif read_headers:
            may_remember = self._reading(vhost.exchanges[exchange]).sees_headers
        return Route(queues, may_remember and not is_traced(vhost))

    def _follow(self, vhost: VhostCatalog, exchange: str, envelope: Envelope, keys: Sequence[bytes]) -> Way:
        way = self._router(vhost).route(exchange, keys, lambda: Properties(envelope.properties).headers())
        if exchange:
            return way
        # A direct reply-to address is only a client's word for where its queue is, and links come later too.
        queues = [queue for queue in way.queues if not queue.id & REPLY_ID_BIT or queue.owner in self.links]
        return Way(queues, False, False, len(queues) == len(way.queues))

    def resolve(self, vhost: str, exchange: str, envelope: Envelope) -> list[Queue] | None:
        found = self.catalog.vhosts.get(vhost)
        if not found or exchange not in found.exchanges:
            return None
        return self.route(found, exchange, envelope, routing_keys(envelope)).queues

    def resolve_run(self, vhost: str, exchange: str, envelope: Envelope) -> tuple[list[Queue], bool]:
        """With whether every message that has the same keys (CC, BCC) and x-delay goes the same way."""
        found = self.catalog.vhosts.get(vhost)
        if not found or exchange not in found.exchanges:
            return [], True
        route = self._follow(found, exchange, envelope, routing_keys(envelope))
        return route.queues, route.is_repeatable and not route.matched_headers

    def place(
        self,
        scope: Scope,
        messages: Batch,
        tag: int,
        exchange: Exchange,
        queues: list[Queue],
        remember: bool,
        channel: RouteCounts,
        key_is_checked: bool,
    ) -> None:
        """Puts the first message in the outboxes of these queues.

        `key_is_checked` is false if the scope may use any key that it likes with this exchange.
        """
        numbers = self._numbers(queues)
        if remember:
            choices = self._numbers(self._routers[exchange.vhost].choices(exchange.name))
            reading = self._reading(exchange)
            self.cache.remember(scope, key_is_checked, reading, messages, choices or numbers, bool(choices))
        self.cache.place(messages, tag, numbers, self._tally(exchange), channel)

    def _numbers(self, queues: list[Queue]) -> list[int]:
        return [(self._by_queue_id.get(queue.id) or self._add_target(queue)).number for queue in queues]

    def _tally(self, exchange: Exchange) -> Tally:
        name = (exchange.vhost, exchange.name)
        return self.tallies.get(name) or self.tallies.setdefault(name, Tally(exchange_id(*name)))

    def _reading(self, exchange: Exchange) -> Reading:
        return self._routers[exchange.vhost].readings.of(exchange.name, self._tally(exchange))

    def _add_target(self, queue: Queue) -> Target:
        link, worker = self.link_to(queue), self.worker_of(queue)
        if not self._free_numbers:
            self._free_numbers.append(len(self.targets))
            self.targets.append(self.targets[0])
        target = Target(queue.id, link, worker, self._free_numbers.pop())
        self._by_queue_id[queue.id] = self.targets[target.number] = target
        if is_reply := queue.id & REPLY_ID_BIT:
            self._reply_ids.append(queue.id)
        self.cache.set_outbox(target.number, target.outbox, 0 if is_reply else queue.id)
        return target

    def _drop_target(self, queue_id: int) -> None:
        """No answer that is within reach leads to it any more."""
        if target := self._by_queue_id.pop(queue_id, None):
            nowhere = self.targets[target.number] = self.targets[0]
            self.cache.set_outbox(target.number, nowhere.outbox, 0)
            self._free_numbers.append(target.number)

    def send(self, messages: Batch, queues: Sequence[Queue], receipt: Receipt | None = None) -> None:
        """For the broker's own messages, which need no permission and leave `messages` as it is."""
        for queue in queues:
            copies = Batch()
            messages.copy_to(copies)
            self.link_to(queue).enqueue(queue.id, copies, receipt)
