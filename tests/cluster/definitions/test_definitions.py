"""What one node is told holds on all. The tests share a cluster, so they use names of their own."""

import itertools
import json
import socket

import pika
import pytest

from broker.calls.queue_states import LINK_MAGIC
from tests.cluster.conftest import Cluster
from tests.cluster.queue_rows import await_in_sync, is_listening, perform, queue_names, row, set_policy
from tests.support.node import Node
from tests.support.traffic import Publisher, declare, depth, drain, fill, numbers_of
from tests.support.waiting import PATIENCE_S, eventually


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, etcd_binary):
    nodes = Cluster(lambda **options: Node(tmp_path_factory.mktemp("member"), **options))
    made = [nodes.new_node(workers=workers) for workers in (2, 1, 3)]
    try:
        nodes.start(*made)
        nodes.append(made[0])
        for node in made[1:]:
            nodes.join(node, "--ram")
        yield nodes
    finally:
        for node in made:
            node.close()
    assert not any("Traceback" in node.log for node in made)


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_binding_holds_on_every_node_as_soon_as_it_is_answered(cluster, exclusive):
    channels = [node.channel() for node in cluster]
    for number, (binder, publisher) in enumerate(list(itertools.permutations(channels, 2)) * 2):
        queue = binder.queue_declare("", exclusive=exclusive).method.queue
        binder.queue_bind(queue, "amq.direct", key := f"at-once-{exclusive}-{number}")
        publisher.basic_publish("amq.direct", key, b"bound", mandatory=True)
        assert binder.basic_get(queue, auto_ack=True)[2] == b"bound"
        binder.queue_unbind(queue, "amq.direct", key)
        with pytest.raises(pika.exceptions.UnroutableError):
            publisher.basic_publish("amq.direct", key, b"unbound", mandatory=True)


def test_tracing_outlasts_the_start_of_one_node(cluster):
    perform(cluster[0], "put_vhost", name="traced", tracing=True, exists=False)
    perform(cluster[1], "stop_app")
    perform(cluster[1], "start_app")
    assert [one["name"] for one in perform(cluster[1], "list_vhosts") if one["tracing"]] == ["traced"]


def test_an_exclusive_queue_is_locked_on_other_nodes_and_goes_with_its_connection(cluster):
    owner = cluster[2].channel()
    names = [owner.queue_declare(name, exclusive=True).method.queue for name in ("", "locked")]
    for name in names:
        assert row(cluster[1], name)["node"] == cluster[2].name
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="RESOURCE_LOCKED"):
            cluster[0].channel().basic_get(name)
    owner.connection.close()
    assert not queue_names(cluster[0]) & set(names)


def test_a_user_can_log_in_everywhere_and_is_closed_everywhere(cluster):
    perform(cluster[1], "put_user", name="link", password="secret")
    perform(cluster[2], "set_permissions", vhost="/", user="link", configure="", write="", read="")
    for node in cluster:
        node.connect("link", "secret")
    rows = [one for one in perform(cluster[0], "list_connections") if one["user"] == "link"]
    assert sorted(one["node"] for one in rows) == sorted(node.name for node in cluster)
    assert len({one["id"] for one in rows}) == 3
    assert perform(cluster[1], "close_connections", reason="go", user="link") == 3


def test_a_connection_limit_counts_every_node(cluster):
    perform(cluster[0], "put_vhost", name="limited")
    perform(cluster[0], "set_permissions", vhost="limited", user="guest", configure="", write="", read="")
    cluster[0].ctl("set_vhost_limits", "-p", "limited", '{"max-connections": 2}')
    for node in cluster[:2]:
        node.connect(vhost="limited")
    with pytest.raises(pika.exceptions.AMQPConnectionError, match="limit"):
        cluster[2].connect(vhost="limited")


def test_an_alarm_on_one_node_blocks_publishers_on_another(cluster):
    publisher = Publisher(cluster[0], declare(cluster[0]))
    perform(cluster[1], "set_vm_memory_high_watermark", value="0")
    try:
        assert [one["node"] for one in perform(cluster[2], "list_alarms")] == [cluster[1].name]
        publisher.send([1]).read_one()
        assert "memory" in publisher.blocked_by
    finally:
        perform(cluster[1], "set_vm_memory_high_watermark", value="0.4")
    assert publisher.wait().acked == [1]


def test_a_queue_is_listed_purged_and_deleted_through_another_node(cluster):
    queue = declare(cluster[2])
    fill(cluster[0], queue, range(5))
    assert (row(cluster[1], queue)["node"], row(cluster[1], queue)["messages"]) == (cluster[2].name, 5)
    assert perform(cluster[1], "purge_queue", vhost="/", name=queue) == 5
    fill(cluster[1], queue, range(2))
    assert perform(cluster[0], "delete_queue", vhost="/", name=queue) == 2
    assert queue not in queue_names(cluster[2])


