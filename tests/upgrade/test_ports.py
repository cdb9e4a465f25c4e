import pytest

from tests.cluster.membership.test_ports import etcd_ports
from tests.cluster.operating import names
from tests.support.node import claim_port

pytestmark = [pytest.mark.xdist_group("upgrade"), pytest.mark.timeout(600)]


def test_a_member_with_a_link_port_of_its_own_keeps_its_etcd_ports(release, make_cluster):
    cluster = make_cluster(0)
    port, claim = claim_port()
    with claim:
        first = cluster.new_node(env=release.env | {"RABBITMQ_DIST_PORT": str(port + 20000)}, workers=1)
        second = cluster.new_node(env=release.env, workers=1)
        cluster.start(first, second)
        cluster.append(first)
        cluster.join(second, "--ram")
        before = etcd_ports(cluster, first)

        release.replace_on(first)
        first.restart()

        assert not release.runs_on(first)
        assert etcd_ports(cluster, first) == before == [first.port + 21000, first.port + 22000]
        second.ctl("await_online_nodes", 2)
        assert cluster.status(first)["running_nodes"] == names(first, second)
