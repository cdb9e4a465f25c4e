"""The memory and disk alarms, as clients see them."""

import contextlib
import itertools

import pytest
from pamqp.commands import Basic, Queue

from tests.support import wire
from tests.support.traffic import Consumer, Publisher, body_for, declare, depth, drain, fill, numbers_of
from tests.support.waiting import eventually

MIB = 1 << 20
RAISE_AND_CLEAR = {
    "memory": (("set_vm_memory_high_watermark", 0), ("set_vm_memory_high_watermark", 0.4)),
    "disk": (("set_disk_free_limit", 10**18), ("set_disk_free_limit", "50MB")),
}


@contextlib.contextmanager
def alarm(node, name="memory"):
    node.ctl(*RAISE_AND_CLEAR[name][0])
    try:
        yield
    finally:
        node.ctl(*RAISE_AND_CLEAR[name][1])


def blocked(publisher):
    publisher.read_one()
    assert publisher.blocked_by
    return publisher


def states(node):
    return sorted(node.ctl("list_connections", "--silent", "state").split())


@pytest.mark.parametrize("name", RAISE_AND_CLEAR)
def test_an_alarm_blocks_publishers_and_lets_consumers_go_on(node, name):
    queue = declare(node)
    fill(node, queue, range(10))
    small, large = Publisher(node, queue), Publisher(node, declare(node))
    with alarm(node, name):
        assert blocked(small.send(range(10, 20))).blocked_by == f"low on {name}"
        blocked(large.send([1], 100_000))
        consumer = Consumer(node, queue, prefetch=1)
        for number in range(10):
            assert numbers_of(consumer.take(1, ack=True)) == [number]
        assert all(one.client.is_quiet() for one in (small, large, consumer))
        assert states(node) == ["blocked", "blocked", "blocking"]
        assert f"{name} resource limit alarm set" in node.log

    assert (small.wait().acked, small.blocked_by) == (list(range(10, 20)), None)
    assert large.wait().acked == [1]
    assert [consumer.take(1, ack=True)[0].number for _ in range(10)] == small.acked
    assert states(node) == ["running"] * 3


def test_an_alarm_holds_from_the_start_and_for_a_restarted_worker(make_node):
    node = make_node(
        workers=1, config="disk_free_limit.relative = 1000\nvm_memory_high_watermark.relative = 0"
    ).start()
    queue = declare(node)
    assert blocked(Publisher(node, queue).send([1])).blocked_by == "low on disk & low on memory"
    node.kill_children("worker 0")
    blocked(Publisher(node, queue).send([2]))
    assert depth(node, queue) == 0


def test_a_silent_blocked_publisher_is_kept_while_a_silent_bystander_is_dropped(node):
    queue = declare(node)
    with alarm(node):
        few = blocked(Publisher(node, queue, heartbeat=1).send([1]))
        large = blocked(Publisher(node, queue, heartbeat=1).send([2], 100_000))
        assert few.client.frame()[0] == wire.HEARTBEAT
        assert node.wire(heartbeat=1).rest().startswith(wire.frame(wire.HEARTBEAT, 0, b""))
    assert few.wait().acked + large.wait().acked == [1, 2]
    assert "missed heartbeats" in node.log


def test_a_client_that_consumes_and_republishes_can_ack_under_an_alarm(node):
    source, target = declare(node), declare(node)
    fill(node, source, range(100))
    consumer = Consumer(node, source, prefetch=1)
    with alarm(node):
        for number in range(100):
            (delivery,) = consumer.take(1)
            consumer.client.send(wire.publish("", target, body_for(number, 100)), Basic.Ack(delivery.tag))
            if not number:
                consumer.client.expect("Connection.Blocked")
        assert depth(node, target) == 0
        # What it published is all that is left of what it acked, so it must outlast the client.
        consumer.client.socket.close()
        eventually(lambda: depth(node, target) == 100)
    assert numbers_of(drain(node, target)) == list(range(100))


def test_a_blocked_client_that_leaves_gives_back_what_it_held(node):
    queue = declare(node)
    fill(node, queue, [1])
    with alarm(node):
        for size in (10, 100_000):
            with node.wire() as client:
                assert client.call(Basic.Get(queue=queue)).name == "Basic.GetOk"
                client.send(wire.publish("", queue, bytes(size)))
                client.expect("Connection.Blocked")
            eventually(lambda: depth(node, queue) == 1)


def test_a_blocked_publisher_is_soon_not_read_and_loses_nothing(node):
    queue = declare(node)
    client, idle_memory = node.wire(), node.memory()
    with alarm(node):
        sent, rest = client.send_until_stuck(
            wire.publish("", queue, body_for(n, 4000)) for n in itertools.count()
        )
        assert node.memory() - idle_memory < 16 * MIB
    client.send(rest, Queue.Declare(queue=queue, passive=True))
    assert [got.name for got in client.until("Queue.DeclareOk")] == [
        "Connection.Blocked",
        "Connection.Unblocked",
    ]
    assert numbers_of(drain(node, queue)) == list(range(sent))


def test_a_real_memory_alarm_clears_by_paging_out_ready_and_unacked_messages(make_node):
    node = make_node(workers=2).start()
    queues, idle_memory = [declare(node, durable=False) for _ in range(6)], node.memory()
    consumer = Consumer(node, queues[0])
    for first in range(0, 600, 100):
        fill(node, queues[0], range(first, first + 100), 60_000)
        consumer.take(100)
    for queue in queues[1:]:
        fill(node, queue, range(100), 60_000)
    assert node.memory() > idle_memory + 60 * MIB

    node.ctl("set_vm_memory_high_watermark", "absolute", idle_memory + 40 * MIB)

    eventually(lambda: "memory resource limit alarm cleared" in node.log)
    consumer.client.goodbye()
    assert [(one.number, one.redelivered) for one in drain(node, queues[0])] == [
        (n, True) for n in range(600)
    ]
    assert numbers_of(drain(node, queues[5])) == list(range(100))


def test_a_real_memory_alarm_clears_once_what_cannot_be_paged_is_freed(make_node):
    node = make_node(workers=2).start()
    client, idle_memory = node.wire(), node.memory()
    client.send(wire.publish("", "nowhere", bytes(80 * MIB), chunk=131_000)[:-1])
    node.ctl("set_vm_memory_high_watermark", "absolute", idle_memory + 40 * MIB)
    publisher = blocked(Publisher(node, declare(node)).send([1]))

    client.socket.close()

    assert publisher.wait().acked == [1]
