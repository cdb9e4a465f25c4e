"""Forming a cluster, and leaving it."""

import os
import shutil
import socket
import ssl
import subprocess
import sys

import psutil
import pytest

from tests.cluster.conftest import LOOPBACK_ONLY
from tests.cluster.operating import (
    has_message,
    listing,
    membership,
    names,
    refusal,
    refused_start,
    store_message,
    vhosts,
)
from tests.cluster.outside_etcd import OutsideEtcd
from tests.support.node import BIN
from tests.support.waiting import PATIENCE_S, eventually

long = pytest.mark.long


def test_three_nodes_on_one_host_cluster_as_the_manual_says(make_node, etcd_binary, tmp_path):
    nodes = [make_node() for _ in range(3)]  # Only for their ports.
    (tmp_path / "rabbitmq.conf").write_text(f"workers = 1\n{LOOPBACK_ONLY}\n")
    one, two, three = (f"rabbit{node.port}" for node in nodes)
    env = {name: value for name, value in nodes[0].env.items() if not name.startswith("RABBITMQ_")} | {
        "HOME": str(tmp_path),
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "RABBITMQ_NODE_IP_ADDRESS": "127.0.0.1",
        "RABBITMQ_CONFIG_FILE": str(tmp_path / "rabbitmq.conf"),
    }
    host = os.uname().nodename.partition(".")[0]
    if socket.gethostbyname(host) != "127.0.0.1":
        one, two, three, host = f"{one}@localhost", f"{two}@localhost", f"{three}@localhost", "localhost"
    target = f"{one.partition('@')[0]}@{host}"
    script = f"""
        RABBITMQ_NODE_PORT={nodes[0].port} RABBITMQ_NODENAME={one} leveret-server -detached
        RABBITMQ_NODE_PORT={nodes[1].port} RABBITMQ_NODENAME={two} leveret-server -detached
        RABBITMQ_NODE_PORT={nodes[2].port} RABBITMQ_NODENAME={three} leveret-server -detached
        leveretctl -n {one} await_startup
        leveretctl -n {two} stop_app; leveretctl -n {two} reset
        leveretctl -n {two} join_cluster {target}; leveretctl -n {two} start_app
        leveretctl -n {three} stop_app; leveretctl -n {three} reset
        leveretctl -n {three} join_cluster --ram {target}; leveretctl -n {three} start_app
        leveretctl -n {one} set_policy ha-all "^" '{{"ha-mode":"all"}}'
        leveretctl -n {three} list_policies
        leveretctl -n {one} cluster_status
    """
    try:
        done = subprocess.run(["sh", "-ec", script], env=env, capture_output=True, text=True, timeout=100)
    finally:
        for pid_file in tmp_path.glob(".local/share/leveret/*.pid"):
            psutil.Process(int(pid_file.read_text())).kill()

    assert done.returncode == 0, done.stderr
    full = [f"rabbit{node.port}@{host}" for node in nodes]
    assert "Disk Nodes\n\n{}\n{}\n\nRAM Nodes\n\n{}\n".format(*sorted(full[:2]), full[2]) in done.stdout
    assert "Running Nodes\n\n{}\n{}\n{}\n".format(*sorted(full)) in done.stdout
    assert "/\tha-all\t^" in done.stdout
    assert "Majority: yes" in done.stdout
    assert "not automatic failover" in done.stderr


def test_a_founder_keeps_its_data_and_a_joiner_sets_its_own_aside_until_it_resets(make_cluster):
    cluster = make_cluster(1)
    founder, joiner = cluster[0], cluster.new_node().start()
    founder.ctl("add_vhost", "founders")
    joiner.ctl("add_vhost", "joiners")
    store_message(founder, "early")

    cluster.join(joiner)

    assert vhosts(joiner) == {"/", "founders"}
    assert has_message(founder, "early")
    assert list(joiner.data_dir.glob("set-aside/*/definitions.sqlite"))
    assert "app to be stopped" in refusal(joiner, "reset")

    joiner.ctl("stop_app")
    founder.ctl("add_vhost", "later")  # The stopped node still votes.
    assert "already a member" in joiner.ctl("join_cluster", founder.name)
    joiner.ctl("reset")
    joiner.ctl("start_app")

    assert (vhosts(joiner), membership(joiner), cluster.etcd_process(joiner)) == ({"/"}, None, None)
    status = cluster.status()
    assert status["disk_nodes"] == status["etcd"]["answering"] == [founder.name]


