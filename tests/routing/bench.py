"""A worker whose queues only note what they get, and which counts the messages that Python routed."""

from broker.access.principal import StoredUser
from broker.amqp import tables
from broker.amqp.errors import AmqpError
from broker.amqp.properties import Properties
from broker.definitions import topology
from broker.definitions.catalog import Catalog
from broker.definitions.edit import Edit, Placement
from broker.definitions.records import Binding, Change, Exchange, Queue
from broker.native.batch import Batch
from tests.front.worker import Worker


def message(exchange, key="", headers=None, **values):
    """`headers` may be a table's bytes."""
    properties = Properties()
    if headers is not None:
        values["headers"] = headers if isinstance(headers, bytes) else tables.encode(headers)
    properties.values.update(values)
    return exchange.encode(), key.encode(), properties.encode()


class Bench:
    def __init__(self, records=(), remembers=True):
        self.worker = Worker()
        self.routes = self.worker.routes
        self.routes.links[0] = self
        self.routes.apply([Change(record) for record in records])
        self.catalog = Catalog(self.routes.catalog.records())
        self.routed, self._got, self._clients = 0, [], {}
        self._route, self.routes.route = self.routes.route, self._count_and_route
        if not remembers:
            self.routes.cache.remember = lambda *_: None

    def _count_and_route(self, *arguments):
        self.routed += 1
        return self._route(*arguments)

    def enqueue(self, queue_id, messages, receipt):
        self._got += [(queue_id, messages.envelope(at), messages.body(at)) for at in range(len(messages))]
        messages.drop()

    def change(self, rule, *arguments):
        edit = Edit(self.catalog, Placement(1))
        try:
            rule(edit, *arguments)
        except AmqpError:
            edit.roll_back()
        self.routes.apply(edit.changes)

    def exchange(self, name, kind, arguments=None):
        exchange = Exchange("/", name, kind, arguments=tables.encode(arguments or {}))
        self.change(topology.declare_exchange, exchange)

    def bind(self, source, queue, key="", arguments=None):
        """Declares the queue too."""
        self.change(topology.declare_queue, Queue("/", queue))
        self.change(
            topology.bind, Binding("/", source, "queue", queue, key.encode(), tables.encode(arguments or {}))
        )

    def delete(self, queue):
        if found := self.catalog.vhost("/").queues.get(queue):
            self.change(topology.delete_queue, found.id)

    def publish(self, messages, user="ann"):
        """Sends them as one run. Returns what each queue got, by its id, and the refusal if there was one."""
        if user not in self._clients:
            self._clients[user] = self.worker.connect(StoredUser(self.routes.catalog, user))
        run, refusal = Batch(), None
        for number, parts in enumerate(messages):
            run.add(*parts, b"%d" % number)
        try:
            self._clients[user].channel.publisher.publish(run, len(run), run.size)
        except AmqpError as error:
            refusal = str(error)
        self.worker.turn()
        got, self._got = self._got, []
        by_queue = {}
        for queue_id, envelope, body in got:
            by_queue.setdefault(queue_id, []).append((body, envelope.exchange, envelope.key))
        return by_queue, refusal

    def misses(self, messages, user="ann"):
        """How many of them Python had to route."""
        before = self.routed
        assert self.publish(messages, user)[1] is None
        return self.routed - before
