"""Choosing a quorum queue's nodes, and the checks that look at a whole cluster."""

import pika
import pytest

from tests.cluster.conftest import etcd_binary, make_cluster  # noqa: F401
from tests.cluster.queue_rows import await_in_sync
from tests.support.waiting import eventually

QUORUM = {"x-queue-type": "quorum", "x-quorum-initial-group-size": 1}
LEADERLESS = "health/checks/quorum-queues-without-elected-leaders/"


@pytest.fixture
def cluster(make_cluster):  # noqa: F811
    config = "cluster_formation.target_cluster_size_hint = 3"
    return make_cluster(3, ram=2, workers=1, plugins="rabbitmq_management", config=config)


def test_a_queue_is_moved_by_hand_with_its_messages(cluster, client_of):
    first, second, third = cluster
    api = client_of(first)

    def change(method, verb, node):
        return api.request(method, f"queues/quorum/%2F/q/replicas/{verb}", json={"node": node.name})

    api.make("queues/%2F/q", durable=True, arguments=QUORUM, node=second.name)
    assert api.read("queues/%2F/q")["members"] == [second.name]
    channel, bodies = first.channel(), [b"%d" % number for number in range(50)]
    for body in bodies:
        channel.basic_publish("", "q", body, pika.BasicProperties(delivery_mode=2))
    assert change("DELETE", "delete", second).json()["reason"] == "last_node"

    # The only replica is told to go before the new one can have caught up.
    with third.frozen("msg_store_persistent"):
        assert change("POST", "add", third).status_code == 204
        assert change("DELETE", "delete", second).status_code == 202
    await_in_sync(first, "q", third)

    for strategy, nodes in (("even", [third]), ("all", [first, third])):
        patterns = {"vhost_pattern": ".*", "queue_pattern": "^q$"}
        api.ask(f"queues/quorum/replicas/on/{first.name}/grow", strategy=strategy, **patterns)
        assert api.read("queues/%2F/q")["members"] == sorted(node.name for node in nodes)
    await_in_sync(first, "q", first, third)
    status = {row["Node Name"]: row["Raft State"] for row in api.read("queues/quorum/%2F/q/status")}
    assert status == {third.name: "leader", first.name: "follower"}

    api.make("policies/%2F/two", pattern="q", definition={"target-group-size": 2})
    assert "target-group-size" in change("DELETE", "delete", third).json()["reason"]
    api.delete("policies/%2F/two")
    assert api.delete(f"queues/quorum/replicas/on/{third.name}/shrink").status_code == 202
    await_in_sync(first, "q", first)
    second.kill(), third.kill()
    assert [channel.basic_get("q", auto_ack=True)[2] for _ in bodies] == bodies


def test_checks_of_a_cluster_name_only_queues_that_the_user_may_see(cluster, client_of):
    first, second, third = cluster
    api = client_of(first)
    api.make("queues/%2F/secret", durable=True, arguments=QUORUM, node=second.name)
    api.make("queues/%2F/pair", durable=True, arguments=QUORUM | {"x-quorum-initial-group-size": 2})
    api.make("users/outsider", password="p", tags="management")
    outsider = client_of(first, auth=("outsider", "p"))

    def verdict(client, path):
        response = client.get(path)
        return response.status_code, {one["name"] for one in response.json().get("queues", [])} - {"etcd"}

    assert {row["node"] for row in api.read("overview")["listeners"]} == {node.name for node in cluster}
    assert {row["db_dir"] for row in api.read("nodes")} == {str(node.data_dir) for node in cluster}
    assert api.get("health/checks/reached-target-cluster-size").is_success
    assert verdict(api, LEADERLESS + "all-vhosts/") == (200, set())
    eventually(lambda: verdict(api, "health/checks/node-is-quorum-critical") == (503, {"pair"}))
    assert verdict(outsider, "health/checks/node-is-quorum-critical") == (503, set())

    with cluster.frozen(third):
        assert api.get("health/checks/ready-to-serve-clients", auth=None).is_success
    second.stop()
    eventually(lambda: verdict(api, LEADERLESS + "vhost/%2F/pattern/%5Es") == (503, {"secret"}))
    assert verdict(outsider, LEADERLESS + "all-vhosts/") == (503, set())
    assert verdict(outsider, LEADERLESS + "all-vhosts/pattern/%5Es") == (200, set())
    assert api.get("health/checks/reached-target-cluster-size").json()["target"] == 3
