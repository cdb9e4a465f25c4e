"""Dead letters and delayed messages on their way between nodes, through stops, hand-overs and crashes."""

import pytest
from pamqp.commands import Basic, Exchange, Queue

from tests.cluster.audit import declare_quorum
from tests.cluster.queue_rows import await_in_sync, perform, row
from tests.cluster.shared import form, shared_cluster, whole
from tests.crossings.test_dying import AT_LEAST_ONCE, call, fanout, feeding, full_queue, make_room, set_policy
from tests.support import wire
from tests.support.bounds import bounds
from tests.support.traffic import Consumer, body_for, declare, depth, drain, fill, numbers_of
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("letters"), pytest.mark.timeout(400)]

NUMBERS = range(2000)
PATIENCE_S = 120


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, etcd_binary):
    """Small shipments keep letters on their way for long."""
    env = bounds(shipment_count=8, dead_letters_size=8000, released_count=20, retry_ms=100)
    with shared_cluster(tmp_path_factory) as cluster:
        yield form(cluster, [cluster.new_node(workers=1, env=env) for _ in range(3)])


@pytest.fixture
def cluster(nodes):
    return whole(nodes)


def replicated(cluster, node, **arguments):
    queue = declare(node, **{"queue_type": "quorum"} | arguments)
    await_in_sync(node, queue, *cluster)
    return queue


def arrived(node, queue, *sources):
    """Once the sources have let go of everything, which a repeat would come before."""
    eventually(lambda: depth(node, queue) >= len(NUMBERS), PATIENCE_S)
    eventually(lambda: not any(row(node, source)["messages"] for source in sources), PATIENCE_S)
    return sorted(numbers_of(drain(node, queue)))


def restart(node):
    perform(node, "stop_app")
    assert "may come twice" not in node.log
    perform(node, "start_app")


def hand_over(node):
    assert perform(node, "drain")["moved"]
    perform(node, "revive")


@pytest.mark.parametrize("event", [restart, hand_over])
def test_letters_are_not_repeated_when_their_queues_change_leader(cluster, event):
    a, b, _ = cluster
    near, far = declare_quorum(cluster, a), declare(b)
    source = replicated(cluster, a, dead_letter_exchange=fanout(a, near, far))
    fill(a, source, NUMBERS)
    set_policy(a, source, {"message-ttl": 0})
    eventually(lambda: depth(b, far))

    event(a)

    assert row(b, source)["leader"] != a.name
    assert arrived(b, near, source) == arrived(b, far) == list(NUMBERS)


def test_letters_are_not_repeated_when_their_targets_node_stops(cluster):
    a, b, _ = cluster
    target = declare(a)
    source = feeding(b, target)
    fill(b, source, NUMBERS)
    set_policy(b, source, {"message-ttl": 0})
    eventually(lambda: depth(b, target))

    restart(a)

    assert arrived(b, target, source) == list(NUMBERS)


@pytest.mark.parametrize("stopped", ["exchange", "queue"])
def test_delayed_messages_are_not_repeated_when_a_node_stops(cluster, stopped):
    a, b, _ = cluster
    queue, client, arguments = declare(b), a.wire(), {"x-delayed-type": "fanout"}
    client.call(Exchange.Declare(0, queue, "x-delayed-message", durable=True, arguments=arguments))
    client.call(Queue.Bind(queue=queue, exchange=queue))
    properties = b"\x30\x00" + wire.table((b"x-delay", b"I" + (300).to_bytes(4))) + b"\x02"
    client.goodbye(*(wire.publish(queue, "", body_for(number, 50), properties) for number in NUMBERS))
    eventually(lambda: depth(b, queue))

    restart(a if stopped == "exchange" else b)

    assert arrived(a, queue) == list(NUMBERS)


def test_letters_wait_for_a_full_target_through_a_hand_over_and_a_crash(cluster):
    a, b, c = cluster
    target, witness = full_queue(c), declare(c)
    source = replicated(cluster, a, **AT_LEAST_ONCE, dead_letter_exchange=fanout(a, target, witness))
    fill(b, source, NUMBERS[:100], 10_000, expiration_ms=0)
    fill(b, source, NUMBERS[100:200])
    consumer = Consumer(b, source)
    assert numbers_of(consumer.take(100)) == list(NUMBERS[100:200])
    consumer.client.goodbye(Basic.Nack(100, multiple=True, requeue=False))
    eventually(lambda: depth(c, witness) == 200)

    def passes_live_messages(node):
        fill(node, source, [7000, 7001])
        assert call(node, Basic.Get(queue=source, no_ack=True)).body == body_for(7000, 100)
        assert numbers_of(drain(node, source)) == [7001]

    passes_live_messages(c)
    hand_over(a)
    passes_live_messages(a)
    await_in_sync(a, source, *cluster)
    leader = next(node for node in cluster if node.name == row(a, source)["leader"])
    leader.kill()
    passes_live_messages(a)
    leader.start()

    make_room(a, target)
    eventually(lambda: depth(a, target) >= 200, PATIENCE_S)
    assert [sorted(numbers_of(drain(a, one))) for one in (target, witness)] == [list(range(200))] * 2
