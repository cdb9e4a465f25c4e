"""Nothing that a client may do keeps the memory alarm on."""

import itertools
import threading

import pytest
from pamqp.commands import Basic, Tx

from tests.crossings.test_deduplication import confirms, keyed
from tests.support import wire
from tests.support.bounds import bounds
from tests.support.operations import perform
from tests.support.traffic import Consumer, Publisher, declare, depth, fill, numbers_of
from tests.support.waiting import eventually

MIB = 1 << 20


def limit_memory(node, room):
    node.ctl("set_vm_memory_high_watermark", "absolute", node.memory() + room)


def publishing_works(node):
    return Publisher(node, declare(node)).send([1]).wait().acked == [1]


@pytest.mark.parametrize(
    ("sizes", "options"),
    [([90], {"persistent": True}), ([90], {"persistent": False}), ([30] * 4, {"persistent": True})],
    ids=str,
)
def test_large_messages_that_raise_the_alarm_are_let_finish_and_paged_out(make_node, sizes, options):
    node = make_node(workers=2).start()
    queue = declare(node)
    limit_memory(node, 50 * MIB)
    publishers = [Publisher(node, queue) for _ in sizes]
    threads = [
        threading.Thread(target=lambda one=one, n=n: one.send([n], sizes[n] * MIB, **options).wait())
        for n, one in enumerate(publishers)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    assert [one.acked for one in publishers] == [[n] for n in range(len(sizes))]
    assert "memory resource limit alarm set" in node.log
    assert publishing_works(node)
    consumer = Consumer(node, queue, prefetch=1)
    assert sorted(consumer.take(1, ack=True)[0].number for _ in sizes) == list(range(len(sizes)))
    assert publishing_works(node)


def test_a_client_that_stops_halfway_through_a_large_message_is_closed_with_the_cause(make_node):
    node = make_node(workers=1, env=bounds(stalled_holder_ms=500)).start()
    client = node.wire()
    limit_memory(node, 30 * MIB)
    client.send(wire.publish("", "nowhere", bytes(60 * MIB), chunk=131_000)[:-1])
    closing = client.expect("Connection.Close")
    assert (closing.reply_code, "memory is short" in closing.reply_text) == (506, True)
    client.socket.close()
    assert publishing_works(node)


def test_a_consumer_that_does_not_read_a_large_message_is_closed_and_the_message_kept(make_node):
    node = make_node(workers=1, env=bounds(stalled_holder_ms=500)).start()
    queue, idle = declare(node), node.memory()
    fill(node, queue, [1], 80 * MIB)
    Consumer(node, queue)
    eventually(lambda: depth(node, queue) == 0)
    node.ctl("set_vm_memory_high_watermark", "absolute", idle + 40 * MIB)
    eventually(lambda: "to read and has read none" in node.log)
    assert publishing_works(node)
    assert depth(node, queue) == 1


def test_many_blocked_publishers_together_hold_little(make_node):
    node = make_node(workers=1).start()
    queue, clients = declare(node), [node.wire() for _ in range(100)]
    idle = node.memory()
    limit_memory(node, 30 * MIB)
    node.ctl("set_disk_free_limit", 10**18)
    for client in clients:
        client.send(wire.publish("", queue, bytes(4000)) * 100)
    for client in clients:
        client.expect("Connection.Blocked")
    assert node.wire().is_quiet()
    assert node.memory() - idle < 25 * MIB
    node.ctl("set_disk_free_limit", "50MB")
    eventually(lambda: depth(node, queue) == 10_000)


def test_the_keys_of_a_large_backlog_are_paged_out_and_still_hold(make_node):
    node = make_node(workers=1, config="vm_memory_high_watermark_paging_ratio = 0.0001").start()
    queue, client = declare(node, message_deduplication=True), node.wire()
    before, after = keyed(queue, 0x7B7B7B7B, 0, persistent=False).split(b"{{{{")
    for first in range(0, 700_000, 10_000):
        client.send(b"".join(before + key.to_bytes(4) + after for key in range(first, first + 10_000)))
    client.goodbye()

    eventually(lambda: perform(node, "list_queues", vhost="/", name=queue)[0]["memory"] == 0)

    assert all(confirms(node, *(keyed(queue, key, 0, persistent=False) for key in range(0, 700_001, 700))))
    assert depth(node, queue) == 700_001


def test_all_priorities_of_a_queue_share_one_allowance(make_node):
    node = make_node(workers=1).start()
    queue = declare(node, max_priority=255)
    fill(node, queue, range(2560), 30_000, priority=lambda number: number % 256)
    assert perform(node, "list_queues", vhost="/", name=queue)[0]["memory"] <= 12 * MIB
    consumer = Consumer(node, queue, prefetch=100)
    assert numbers_of(consumer.take(2560, ack=True)) == sorted(range(2560), key=lambda n: -(n % 256))


def test_a_consumer_without_a_prefetch_count_holds_only_what_the_memory_limit_has_room_for(make_node):
    node = make_node(workers=1).start()
    queue, client = declare(node, durable=False), node.wire()
    client.goodbye(wire.publish("", queue) * 70_000)
    node.ctl("set_vm_memory_high_watermark", "absolute", 66_000 * 256)
    client = node.wire()
    client.call(Basic.Consume(queue=queue))
    while depth(node, queue) > 4000:
        while not client.is_quiet():
            client.socket.recv(MIB)
    assert depth(node, queue) == 4000


def test_the_alarm_ends_when_a_blocked_transaction_hangs_up_with_its_socket_full(make_node):
    node = make_node(workers=1).start()
    queue, client = declare(node), node.wire(capabilities={})
    client.call(Tx.Select())
    limit_memory(node, 30 * MIB)
    client.send_until_stuck(itertools.repeat(wire.publish("", queue, bytes(30_000))))
    eventually(lambda: "memory resource limit alarm set" in node.log)
    client.socket.close()
    assert publishing_works(node)
