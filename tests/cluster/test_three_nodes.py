"""One cluster of real nodes, whose founder had messages before it was one."""

import pika
import pytest
from pamqp.commands import Basic

from tests.cluster.audit import Audit, leader_of
from tests.cluster.queue_rows import await_in_sync, row, set_policy
from tests.cluster.shared import shared_cluster, whole
from tests.support.traffic import Consumer, Publisher, declare, depth, drain, fill, numbers_of
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("three nodes"), pytest.mark.timeout(240)]


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, etcd_binary):
    """Only the first has an etcd member, which is quicker, and no test stops it."""
    with shared_cluster(tmp_path_factory) as cluster:
        founder, *others = [cluster.new_node(workers=workers) for workers in (2, 1, 2)]
        cluster.start(founder, *others)
        fill(founder, declare(founder, "earlier"), range(100))
        fill(founder, declare(founder, "earlier-quorum", queue_type="quorum"), range(100))
        cluster.append(founder)
        for node in others:
            cluster.join(node, "--ram")
        yield cluster


@pytest.fixture
def cluster(nodes):
    return whole(nodes)


def next_delivery(channel, queue):
    return next(channel.consume(queue, auto_ack=True, inactivity_timeout=30))


def test_a_single_nodes_messages_survive_its_becoming_a_cluster(cluster):
    await_in_sync(cluster[0], "earlier-quorum", *cluster)
    for queue in ("earlier", "earlier-quorum"):
        assert numbers_of(drain(cluster[2], queue)) == list(range(100))


@pytest.mark.parametrize("kind", ["classic", "mirrored", "quorum"])
def test_a_queue_is_filled_through_one_node_and_drained_through_another(cluster, kind):
    a, b, c = cluster
    set_policy(a, "^mirrored", {"ha-mode": "all"})
    queue = declare(a, kind, queue_type="quorum" if kind == "quorum" else "classic")
    await_in_sync(b, queue, *([a] if kind == "classic" else cluster))
    fill(b, queue, range(2000), size=lambda number: 300 if number % 500 else 3_000_000)
    assert depth(c, queue) == 2000
    channel = c.channel()
    channel.basic_nack(channel.basic_get(queue)[0].delivery_tag)
    channel.close()
    deliveries = drain(c, queue)
    assert numbers_of(deliveries) == list(range(2000))
    assert [delivery.number for delivery in deliveries if delivery.redelivered] == [0]


@pytest.mark.parametrize("reply_to", ["", "named-exclusive", "amq.rabbitmq.reply-to"])
def test_a_reply_finds_its_way_back_from_another_node(cluster, reply_to):
    a, b, c = cluster
    requests, client, server, replies = declare(a), b.channel(), c.channel(), []
    if not reply_to.startswith("amq."):
        reply_to = client.queue_declare(reply_to, exclusive=True).method.queue
    client.basic_consume(reply_to, lambda *delivery: replies.append(delivery[-1]), auto_ack=True)
    client.basic_publish("", requests, b"question", pika.BasicProperties(reply_to=reply_to))
    server.basic_publish("", next_delivery(server, requests)[1].reply_to, b"answer", mandatory=True)
    assert eventually(lambda: client.connection.process_data_events() or replies) == [b"answer"]


def test_a_ttl_of_zero_does_not_run_out_while_a_message_is_committed(cluster):
    a, b, c = cluster
    queue = declare(a, queue_type="quorum", message_ttl=0)
    fill(b, queue, [0])
    consumer = Consumer(c, queue)
    fill(b, queue, [1])
    assert consumer.take(1) == [(1, False, 1)]


def test_dead_letters_cross_nodes(cluster):
    a, b, c = cluster
    last = declare(c)
    middle = declare(b, message_ttl=1, dead_letter_exchange="", dead_letter_routing_key=last)
    first = declare(a, queue_type="quorum", dead_letter_exchange="", dead_letter_routing_key=middle)
    fill(c, first, range(200))
    consumer = Consumer(b, first)
    consumer.client.send(Basic.Nack(consumer.take(200)[-1].tag, multiple=True, requeue=False))
    assert numbers_of(Consumer(a, last).take(200)) == list(range(200))
    eventually(lambda: not any(row(a, queue)["messages"] for queue in (first, middle)))


def test_all_that_a_live_queue_holds_is_on_its_new_mirrors(cluster):
    a, b, c = cluster
    queue = declare(c, "converted")
    # More than a queue keeps in memory, so that some of each delivery mode are paged out.
    fill(a, queue, range(1500), size=10_000, persistent=lambda number: number % 3 == 0)
    assert c.stored_size("msg_store_transient") > 1 << 20
    holder = Consumer(b, queue, prefetch=10)
    assert numbers_of(holder.take(10)) == list(range(10))
    with Audit(queue, [a, b], persistent=False) as audit:
        audit.expect(range(1500))
        audit.advance()
        set_policy(a, "^converted", {"ha-mode": "all"})
        await_in_sync(a, queue, *cluster)
        audit.advance()
        c.kill()
        audit.advance()
        holder.client.goodbye()
        c.start()
        audit.finish(cluster)
        audit.assert_undisturbed(a, b)


def test_connected_clients_lose_nothing_when_the_leaders_node_is_killed(cluster):
    a, b, c = cluster
    queue = declare(c, queue_type="quorum")
    await_in_sync(a, queue, *cluster)
    with Audit(queue, cluster, b) as audit:
        audit.advance()
        assert leader_of(cluster, queue) is c
        c.kill()
        audit.advance(a, b)
        c.start()
        audit.finish(cluster)
        audit.assert_undisturbed(a, b)


def test_an_unreplicated_queue_is_refused_while_its_node_is_down(cluster):
    a, b, c = cluster
    queue = declare(c)
    fill(a, queue, range(10))
    consumer = Consumer(b, queue, prefetch=1)
    consumer.take(1)
    c.kill()
    assert Publisher(a, queue).send([10]).wait().nacked == [10]
    consumer.client.expect("Basic.Cancel")
    for attempt in (lambda one: one.queue_declare(queue, durable=True), lambda one: one.basic_get(queue)):
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match=r"404.*is down"):
            attempt(b.channel())
    c.start()
    assert numbers_of(drain(b, queue)) == list(range(10))
