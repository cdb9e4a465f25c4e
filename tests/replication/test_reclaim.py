"""What consumers on surviving nodes see when their queue's leader changes: nothing."""

import itertools

import pytest
from pamqp.commands import Basic, Channel, Tx

from broker.amqp.properties import Properties
from broker.replication.settled import CHECKPOINT_S, CLAIMS_IN_A_REQUEST
from tests.cluster.queue_rows import await_in_sync, perform, queue_names, row, set_policy
from tests.cluster.shared import form, shared_cluster, whole
from tests.support import wire
from tests.support.faulty_disk import FaultyDisk
from tests.support.traffic import Consumer, Publisher, body_for, declare, depth, drain, fill, numbers_of
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("reclaim"), pytest.mark.timeout(400)]

AHEAD_MAX = 1000  # How far a mark may be ahead of consumers that took a few dozen.


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, etcd_binary):
    with shared_cluster(tmp_path_factory) as cluster:
        yield form(cluster, [cluster.new_node(workers=workers) for workers in (1, 2, 1)])
        assert not any("serves without word" in node.log for node in cluster)


@pytest.fixture
def cluster(nodes):
    return whole(nodes)


def _drain(node):
    perform(node, "drain")
    perform(node, "revive")


CHANGES = {
    "drain": _drain,
    "node": lambda node: node.kill(),
    "worker": lambda node: node.kill_children("worker 0"),
    "store": lambda node: node.kill_children("msg_store_persistent"),
}


@pytest.fixture(
    params=[one if one == "drain" else pytest.param(one, marks=pytest.mark.long) for one in CHANGES]
)
def change(request):
    return request.param


def replicated(cluster, mirrored=False, **arguments):
    """Led by the first node."""
    if mirrored:
        set_policy(cluster[0], "^q-", {"ha-mode": "all"})
    queue = declare(cluster[0], **arguments, **({} if mirrored else {"queue_type": "quorum"}))
    await_in_sync(cluster[0], queue, *cluster)
    return queue


def counts(node, queue):
    depth(node, queue)  # It waits for a leader.
    found = row(node, queue)
    return found["messages_ready"], found["messages_unacknowledged"]


def consume(node, queue, channel_prefetch=0, prefetch=0, **arguments):
    client = node.wire()
    client.call(Basic.Qos(prefetch_count=channel_prefetch or prefetch, global_=bool(channel_prefetch)))
    client.call(Basic.Consume(queue=queue, arguments={f"x-{key}": one for key, one in arguments.items()}))
    return client


def number_of(delivery):
    return int(delivery.body[:10])


def test_deliveries_stay_held_and_every_outcome_counts(cluster, change):
    a, b, c = cluster
    dead = declare(c)
    queue = replicated(cluster, dead_letter_exchange="", dead_letter_routing_key=dead, delivery_limit=1)
    fill(b, queue, range(3000))
    consumer, getter = Consumer(b, queue, prefetch=10), c.wire()
    assert numbers_of(consumer.take(10)) == list(range(10))
    consumer.client.send(Basic.Nack(1, requeue=True))
    assert consumer.take(1) == [(0, True, 11)]
    assert [number_of(getter.call(Basic.Get(queue=queue))) for _ in range(2)] == [10, 11]

    CHANGES[change](a)
    getter.send(Basic.Ack(1))  # Most likely while no leader serves.
    eventually(lambda: counts(b, queue) == (2988, 11))
    assert consumer.client.is_quiet()

    consumer.client.send(Basic.Nack(2, requeue=True))
    again = consumer.client.expect("Basic.Deliver")
    assert (number_of(again), again.redelivered) == (1, True)
    assert Properties(again.properties).headers()["x-delivery-count"].plain == 1
    consumer.client.send(Basic.Reject(3, requeue=False), Basic.Nack(11, requeue=True))
    later = consumer.take(2)
    consumer.client.call(Basic.Cancel(consumer_tag=again.consumer_tag))
    consumer.client.goodbye(Basic.Ack(later[-1].tag, multiple=True))
    getter.goodbye()

    returned, *rest = drain(c, queue)
    assert (returned[:2], numbers_of(later + rest)) == ((11, True), list(range(12, 3000)))
    flagged = [one.number for one in later + rest if one.redelivered]
    assert flagged == list(range(12, 12 + len(flagged)))
    assert len(flagged) <= (0 if change == "drain" else AHEAD_MAX)
    eventually(lambda: depth(c, dead) == 2)
    assert numbers_of(drain(c, dead)) == [2, 0]


def test_acks_that_the_leader_had_not_passed_on_count(cluster):
    a, b, _ = cluster
    queue = replicated(cluster)
    fill(b, queue, range(20))
    consumer = Consumer(b, queue)
    consumer.take(20)
    a.children()["worker 0"].suspend()
    consumer.client.send(Basic.Ack(15, multiple=True))
    consumer.client.call(Basic.Qos())
    a.kill_children("worker 0")
    eventually(lambda: counts(b, queue) == (0, 5))
    consumer.client.goodbye()
    assert numbers_of(drain(b, queue)) == list(range(15, 20))


