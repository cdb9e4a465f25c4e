"""An ack never takes effect unless the publishes before it on that connection are taken."""

import socket
import struct

import pytest
from pamqp.commands import Basic, Channel, Queue, Tx

from tests.support import wire
from tests.support.bounds import bounds
from tests.support.node import Node
from tests.support.operations import perform
from tests.support.traffic import Consumer, body_for, declare, depth, drain, fill, numbers_of
from tests.support.waiting import eventually

COUNT = 100


def set_watermark(node, fraction):
    node.ctl("set_vm_memory_high_watermark", fraction)


def unacknowledged(node, queue):
    return perform(node, "list_queues", vhost="/", name=queue)[0]["messages_unacknowledged"]


def relay(node, channel, prefetch=1, **options):
    """Under an alarm, publishes each message of one queue to another, and acks it."""
    source, target = declare(node), declare(node)
    fill(node, source, range(COUNT))
    consumer = Consumer(node, source, prefetch, **options)
    deliveries = consumer.take(prefetch or COUNT)
    consumer.client.call(Channel.Open(), 2)
    set_watermark(node, 0)
    for number in range(COUNT):
        delivery = deliveries.pop(0) if deliveries else consumer.take(1)[0]
        copy = wire.publish("", target, body_for(number, 100), wire.PERSISTENT, channel)
        consumer.client.send(copy, Basic.Ack(delivery.tag))
        if not number:
            consumer.client.expect("Connection.Blocked")
    consumer.client.call(Channel.Open(), 3)  # So the broker has read it all.
    return consumer.client, source, target


def reset(_node, client):
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.socket.close()


ENDINGS = {
    "hang-up": lambda _, client: client.socket.close(),
    "half-close": lambda _, client: client.socket.shutdown(socket.SHUT_WR),
    "reset": reset,
    "connection error": lambda _, client: client.send(Basic.Qos(), channel=9),
    "broken frame": lambda _, client: client.send(b"\x07" * 20),
    "operator": lambda node, _: node.ctl("close_all_connections", "test"),
    "SIGTERM": lambda node, _: node.restart(),
}


@pytest.fixture(scope="module")
def node(tmp_path_factory):

    node = Node(tmp_path_factory.mktemp("relays"), workers=2, env=bounds(postponed_settles=200)).start()
    yield node
    node.close()
    assert "Traceback" not in node.log


@pytest.mark.parametrize("channel", [1, 2])
@pytest.mark.parametrize("ending", ENDINGS)
def test_however_a_blocked_relay_ends_each_message_has_moved(node, ending, channel):
    client, source, target = relay(node, channel, prefetch=channel - 1)
    assert depth(node, target) == 0

    ENDINGS[ending](node, client)

    eventually(lambda: depth(node, target) == COUNT and not unacknowledged(node, source))
    set_watermark(node, 0.4)
    assert (numbers_of(drain(node, source)), numbers_of(drain(node, target))) == ([], list(range(COUNT)))


def test_after_a_crash_what_a_blocked_relay_acked_is_still_there(node):
    _, source, target = relay(node, channel=2)
    node.restart(cleanly=False)
    assert (numbers_of(drain(node, source)), drain(node, target)) == (list(range(COUNT)), [])


def test_the_acks_take_effect_when_the_alarm_ends_and_the_prefetch_count_holds_again(node):
    client, source, target = relay(node, channel=2)
    assert unacknowledged(node, source) == COUNT
    client.send(Channel.Close(200, "", 0, 0))
    assert client.is_quiet()

    set_watermark(node, 0.4)

    client.until("Channel.CloseOk")
    assert (depth(node, source), unacknowledged(node, source)) == (0, 0)
    eventually(lambda: depth(node, target) == COUNT)


def test_if_the_waiting_publishes_are_refused_the_messages_go_back(node):
    source = declare(node)
    fill(node, source, [1])
    client = node.wire()
    client.call(Channel.Open(), 2)
    got = client.call(Basic.Get(queue=source))
    set_watermark(node, 0)
    client.send(wire.publish("no such exchange", "", channel=2), Basic.Ack(got.delivery_tag))
    client.expect("Connection.Blocked")
    client.call(Basic.Qos())
    set_watermark(node, 0.4)
    eventually(lambda: depth(node, source) == 1)


def test_an_ack_counts_though_its_channel_fails_before_the_other_has_published(node):
    source, target = declare(node), declare(node)
    fill(node, source, [1])
    client = node.wire()
    client.call(Channel.Open(), 2)
    got = client.call(Basic.Get(queue=source))
    set_watermark(node, 0)
    client.send(wire.publish("", target), wire.publish("", target, channel=2), Basic.Ack(got.delivery_tag))
    client.send(wire.publish("no such exchange", ""))
    client.expect("Connection.Blocked")
    client.call(Channel.Open(), 3)

    set_watermark(node, 0.4)

    client.until("Channel.Close")
    client.goodbye()
    assert (depth(node, source), depth(node, target)) == (0, 2)


def test_a_commit_of_acks_waits_for_earlier_publishes_on_another_channel(node):
    source, target = declare(node), declare(node)
    fill(node, source, [1])
    client = node.wire()
    client.call(Channel.Open(), 2)
    client.call(Tx.Select())
    got = client.call(Basic.Get(queue=source))
    set_watermark(node, 0)
    client.send(wire.publish("", target, got.body, channel=2), Basic.Ack(got.delivery_tag), Tx.Commit())
    client.expect("Connection.Blocked")
    assert client.is_quiet()
    set_watermark(node, 0.4)
    client.until("Tx.CommitOk")
    eventually(lambda: depth(node, target) == 1)


def test_an_ack_waits_for_a_publish_that_is_behind_a_slow_declare(node):
    source, target = declare(node), declare(node)
    fill(node, source, [1])
    client = node.wire()
    client.call(Channel.Open(), 2)
    got = client.call(Basic.Get(queue=source))
    with node.frozen("msg_store_persistent"):
        client.send(Queue.Purge(queue=source), wire.publish("", target, got.body, channel=2), channel=2)
        client.send(Basic.Ack(got.delivery_tag))
        client.send(Basic.Qos(), channel=9)
        client.expect("Connection.Close")
    eventually(lambda: depth(node, source) + depth(node, target) == 1)


def test_a_consumer_that_published_once_can_still_empty_its_queue_under_an_alarm(node):
    source = declare(node)
    fill(node, source, range(1000))
    consumer = Consumer(node, source, prefetch=50)
    last = consumer.take(50)[-1]
    set_watermark(node, 0)
    consumer.client.send(wire.publish("", declare(node)))
    consumer.client.expect("Connection.Blocked")
    consumer.client.send(Basic.Ack(last.tag, multiple=True))
    consumer.take(950, ack=True)
    eventually(lambda: not unacknowledged(node, source))
    set_watermark(node, 0.4)
