"""Joins routing to links: where messages go, remembered until a definition changes."""

from collections.abc import Container, Sequence
from typing import Final, Protocol

from broker.amqp import tables
from broker.amqp.errors import PreconditionFailed
from broker.amqp.properties import Properties
from broker.definitions.catalog import Catalog, VhostCatalog
from broker.definitions.records import Change, Exchange, Queue
from broker.native.batch import MORE_KEYS, REKEYED, Batch, Envelope
from broker.native.route_counts import OUTCOMES, RouteCounts, exchange_id
from broker.native.routes import RouteCache, Tally
from broker.queues.links import Counts, QueueLink, Receipt, Release
from broker.queues.remote import RemoteLink
from broker.reports import DroppedReport
from broker.routing.replies import REPLY_ID_BIT
from broker.routing.router import Route, Router
from broker.scheduling import Future

# Beyond one for each declared queue. These are direct reply-to addresses, which nothing else clears.
SPARE_TARGETS_MAX: Final = 10_000


class Locator(Protocol):
    """Where queues are, when that may be another node."""

    reply_owner: int  # What this worker is called in direct reply-to addresses.

    def link_to(self, queue: Queue) -> QueueLink: ...

    def worker_of(self, queue: Queue) -> int | None: ...

    def pending_publishes(self) -> int: ...


class Target:
    """A queue as its publishers see it. The outbox is empty between runs."""

    __slots__ = ("link", "number", "outbox", "queue_id", "worker")

    def __init__(self, queue_id: int, link: QueueLink | None, worker: int | None, cache: RouteCache) -> None:
        self.queue_id = queue_id
        self.link = link  # None: the target of what is unroutable.
        self.worker = worker  # None unless it is in this node.
        self.outbox = Batch()
        self.number = cache.add_outbox(self.outbox, 0 if queue_id & REPLY_ID_BIT else queue_id)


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
        self.targets: list[Target] = []  # By number.
        self.tallies: dict[tuple[str, str], Tally] = {}  # By vhost and exchange.
        self.dropped: dict[tuple[str, str], DroppedReport] = {}  # Likewise.
        self.version = 0
        self._router = Router()
        self._by_queue_id: dict[int, Target] = {}
        self._scopes: dict[tuple[str, str], int] = {}
        self._forget()

    def apply(self, changes: Sequence[Change]) -> None:
        self.version += 1
        for change in changes:
            self._router.note(change, self.catalog.apply(change))
            if change.removed and isinstance(change.record, Exchange):
                self.tallies.pop((change.record.vhost, change.record.name), None)
                self.dropped.pop((change.record.vhost, change.record.name), None)
        self._forget()
        if self.cache.counts.has_doubled:
            self.prune(self.cache.counts, self.exchanges_by_id())

    def exchanges_by_id(self) -> dict[int, Exchange]:
        exchanges = (one for vhost in self.catalog.vhosts.values() for one in vhost.exchanges.values())
        return {exchange_id(one.vhost, one.name): one for one in exchanges}

    def prune(self, counts: RouteCounts, exchanges: Container[int]) -> None:
        """Makes it forget the exchanges and queues that are gone."""
        queues = self.catalog.queues_by_id
        counts.replace(
            [row for row in counts.rows() if row[0] in exchanges and (row[1] in OUTCOMES or row[1] in queues)]
        )

    def _forget(self) -> None:
        if len(self.targets) != 1 or self.cache.remembers:
            self.cache.forget()
            self._by_queue_id.clear()
            self.targets[:] = [Target(0, None, None, self.cache)]

    def empty_outboxes(self) -> None:
        """After a fault in the middle of a run, or the next publisher would send what it left."""
        self.cache.take_touched()
        for target in self.targets:
            target.outbox.drop()

    def trim(self) -> None:
        """Call this only between runs."""
        if len(self.targets) > len(self.catalog.queues_by_id) + SPARE_TARGETS_MAX:
            self._forget()

    def scope(self, vhost: str, user: str) -> int:
        """A remembered route includes the permission to use it, so it holds for one user only."""
        return self._scopes.setdefault((vhost, user), len(self._scopes))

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
        route = self._router.route(vhost, exchange, keys, lambda: Properties(envelope.properties).headers())
        if exchange:
            return route
        # A direct reply-to address is only a client's word for where its queue is.
        queues = [queue for queue in route.queues if not queue.id & REPLY_ID_BIT or queue.owner in self.links]
        return Route(queues, route.by_key_alone)

    def resolve(self, vhost: str, exchange: str, envelope: Envelope) -> list[Queue] | None:
        found = self.catalog.vhosts.get(vhost)
        if not found or exchange not in found.exchanges:
            return None
        return self.route(found, exchange, envelope, routing_keys(envelope)).queues

    def place(
        self,
        scope: int,
        messages: Batch,
        tag: int,
        exchange: Exchange,
        queues: list[Queue],
        remember: bool,
        channel: RouteCounts | None = None,
    ) -> None:
        """Puts the first message in the outboxes of these queues."""
        name = (exchange.vhost, exchange.name)
        tally = self.tallies.get(name) or self.tallies.setdefault(name, Tally(exchange_id(*name)))
        numbers = [(self._by_queue_id.get(queue.id) or self._add_target(queue)).number for queue in queues]
        self.cache.place(scope, messages, tag, numbers, tally, remember, channel)

    def _add_target(self, queue: Queue) -> Target:
        target = Target(queue.id, self.link_to(queue), self.worker_of(queue), self.cache)
        self._by_queue_id[queue.id] = target
        self.targets.append(target)
        return target

    def send(self, messages: Batch, queues: Sequence[Queue], receipt: Receipt | None = None) -> None:
        """For the broker's own messages, which need no permission and leave `messages` as it is."""
        for queue in queues:
            copies = Batch()
            messages.copy_to(copies)
            self.link_to(queue).enqueue(queue.id, copies, receipt)