@pytest.mark.long
def test_a_reject_counts_though_its_letter_was_still_on_its_way(cluster):
    a, b, c = cluster
    dead = declare(c, "lone-dead-letters")
    queue = replicated(cluster, dead_letter_exchange="", dead_letter_routing_key=dead)
    fill(b, queue, [0])
    consumer = Consumer(b, queue)
    consumer.take(1)
    with c.frozen("worker 0"):
        consumer.client.send(Basic.Reject(1, requeue=False))
        assert consumer.client.is_quiet(1.5 * CHECKPOINT_S)
        a.kill_children("worker 0")
    eventually(lambda: counts(b, queue) == (0, 0) and depth(c, dead))
    assert consumer.client.is_quiet()
    consumer.client.goodbye()


@pytest.mark.long
def test_a_consumer_that_does_not_read_gets_no_new_credit(cluster):
    a, b, _ = cluster
    queue = replicated(cluster)
    fill(b, queue, range(400), size=100_000)
    consumer, idle = Consumer(b, queue), b.wire()

    def settled_count():
        before = counts(b, queue)[1]
        assert idle.is_quiet()
        return before == counts(b, queue)[1] and before

    held = eventually(settled_count)
    _drain(a)
    assert eventually(settled_count) == held < 400
    assert [one[:2] for one in consumer.take(400, ack=True)] == [(number, False) for number in range(400)]
    consumer.client.goodbye()


@pytest.mark.long
def test_more_deliveries_than_one_request_can_claim(cluster):
    a, b, _ = cluster
    queue, count = replicated(cluster), CLAIMS_IN_A_REQUEST + 5000
    fill(b, queue, range(count), size=10)
    consumer = Consumer(b, queue)
    consumer.take(count)
    _drain(a)
    assert counts(b, queue) == (0, count)
    consumer.client.goodbye(Basic.Ack(count - 1, multiple=True))
    assert numbers_of(drain(b, queue)) == [count - 1]


def test_the_single_active_consumer_and_the_line_behind_it_stay(cluster, change):
    a, b, c = cluster
    queue = replicated(cluster, single_active_consumer=True)
    line = [Consumer(node, queue) for node in (c, b, b, c)]
    fill(b, queue, [0])
    line[0].take(1)
    CHANGES[change](a)
    for number, consumer in enumerate(line, 1):
        fill(b, queue, [number])
        (taken,) = consumer.take(1)
        assert taken.number == number
        consumer.client.goodbye(Basic.Ack(taken.tag, multiple=True))
    assert counts(b, queue) == (0, 0)


def test_a_shared_prefetch_count_holds(cluster, change):
    a, b, c = cluster
    queue, other = replicated(cluster), declare(c)
    fill(b, queue, range(10))
    client = consume(b, queue, channel_prefetch=4)
    assert [number_of(client.expect("Basic.Deliver")) for _ in range(4)] == [0, 1, 2, 3]
    client.call(Basic.Consume(queue=other))
    CHANGES[change](a)
    eventually(lambda: counts(b, queue) == (6, 4))
    assert client.is_quiet()
    client.send(Basic.Ack(2, multiple=True))
    assert [number_of(client.expect("Basic.Deliver")) for _ in range(2)] == [4, 5]
    assert counts(b, queue) == (4, 4)
    client.goodbye()


def test_priorities_and_a_backlog_on_disk_keep_their_order(cluster, change):
    a, b, _ = cluster
    queue = replicated(cluster, mirrored=True, max_priority=3, queue_mode="lazy")
    fill(b, queue, range(600), size=20_000, priority=lambda number: number % 3)
    expected = sorted(range(600), key=lambda number: -(number % 3))
    consumer = Consumer(b, queue, prefetch=250)
    assert numbers_of(consumer.take(250)) == expected[:250]
    CHANGES[change](a)
    eventually(lambda: counts(b, queue) == (350, 250))
    consumer.client.send(Basic.Ack(100, multiple=True))
    assert numbers_of(consumer.take(100)) == expected[250:350]
    consumer.client.goodbye()
    assert numbers_of(drain(b, queue)) == expected[100:]


