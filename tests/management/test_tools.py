"""What particular tools ask of the API, in the order in which they ask it."""

import itertools
import json
import subprocess
import sys

import pika
import pytest

from tests.support.rabbitmq import rabbitmq_prefix
from tests.support.waiting import PATIENCE_S, eventually

QUORUM = {"x-queue-type": "quorum"}
RETRIES = 30  # More than a quorum queue allows by default.


def start_as_nservicebus(api, vhost, queue):
    """It makes sure that the broker drops no message for being retried."""
    assert api.get("overview", auth=None).headers["www-authenticate"].startswith("Basic ")
    overview = api.read("overview")
    assert (overview["rabbitmq_version"] >= "4.0.0", overview["disable_stats"]) == (True, False)
    assert {"name": "stream_queue", "state": "enabled"} in api.read("feature-flags", columns="name,state")
    row = api.read(f"queues/{vhost}/{queue}")
    assert row["effective_policy_definition"] is not None
    if row["delivery_limit"] != "unlimited":
        assert not row["policy"]
        policy = {"pattern": queue, "apply-to": "quorum_queues", "definition": {"delivery-limit": -1}}
        api.make(f"policies/{vhost}/nsb.{queue}.delivery-limit", **policy, priority=0)


def test_nservicebus_lifts_the_delivery_limit_and_keeps_a_message_that_is_retried(vhost, channel, user_with):
    channel.queue_declare("sales", durable=True, arguments=QUORUM)
    user = user_with("policymaker")
    assert user.read(f"queues/{vhost}/sales")["delivery_limit"] == 20
    for _ in ("first start", "second start"):
        start_as_nservicebus(user, vhost, "sales")
    assert user.read(f"queues/{vhost}/sales")["delivery_limit"] == "unlimited"
    channel.basic_publish("", "sales", b"order", pika.BasicProperties(delivery_mode=2))
    for _ in range(RETRIES):
        channel.basic_reject(eventually(lambda: channel.basic_get("sales")[0]).delivery_tag)
    assert eventually(lambda: channel.basic_get("sales")[2]) == b"order"


def test_nservicebus_delays_a_message_through_its_levels(channel):
    """Level n holds a message for 2**n seconds if that bit of its routing key is set."""
    levels = 28
    names = ["delivery", *(f"level-{level}" for level in range(levels))]
    for name in names:
        channel.exchange_declare(name, "topic", durable=True)
    for level, (below, name) in enumerate(itertools.pairwise(names)):
        safely = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
        waiting = {"x-message-ttl": 1000 << level, "x-dead-letter-exchange": below}
        channel.queue_declare(name, durable=True, arguments=QUORUM | safely | waiting)
        higher_bits = "*." * (levels - 1 - level)
        channel.queue_bind(name, name, higher_bits + "1.#")
        channel.exchange_bind(below, name, higher_bits + "0.#")
    channel.queue_declare("sales", durable=True, arguments=QUORUM)
    channel.queue_bind("sales", "delivery", "#.sales")
    channel.basic_publish(names[-1], "0." * (levels - 2) + "1.1.sales", b"later")
    _, properties, _ = eventually(lambda: (got := channel.basic_get("sales"))[0] and got)
    assert [death["queue"] for death in properties.headers["x-death"]] == ["level-0", "level-1"]


def test_telegraf_gets_a_nodes_memory_in_parts_that_add_up(api, vhost, channel):
    channel.queue_declare("q")
    channel.basic_publish("", "q", b"m" * 500_000)
    (node,) = api.read("nodes")
    parts = api.read(f"nodes/{node['name']}/memory")["memory"]
    total, _ = parts.pop("total"), parts.pop("strategy")
    assert {type(size) for size in parts.values()} == {int}
    assert sum(parts.values()) == total["rss"]
    assert min(parts[name] for name in ("queue_procs", "mgmt_db", "msg_index", "other_proc")) >= 500_000
    assert api.read("federation-links") == []


@pytest.fixture
def rabbitmqadmin(api, vhost):
    (script,) = rabbitmq_prefix().glob("**/rabbitmq_management-*/priv/www/cli/rabbitmqadmin")

    def run(*arguments):
        target = ["-H", "127.0.0.1", "-P", str(api.node.port + 10000), "-V", vhost, "-f", "raw_json"]
        command = [sys.executable, script, *target, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, env=api.node.env)
        return done.returncode, done.stdout + done.stderr

    return run


def test_rabbitmqs_own_script_declares_publishes_gets_and_exports(rabbitmqadmin, tmp_path):
    assert rabbitmqadmin("declare", "queue", "name=q")[0] == 0
    assert rabbitmqadmin("publish", "routing_key=q", "payload=hello") == (
        0,
        "Message published\n",
    )
    assert [one["payload"] for one in json.loads(rabbitmqadmin("get", "queue=q")[1])] == ["hello"]
    assert rabbitmqadmin("export", tmp_path / "saved.json")[0] == 0
    assert rabbitmqadmin("delete", "queue", "name=q")[0] == 0
    assert "Not found" in rabbitmqadmin("delete", "queue", "name=q")[1]
    assert rabbitmqadmin("import", tmp_path / "saved.json")[0] == 0
    listed = json.loads(rabbitmqadmin("list", "queues", "name", "durable")[1])
    assert listed == [{"name": "q", "durable": True}]
