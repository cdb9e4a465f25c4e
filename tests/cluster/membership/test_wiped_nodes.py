"""Nodes that come back under their old names without their data, as replaced pods do."""

import shutil
import tempfile

import pytest

from tests.cluster.audit import await_identical, declare_quorum
from tests.cluster.operating import (
    has_message,
    listing,
    membership,
    names,
    refusal,
    refused_start,
    store_message,
)
from tests.cluster.outside_etcd import OutsideEtcd
from tests.cluster.queue_rows import await_in_sync, perform, queue_names, row
from tests.support.traffic import declare, depth, drain, fill, numbers_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(400)
long = pytest.mark.long

NUMBERS = list(range(50))


def listed(make_cluster, size, config="", **options):
    cluster = make_cluster(0)
    cluster += [cluster.new_node(config, workers=1, **options) for _ in range(size)]
    listing(cluster)
    cluster.start()
    return cluster


def wipe(node):
    """Returns where its data directory now lies."""
    if node.process.poll() is None:
        node.kill()
    return node.data_dir.rename(node.directory / "lost")


def filled_quorum(cluster, node):
    fill(node, queue := declare_quorum(cluster, node), NUMBERS)
    return queue


def strays(cluster, node):
    return " ".join(cluster.status(node)["strays"])


def second_clusters(node):
    return [one for one in perform(node, "list_findings") or [] if one["kind"] == "second_cluster"]


def test_a_wiped_node_rejoins_by_itself_and_gets_its_replicas_and_its_vote(make_cluster):
    first, second, third = cluster = listed(make_cluster, 3)
    queue = filled_quorum(cluster, first)
    store_message(first, "lone")
    wipe(first)

    first.start()

    await_in_sync(second, queue, *cluster)
    assert len(await_identical(cluster, queue)) == len(NUMBERS)
    assert "queue 'lone' in vhost '/' was only on this node, and starts empty" in first.log
    assert depth(second, "lone") == 0
    assert cluster.status()["etcd"]["answering"] == names(*cluster)
    third.kill()
    assert numbers_of(drain(first, queue)) == NUMBERS


@long
def test_a_data_directory_that_was_only_out_of_reach_comes_back_whole(make_cluster):
    first, second, third = cluster = make_cluster(3, workers=1)
    queue = filled_quorum(cluster, third)
    store_message(third, "lone")
    lost = wipe(third)
    third.start()
    eventually(lambda: "runs as a single node" in strays(cluster, first))

    said = third.ctl("join_cluster", first.name)

    assert "taken the place" in said
    assert "'lone'" in said
    eventually(lambda: not strays(cluster, first))
    await_in_sync(first, queue, *cluster)
    fill(first, queue, [50, 51])

    third.stop()
    shutil.rmtree(third.data_dir)
    lost.rename(third.data_dir)
    assert has_message(third.start(), "lone")
    copied = third.data_dir.glob("set-aside/*-returned-*/msg_store_persistent/*")
    assert any(b"kept" in path.read_bytes() for path in copied)
    await_in_sync(first, queue, *cluster)
    assert cluster.status()["etcd"]["answering"] == names(*cluster)
    second.kill()
    assert numbers_of(drain(third, queue)) == [*NUMBERS, 50, 51]


@long
def test_a_wiped_node_that_had_the_only_replica_in_sync_gives_up_nothing(make_cluster):
    first, second = cluster = make_cluster(2, ram=1, workers=1)
    first.ctl("set_policy", "all", "^", '{"ha-mode":"all"}')
    await_in_sync(first, queue := declare(second), *cluster)
    fill(second, queue, NUMBERS)
    first.ctl("stop_app")
    fill(second, queue, [50])
    wipe(second)
    first.ctl("start_app")

    said = second.start().ctl("join_cluster", "--ram", first.name)

    assert "waits for force_promote_queue" in said
    eventually(lambda: "is wiped" in row(first, queue)["stalled"])
    warning = first.run("leveretctl", "force_promote_queue", queue).stderr
    assert f"holds {len(NUMBERS)} messages, the newest from 20" in warning
    assert f"lost with the disk of {second.name}" in warning
    assert numbers_of(drain(second, queue)) == NUMBERS


@pytest.fixture
def run_dir():
    with tempfile.TemporaryDirectory() as path:  # A short one, for the sockets in it.
        yield path


def namesake_of(cluster, node, run_dir):
    """As on another host, it has sockets of its own."""
    twin = cluster.new_node(workers=1)
    twin.name = twin.env["RABBITMQ_NODENAME"] = node.name
    twin.data_dir = twin.data_dir.with_name(node.name)
    twin.env["LEVERET_RUN_DIR"] = str(run_dir)
    return twin