def test_what_is_held_neither_expires_nor_fills_the_queue(cluster, change):
    a, b, c = cluster
    dead = declare(c)
    queue = replicated(cluster, max_length=2, dead_letter_exchange="", dead_letter_routing_key=dead)
    consumer = Consumer(b, queue, prefetch=3)
    for number in range(3):
        fill(b, queue, [number], expiration_ms=0)
        consumer.take(1)
    fill(b, queue, [3, 4])
    CHANGES[change](a)
    eventually(lambda: counts(b, queue) == (2, 3))
    consumer.client.send(Basic.Ack(2, multiple=True))
    assert numbers_of(consumer.take(2)) == [3, 4]
    consumer.client.goodbye(Basic.Ack(5), Basic.Ack(4))
    eventually(lambda: depth(c, dead))
    assert (numbers_of(drain(c, dead)), drain(b, queue)) == ([2], [])


def test_an_auto_delete_queue_keeps_its_consumer_and_goes_with_it(cluster):
    a, b, _ = cluster
    set_policy(a, "^fleeting", {"ha-mode": "all"})
    a.channel().queue_declare("fleeting", durable=True, auto_delete=True)
    await_in_sync(a, "fleeting", *cluster)
    consumer = Consumer(b, "fleeting")
    _drain(a)
    fill(b, "fleeting", [1])
    assert consumer.take(1) == [(1, False, 1)]
    consumer.client.goodbye()
    assert "fleeting" not in queue_names(b)


def test_a_queue_that_becomes_mirrored_keeps_its_consumers_deliveries(cluster):
    a, b, _ = cluster
    queue = declare(a, "becoming")
    fill(b, queue, range(200), persistent=lambda number: number % 2)
    consumer = Consumer(b, queue, prefetch=10)
    consumer.take(10)
    set_policy(a, "^becoming", {"ha-mode": "all"})
    await_in_sync(a, queue, *cluster)
    eventually(lambda: counts(b, queue) == (190, 10))
    consumer.client.send(Basic.Ack(10, multiple=True))
    assert [one[:2] for one in consumer.take(10)] == [(number, False) for number in range(10, 20)]
    consumer.client.goodbye()


def test_a_commit_of_a_delivery_that_was_taken_back_has_no_effect(cluster):
    a, b, c = cluster
    source, results = declare(a, "lone-source"), declare(c)
    fill(b, source, [1])
    client = b.wire()
    client.call(Tx.Select())
    tag = client.call(Basic.Get(queue=source)).delivery_tag
    client.send(Basic.Ack(tag), wire.publish("", results, body_for(1, 100), wire.PERSISTENT))
    a.kill_children("worker 0")
    assert depth(b, source) == 1
    client.send(Tx.Commit())
    assert "nothing was committed" in client.expect("Channel.Close").reply_text
    assert depth(b, results) == 0


def _publishes(queue, count):
    return [wire.publish("", queue, body_for(number, 100), wire.PERSISTENT) for number in range(count)]


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_close_ok_waits_until_another_nodes_queue_has_everything(cluster, kind):
    a, b, c = cluster
    queue = replicated(cluster) if kind == "quorum" else declare(a, "lone-closing")
    client = b.wire()
    client.send(*_publishes(queue, 1))
    eventually(lambda: depth(c, queue) == 1)
    client.call(Basic.Get(queue=queue))
    publisher = b.wire()
    with a.frozen("worker 0"):
        publisher.send(*_publishes(queue, 50), Channel.Close(200, "", 0, 0))
        client.send(Channel.Close(200, "", 0, 0))
        assert publisher.is_quiet()
        assert client.is_quiet(0)
    for one in (client, publisher):
        one.expect("Channel.CloseOk")
    assert depth(c, queue) == 51


@pytest.mark.long
@pytest.mark.parametrize("are_on_their_way", [False, True])
def test_close_ok_does_not_wait_for_a_dead_node(cluster, are_on_their_way):
    a, b, _ = cluster
    queue, client, earlier = declare(a, f"lone-dead-{are_on_their_way}"), b.wire(), len(b.log)
    fill(b, queue, [0])
    client.call(Basic.Get(queue=queue))
    if are_on_their_way:
        a.children()["worker 0"].suspend()
        client.send(*_publishes(queue, 5))
        client.call(Basic.Qos())
    a.kill()
    client.goodbye(*_publishes(queue, 0 if are_on_their_way else 5))
    eventually(lambda: "cannot be reached: 5 messages" in b.log[earlier:])


def test_a_publisher_without_confirms_waits_for_another_nodes_failing_disk(
    make_cluster, faulty_disk_library, tmp_path
):
    disk = FaultyDisk(faulty_disk_library, tmp_path / "switches")
    a, b = make_cluster(2, ram=1, workers=1, env=disk.env)
    queue, probe, client = declare(a), Publisher(b, declare(a)), b.wire()
    with disk.fault("EIO", f"{a.name}/msg_store_persistent"):
        eventually(lambda: probe.send(range(100)).wait().nacked)
        sent, rest = client.send_until_stuck(
            wire.publish("", queue, body_for(number, 4000), wire.PERSISTENT) for number in itertools.count()
        )
    client.goodbye(rest)
    assert numbers_of(drain(b, queue)) == list(range(sent))