def test_a_join_that_cannot_work_says_why_and_changes_nothing(make_cluster):
    cluster = make_cluster(1)
    target = cluster[0]
    node = cluster.new_node(
        "cluster.etcd.binary = no-such-etcd", {"RABBITMQ_ERLANG_COOKIE": "X" * 20}
    ).start()
    node.ctl("add_vhost", "mine")
    assert "apt-get install etcd-server" in refusal(node, "join_cluster", target.name)
    assert vhosts(node) == {"/", "mine"}  # It was running, and runs again.
    node.ctl("stop_app")

    assert "apt-get install etcd-server" in refusal(node, "join_cluster", target.name)
    assert "another cookie" in refusal(node, "join_cluster", "--ram", target.name)
    assert "this node itself" in refusal(node, "cluster", node.name)
    assert "not a node name" in refusal(node, "join_cluster", "a b")
    assert "must be running" in refusal(node, "join_cluster", "--ram", f"gone@localhost:{node.port}")
    assert "not in a cluster" in refusal(node, "change_cluster_node_type", "ram")

    node.ctl("start_app")
    assert (vhosts(node), membership(node), membership(target)) == ({"/", "mine"}, None, None)


def test_a_single_node_loads_nothing_of_the_cluster_and_opens_no_port_for_it(make_node):
    node = make_node(env={"PYTHONPROFILEIMPORTTIME": "1"}).start()
    node.ctl("cluster_status")
    node.ctl("stop_app")
    node.ctl("reset")
    node.ctl("start_app")

    assert "broker.node.application" in node.output
    for module in (
        "cryptography",
        "broker.cluster.etcd",
        "broker.cluster.membership.local_member",
        "broker.cluster.link_port",
    ):
        assert module not in node.output
    assert {one.laddr.port for one in psutil.Process(node.process.pid).net_connections()} == {node.port}


def test_a_health_check_loads_no_more_for_the_cluster_commands():
    code = "import sys, broker.cli.framework as f; f.commands_of('ctl'); print('trio' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_commands_reach_a_node_through_its_link_port_only_with_the_cookie(make_cluster):
    (node,) = make_cluster(1)
    address = f"{node.name}:{node.port + 20000}"

    node.ctl("-n", address, "add_vhost", "far")

    assert "far" in vhosts(node)
    assert "another cookie" in refusal(node, "-n", address, "--erlang-cookie", "X" * 20, "list_vhosts")
    assert node.name in refusal(node, "-n", f"other@localhost:{node.port + 20000}", "stop")
    node.ctl("-n", address, "stop")
    assert node.process.wait(PATIENCE_S) == 0


def test_a_forgotten_node_loses_its_queues_and_is_refused_until_it_resets(make_cluster):
    disc, ram = cluster = make_cluster(2, ram=1)
    store_message(ram, "only-there")
    ram.stop()

    assert "no node nobody@localhost" in refusal(disc, "forget_cluster_node", "nobody@localhost")
    assert "cannot forget itself" in refusal(disc, "forget_cluster_node", disc.name)
    assert "queue 'only-there' in vhost '/' is deleted" in disc.ctl("forget_cluster_node", ram.name)

    assert cluster.status()["ram_nodes"] == []
    assert "was removed from its cluster" in refused_start(ram)
    ram.ctl("reset")
    assert ram.start().ctl("list_queues", "-s") == ""


@long
def test_a_running_node_is_not_forgotten(make_cluster):
    disc, ram = cluster = make_cluster(2, ram=1)
    assert "is running" in refusal(disc, "forget_cluster_node", ram.name)
    assert cluster.status()["running_nodes"] == names(disc, ram)


