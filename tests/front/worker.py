"""One worker in this process, without sockets or stores, and a protocol that only records what it is told."""

import itertools

from broker.access.principal import StoredUser
from broker.amqp import tables
from broker.amqp.errors import AmqpError
from broker.amqp.properties import Properties
from broker.config.settings import Settings
from broker.definitions import requests
from broker.definitions.catalog import Catalog
from broker.definitions.edit import Edit, Placement
from broker.definitions.queue_settings import effective_settings
from broker.definitions.records import Change, Exchange, Permission, Queue, User, Vhost
from broker.front.client import Client
from broker.front.context import FrontContext
from broker.front.flow import Flow
from broker.front.parking import Parking
from broker.front.routes import Routes
from broker.front.subscription import ConsumeOptions
from broker.native.batch import REDELIVERED, Batch
from broker.queues.context import QueueContext
from broker.queues.host import QueueHost
from broker.scheduling import Scheduler, resolved, spawn


class Worker:
    def __init__(self, **settings):
        self.scheduler, self.routes = Scheduler(), Routes(Catalog())
        self.host = QueueHost(QueueContext(self.scheduler, self.routes, self._undeclare, started=True))
        self.routes.links[0] = self.host
        self.front = FrontContext(
            *(Settings(**settings), "rabbit@here", 0, itertools.count(1), self.scheduler, self.routes),
            *(self.host, self._amend, self._count_usage, lambda: resolved((len(self.clients), 0))),
        )
        self.clients, self._registry, self._placement = [], Catalog(), Placement(1)
        self.put(Vhost("/"), Exchange("/", "", "direct"), User("ann"), Permission("/", "ann", *[".*"] * 3))

    def put(self, *records):
        self._amend(lambda edit: [edit.put(record) for record in records]).result()

    def _amend(self, rule):
        async def amend():
            rule(edit := Edit(self._registry, self._placement))
            self._apply(edit.changes)

        return spawn(amend(), AmqpError)

    def _apply(self, changes: list[Change]):
        self.routes.apply(changes)
        for change in changes:
            if isinstance(queue := change.record, Queue) and change.removed:
                self.host.remove(queue.id)
            elif isinstance(queue, Queue):
                self.host.add(queue, effective_settings(self._registry.vhost(queue.vhost), queue))

    def _undeclare(self, queue):
        return self._amend(requests.DeleteQueue(queue.id))

    def _count_usage(self, vhost, user):
        return resolved((len(self.clients), len(self.clients), sum(len(c.channels) for c in self.clients)))

    def turn(self, after_s=0.0):
        self.scheduler.elapsed_s += after_s
        self.scheduler.run_due()

    def run(self, coroutine):
        outcome = spawn(coroutine, AmqpError)
        self.turn()
        assert outcome.done
        return outcome.result()

    def connect(self, who=None):
        return Recorder(self, who or StoredUser(self.routes.catalog, "ann"))


class Recorder:
    """A client with one channel. It is its own Wire and PublishReplies."""

    def __init__(self, worker, who):
        self.worker, front = worker, worker.front
        self.confirms, self.returned, self.blocks, self.errors, self.paused = [], [], [], [], False
        flow, vhost = Flow(front, self), front.routes.catalog.vhost("/")
        self.client = Client(front, next(front.ids), "test", who, vhost, flow, Parking(front, flow), 4096)
        self.channel = self.client.open_channel(1, self, self.errors.append)
        worker.clients.append(self.client)

    def pause(self, paused):
        self.paused = paused

    def watch_drain(self, backlog):
        self.watches_drain = True

    def tell_blocked(self, reason):
        self.blocks.append(reason)

    def confirmed(self, first, end, verdict):
        self.confirms.append((first, end, verdict))

    def unroutable(self, messages):
        self.returned += [messages.body(position) for position in range(len(messages))]
        messages.drop()

    def declare(self, name, arguments=None, **fields):
        wanted = Queue("/", name, durable=False, arguments=tables.encode(arguments or {}), **fields)
        return self.worker.run(self.client.declare_queue(wanted))

    def count(self, name):
        return self.worker.run(self.client.look_up_queue(name)).messages

    def publish(self, key, *bodies, exchange="", flags=0, **values):
        messages, properties = Batch(), Properties()
        properties.values.update(values)
        for body in bodies:
            messages.add(exchange.encode(), key.encode(), properties.encode(), body, flags)
        self.channel.publisher.publish(messages, len(bodies), messages.size)
        self.worker.turn()
        return True

    def consume(self, name, **options):
        outlet, tag = RecordingOutlet(), b"%d" % next(self.worker.front.ids)
        self.worker.run(self.channel.consumers.subscribe(name, ConsumeOptions(tag, **options), outlet))
        outlet.tag = tag
        return outlet

    def settle(self, tag, outcome, with_earlier=False):
        self.channel.consumers.settle(tag, tag, outcome, with_earlier)
        self.worker.turn()

    def set_prefetch(self, count, is_shared=False):
        self.worker.run(self.channel.consumers.set_prefetch(count, is_shared=is_shared))


class RecordingOutlet:
    def __init__(self):
        self.tags, self.bodies, self.redelivered, self.envelopes, self.is_cancelled = [], [], [], [], False

    def deliver(self, first_tag, messages):
        positions = range(len(messages))
        repeats = [messages.body(at) for at in positions if messages.entry(at).flags & REDELIVERED]
        self.tags += [first_tag + at for at in positions]
        self.bodies += [messages.body(at) for at in positions]
        self.envelopes += [messages.envelope(at) for at in positions]
        self.redelivered += repeats
        messages.drop()
        return len(repeats)

    def cancelled(self):
        self.is_cancelled = True
