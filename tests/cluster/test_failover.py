"""What clients see of a quorum queue when its nodes stop, or its leader is rebuilt."""

import pytest

from tests.cluster.audit import declare_quorum, stored
from tests.cluster.queue_rows import await_in_sync, set_policy
from tests.cluster.shared import form, shared_cluster, whole
from tests.support.traffic import Flood, Publisher, declare, drain, fill, numbers_of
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