@long
def test_the_vote_moves_between_nodes_but_the_last_one_stays(make_cluster):
    first, second = cluster = make_cluster(2, ram=1)
    store_message(first, "untouched")
    first.ctl("stop_app")
    for command in (["change_cluster_node_type", "ram"], ["reset"]):
        assert "last disc node" in refusal(first, *command)
    assert "last disc node" in refusal(second, "forget_cluster_node", first.name)

    second.ctl("stop_app")
    second.ctl("change_cluster_node_type", "disc")
    first.ctl("change_cluster_node_type", "ram")
    for node in cluster:
        node.ctl("start_app")

    status = cluster.status()
    assert (status["ram_nodes"], status["etcd"]["answering"]) == ([first.name], [second.name])
    assert not cluster.etcd_process(first)
    assert has_message(first, "untouched")


@long
def test_any_majority_boots_after_a_power_cut_and_a_minority_waits(make_cluster):
    first, second, third = cluster = make_cluster(3)
    assert cluster.status()["etcd"]["failures_survivable"] == 1
    third.ctl("add_vhost", "before")
    members = [cluster.etcd_process(node) for node in cluster]
    for node in cluster:
        node.kill()
    assert not psutil.wait_procs(members, PATIENCE_S)[1]

    third.launch()
    eventually(lambda: "is waiting for a majority" in third.output)
    assert not cluster.status(third)["etcd"]["has_majority"]
    third.stop()
    cluster.start(second, third)

    assert "before" in vhosts(second)
    status = cluster.status(second)
    assert (status["running_nodes"], status["etcd"]["failures_survivable"]) == (names(second, third), 0)
    assert "no majority" in refusal(second, "forget_cluster_node", third.name)
    second.ctl("forget_cluster_node", first.name)
    assert cluster.status(third)["etcd"]["voters"] == names(second, third)


@long
def test_a_member_that_dies_is_restarted_and_one_that_lost_its_data_is_rebuilt(make_cluster):
    first, _, third = cluster = make_cluster(3)
    killed = cluster.etcd_process(first)
    killed.kill()
    eventually(lambda: cluster.etcd_process(first) not in (None, killed))

    third.stop()
    shutil.rmtree(third.data_dir / "etcd")
    third.start()

    eventually(lambda: cluster.status()["etcd"]["answering"] == names(*cluster), 60)


@long
def test_an_empty_or_foreign_etcd_stops_the_start_and_keeps_the_messages(make_cluster, tmp_path):
    (node, ram), (stranger, _) = make_cluster(2, ram=1), make_cluster(2, ram=1)
    store_message(node, "safe")
    for each in (ram, node, stranger):
        each.stop()
    own = node.data_dir / "etcd"

    own.rename(tmp_path / "own")
    assert "is empty" in refused_start(node)
    shutil.copytree(stranger.data_dir / "etcd", own)
    assert "holds another cluster" in refused_start(node)

    shutil.rmtree(own)
    (tmp_path / "own").rename(own)
    assert has_message(node.start(), "safe")


@long
@pytest.mark.timeout(300)
def test_a_sixth_disc_node_is_a_spare_until_a_voter_leaves(make_cluster):
    cluster = make_cluster(6, workers=1)
    assert cluster.status()["etcd"]["voters"] == names(*cluster[:5])
    assert not cluster.etcd_process(cluster[5])

    cluster[1].ctl("stop_app")
    cluster[1].ctl("reset")

    eventually(lambda: cluster.status()["etcd"]["answering"] == names(cluster[0], *cluster[2:]), 60)


@long
def test_listed_nodes_wait_for_the_first_and_form_one_cluster(make_cluster):
    cluster = make_cluster(0)
    cluster += [cluster.new_node(), cluster.new_node(), cluster.new_node("cluster_formation.node_type = ram")]
    listing(cluster)
    for node in cluster[1:]:
        node.launch()
    for node in cluster[1:]:
        eventually(lambda node=node: "to found the cluster" in node.output)

    cluster[0].start()

    cluster[0].ctl("await_online_nodes", "3")
    assert cluster.status()["ram_nodes"] == [cluster[2].name]
    assert cluster[2].channel().is_open


