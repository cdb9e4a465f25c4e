"""Delayed messages where a target, or the disk, fails."""

import itertools

import pika
from pamqp.commands import Exchange, Queue

from tests.support import delays, wire
from tests.support.bounds import bounds
from tests.support.traffic import Publisher, body_for, declare, depth, drain, numbers_of
from tests.support.waiting import eventually


def delayed_fanout(node, *queues):
    client, arguments = node.wire(), {"x-delayed-type": "fanout"}
    client.call(Exchange.Declare(0, "later", "x-delayed-message", durable=True, arguments=arguments))
    for queue in queues:
        client.call(Queue.Bind(queue=queue, exchange="later"))
    return client


def delayed(number, size=100):
    properties = b"\x30\x00" + wire.table((b"x-delay", b"I" + (1).to_bytes(4))) + b"\x02"
    return wire.publish("later", "", body_for(number, size), properties)


def test_a_target_that_cannot_confirm_holds_up_no_other_and_nothing_comes_twice(make_node, disk):
    node = make_node(workers=1, env=disk.env | bounds(released_count=10, retry_ms=50)).start()
    healthy, failing = declare(node), declare(node, durable=False, queue_mode="lazy")
    client = delayed_fanout(node, healthy, failing)
    filler = Publisher(node, declare(node, queue_mode="lazy"))
    with disk.fault("ENOSPC", "/msg_store_transient"):
        eventually(lambda: filler.send(range(100), 5000, persistent=False).wait().nacked)
        client.send(*map(delayed, range(100)))
        eventually(lambda: depth(node, healthy) == 100)
        assert depth(node, failing) == 0
        assert f"wait for a confirm from queue '{failing}'" in node.log
    eventually(lambda: depth(node, failing) == 100)
    assert numbers_of(drain(node, failing)) == list(range(100))
    assert numbers_of(drain(node.restart(), healthy)) == list(range(100))


def test_a_publisher_without_confirms_loses_no_delayed_message_to_a_failing_disk(make_node, disk):
    node = make_node(workers=1, env=disk.env | bounds(retry_ms=50)).start()
    queue = declare(node)
    client, other = delayed_fanout(node, queue), Publisher(node, declare(node))
    with disk.fault("EIO"):
        eventually(lambda: other.send(range(100)).wait().nacked)
        sent, rest = client.send_until_stuck(delayed(number, 4000) for number in itertools.count())
    client.goodbye(rest)
    eventually(lambda: depth(node, queue) == sent)
    assert sorted(numbers_of(drain(node, queue))) == list(range(sent))


def test_what_a_full_queue_refuses_or_no_queue_is_bound_for_is_counted_and_logged(make_node):
    node = make_node(workers=1).start()
    full, roomy = declare(node, max_length=3, overflow="reject-publish"), declare(node)
    refused, unbound = delays.declare_delayed(node, full, roomy), delays.declare_delayed(node)
    for exchange in (refused, unbound):
        delays.send(node, exchange, range(10), 1)

    delays.await_status(node, refused, state="running", messages_delayed=0, messages_dropped=7)
    delays.await_status(node, unbound, messages_delayed=0, messages_dropped=10)
    assert (depth(node, full), depth(node, roomy)) == (3, 10)
    assert node.log.count(f"drops messages that are due, since queue '{full}' refuses them") == 1
    assert node.log.count("drops messages that are due, since no queue is bound") == 1


def test_headers_that_differ_within_a_run_are_kept_and_routed_by(make_node):
    node = make_node(workers=1).start()
    channel, odd, even = node.channel(confirms=False), declare(node), declare(node)
    source = declare(node, message_ttl=0, dead_letter_exchange="amq.headers")
    channel.exchange_declare("later", "x-delayed-message", arguments={"x-delayed-type": "headers"})
    channel.queue_bind(source, "later", arguments={"wanted": True})
    channel.queue_bind(even, "amq.headers", arguments={"parity": 0})
    channel.queue_bind(odd, "amq.headers", arguments={"parity": 1})
    channel.tx_select()
    for number in range(300):
        headers = {"x-delay": 5, "number": number, "parity": number % 2, "wanted": number % 3 > 0}
        channel.basic_publish(
            "later", "key", b"", pika.BasicProperties(headers=headers, message_id=str(number))
        )
    channel.tx_commit()

    eventually(lambda: depth(node, odd) + depth(node, even) == 200)
    for parity, queue in enumerate((even, odd)):
        got = [channel.basic_get(queue, auto_ack=True)[1] for _ in range(100)]
        wanted = [number for number in range(300) if number % 2 == parity and number % 3]
        assert [one.headers["number"] for one in got] == [int(one.message_id) for one in got] == wanted
        assert {(one.headers["x-delay"], one.headers["x-death"][0]["queue"]) for one in got} == {(-5, source)}
