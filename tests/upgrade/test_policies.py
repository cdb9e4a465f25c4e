"""The release's policies, which would mean something else now, drop no message and no replica."""

import json

import pika
import pytest

from tests.cluster.queue_rows import await_in_sync
from tests.support.operations import perform
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("upgrade"), pytest.mark.timeout(600)]

NO_PCRE = "(?<=a+)b"
QUEUES = {"mirrored": "classic", "grown": "quorum", "hidden": "classic", "café": "classic", "aab": "classic"}
POLICIES = {
    "mirror": ("^mirrored", 1, {"ha-mode": "all", "delivery-limit": 5}),
    "grow": ("^grown", 1, {"ha-mode": "all", "max-length": 100}),
    "retries": ("^hidden", 1, {"delivery-limit": 5}),
    "words": (r"^caf\w$", 1, {"ha-mode": "all"}),
    "behind": (NO_PCRE, 1, {"ha-mode": "all"}),
    "cap": ("", 0, {"max-length": 1}),
}
DEFINITIONS = {
    "users": [{"name": "guest", "password": "guest", "tags": "administrator"}, {"name": "ann"}],
    "vhosts": [{"name": "/"}],
    "permissions": [
        {"user": user, "vhost": "/", "configure": pattern, "write": ".*", "read": ".*"}
        for user, pattern in (("guest", ".*"), ("ann", NO_PCRE))
    ],
    "policies": [
        {"vhost": "/", "name": name, "pattern": pattern, "priority": priority, "definition": definition}
        for name, (pattern, priority, definition) in POLICIES.items()
    ],
    "queues": [{"vhost": "/", "name": name, "type": kind} for name, kind in QUEUES.items()],
}


@pytest.fixture
def config(tmp_path):
    """Each start sets the old policies again."""
    (path := tmp_path / "definitions.json").write_text(json.dumps(DEFINITIONS))
    return f"load_definitions = {path}"


def publish(node, count):
    channel = node.channel()
    for name in QUEUES:
        for _ in range(count):
            channel.basic_publish("", name, b"", pika.BasicProperties(delivery_mode=2))
    channel.connection.close()


def column(node, name):
    return {row["name"]: row[name] for row in perform(node, "list_queues")}


def test_a_single_node_migrates_them_once(release, make_node, config):
    node = make_node(workers=1, config=config, env=release.env).start()
    publish(node, 3)
    release.replace_on(node)
    for depth in (4, 5):
        publish(node.restart(), 1)
        assert column(node, "messages") == dict.fromkeys(QUEUES, depth)
        assert node.log.count("the new policy 'retries-classic' keeps its effect") == 1
    assert "user 'ann' in vhost '/' matches nothing" in node.log

    exported = json.dumps(perform(node, "export_definitions")).encode()
    chosen, fresh = column(node, "policy"), make_node(workers=1).start()
    perform(fresh, "import_definitions", documents=[exported])
    assert column(fresh, "policy") == chosen


def test_a_cluster_keeps_every_replica_and_message_node_by_node(release, make_cluster, config):
    cluster = make_cluster(3, config=config, env=release.env)
    replicated = [name for name in QUEUES if name != "hidden"]
    publish(cluster[0], 3)

    def check(node):
        for name in replicated:
            await_in_sync(node, name, *cluster)
        assert eventually(lambda: column(node, "messages") == dict.fromkeys(QUEUES, 3))

    check(cluster[0])
    for node in cluster:
        release.replace_on(node)
        check(node.restart())
        if node is cluster[0]:
            migrated = len(perform(node, "list_policies"))
            check(cluster[2].restart())  # An old node puts the old policies back.
    assert "the new policy 'mirror-classic' keeps its effect" in cluster[0].log
    assert len(perform(cluster[0], "list_policies")) == migrated