@long
def test_listed_nodes_join_a_first_node_that_already_has_data(make_cluster):
    cluster = make_cluster(1)
    store_message(cluster[0], "early")
    cluster.append(cluster.new_node())
    listing(cluster)
    cluster[0].restart()

    assert has_message(cluster[1].start(), "early")


@long
def test_a_member_with_another_cookie_is_kept_out_and_told_why(make_cluster):
    disc, ram = make_cluster(2, ram=1)
    ram.stop()
    ram.env["RABBITMQ_ERLANG_COOKIE"] = "X" * 20
    ram.launch()
    eventually(lambda: "another cookie" in ram.output)

    stranger = ssl.create_default_context(cafile=disc.data_dir / "tls" / "ca.pem")
    for shift in (21000, 22000):
        with (
            socket.create_connection(("127.0.0.1", disc.port + shift)) as plain,
            pytest.raises(ssl.SSLError, match=r"(?i)certificate"),
        ):
            stranger.wrap_socket(plain, server_hostname="localhost").recv(1)


@long
def test_a_full_etcd_drops_its_history_and_takes_definitions_again(make_cluster):
    disc, _ = make_cluster(2, ram=1, config="cluster.etcd.quota = 2MB")
    for turn in range(40):
        disc.run("leveretctl", "set_global_parameter", "bulk", f'"{turn}{"x" * 100_000}"')
        if "etcd was full" in disc.log:
            break
    eventually(lambda: "etcd was full" in disc.log)
    eventually(lambda: disc.run("leveretctl", "add_vhost", "after").returncode == 0)


@long
def test_a_witness_lets_two_nodes_lose_either(make_cluster):
    first, second = cluster = make_cluster(2)
    witness = cluster.join(cluster.new_node("cluster.witness = true").start())
    witness.ctl("await_startup")
    assert cluster.status()["running_nodes"] == names(*cluster)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", witness.port))

    first.kill()

    eventually(lambda: second.run("leveretctl", "add_vhost", "after").returncode == 0)
    assert f"Voter: {witness.name} (witness)" in second.ctl("cluster_status")


@long
def test_an_outside_etcd_holds_one_cluster_and_is_freed_by_its_last_node(make_cluster, tmp_path):
    with OutsideEtcd(tmp_path) as etcd:
        config = f"cluster.etcd.endpoints.1 = {etcd.urls[0]}\ncluster.etcd.binary = none-needed"
        cluster, rivals = make_cluster(2, config=config), make_cluster(1, config=config)
        cluster[0].ctl("add_vhost", "shared")
        assert "shared" in vhosts(cluster[1])
        late = rivals.new_node(config).start()
        late.ctl("stop_app")
        assert "already holds a cluster" in refusal(late, "join_cluster", rivals[0].name)
        assert "shared" in vhosts(cluster[1].restart())

        for node in cluster:
            node.ctl("stop_app")
            node.ctl("reset")

        assert vhosts(rivals.join(late)) == {"/"}


@long
@pytest.mark.parametrize("is_down", [False, True], ids=["stop_app", "down"])
def test_a_renamed_node_keeps_its_queues_and_its_vote(make_cluster, is_down):
    first, second = cluster = make_cluster(2)
    store_message(second, "renamed")
    second.stop() if is_down else second.ctl("stop_app")
    new = f"new{second.port}@127.0.0.1"
    assert "already has a node named" in refusal(second, "rename_cluster_node", second.name, first.name)

    second.ctl("rename_cluster_node", second.name, new)

    assert second.process.wait(PATIENCE_S) == 0
    second.name = second.env["RABBITMQ_NODENAME"] = new
    assert has_message(second.start(), "renamed")
    assert cluster.status()["etcd"]["answering"] == names(first, second)


@long
def test_a_node_may_come_back_on_other_ports(make_cluster):
    first, second = cluster = make_cluster(2)
    spare = cluster.new_node()
    second.stop()
    second.port = spare.port
    second.env["RABBITMQ_NODE_PORT"] = str(spare.port)

    second.start()
    first.restart()

    status = cluster.status()
    assert status["running_nodes"] == status["etcd"]["answering"] == names(first, second)
