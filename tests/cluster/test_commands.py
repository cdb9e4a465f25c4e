"""Commands for replicated queues and rolling upgrades."""

import json

import pytest

from tests.cluster.operating import refusal
from tests.cluster.queue_rows import await_in_sync, perform, queue_names, row, set_policy
from tests.management.conftest import Api
from tests.support.traffic import Flood, declare, drain, fill, numbers_of
from tests.support.waiting import eventually


def test_a_single_node_takes_the_commands_of_a_rolling_upgrade(node):
    queue = declare(node, queue_type="quorum")
    fill(node, queue, range(3))
    client = node.wire()
    node.ctl("await_online_quorum_plus_one")
    node.ctl("drain")
    assert client.expect("Connection.Close").reply_code == 320
    assert perform(node, "status")["is_under_maintenance"]
    with pytest.raises(ConnectionRefusedError):
        node.wire()
    node.ctl("revive")
    node.ctl("post_upgrade")
    assert node.run("leveretctl", "await_online_nodes", 2, "-t", 1).returncode == 70
    assert numbers_of(drain(node, queue)) == [0, 1, 2]


def test_a_stale_replica_leads_only_when_it_is_promoted_by_force(make_cluster):
    a, b = make_cluster(2, ram=1)
    set_policy(a, "^kept", {"ha-mode": "all"})
    queue, lone = declare(b, "kept"), declare(b)
    fill(b, queue, range(5))
    await_in_sync(a, queue, a, b)
    assert "needs no promotion" in refusal(a, "force_promote_queue", queue)
    perform(a, "stop_app")
    assert row(b, queue)["in_sync"] == [b.name]
    assert queue in refusal(b, "check_if_node_is_quorum_critical")
    fill(b, queue, range(5, 9))
    perform(b, "stop_app")
    perform(a, "start_app")
    assert (row(a, queue)["state"], row(a, lone)["state"]) == ("down", "down")
    assert b.name in refusal(a, "sync_queue", queue)
    assert "has no replica" in refusal(a, "force_promote_queue", lone)
    warning = a.run("leveretctl", "force_promote_queue", queue).stderr
    assert "was not in sync, and holds 5 messages, the newest from" in warning
    assert f"is lost, and is deleted on {b.name}" in warning
    a.ctl("delete_queue", lone)
    perform(b, "start_app")
    await_in_sync(a, queue, a, b)
    assert numbers_of(drain(b, queue)) == list(range(5))
    assert queue_names(b) == {queue}


@pytest.mark.long
@pytest.mark.timeout(400)
def test_a_rolling_restart_loses_nothing_and_ends_balanced(make_cluster):
    cluster = make_cluster(3)
    queues = [declare(cluster[0], queue_type="quorum") for _ in range(3)]
    confirmed = []
    for at, node in enumerate(cluster):
        with Flood(cluster[at - 1], queues[at]) as flood:
            flood.advance()
            node.ctl("await_online_quorum_plus_one")
            node.ctl("drain")
            node.stop()
            flood.advance()
            assert "etcd" in refusal(cluster[at - 1], "await_online_quorum_plus_one", "-t", 3)
            node.start().ctl("await_online_nodes", 3)
            flood.advance()
        assert flood.nacked == []
        confirmed.append(flood.acked)
    for queue in queues:
        await_in_sync(cluster[0], queue, *cluster)
    rows = json.loads(cluster[0].ctl("post_upgrade", "--formatter", "json"))["value"]
    assert [dict(one)["Number of quorum queues"] for one in rows] == [1, 1, 1]
    assert [numbers_of(drain(cluster[1], queue)) for queue in queues] == confirmed


