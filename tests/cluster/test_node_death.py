"""What follows at once when a node dies, and what does not when it only seems to."""

import pika
import pytest

from tests.cluster.audit import declare_quorum
from tests.cluster.queue_rows import await_in_sync, perform, queue_names, row
from tests.cluster.shared import form, shared_cluster, whole
from tests.support.traffic import Flood, declare, drain, fill, numbers_of
from tests.support.waiting import eventually

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("node death"), pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, etcd_binary):
    with shared_cluster(tmp_path_factory) as cluster:
        yield form(cluster, [cluster.new_node(workers=1) for _ in range(3)])


@pytest.fixture
def cluster(nodes):
    return whole(nodes)


def said(nodes, words):
    return sum(node.log.count(words) for node in nodes)


def fanout_with_exclusive_queues(owner, healthy, exchange):
    """Returns the owner's channel, and the names of its two queues."""
    channel = owner.channel()
    channel.exchange_declare(exchange, "fanout")
    names = [channel.queue_declare(name, exclusive=True).method.queue for name in ("", f"{exchange}.own")]
    for name in (*names, healthy):
        channel.queue_bind(name, exchange)
    return channel, names


@pytest.mark.parametrize("leads_etcd", [False, True])
def test_survivors_end_a_dead_nodes_lease_and_have_etcd_elect_without_waiting(cluster, leads_etcd):
    leader = cluster.leader()
    doomed = leader if leads_etcd else next(node for node in cluster if node is not leader)
    survivors = [node for node in cluster if node is not doomed]
    queue = declare_quorum(cluster, doomed)
    words = (f"node {doomed.name} has died", "is asked to stand", "left to notice")
    before = [said(survivors, one) for one in words]
    with Flood(survivors[0], queue) as flood:
        flood.advance()
        doomed.kill()
        await_in_sync(survivors[0], queue, *survivors)
        flood.advance()
    eventually(lambda: said(survivors, words[0]) > before[0])
    assert said(survivors, words[1]) > before[1] or not leads_etcd
    assert said(survivors, words[2]) == before[2]
    assert set(flood.acked) <= set(numbers_of(drain(survivors[1], queue)))


def test_a_dead_nodes_exclusive_queues_cause_no_nack_and_lock_nobody_out(cluster):
    a, b, c = cluster
    healthy = declare(a)
    _, names = fanout_with_exclusive_queues(c, healthy, "dying")
    with Flood(a, "", exchange="dying") as flood:
        flood.advance()
        reconnected = b.channel()
        c.kill()
        reconnected.queue_declare(names[1], exclusive=True)
        flood.advance()
        eventually(lambda: names[0] not in queue_names(a) | queue_names(b))
        flood.advance()
    assert not flood.nacked
    cluster.start(c)
    assert row(c, names[1])["leader"] == b.name


def test_a_node_that_was_taken_for_dead_closes_the_connections_that_lost_queues_and_no_others(cluster):
    a, b, c = cluster
    healthy = declare(a)
    owner, names = fanout_with_exclusive_queues(c, healthy, "frozen")
    bystander, successor = c.channel(), b.channel()
    with cluster.frozen(c):
        fill(a, "", range(5), exchange="frozen")
        eventually(lambda: not set(names) & queue_names(b))
        successor.queue_declare(names[1], exclusive=True)
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match=r"320.*taken for dead"):
        eventually(lambda: owner.connection.process_data_events(0.1))
    eventually(lambda: all(set(names) & queue_names(node) == {names[1]} for node in cluster))
    successor.queue_purge(names[1])
    assert bystander.queue_declare(healthy, passive=True).method.message_count == 5


def test_a_node_that_answers_keeps_its_exclusive_queues_without_a_lease(cluster):
    a, _, c = cluster
    owner, names = fanout_with_exclusive_queues(c, declare(a), "answering")
    with c.frozen("msg_store_transient"):
        eventually(lambda: perform(a, "count_online_nodes") == 2)
    eventually(lambda: perform(a, "count_online_nodes") == 3)
    fill(a, "", range(3), exchange="answering")
    assert [owner.queue_purge(name).method.message_count for name in names] == [3, 3]
