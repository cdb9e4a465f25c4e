"""Work on many queues goes in slices, between which other clients are served."""

import gc
from types import SimpleNamespace

from pamqp.commands import Exchange, Queue

from broker.reports import FrontCounters
from broker.worker import memory
from tests.support import wire
from tests.support.operations import Tenant, perform
from tests.support.traffic import Consumer, body_for, declare, depth
from tests.support.waiting import eventually


def test_a_policy_is_in_force_on_every_queue_when_its_command_returns(tiny_node):
    tenant = Tenant(tiny_node)
    channel, names = tenant.channel(), [f"q{number}" for number in range(60)]
    for name in names:
        channel.queue_declare(name)
        for _ in range(3):
            channel.basic_publish("", name, b"")
    for limit in (2, 1):
        tenant.do("set_policy", name="p", pattern="", definition={"max-length": limit})
        assert {channel.queue_declare(name).method.message_count for name in reversed(names)} == {limit}
    tenant.close()


def test_after_a_slow_collection_the_next_are_short_until_many_clients_have_closed(monkeypatch):
    calls, clock = [], SimpleNamespace(now_s=0.0)
    monkeypatch.setattr(memory, "time", SimpleNamespace(process_time=lambda: clock.now_s))
    for name in ("freeze", "unfreeze"):
        monkeypatch.setattr(gc, name, lambda name=name: calls.append(name))
    counters = FrontCounters()
    collector = memory.Collector(counters, lambda: (6000, 6000))

    def collect(duration_s):
        calls.clear()
        collector.on_collection("start", {"generation": 2})
        clock.now_s += duration_s
        collector.on_collection("stop", {"generation": 2})
        return calls

    assert collect(0.001) == []
    assert collect(0.05) == ["freeze"]
    assert collect(0.001) == []
    counters.connections_closed = counters.channels_closed = 6000
    assert collect(0.05) == ["unfreeze", "freeze"]
    assert collect(0.001) == []


def test_an_exchange_with_many_bindings_and_an_owner_of_many_queues_go_whole(tiny_node):
    client = tiny_node.wire()
    client.call(Exchange.Declare(exchange="many", exchange_type="direct"))
    names = [f"owned-{number}" for number in range(1100)]
    for name in names:
        client.call(Queue.Declare(queue=name, exclusive=True))
        client.call(Queue.Bind(0, name, "many", name))
    client.call(Exchange.Delete(exchange="many"))
    assert "many" not in {row["source"] for row in perform(tiny_node, "list_bindings", vhost="/")}
    assert set(names) <= {row["name"] for row in perform(tiny_node, "list_queues", vhost="/")}
    client.goodbye()
    assert not set(names) & {row["name"] for row in perform(tiny_node, "list_queues", vhost="/")}


def test_the_counts_of_a_large_requeue_outlive_a_stop_just_after_it(make_node):
    node = make_node(workers=1).start()
    queue, client = declare(node, queue_type="quorum", delivery_limit=1), node.wire()
    client.goodbye(wire.publish("", queue, body_for(0, 0)) * 40_000)
    for _ in range(2):
        eventually(lambda: depth(node, queue) == 40_000)
        consumer = Consumer(node, queue)
        consumer.take(40_000)
        consumer.client.goodbye()
        node.restart()
    assert depth(node, queue) == 0
