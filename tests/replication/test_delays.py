"""What a delayed exchange holds is replicated, and comes out once, in order and not early."""

import json
from concurrent.futures import ThreadPoolExecutor

import pika
import pytest

from tests.cluster.queue_rows import perform
from tests.cluster.shared import form, shared_cluster, whole
from tests.support.bounds import bounds
from tests.support.delays import (
    HOUR_MS,
    Sending,
    await_replicas,
    await_status,
    declare_delayed,
    delayed,
    released,
    send,
    status,
)
from tests.support.traffic import body_for, declare, depth, drain, numbers_of
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("delays"), pytest.mark.timeout(400)]

NUMBERS = list(range(1000))
ROUND = 20  # How many are released together.


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, etcd_binary):
    env = bounds(shipment_count=8, released_count=ROUND, retry_ms=100)
    with shared_cluster(tmp_path_factory) as cluster:
        yield form(cluster, [cluster.new_node(workers=workers, env=env) for workers in (1, 2, 1)])


@pytest.fixture
def cluster(nodes):
    return whole(nodes)


def replicated(cluster, *queues, **options):
    """It is led by the first node."""
    exchange = declare_delayed(cluster[0], *queues, **options)
    assert await_replicas(cluster[0], exchange, *cluster)["leader"] == cluster[0].name
    return exchange


def hand_over(node):
    assert perform(node, "drain")["moved"]
    perform(node, "revive")


def restart(node):
    perform(node, "stop_app")
    assert "may come twice" not in node.log
    perform(node, "start_app")


@pytest.mark.parametrize(("event", "durable"), [(hand_over, True), (hand_over, False), (restart, True)])
def test_a_planned_change_of_leader_during_a_release_repeats_nothing(cluster, event, durable):
    a, b, c = cluster
    queue = declare(b)
    exchange = replicated(cluster, queue, durable=durable)
    send(c, exchange, range(5), HOUR_MS, persistent=False)
    sending = Sending(c, exchange, NUMBERS, 200)
    eventually(lambda: depth(b, queue))

    event(a)

    assert sending.acked() == NUMBERS
    assert released(b, exchange, queue, left=5) == NUMBERS
    assert status(b, exchange)["leader"] != a.name


def test_they_outlive_their_leaders_node_and_more_are_taken_meanwhile(cluster):
    a, b, c = cluster
    early, late = declare(b), declare(b)
    flowing, waiting = replicated(cluster, early), replicated(cluster, late)
    due_s = send(c, waiting, NUMBERS[:500], 4000, persistent=False)
    send(c, flowing, NUMBERS, 100)
    eventually(lambda: depth(b, early))

    a.kill()

    send(c, waiting, NUMBERS[500:], 4000)
    for got in (released(b, waiting, late, due_s), released(b, flowing, early)):
        assert list(dict.fromkeys(got)) == NUMBERS
        assert len(got) <= len(NUMBERS) + ROUND
    a.start()
    await_replicas(a, flowing, *cluster)
    assert depth(b, early) == depth(b, late) == 0


def test_a_leader_that_was_replaced_while_it_stood_still_releases_nothing(cluster):
    a, b, c = cluster
    queue = declare(b)
    exchange = replicated(cluster, queue)
    send(c, exchange, NUMBERS[:ROUND], 3000)
    with cluster.frozen(a):
        eventually(lambda: depth(b, queue) >= ROUND, 120)

    await_replicas(a, exchange, *cluster)
    send(a, exchange, [ROUND], 1)
    assert released(b, exchange, queue) == NUMBERS[: ROUND + 1]


def test_those_that_wait_for_a_targets_node_move_with_the_leader(cluster):
    a, b, c = cluster
    absent, deleted, present = declare(c), declare(c), declare(b)
    exchange = replicated(cluster, absent, deleted, present)
    c.stop()
    send(b, exchange, NUMBERS[:100], 1)
    await_status(b, exchange, messages_delayed=0, messages_held_up=200)
    assert "wait for a confirm from queue" in b.ctl("list_delayed_exchanges")
    assert numbers_of(drain(b, present)) == NUMBERS[:100]

    hand_over(a)
    perform(b, "delete_queue", vhost="/", name=deleted)
    await_status(b, exchange, leader=b.name, messages_held_up=100)
    c.start()

    assert released(b, exchange, absent) == NUMBERS[:100]
    assert depth(b, present) == 0


def test_they_are_released_during_an_alarm(cluster):
    a, b, _ = cluster
    queue = declare(b)
    exchange = replicated(cluster, queue)
    send(b, exchange, NUMBERS, 1000)
    a.ctl("set_vm_memory_high_watermark", "absolute", "1MB")
    try:
        hand_over(a)
        eventually(lambda: depth(b, queue) >= len(NUMBERS), 120)
    finally:
        a.ctl("set_vm_memory_high_watermark", "0.6")
    assert released(b, exchange, queue) == NUMBERS