@pytest.mark.long
@pytest.mark.parametrize("occasion", ["shutdown", "failure"])
def test_a_policy_can_ask_for_a_stale_replica_to_be_promoted(make_cluster, occasion):
    a, b = make_cluster(2, ram=1)
    for promoted_on in ("shutdown", "failure"):
        set_policy(a, promoted_on, {"ha-mode": "all", f"ha-promote-on-{promoted_on}": "always"})
        fill(b, declare(b, promoted_on), range(3))
        await_in_sync(a, promoted_on, a, b)
    perform(a, "stop_app")
    b.stop() if occasion == "shutdown" else b.kill()
    perform(a, "start_app")
    eventually(lambda: row(a, occasion)["state"] == "running")
    assert numbers_of(drain(a, occasion)) == [0, 1, 2]
    assert sorted(one["state"] for one in perform(a, "list_queues")) == ["down", "running"]


def test_the_api_and_the_doctor_see_the_whole_cluster_and_metrics_one_node(make_cluster):
    plugins = "rabbitmq_management, rabbitmq_prometheus"
    a, b = make_cluster(2, ram=1, plugins=plugins, config="collect_statistics_interval = 200")
    lone, paused = declare(b, "lone"), declare(a, "paused")
    fill(a, lone, range(3))
    perform(a, "cancel_sync_queue", vhost="/", name=paused)
    set_policy(a, "^paused", {"ha-mode": "all"})
    b.connect()

    def finding(kind):
        return eventually(lambda: [one for one in api.read("findings") if one["kind"] == kind])[0]["summary"]

    def queues():
        return {one["name"]: (one["node"], one["state"], one["messages"]) for one in api.read("queues")}

    with Api(a) as api:
        assert {one["name"]: one["type"] for one in api.read("nodes")} == {a.name: "disc", b.name: "ram"}
        assert queues() == {lone: (b.name, "running", 3), paused: (a.name, "running", 0)}
        assert [one["node"] for one in api.read("connections")] == [b.name]
        assert len(api.ask("queues/%2F/lone/get", count=2, ackmode="ack_requeue_true", encoding="auto")) == 2
        assert "\nrabbitmq_queue_messages_ready 0" in api.metrics()
        assert f"behind on {b.name}, and can survive no more failures" in finding("replica_behind")
        perform(b, "stop_app")
        assert "can survive no more failures" in finding("node_down")
        assert f"{b.name} is down" in finding("queue_stalled")
        assert "cannot serve" in a.run("leveretctl", "doctor").stdout
        assert {one["name"]: one["running"] for one in api.read("nodes")} == {a.name: True, b.name: False}
        assert (queues()[lone], api.read("connections")) == ((b.name, "down", 0), [])
        perform(b, "start_app")
        assert queues()[lone] == (b.name, "running", 3)
        assert all(one["running"] for one in api.read("nodes"))


def test_replicas_are_added_and_removed_by_command(make_cluster):
    a, b = make_cluster(2, ram=1, config="quorum_queue.initial_cluster_size = 1")
    first, second = (declare(a, name, queue_type="quorum") for name in ("first", "second"))
    fill(a, first, range(5))
    assert a.run("leveret-queues", "add_member", first, "stranger").returncode == 64
    assert a.run("leveret-queues", "add_member", "absent", b.name).returncode == 65
    assert "not a member" in a.run("leveret-queues", "shrink", "stranger").stderr

    a.ctl("add_member", first, b.name.partition("@")[0], "--membership", "voter")
    assert row(a, first)["in_sync"] == sorted([a.name, b.name])
    assert a.ctl("-s", "shrink", a.name, "--errors-only") == f"/\t{second}\t1\terror: last_node\n"
    await_in_sync(a, first, b)

    assert a.ctl("-s", "grow", b.name, "even") == ""
    assert a.ctl("-s", "grow", b.name, "all", "--membership", "voter") == f"/\t{second}\t2\tok\n"
    a.ctl("delete_member", second, a.name)
    await_in_sync(a, second, b)
    assert "last_node" in refusal(a, "delete_member", second, b.name)
    assert numbers_of(drain(a, first)) == list(range(5))
