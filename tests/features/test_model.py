"""Random operations on three connections, against a model: nothing is lost, doubled or reordered."""

import itertools
from dataclasses import dataclass, field

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from tests.features.application import QUORUM, bodies
from tests.support.waiting import eventually

KINDS = [{}, {"queue_mode": "lazy"}, {"max_priority": 2}, {"max_length": 3}, {**QUORUM, "delivery_limit": 2}]
clients, queues, picks = st.integers(0, 2), st.integers(0, len(KINDS) - 1), st.integers(0, 99)


@dataclass(order=True)
class Entry:
    rank: int
    number: int
    returns: int = 0


@dataclass
class Queue:
    name: str
    morgue: str
    arguments: dict
    ready: list = field(default_factory=list)
    dead: list = field(default_factory=list)

    def give_back(self, entry):
        entry.returns += 1
        (self.dead if entry.returns > self.arguments.get("delivery_limit", 1e9) else self.ready).append(entry)


@dataclass(eq=False)
class Consumer:
    client: int
    queue: Queue
    inbox: object
    prefetch: int


@dataclass
class Held:
    queue: Queue
    entry: Entry
    consumer: Consumer | None


class Model(RuleBasedStateMachine):
    def __init__(self, connect):
        super().__init__()
        self.connect = connect
        self.apps = [connect() for _ in range(3)]
        self.exchange = self.apps[0].exchange("fanout")
        self.queues = [Queue(*self.apps[0].queue_with_morgue(bind=(self.exchange,), **k), k) for k in KINDS]
        self.consumers, self.held, self.numbers = [], [{} for _ in self.apps], itertools.count()

    def room(self, consumer):
        return consumer.prefetch - sum(
            one.consumer is consumer for one in self.held[consumer.client].values()
        )

    def follow(self, client, queue):
        """Which consumer gets what is the broker's choice. Together they must get the head of the queue."""
        app = self.apps[client]
        app.depth(queue.name)  # Behind whatever this client has just done.
        queue.ready.sort()
        consumers = [consumer for consumer in self.consumers if consumer.queue is queue]
        count = sum(map(self.room, consumers))
        due, queue.ready = {str(entry.number): entry for entry in queue.ready[:count]}, queue.ready[count:]
        eventually(lambda: sum(consumer.inbox.count() for consumer in consumers) >= len(due))
        for consumer in consumers:
            messages = consumer.inbox.rest()
            assert bodies(messages) == [body for body in due if body in bodies(messages)]
            for message in messages:
                self.hold(consumer.client, message, Held(queue, due.pop(message.body), consumer))
            assert self.room(consumer) >= 0
        assert not due
        while len(queue.ready) > queue.arguments.get("max_length", 1e9):
            queue.dead.append(queue.ready.pop(0))
        assert app.depth(queue.name) == len(queue.ready)
        letters = bodies(app.take(queue.morgue, len(queue.dead)))
        assert sorted(map(int, letters)) == sorted(entry.number for entry in queue.dead)
        queue.dead.clear()

    def hold(self, client, message, held):
        assert (message.body, message.redelivered) == (str(held.entry.number), held.entry.returns > 0)
        self.held[client][message.tag] = held

    @rule(
        client=clients, to=queues | st.none(), priorities=st.lists(st.integers(0, 3), max_size=4), mode=picks
    )
    def publish(self, client, to, priorities, mode):
        targets = self.queues if to is None else [self.queues[to]]
        for priority in priorities:
            number, exchange = next(self.numbers), self.exchange if to is None else ""
            properties = {"priority": priority, "delivery_mode": 1 + (mode + number) % 2}
            self.apps[client].publish(targets[0].name, str(number), exchange=exchange, **properties)
            for queue in targets:
                queue.ready.append(Entry(-min(priority, queue.arguments.get("max_priority", 0)), number))
                self.follow(client, queue)

    @rule(client=clients, source=queues)
    def get(self, client, source):
        queue = self.queues[source]
        message = self.apps[client].get(queue.name)
        assert bool(message) == bool(queue.ready)
        if message:
            self.hold(client, message, Held(queue, queue.ready.pop(0), None))

    @rule(client=clients, source=queues, prefetch=st.integers(1, 3))
    def consume(self, client, source, prefetch):
        queue = self.queues[source]
        self.consumers.append(
            Consumer(client, queue, self.apps[client].consume(queue.name, prefetch), prefetch)
        )
        self.follow(client, queue)

    @precondition(lambda self: self.consumers)
    @rule(pick=picks)
    def cancel(self, pick):
        self.consumers.pop(pick % len(self.consumers)).inbox.cancel()

    def choose(self, pick):
        everything = [(client, tag) for client, held in enumerate(self.held) for tag in held]
        return everything[pick % len(everything)]

    @precondition(lambda self: any(self.held))
    @rule(pick=picks, requeue=st.booleans())
    def reject(self, pick, requeue):
        client, tag = self.choose(pick)
        self.apps[client].channel.basic_reject(tag, requeue)
        held = self.held[client].pop(tag)
        (held.queue.give_back if requeue else held.queue.dead.append)(held.entry)
        self.follow(client, held.queue)

    @precondition(lambda self: any(self.held))
    @rule(pick=picks, multiple=st.booleans())
    def ack(self, pick, multiple):
        client, last = self.choose(pick)
        self.apps[client].channel.basic_ack(last, multiple)
        tags = [tag for tag in self.held[client] if tag == last or (multiple and tag < last)]
        for held in [self.held[client].pop(tag) for tag in tags]:
            self.follow(client, held.queue)

    @rule(client=clients)
    def reconnect(self, client):
        # pika cancels one consumer after another before it closes, which changes nothing here.
        self.apps[client].connection.close()
        self.apps[client] = self.connect()
        self.consumers = [consumer for consumer in self.consumers if consumer.client != client]
        while self.held[client]:
            held = self.held[client].popitem()[1]
            held.queue.give_back(held.entry)
        for queue in self.queues:
            self.follow(client, queue)

    @rule(client=clients, source=queues)
    def purge(self, client, source):
        queue = self.queues[source]
        assert self.apps[client].channel.queue_purge(queue.name).method.message_count == len(queue.ready)
        queue.ready.clear()

    def teardown(self):
        try:
            for queue in self.queues:
                assert self.apps[0].drain(queue.name) == [str(entry.number) for entry in queue.ready]
                assert self.apps[0].depth(queue.morgue) == 0
        finally:
            for app in self.apps:
                app.connection.close()


def test_queues_behave_as_their_model(connect):
    run_state_machine_as_test(
        lambda: Model(connect),
        settings=settings(
            derandomize=True,
            database=None,
            deadline=None,
            max_examples=6,
            stateful_step_count=60,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