def test_they_outlive_a_crash_of_every_node_and_go_with_their_exchange(cluster):
    a, b, c = cluster
    queue = declare(b)
    kept, deleted = replicated(cluster, queue), replicated(cluster, queue)
    send(c, deleted, range(100), HOUR_MS)
    send(c, kept, range(7), HOUR_MS, persistent=False)
    perform(c, "delete_exchange", vhost="/", name=deleted)
    declare_delayed(b, queue, name=deleted)
    for node in cluster:
        node.kill()
    cluster.start()

    await_status(a, kept, messages_delayed=7)
    await_status(a, deleted, messages_delayed=0)
    due_s = send(a, kept, NUMBERS, 300)
    assert released(b, kept, queue, due_s, left=7) == NUMBERS


def test_the_commands_for_replicas_count_them(cluster):
    a, b, c = cluster
    for row in perform(a, "list_delayed_exchanges"):
        perform(a, "delete_exchange", vhost="/", name=row["name"])
    exchanges = [replicated(cluster) for _ in range(3)]
    first = exchanges[0]
    send(a, first, range(9), HOUR_MS)

    assert [row["by_type"] for row in perform(a, "rebalance")] == [{"delay": 1}] * 3
    assert "no delayed exchange 'q'" in a.run("leveretctl", "list_replicas", "--exchange", "q").stderr
    assert not perform(b, "list_quorum_critical")

    assert set(exchanges) <= set(a.ctl("shrink", c.name).split())
    await_replicas(a, first, a, b)
    critical = b.run("leveretctl", "check_if_node_is_quorum_critical")
    assert critical.returncode == 69
    assert f"delayed exchange '{first}' in vhost '/'" in critical.stderr

    a.ctl("add_member", "--exchange", first, c.name, "--membership", "voter")
    a.ctl("grow", c.name, "all", "--membership", "voter")
    rows = json.loads(a.ctl("list_replicas", "--exchange", first, "--formatter", "json"))
    assert [row["status"] for row in rows] == ["in sync"] * 3
    await_status(c, first, messages_delayed=9)


def test_a_stall_is_reported_and_forgetting_a_node_loses_nothing(make_cluster):
    a, b, c = cluster = make_cluster(3, ram=2, workers=1, plugins="rabbitmq_management")
    queue = declare(a)
    exchange = declare_delayed(b, queue)
    await_replicas(a, exchange, *cluster)
    send(b, exchange, range(9), HOUR_MS)

    b.kill()
    c.kill()

    await_status(a, exchange, state="stalled")
    named = f"elayed exchange '{exchange}' in vhost '/'"
    assert "it needs 2 replicas in sync" in a.ctl("list_delayed_exchanges")
    assert named in a.ctl("cluster_status")
    assert (
        named in a.run("leveret-diagnostics", "check_for_quorum_queues_without_an_elected_leader", ".").stderr
    )
    eventually(lambda: f"{named} can neither take" in a.run("leveretctl", "doctor").stdout)
    sending = Sending(a, exchange, NUMBERS[:50], 1)
    a.wire().send(*(delayed(exchange, number, 1) for number in NUMBERS[50:60]))

    assert "gone" not in a.ctl("forget_cluster_node", b.name) + a.ctl("forget_cluster_node", c.name)

    assert sending.acked() == NUMBERS[:50]
    eventually(lambda: depth(a, queue) >= 60)
    assert sorted(released(a, exchange, queue, left=9)) == NUMBERS[:60]


@pytest.mark.long
def test_what_a_single_node_holds_is_replicated_when_others_join_it(make_cluster):
    cluster = make_cluster(1)
    founder = cluster[0]
    queue = declare(founder)
    exchange = declare_delayed(founder, queue)
    send(founder, exchange, range(40), HOUR_MS, persistent=False)
    joining = [cluster.new_node(workers=1) for _ in range(2)]
    cluster.start(*joining)
    sent, publisher = [], founder.channel()
    with ThreadPoolExecutor(1) as pool:
        joined = pool.submit(lambda: [cluster.join(node, "--ram") for node in joining])
        while not (joined.done() and len(status(founder, exchange)["in_sync"]) == 3):
            soon = pika.BasicProperties(headers={"x-delay": 50})
            publisher.basic_publish(exchange, "", body_for(len(sent), 50), soon)
            sent.append(len(sent))
            assert not (joined.done() and joined.exception())

    assert released(founder, exchange, queue, left=40) == sent
    perform(founder, "drain")
    assert await_status(joining[0], exchange, messages_delayed=40)["leader"] != founder.name
