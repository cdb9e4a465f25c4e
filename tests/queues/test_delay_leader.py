"""A delayed exchange's leader, over a real store and with no processes."""

from types import SimpleNamespace

import pytest

from broker.amqp import tables
from broker.amqp.properties import Properties
from broker.definitions.kinds import DELAY
from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Queue
from broker.native.batch import Batch
from broker.queues.context import QueueContext
from broker.queues.host import QueueHost
from broker.scheduling import Future, Scheduler, spawn
from tests.queues.test_tiers import Store

EXCHANGE, TARGET = Queue("/", "later", type=DELAY), Queue("/", "target")


class Leader:
    """It is also the queue's directory. A test may hold its commits back with `barrier`."""

    def __init__(self, store, epoch):
        self.store, self.context = store, QueueContext(Scheduler(), self, None, started=True)
        self.version, self.arrived, self.is_target_up, self.barrier = 0, [], True, None
        client = self.context.persistent
        store.connect(client)
        self.replication = _Replication(self, client, epoch)
        self.queue = QueueHost(self.context).make(EXCHANGE, QueueSettings(), self.replication)
        spawn(self.queue.recover({}))
        self.run()

    def resolve_run(self, vhost, exchange, envelope):
        return [TARGET], True

    def link_to(self, queue):
        return SimpleNamespace(enqueue=self._take)

    def _take(self, queue_id, messages, receipt):
        self.arrived += [int(messages.body(at)) for at in range(len(messages)) if self.is_target_up]
        receipt.part_done(self.is_target_up)

    def publish(self, number, delay_ms):
        properties, messages = Properties(), Batch()
        properties.values["headers"] = tables.encode({"x-delay": delay_ms})
        messages.add(b"later", b"", properties.encode(), b"%d" % number)
        self.queue.enqueue(messages, None)

    def run(self, until_ms=None):
        scheduler = self.context.scheduler
        scheduler.unix_ms = until_ms or scheduler.unix_ms
        scheduler.elapsed_s = max(scheduler.elapsed_s, scheduler.unix_ms / 1000)
        for _ in range(40):
            scheduler.elapsed_s += 1e-5
            scheduler.run_due()
            self.store.take_requests()
            self.store.work()
            self.store.give_answers()
        return self.arrived


class _Replication:
    def __init__(self, leader, client, epoch):
        self._leader, self._client, self.epoch = leader, client, epoch

    def __getattr__(self, name):
        return getattr(self._client, name)

    def sync(self):
        return self._leader.barrier or self._client.sync()


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path, True)


def test_a_successor_releases_in_the_order_of_due_times_and_none_early(store):
    first = Leader(store, 1)
    first.queue.start()
    for number, delay_ms in ((3, 300), (0, 100), (1, 200)):
        first.publish(number, delay_ms)
    assert first.run(150) == [0]
    spawn(first.queue.withdraw(keep_all=False))

    second = Leader(store, 2)
    second.run(150)
    second.publish(2, 50)
    assert second.run(160) == []
    second.queue.start()
    assert second.run(200) == []
    assert second.run(202) == [1, 2]
    assert second.run(302) == [1, 2, 3]


@pytest.mark.parametrize("is_committed", [True, False])
def test_nothing_is_released_until_a_commit_shows_that_it_still_leads(store, is_committed):
    leader = Leader(store, 1)
    leader.queue.start()
    leader.publish(0, 10)
    leader.barrier = Future()
    assert leader.run(100) == []

    leader.barrier.resolve(is_committed)

    assert leader.run() == [0] * is_committed
    assert Leader(store, 2).queue.report().ready == (not is_committed)


def test_new_messages_do_not_overtake_those_that_an_earlier_leader_parked(store):
    first = Leader(store, 1)
    first.queue.start()
    first.is_target_up = False
    for number in range(100):
        first.publish(number, 10)
    first.publish(100, 50)
    first.run(20)
    assert first.queue.report().dead_letters == 100
    spawn(first.queue.withdraw(keep_all=False))

    second = Leader(store, 2)
    second.run(60)
    read, slow_disk = second.context.persistent.read, Future()

    async def read_parked_late(log, *rest):
        if log % 256:
            await slow_disk
        return await read(log, *rest)

    second.context.persistent.read = lambda *arguments: spawn(read_parked_late(*arguments))
    second.queue.start()
    second.run(70)
    slow_disk.resolve(None)

    assert second.run(2000) == list(range(101))
