"""A queue on two real stores, in this process, must behave like a plain list wherever its messages are."""

import gc
import itertools
import random
from collections import deque
from typing import NamedTuple

import pytest

from broker.bounds import BOUNDS
from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Queue
from broker.ipc.store_protocol import ToStore
from broker.native.batch import REDELIVERED, Batch
from broker.native.client import ACK, DISCARD, REQUEUE
from broker.queues import links
from broker.queues.context import QueueContext
from broker.queues.host import QueueHost
from broker.queues.queue import MessageQueue
from broker.scheduling import Scheduler, spawn
from broker.store.service import StoreService

QUEUE = Queue("/", "q", id=7, owner=0)


class Pipe:
    """One direction of a ring. Records wait in it until the test moves them on."""

    def __init__(self):
        self.records = deque()

    def send(self, operation, a=0, b=0, c=0, d=0, payload=b""):
        self.records.append((operation, a, b, c, d, payload, Batch()))

    def send_entries(self, operation, a, b, entries):
        self.records.append((operation, a, b, 0, 0, b"", entries.take()))


class Store:
    def __init__(self, directory, durable):
        self.directory, self.durable, self.now_s = directory, durable, 0.0
        self.open()

    def open(self):
        self.service = StoreService(
            self.directory,
            durable=self.durable,
            embed_below=300,
            file_size_limit=20_000,
            max_journal_entries=50,
            live_queues=None,
        )

    def connect(self, client):
        self.client, self.requests, self.answers = client, Pipe(), Pipe()
        client.connect(self.requests)

    def restart(self):
        self.service.close()
        self.open()
        self.connect(self.client)

    def take_requests(self, count=None):
        for _ in range(len(self.requests.records))[:count]:
            self.service.handle(self.answers, *self.requests.records.popleft())

    def work(self):
        self.service.commit()
        self.now_s += 0.3
        self.service.work(self.now_s)

    def give_answers(self, count=None):
        for _ in range(len(self.answers.records))[:count]:
            operation, a, b, _, _, payload, entries = self.answers.records.popleft()
            self.client.on_record(operation, a, b, payload, entries, len(entries))


class Message(NamedTuple):
    rank: int  # Minus its priority, so that sorting gives the order of delivery.
    number: int
    persistent: bool
    body: bytes


class Consumer:
    def __init__(self, world, number):
        self.world, self.id, self.held, self.tags = world, number, {}, itertools.count()

    def deliver(self, messages, count, size):
        for position in range(count):
            expected = self.held[next(self.tags)] = self.world.ready.pop(0)
            assert messages.body(position) == expected.body
            assert bool(messages.entry(position).flags & REDELIVERED) == (expected in self.world.seen)
            self.world.seen.add(expected)
        messages.drop()


