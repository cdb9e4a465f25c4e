"""The commands that look into a node, where the answer lies on another."""

import json

from tests.cluster.operating import refusal
from tests.cluster.queue_rows import await_in_sync, perform, set_policy
from tests.support.traffic import declare, fill
from tests.support.waiting import eventually

SYNC_CHECK = "check_if_new_quorum_queue_replicas_have_finished_initial_sync"


def as_json(node, tool, *arguments):
    done = node.run(tool, *arguments, "--formatter", "json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_running_node_joins_and_commands_reach_across(make_cluster):
    cluster = make_cluster(1)
    a, b = cluster[0], cluster.new_node().start()
    bystander = b.channel()
    assert "not running" in refusal(b, "join_cluster", "--ram", "misspelt@localhost")
    bystander.queue_declare("", exclusive=True)
    b.ctl("join_cluster", "--ram", a.name)
    bystander = b.channel()
    assert "already a member" in b.ctl("join_cluster", "--ram", a.name)
    bystander.queue_declare("", exclusive=True)
    bystander.connection.close()
    assert cluster.status()["cpu_cores"].keys() == {a.name, b.name}
    assert b.ctl("eval", "rabbit_nodes:list_running().") == f"[{','.join(sorted([a.name, b.name]))}]\n"
    assert as_json(b, "leveret-diagnostics", "metadata_store_status") == [
        {"Node Name": a.name, "Raft State": "leader", "Membership": "voter"}
    ]

    queue = declare(b)
    fill(b, queue, range(3))
    assert as_json(a, "leveret-queues", "peek", queue, 3)["message"]["routing_keys"] == [queue]
    assert sum(row["Count"] for row in as_json(a, "leveret-diagnostics", "message_size_stats")) == 3
    assert queue in a.ctl("report")
    assert a.ctl("-s", "list_unresponsive_queues") == ""
    with b.frozen("worker 0"), b.frozen("worker 1"):
        assert a.ctl("-s", "list_unresponsive_queues", "--queue-timeout", 1) == queue + "\n"
    perform(b, "stop_app")
    assert a.ctl("-s", "list_unresponsive_queues") == queue + "\n"
    assert a.ctl("-s", "list_unresponsive_queues", "--local") == ""


def test_a_replica_that_is_behind_is_promotable(make_cluster):
    a, b = make_cluster(2, ram=1)
    set_policy(a, "^kept", {"ha-mode": "all"})
    queue = declare(a, "kept")
    await_in_sync(a, queue, a, b)

    def states():
        return [
            (row["Raft State"], row["Membership"])
            for row in as_json(a, "leveret-queues", "quorum_status", queue)
        ]

    assert states() == [("leader", "voter"), ("follower", "voter")]
    perform(b, "stop_app")
    fill(a, queue, range(3))
    assert states()[1] == ("noproc", "promotable")
    perform(a, "cancel_sync_queue", vhost="/", name=queue)
    perform(b, "start_app")
    assert queue in refusal(b, SYNC_CHECK)
    a.ctl(SYNC_CHECK)
    perform(a, "sync_queue", vhost="/", name=queue)
    eventually(lambda: b.run("leveret-queues", SYNC_CHECK).returncode == 0)
    rows = map(dict, as_json(a, "leveret-queues", "rebalance", "all")["value"])
    assert sum(row["Number of classic queues"] for row in rows) == 1
