"""What two nodes can and cannot do, and the ways on when a majority is gone for good."""

import ssl

import pytest
import trio

from broker.cluster.etcd import requests
from broker.cluster.etcd.client import Etcd
from tests.cluster.operating import (
    has_message,
    membership,
    names,
    refusal,
    refused_start,
    store_message,
    vhosts,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.long
MIRROR_ALL = ("set_policy", "ha", "^mirrored", '{"ha-mode":"all"}')


def can_change_definitions(node, name):
    return node.run("leveretctl", "-t", "12", "add_vhost", name).returncode == 0


def own_etcd(node):
    context = ssl.create_default_context(cafile=node.data_dir / "tls" / "ca.pem")
    context.load_cert_chain(node.data_dir / "tls" / "node.pem")
    return Etcd([f"https://localhost:{node.port + 22000}"], context)


def store_mirrored(node):
    node.ctl(*MIRROR_ALL)
    store_message(node, "mirrored")
    node.ctl("sync_queue", "mirrored")


def test_a_disc_node_goes_on_without_its_ram_node_but_not_the_reverse(make_cluster):
    disc, ram = make_cluster(2, ram=1)
    store_mirrored(disc)
    ram.kill()
    store_message(disc, "mirrored")
    assert can_change_definitions(disc, "without-ram")
    assert "no copy of the cluster's definitions" in refusal(ram, "force_boot")
    assert "no copy" in refusal(ram, "forget_cluster_node", "--offline", disc.name)

    ram.start()
    disc.kill()
    assert not can_change_definitions(ram, "without-disc")
    disc.start()
    eventually(lambda: can_change_definitions(ram, "with-both"))
    assert has_message(ram, "mirrored")


def test_of_two_disc_nodes_one_goes_on_only_by_force_and_the_other_is_then_refused(make_cluster):
    lost, survivor = cluster = make_cluster(2)
    store_mirrored(lost)
    survivor.ctl("stop_app")
    assert "a majority answers" in refusal(survivor, "forget_cluster_node", "--offline", lost.name)
    survivor.ctl("start_app")
    survivor.ctl("sync_queue", "mirrored")
    lost.kill()
    assert not can_change_definitions(survivor, "stalled")
    survivor.stop()

    survivor.ctl("forget_cluster_node", "--offline", lost.name)

    assert has_message(survivor.start(), "mirrored")
    assert can_change_definitions(survivor, "alone")
    assert cluster.status(survivor)["disk_nodes"] == [survivor.name]
    assert list(survivor.data_dir.glob("set-aside/*/etcd/member/wal/*.wal"))
    assert "recovered by force" in refused_start(lost)
    assert "was removed" in refusal(lost, "update_cluster_nodes", survivor.name)
    lost.ctl("reset")
    assert vhosts(lost.start()) == {"/"}


def test_a_planned_stop_of_one_of_two_keeps_mirrored_queues_running(make_cluster):
    leaving, staying = make_cluster(2)
    store_mirrored(leaving)
    leaving.stop()
    assert has_message(staying, "mirrored")
    channel = staying.channel()
    channel.basic_publish("", "mirrored", b"confirmed alone", mandatory=True)


def test_reset_needs_a_majority_and_force_reset_does_not(make_cluster):
    gone, node = make_cluster(2)
    node.ctl("stop_app")
    gone.kill()
    assert "force_reset" in refusal(node, "reset")
    assert membership(node)["step"] is None

    assert "forget_cluster_node" in node.run("leveretctl", "force_reset").stderr
    node.ctl("start_app")
    assert membership(node) is None


def test_force_boot_forces_nothing_while_a_majority_forms(make_cluster):
    first, _ = cluster = make_cluster(2)
    before = membership(first)["generation"]
    for node in cluster:
        node.stop()
    first.ctl("force_boot")
    cluster.start()
    assert membership(first)["generation"] == before
    assert not (first.data_dir / "force_load").exists()


def test_nodes_that_missed_a_forced_boot_come_back_by_update_cluster_nodes(make_cluster):
    first, second, ram = cluster = make_cluster(3, ram=1, config="cluster.force_boot_wait = 1000")
    store_mirrored(first)
    for node in cluster:
        node.kill()
    first.launch()
    eventually(lambda: "is waiting" in first.output)

    first.ctl("force_boot")
    first.ctl("await_startup")
    first.ctl("add_vhost", "later")

    for node in (second, ram):
        assert "update_cluster_nodes" in refused_start(node)
        assert "missed a forced recovery" in node.ctl("update_cluster_nodes", first.name)
        assert "later" in vhosts(node.start())
    eventually(lambda: cluster.status()["etcd"]["answering"] == names(first, second))
    assert has_message(second, "mirrored")


def test_a_member_added_after_a_forced_boot_agrees_on_a_write_that_was_cut_from_the_log(make_cluster):
    survivor, other = cluster = make_cluster(2, config="cluster.force_boot_wait = 0")
    for node in cluster:
        node.ctl("stop_app")
    # The last write before the kill is applied, and not yet stored as committed.
    trio.run(lambda: own_etcd(survivor).transact([], [requests.put("/last", b"1")]))
    eventually(lambda: b"/last" in (survivor.data_dir / "etcd/member/snap/db").read_bytes())
    for node in cluster:
        node.kill()
    survivor.ctl("force_boot")
    survivor.start()

    other.ctl("update_cluster_nodes", survivor.name)
    other.start()
    eventually(lambda: cluster.status()["etcd"]["answering"] == names(*cluster))

    here, there = (trio.run(own_etcd(node).get, "/last") for node in cluster)
    assert here == there


def test_a_node_whose_voters_have_all_changed_learns_the_new_ones(make_cluster):
    old, ram = cluster = make_cluster(2, ram=1)
    ram.stop()
    new = cluster.join(cluster.new_node().start())
    old.ctl("stop_app")
    old.ctl("reset")
    assert "not in this node's cluster" in refusal(ram, "update_cluster_nodes", old.name)

    ram.ctl("update_cluster_nodes", new.name)

    assert cluster.status(ram.start())["running_nodes"] == names(ram, new)
