"""What clients see of a quorum queue when its nodes stop, or its leader is rebuilt."""

import pytest

from tests.cluster.audit import declare_quorum
from tests.cluster.queue_rows import await_in_sync
from tests.cluster.shared import form, shared_cluster, whole
from tests.support.traffic import drain, fill, numbers_of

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
