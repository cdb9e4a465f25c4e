"""A pod is replaced in the midst of an upgrade."""

import shutil

import pytest

from tests.cluster.audit import declare_quorum
from tests.cluster.operating import listing, names
from tests.cluster.queue_rows import await_in_sync
from tests.support.traffic import drain, fill, numbers_of


@pytest.mark.long
@pytest.mark.timeout(400)
def test_a_wiped_node_of_this_version_takes_its_place_among_nodes_of_the_release(make_cluster, release):
    cluster = make_cluster(0)
    cluster += [cluster.new_node(workers=1) for _ in range(3)]
    first, second, third = cluster
    listing(cluster)
    for node in cluster:
        release.install_on(node)
        node.start()
    fill(third, queue := declare_quorum(cluster, third), range(50))
    third.kill()
    shutil.rmtree(third.data_dir)
    release.replace_on(third)

    third.start()

    await_in_sync(first, queue, *cluster)
    assert cluster.status(third)["etcd"]["answering"] == names(*cluster)
    second.restart()
    first.kill()
    assert numbers_of(drain(third, queue)) == list(range(50))
