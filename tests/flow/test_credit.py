"""No client, however fast it writes or slowly it reads, makes a buffer grow or holds up another."""

import itertools

import pytest
from pamqp.commands import Basic, Queue

from tests.support import wire
from tests.support.traffic import Consumer, body_for, declare, depth, drain, fill, numbers_of
from tests.support.waiting import eventually

MIB = 1 << 20


def assert_others_are_served(node):
    queue = declare(node, durable=False)
    fill(node, queue, range(10))
    assert numbers_of(drain(node, queue)) == list(range(10))


def endless_persistent(queue):
    return (wire.publish("", queue, body_for(n, 4000), wire.PERSISTENT) for n in itertools.count())


def test_a_publisher_that_outruns_the_disk_is_in_flow(node):
    queue, client, idle_memory = declare(node), node.wire(), node.memory()
    with node.frozen("msg_store_persistent"):
        sent, rest = client.send_until_stuck(endless_persistent(queue))
        assert node.memory() - idle_memory < 32 * MIB
        assert node.ctl("list_connections", "--silent", "state").split() == ["flow"]
        assert_others_are_served(node)
    client.goodbye(rest)
    assert numbers_of(drain(node, queue)) == list(range(sent))


def test_what_a_publisher_in_flow_wrote_before_it_hung_up_still_arrives(node):
    queue = declare(node)
    with node.frozen("msg_store_persistent"), node.wire() as client:
        sent, _ = client.send_until_stuck(endless_persistent(queue))
    eventually(lambda: depth(node, queue) == sent - 1)


@pytest.mark.parametrize("no_ack", [True, False])
def test_a_consumer_that_never_reads_gets_no_more_and_holds_up_nobody(node, no_ack):
    queue, idle_memory = declare(node, durable=False), node.memory()
    stuck = Consumer(node, queue, no_ack=no_ack)

    fill(node, queue, range(1600), 50_000)

    assert node.memory() - idle_memory < 60 * MIB
    others = numbers_of(drain(node, queue))
    assert len(others) > 1200
    assert sorted(others + numbers_of(stuck.take(1600 - len(others)))) == list(range(1600))


def test_gets_whose_answers_are_not_read_stop_taking_messages(node):
    queue, client = declare(node, durable=False), node.wire()
    fill(node, queue, range(300), 200_000)

    client.send(*[Basic.Get(queue=queue)] * 300)

    def steady_depth():
        before = depth(node, queue)
        return node.wire().is_quiet() and depth(node, queue) == before and [before]

    assert eventually(steady_depth)[0] > 200
    assert [client.next().body for _ in range(300)] == [body_for(number, 200_000) for number in range(300)]


def test_a_client_that_reads_no_returns_is_not_read_and_is_let_go_when_it_leaves(node):
    queue, client, idle_memory = declare(node), node.wire(), node.memory()
    fill(node, queue, [1])
    client.call(Basic.Get(queue=queue))

    client.send_until_stuck(itertools.repeat(wire.publish("", "nowhere", bytes(4000), mandatory=True)))

    assert node.memory() - idle_memory < 40 * MIB
    assert_others_are_served(node)
    client.socket.close()
    eventually(lambda: depth(node, queue) == 1)


def test_memory_is_given_back_after_a_drain(make_node):
    node = make_node(workers=2).start()
    queues, idle_memory = [declare(node) for _ in range(9)], node.memory()
    for queue in queues:
        fill(node, queue, range(2500), 3000)
    assert node.memory() > idle_memory + 60 * MIB

    for queue in queues:
        node.wire().call(Queue.Purge(queue=queue))

    eventually(lambda: node.memory() < idle_memory + 24 * MIB)
