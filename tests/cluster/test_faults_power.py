"""kill -9 leaves the page cache, so here whatever was not synced is thrown away too."""

import contextlib

import pytest

from tests.cluster.audit import Audit, declare_quorum, leader_of
from tests.cluster.conftest import Cluster
from tests.cluster.power import Drive, require_loop_devices
from tests.cluster.queue_rows import await_in_sync
from tests.cluster.shared import form

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]


@pytest.fixture
def drives(make_node, etcd_binary):
    """A running cluster's nodes, each with the drive that holds all its data, etcd's too."""
    require_loop_devices()
    cluster, drives = Cluster(make_node), {}
    with contextlib.ExitStack() as mounted:
        for node in (cluster.new_node(workers=1) for _ in range(3)):
            drives[node] = Drive(node.directory)
            mounted.callback(drives[node].remove)
            mounted.callback(node.close)
        yield form(cluster, list(drives)), drives


def test_a_power_cut_on_one_node_or_on_all_loses_nothing_that_was_confirmed(drives):
    cluster, drives = drives
    queue = declare_quorum(cluster, cluster[2])
    # With no consumer, a confirmed message is nowhere but on the disks.
    with Audit(queue, cluster) as audit:
        for everywhere in (False, True, False, True):
            audit.advance(bursts=20)
            await_in_sync(cluster[0], queue, *cluster)
            dark = cluster if everywhere else [leader_of(cluster, queue)]
            with contextlib.ExitStack() as at_once:
                for node in dark:
                    at_once.enter_context(cluster.frozen(node))
                for node in dark:
                    node.kill()
            for node in dark:
                drives[node].lose_power()
            cluster.start(*dark)
        audit.finish(cluster)