def test_min_masters_puts_a_queue_on_the_node_that_leads_fewest(cluster):
    for _ in range(3):
        leaders = [one["node"] for one in perform(cluster[0], "list_queues")]
        chosen = row(cluster[0], declare(cluster[0], queue_master_locator="min-masters"))["node"]
        assert leaders.count(chosen) == min(leaders.count(node.name) for node in cluster)


def test_replicas_follow_the_policy_and_the_messages_follow_them(cluster):
    a, b, c = cluster
    queue = declare(a, "followed")
    fill(a, queue, range(50))
    set_policy(b, "^followed", {"ha-mode": "all"})
    perform(c, "sync_queue", vhost="/", name=queue)
    columns = ("name", "leader", "members", "online", "slave_pids", "synchronised_slave_pids")
    listed = json.loads(c.ctl("list_queues", *columns, "--formatter", "json"))
    (found,) = (one for one in listed if one["name"] == queue)
    assert (found["leader"], found["members"]) == (a.name, sorted(node.name for node in cluster))
    assert len(found["synchronised_slave_pids"]) == 2
    set_policy(b, "^followed", {"ha-mode": "nodes", "ha-params": [c.name]})
    await_in_sync(b, queue, c)
    assert numbers_of(drain(a, queue)) == list(range(50))


def test_a_paused_replica_stays_behind_until_sync_queue(cluster):
    a, b, _ = cluster
    queue = declare(a, "paused")
    fill(a, queue, range(10))
    b.ctl("cancel_sync_queue", queue)
    set_policy(a, "^paused", {"ha-mode": "all"})
    eventually(lambda: len(row(a, queue)["members"]) == 3)
    assert depth(b, queue) == 10
    assert sorted(b.ctl("list_replicas", queue, "-s").split()).count("paused") == 2
    b.ctl("sync_queue", queue)
    assert row(b, queue)["failures_survivable"] == 1


def test_a_drained_node_leads_nothing_replicated_until_it_is_revived_and_rebalanced(cluster):
    a, b, _ = cluster
    queues = [declare(b, f"drained{number}", queue_type="quorum") for number in range(3)]
    for queue in queues:
        fill(b, queue, range(5))
        await_in_sync(a, queue, *cluster)
    client = b.wire()
    b.ctl("drain")
    try:
        assert "maintenance" in client.expect("Connection.Close").reply_text
        with pytest.raises(ConnectionRefusedError):
            b.wire()
        assert b.name not in {row(a, queue)["leader"] for queue in queues}
        assert [depth(a, queue) for queue in queues] == [5, 5, 5]
    finally:
        b.ctl("revive")
    assert is_listening(b)
    for queue in queues:
        await_in_sync(a, queue, *cluster)
    a.ctl("rebalance", "quorum", "--queue-pattern", "^drained")
    assert {row(a, queue)["leader"] for queue in queues} == {node.name for node in cluster}
    assert [numbers_of(drain(b, queue)) for queue in queues] == [list(range(5))] * 3


def test_the_exclusive_queues_of_a_dead_worker_go_and_those_of_its_namesakes_stay(cluster):
    channels = [cluster[1].channel(), *(cluster[0].channel() for _ in range(2))]
    names = [
        {one.queue_declare(name, exclusive=True).method.queue for name in ("", f"own{at}")}
        for at, one in enumerate(channels)
    ]
    cluster[1].children()["worker 0"].kill()
    eventually(lambda: not queue_names(cluster[2]) & names[0])
    assert queue_names(cluster[2]) >= names[1] | names[2]
    assert declare(cluster[1])


@pytest.mark.parametrize(
    "opening", [b"GET / HTTP/1.0\r\n\r\n", LINK_MAGIC + b"\xff\xff" + bytes(99), LINK_MAGIC + b"\x00\x63"]
)
def test_the_link_port_hangs_up_on_what_is_no_member(cluster, opening):
    with socket.create_connection(("127.0.0.1", cluster[0].port + 20000), PATIENCE_S) as stranger:
        stranger.sendall(opening)
        with pytest.raises((EOFError, ConnectionResetError)):
            while stranger.recv(1000):
                pass
            raise EOFError
    assert perform(cluster[1], "count_online_nodes") == 3


def test_every_node_names_the_worker_that_a_queue_has_on_its_own_node(cluster):
    for queue in [declare(node) for node in cluster[1:] for _ in range(4)]:
        assert len({row(node, queue)["worker"] for node in cluster}) == 1
