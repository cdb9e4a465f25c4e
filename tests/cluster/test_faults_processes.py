"""Nodes and their processes are killed and frozen, and their disks hang and fail, under load."""

import pytest

from tests.cluster.audit import Audit, declare_quorum, leader_of
from tests.cluster.queue_rows import await_in_sync, perform, row
from tests.cluster.shared import form, shared_cluster, whole
from tests.support.faulty_disk import FaultyDisk
from tests.support.waiting import eventually

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]

RESUMED_WITHIN_S = 15


def but(cluster, *nodes):
    return [node for node in cluster if node not in nodes]


@pytest.fixture(scope="module")
def disk(faulty_disk_library, tmp_path_factory):
    return FaultyDisk(faulty_disk_library, tmp_path_factory.mktemp("disk") / "switches")


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, etcd_binary, disk):
    with shared_cluster(tmp_path_factory) as cluster:
        yield form(cluster, [cluster.new_node(workers=1, env=disk.env) for _ in range(3)])


@pytest.fixture
def cluster(nodes):
    return whole(nodes)


@pytest.fixture
def resumes(record_property):
    def check(audit, *nodes):
        record_property("resumed_s", resumed_s := audit.advance(*nodes))
        assert resumed_s < RESUMED_WITHIN_S

    return check


@pytest.mark.parametrize("leads_etcd", [False, True])
@pytest.mark.parametrize("leads_queue", [True, False])
def test_confirms_resume_after_a_node_is_killed(cluster, resumes, leads_queue, leads_etcd):
    doomed = cluster.leader() if leads_etcd else but(cluster, cluster.leader())[0]
    survivors = but(cluster, doomed)
    queue = declare_quorum(cluster, doomed if leads_queue else survivors[0])
    with Audit(queue, cluster, survivors[1]) as audit:
        audit.advance()
        doomed.kill()
        resumes(audit, *survivors)
        doomed.start()
        audit.finish(cluster)
        audit.assert_undisturbed(*survivors)


def test_confirms_resume_after_any_one_process_is_killed(cluster, resumes):
    queue = declare_quorum(cluster, cluster[0])
    with Audit(queue, cluster, cluster[1]) as audit:
        for process in ("worker 0", "msg_store_persistent", "msg_store_transient"):
            for leads in (True, False):
                audit.advance()
                await_in_sync(cluster[0], queue, *cluster)
                leader = leader_of(cluster, queue)
                (leader if leads else but(cluster, leader)[0]).kill_children(process)
                resumes(audit)
        cluster.etcd_process(cluster.leader()).kill()
        resumes(audit)
        audit.finish(cluster)


def test_two_leaders_are_killed_in_quick_succession(cluster):
    """The second dies as soon as it is elected."""
    queue = declare_quorum(cluster, cluster[2])

    def kill_two():
        first = leader_of(cluster, queue)
        first.kill()
        second = eventually(lambda: {leader_of(cluster, queue, but(cluster, first)[0])} - {first}).pop()
        second.kill()
        cluster.start(first, second)

    with Audit(queue, cluster, cluster[0]) as audit:
        for _ in range(2):
            audit.advance()
            kill_two()
        audit.finish(cluster)


@pytest.mark.parametrize("leads_etcd", [False, True])
def test_a_leader_that_was_frozen_past_its_lease_confirms_nothing_alone(cluster, resumes, leads_etcd):
    frozen = cluster.leader() if leads_etcd else but(cluster, cluster.leader())[0]
    others, queue = but(cluster, frozen), declare_quorum(cluster, frozen)
    with Audit(queue, cluster) as audit:
        audit.advance()
        with cluster.frozen(frozen):
            resumes(audit, *others)
            eventually(lambda: perform(others[0], "count_online_nodes") == 2)
        audit.finish(cluster)
        audit.assert_undisturbed(*others)


@pytest.mark.parametrize("fault", ["stall", "EIO"])
@pytest.mark.parametrize("leads", [True, False])
def test_confirms_resume_without_a_node_whose_disk_hangs_or_fails(cluster, disk, resumes, leads, fault):
    a, b, c = cluster
    queue = declare_quorum(cluster, c if leads else a)
    with Audit(queue, cluster, b) as audit:
        audit.advance()
        with disk.fault(fault, str(c.data_dir / "msg_store_persistent")):
            resumes(audit)
            assert row(a, queue)["in_sync"] == sorted([a.name, b.name])
        audit.finish(cluster)
        audit.assert_undisturbed(a, b, c)