@long
def test_a_namesake_takes_the_place_only_of_a_node_that_has_ended(make_cluster, run_dir):
    first, second = cluster = make_cluster(2, ram=1, workers=1)
    store_message(second, "lone")
    twin, target = namesake_of(cluster, second, run_dir).start(), f"{first.name}:{first.port + 20000}"
    twin.ctl("stop_app")

    assert "is running in the cluster" in refusal(twin, "join_cluster", "--ram", target)
    second.ctl("stop_app")
    assert "is running in the cluster" in refusal(twin, "join_cluster", "--ram", target)
    second.ctl("start_app")
    assert has_message(first, "lone")
    assert not membership(twin)

    second.stop()
    twin.ctl("join_cluster", "--ram", target)
    twin.ctl("start_app")
    assert "is running in the cluster" in refused_start(second)
    second.ctl("reset")
    assert cluster.status()["running_nodes"] == names(first, twin)
    assert queue_names(first) == {"lone"}


@long
def test_a_node_whose_place_was_taken_while_it_was_frozen_stops_and_keeps_its_data(make_cluster, run_dir):
    first, second = cluster = make_cluster(2, ram=1, workers=1)
    first.ctl("set_policy", "all", "^q", '{"ha-mode":"all"}')
    await_in_sync(first, queue := declare(first), *cluster)
    store_message(second, "lone")
    twin = namesake_of(cluster, second, run_dir).start()
    with cluster.frozen(second):
        fill(first, queue, NUMBERS)
        twin.ctl("join_cluster", "--ram", f"{first.name}:{first.port + 20000}")

    eventually(lambda: "another node has taken the place" in second.log)

    second.stop()
    await_in_sync(first, queue, first, twin)
    assert numbers_of(drain(twin, queue)) == NUMBERS
    twin.stop()
    assert has_message(second.start(), "lone")


def found_second_cluster(cluster):
    # First, since an etcd member notes that a write is committed only with a later one.
    store_message(cluster[1], "lone")
    queue = filled_quorum(cluster, cluster[0])
    for node in cluster:
        node.kill()
    wipe(cluster[0])
    assert not queue_names(cluster[0].start())
    return queue


@long
def test_a_second_cluster_is_reported_on_both_sides_and_ends_once_it_holds_no_message(make_cluster):
    first, second, third = cluster = listed(make_cluster, 3, plugins="rabbitmq_management")
    queue = found_second_cluster(cluster)
    fill(first, declare(first, "meanwhile"), NUMBERS)

    cluster.start(second, third)

    for node in (first, second):
        [finding] = eventually(lambda node=node: second_clusters(node)[:1])
        assert finding["severity"] == "critical"
        assert "join_cluster" in strays(cluster, node)
        assert "in a second cluster" in node.log
        assert "in a second cluster" in node.ctl("cluster_status")
    assert has_message(third, "lone")
    fill(third, queue, [50])
    assert numbers_of(drain(first, "meanwhile")) == NUMBERS

    await_in_sync(second, queue, *cluster)
    assert list(first.data_dir.glob("set-aside/*-second-cluster-*/etcd"))
    assert numbers_of(drain(first, queue)) == [*NUMBERS, 50]
    eventually(lambda: not any(strays(cluster, node) for node in cluster))


@long
def test_the_other_of_two_says_why_it_waits_and_keeps_its_data(make_cluster):
    first, second = cluster = listed(make_cluster, 2)
    found_second_cluster(cluster)

    second.launch()

    eventually(lambda: "in a second cluster" in second.log and "in a second cluster" in first.log)
    second.ctl("stop_app")
    second.ctl("forget_cluster_node", "--offline", first.name)
    second.ctl("start_app")
    assert has_message(second, "lone")


@long
def test_a_wiped_first_node_waits_for_the_cluster_in_an_outside_etcd(make_cluster, tmp_path):
    with OutsideEtcd(tmp_path) as etcd:
        first, second = cluster = listed(make_cluster, 2, f"cluster.etcd.endpoints.1 = {etcd.urls[0]}")
        queue = filled_quorum(cluster, first)
        second.kill()
        wipe(first)

        first.launch()

        eventually(lambda: "already holds a cluster" in first.output)
        await_in_sync(second.start(), queue, *cluster)
        assert numbers_of(drain(second, queue)) == NUMBERS


def test_await_online_nodes_waits_on_a_node_that_is_still_starting(make_cluster):
    cluster = make_cluster(0)
    first, second = nodes = [
        cluster.new_node(workers=1),
        cluster.new_node("cluster_formation.node_type = ram", workers=1),
    ]
    listing(nodes)
    second.launch()
    eventually(lambda: "to found the cluster" in second.output)
    assert "timed out while waiting" in refusal(second, "await_online_nodes", "2", "--timeout", "1")

    first.launch()

    second.ctl("await_online_nodes", "2")
    assert second.channel().is_open
