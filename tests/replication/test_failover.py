"""What clients see of a quorum queue when its nodes stop, or its leader is rebuilt."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from pamqp.commands import Basic, Tx

from tests.cluster.audit import declare_quorum, stored
from tests.cluster.queue_rows import await_in_sync, perform, row, set_policy
from tests.cluster.shared import form, shared_cluster, whole
from tests.support import wire
from tests.support.traffic import (
    Consumer,
    Flood,
    Publisher,
    body_for,
    declare,
    depth,
    drain,
    fill,
    numbers_of,
    properties,
)
from tests.support.waiting import eventually

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("failover"), pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, etcd_binary):
    with shared_cluster(tmp_path_factory) as cluster:
        yield form(cluster, [cluster.new_node(workers=1) for _ in range(3)])


@pytest.fixture
def cluster(nodes):
    return whole(nodes)


@pytest.mark.parametrize("absent", [2, 1], ids=["the last to stop", "the second to stop"])
def test_a_majority_serves_after_every_node_has_stopped(cluster, absent):
    a, b, c = cluster
    queue = declare_quorum(cluster, a)
    fill(a, queue, range(100))
    a.stop()
    await_in_sync(b, queue, b, c)
    fill(b, queue, range(100, 200))
    b.stop()
    c.stop()
    cluster.start(a, cluster[3 - absent])
    fill(a, queue, range(200, 300))
    assert numbers_of(drain(a, queue)) == list(range(300))
    cluster[absent].start()
    await_in_sync(a, queue, *cluster)
    assert drain(cluster[absent], queue) == []


@pytest.mark.parametrize("process", ["msg_store_persistent", "worker 0"])
def test_what_was_sent_once_is_stored_once_when_a_process_of_the_leader_is_killed(cluster, process):
    a, b, c = cluster
    queue = declare_quorum(cluster, a)
    publisher = Publisher(b, queue).send(range(100)).wait()
    store = a.children()["msg_store_persistent"]
    store.suspend()
    publisher.send(range(100, 400))
    eventually(lambda: len(stored(c, queue)) == 400)
    a.kill_children(process)
    if process != "msg_store_persistent":
        store.resume()
    publisher.wait().send(range(400, 500)).wait()
    assert numbers_of(drain(b, queue)) == list(range(500))
    # A worker that starts again and still leads has forgotten its senders.
    assert set(publisher.nacked) <= set(range(100, 400) if process == "worker 0" else ())


def test_what_was_sent_once_is_stored_once_when_a_queue_becomes_mirrored(cluster):
    a, b, _ = cluster
    queue = declare(a, "late")
    with Flood(b, queue, burst=200) as flood:
        flood.advance()
        set_policy(a, "^late", {"ha-mode": "all"})
        await_in_sync(a, queue, *cluster)
        flood.advance()
    assert (numbers_of(drain(b, queue)), flood.nacked) == (flood.acked, [])


@pytest.fixture
def pipeline(cluster):
    """A queue with one message that the first node leads, and one for results on the last."""
    a, _, c = cluster
    source = declare_quorum(cluster, a)
    fill(a, source, [1])
    yield source, declare(c)
    perform(a, "revive")


@pytest.mark.parametrize("by", ["get", "consume"])
def test_a_commit_after_a_drain_of_its_inputs_leader_takes_full_effect(cluster, pipeline, by):
    (a, b, _), (source, results) = cluster, pipeline
    channel = b.channel(confirms=False)
    channel.tx_select()
    method, _, body = channel.basic_get(source) if by == "get" else next(channel.consume(source))
    channel.basic_ack(method.delivery_tag)
    channel.basic_publish("", results, body)
    perform(a, "drain")
    channel.tx_commit()
    assert (row(b, source)["messages"], numbers_of(drain(b, results))) == (0, [1])


def begin_slow_commit(node, source, results):
    """It waits for the store of `results`, which the caller has frozen."""
    consumer = Consumer(node, source)
    tag = consumer.take(1)[0].tag
    consumer.client.call(Tx.Select())
    result = wire.publish("", results, body_for(1, 100), properties(persistent=True))
    consumer.client.send(Basic.Ack(tag), result, Tx.Commit())
    eventually(lambda: depth(node, results) == 1)
    return consumer.client


@pytest.mark.parametrize("change", ["drain", "crash"])
def test_a_commit_outlasts_its_inputs_leader(cluster, pipeline, change):
    (a, b, c), (source, results) = cluster, pipeline
    with ThreadPoolExecutor() as pool, c.frozen("msg_store_persistent"):
        client = begin_slow_commit(b, source, results)
        pool.submit(perform, a, "drain") if change == "drain" else a.kill_children("worker 0")
        eventually(lambda: change == "crash" or row(b, source)["leader"] != a.name)
    client.expect("Tx.CommitOk")
    client.goodbye()
    assert (drain(b, source), numbers_of(drain(b, results))) == ([], [1])
