"""Partitions, under each partition mode, with every client behind HAProxy."""

import pytest

from tests.cluster.audit import PATIENCE_S, Audit, declare_quorum
from tests.cluster.namespaces import ETCD, LINKS, Balancer, Network, require_namespaces
from tests.cluster.queue_rows import is_listening, perform, row
from tests.cluster.shared import form, shared_cluster
from tests.support.waiting import eventually

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]

MODES = ["pause_minority", "ignore", "autoheal", "pause_if_all_down"]
RESUMED_WITHIN_S = 15
NO_MAJORITY = "Definitions cannot change"


@pytest.fixture(scope="module")
def site(mode, tmp_path_factory, etcd_binary):
    require_namespaces()
    with Network(tmp_path_factory.mktemp("router")) as network, shared_cluster(tmp_path_factory) as cluster:
        network.open()
        setting = f"cluster_partition_handling = {mode}"
        nodes = [network.attach(cluster.new_node(setting, workers=1)) for _ in range(3)]
        for node in nodes if mode == "pause_if_all_down" else ():
            key = "cluster_partition_handling.pause_if_all_down.nodes"
            others = enumerate((other for other in nodes if other is not node), 1)
            with node.config_file.open("a") as config:
                config.writelines(f"{key}.{number} = {other.name}\n" for number, other in others)
        form(cluster, nodes)
        network.start_haproxy()
        yield network, cluster


@pytest.fixture
def network(site):
    return site[0]


@pytest.fixture
def cluster(site):
    return site[1]


def partitions(alone, others):
    outward, inward = [(alone, other) for other in others], [(other, alone) for other in others]
    return {
        "leader alone": (outward + inward, LINKS + ETCD),
        "one-way": (outward, LINKS + ETCD),
        "links only": (outward + inward, LINKS),
        "etcd only": (outward + inward, ETCD),
    }


@pytest.mark.parametrize("kind", ["leader alone", "one-way", "links only", "etcd only"])
@pytest.mark.parametrize("mode", MODES, scope="module")
def test_the_majority_goes_on_without_a_leader_that_is_cut_off(network, cluster, mode, kind, record_property):
    a, b, c = cluster
    queue, balancer = declare_quorum(cluster, c), Balancer()
    has_links, has_etcd = kind == "etcd only", kind == "links only"
    pauses = not has_etcd and (mode == "pause_minority" or (mode == "pause_if_all_down" and not has_links))
    with Audit(queue, [*cluster, balancer], b) as audit:
        audit.advance()
        with network.cut(*partitions(c, [a, b])[kind]):
            record_property("resumed_s", resumed_s := audit.advance(a, b))
            assert resumed_s < RESUMED_WITHIN_S
            if not has_etcd:
                eventually(lambda: perform(a, "count_online_nodes") == 2)
            if pauses:
                eventually(lambda: not is_listening(c), PATIENCE_S)
                audit.advance(balancer)
            elif not has_links:
                audit.assert_stalled(c, watch_s=12)
                assert is_listening(c)
            audit.advance(a, b)
            eventually(lambda: row(a, queue)["leader"] != c.name)
        audit.finish(cluster)
        audit.assert_undisturbed(a, b)


@pytest.mark.parametrize("mode", ["pause_minority"], scope="module")
def test_a_follower_that_reaches_only_etcd_does_not_keep_the_others_from_working(network, cluster):
    a, b, c = cluster
    queue = declare_quorum(cluster, a)
    with Audit(queue, cluster, b) as audit:
        audit.advance()
        with network.cut(*partitions(c, [a, b])["links only"]):
            audit.advance(a, b)
            audit.assert_stalled(c)
            audit.advance(a, b)
        audit.finish(cluster)
        audit.assert_undisturbed(a, b)


@pytest.mark.parametrize("mode", ["ignore"], scope="module")
def test_a_leader_whose_followers_answer_needs_no_etcd(network, cluster):
    a, b, c = cluster
    queue = declare_quorum(cluster, a)
    before = {node: node.log.count(NO_MAJORITY) for node in cluster}
    with Audit(queue, cluster, b) as audit:
        with network.cut([(one, other) for one in cluster for other in cluster], ETCD):
            eventually(lambda: all(node.log.count(NO_MAJORITY) > before[node] for node in cluster))
            audit.advance(bursts=100)
        audit.finish(cluster)
        audit.assert_undisturbed(a, b, c)