class World:
    def __init__(self, directory, seed, **settings):
        self.random = random.Random(seed)
        self.settings = QueueSettings(**settings)
        self.stores = [Store(directory / "persistent", True), Store(directory / "transient", False)]
        self.ready, self.seen, self.numbers = [], set(), itertools.count(1)
        self.start_worker({})

    def start_worker(self, delivered_marks):
        self.context = QueueContext(Scheduler(), None, None)
        self.host, self.consumers = QueueHost(self.context), []
        self.stores[0].connect(self.context.persistent)
        self.stores[1].connect(self.context.transient)
        self.host.add(QUEUE, self.settings)
        self.queue = self.host.hosted[QUEUE.id].messages
        self.context.transient.change(ToStore.DELETE, QUEUE.id)
        spawn(self.host.recover(delivered_marks)).then(self.host.start)
        self.come_to_rest()

    def come_to_rest(self):
        self.context.scheduler.run_due()
        while any(store.requests.records or store.answers.records for store in self.stores):
            for store in self.stores:
                store.take_requests()
                store.work()
                store.give_answers()
            self.context.scheduler.run_due()

    def publish(self, count=None, persistent_share=None):
        messages = Batch()
        share = self.random.choice([0, 0.5, 1]) if persistent_share is None else persistent_share
        for number in itertools.islice(self.numbers, count or self.random.randint(1, 12)):
            priority, persistent = self.random.randint(0, 2), self.random.random() < share
            body = b"%d " % number + self.random.randbytes(self.random.choice([0, 50, 400]))
            messages.add(b"", b"q", b"\x18\x00%c%c" % (1 + persistent, priority), body)
            self.ready.append(Message(-min(priority, self.settings.max_priority), number, persistent, body))
        self.ready.sort()
        self.host.enqueue(QUEUE.id, messages, None)

    def subscribe(self, prefetch=None):
        if len(self.consumers) < 2:
            self.consumers.append(consumer := Consumer(self, next(self.numbers)))
            prefetch = self.random.choice([1, 5, 20]) if prefetch is None else prefetch
            self.host.request(links.Subscribe(QUEUE.id, consumer.id, False, prefetch), consumer)

    def release(self):
        if self.consumers:
            consumer = self.consumers.pop(0)
            self.ready = sorted([*self.ready, *consumer.held.values()])
            self.host.request(links.Release([consumer.id]))

    def settle(self):
        if holding := [consumer for consumer in self.consumers if consumer.held]:
            consumer = self.random.choice(holding)
            first = self.random.choice(list(consumer.held))
            outcome = self.random.choice([ACK, ACK, DISCARD, REQUEUE, REQUEUE])
            self.settle_tags(consumer, first, first + self.random.randint(1, 10), outcome)

    def settle_tags(self, consumer, first, end, outcome):
        taken = [consumer.held.pop(tag) for tag in list(consumer.held) if first <= tag < end]
        if outcome == REQUEUE:
            self.ready = sorted(self.ready + taken)
        self.host.settle(consumer.id, first, end, outcome)

    def purge(self):
        assert self.queue.backlog.purge() == len(self.ready)
        self.ready.clear()

    def page_out(self):
        self.context.short_of_memory = self.random.random() < 0.3
        spawn(self.host.page_out(1 << 30))

    def restart_worker(self):
        while self.consumers:
            self.release()
        self.come_to_rest()
        self.ready = [message for message in self.ready if message.persistent]
        self.start_worker(self.queue.backlog.delivered_marks())

    def step(self):
        store, count = self.random.choice(self.stores), self.random.randint(1, 6)
        weights = {
            self.publish: 8,
            self.subscribe: 3,
            self.release: 2,
            self.settle: 16,
            self.page_out: 6,
            self.purge: 0.3,
            self.restart_worker: 0.2,
            self.context.scheduler.run_due: 20,
            lambda: store.take_requests(count): 20,
            lambda: store.give_answers(count): 20,
            store.work: 3,
            store.restart: 0.5,
        }
        self.random.choices(list(weights), weights.values())[0]()
        assert self.queue.backlog.count == len(self.ready)
        assert self.queue.backlog.body_size == sum(len(message.body) for message in self.ready)

    def finish(self):
        while self.consumers:
            self.release()
        self.subscribe(prefetch=0)
        self.come_to_rest()
        assert self.ready == []
        self.settle_tags(self.consumers[0], 0, 1 << 32, ACK)
        left = [store.client.open(QUEUE.id) for store in self.stores]
        self.come_to_rest()
        assert [sum(log.messages for log in logs.result()) for logs in left] == [0, 0]
        for store in self.stores:
            store.service.close()


@pytest.fixture(autouse=True)
def small_tiers(monkeypatch):
    monkeypatch.setattr(BOUNDS, "read_size", 1000)
    monkeypatch.setattr(BOUNDS, "head_size_consumed", 6000)
    monkeypatch.setattr(BOUNDS, "head_size_unconsumed", 3000)


@pytest.mark.parametrize("settings", [{}, {"queue_mode": "lazy"}, {"max_priority": 2}], ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_a_queue_behaves_like_a_list_wherever_its_messages_are(tmp_path, caplog, seed, settings):
    world = World(tmp_path, seed, **settings)
    for _ in range(1500):
        world.step()
    world.finish()
    assert "ERROR" not in caplog.text


def test_a_message_paged_out_while_its_neighbours_are_read_back_is_not_lost(tmp_path):
    world = World(tmp_path, 0)
    world.subscribe(prefetch=0)
    for _ in range(2):
        spawn(world.host.page_out(1 << 30))
        world.publish(1, persistent_share=0)
        world.come_to_rest()
    world.release()
    world.subscribe(prefetch=0)
    world.context.scheduler.run_due()  # The first is being read, and the second is only in memory.
    spawn(world.host.page_out(1 << 30))
    world.finish()


def test_a_deleted_queue_is_freed_without_the_garbage_collector(tmp_path):
    def queues():
        return sum(type(one) is MessageQueue for one in gc.get_objects())

    gc.collect()
    before, world = (
        queues(),
        World(tmp_path, 0, message_ttl=10**6, max_length=1000, message_deduplication=True),
    )
    world.subscribe(prefetch=1)
    world.consumers[0].notify = lambda notice: None
    world.publish(100)
    world.come_to_rest()
    gc.disable()
    try:
        del world.queue
        world.host.remove(QUEUE.id)
        world.come_to_rest()
        assert queues() == before
    finally:
        gc.enable()
