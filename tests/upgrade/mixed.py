"""What operators and clients do to a cluster while its nodes run two versions."""

import contextlib
import json
import uuid

import pika

from tests.cluster.operating import names
from tests.support.traffic import declare
from tests.support.waiting import eventually
from tests.upgrade.contents import api, bodies, read, take

LISTS = [
    *("overview", "nodes", "connections", "channels", "consumers", "exchanges", "queues", "bindings"),
    *("vhosts", "users", "permissions", "policies", "parameters", "definitions", "findings"),
    *("feature-flags", "aliveness-test/%2F", "health/checks/alarms", "health/checks/virtual-hosts"),
    *("vhosts/shop", "exchanges/%2F/topic", "queues/%2F/quorum", "queues/%2F/classic"),
]
COMMANDS = [
    ["list_connections"],
    ["list_consumers"],
    ["check_if_node_is_quorum_critical"],
]


def listed(node, *arguments):
    return json.loads(node.ctl(*arguments, "--formatter", "json"))


def use_commands(node, cluster, depths):
    eventually(lambda: listed(node, "cluster_status")["running_nodes"] == names(*cluster))
    rows = listed(node, "list_queues", "name", "messages")
    assert {row["name"]: row["messages"] for row in rows}.items() >= depths.items()
    for command in COMMANDS:
        assert node.ctl(*command)
    assert "Traceback" not in node.run("leveretctl", "doctor").stderr


def use_lists(node, cluster, depths):
    """Each must cover the nodes of both versions."""
    members = set(names(*cluster))
    with api(node) as client:

        def is_whole():
            queues = {row["name"]: row.get("messages") for row in read(client, "queues")}
            running = {row["name"] for row in read(client, "nodes") if row["running"]}
            with_clients = {row["node"] for row in read(client, "connections")}
            return queues.items() >= depths.items() and running == with_clients == members

        eventually(is_whole)
        for path in LISTS:
            read(client, path)
        for name in members:
            assert read(client, f"nodes/{name}")["running"]
        for path in ("", "/per-object"):
            client.get(f"http://127.0.0.1:{node.port + 10020}/metrics{path}").raise_for_status()


def act_across(node, other):
    """Through `node`, on a queue, a client and definitions that `other` has."""
    name = uuid.uuid4().hex
    queue, channel = f"queues/%2F/{declare(other, name)}", other.channel()
    with api(node) as client, api(other) as others_client:

        def do(method, path, **body):
            response = client.request(method, path, json=body or None)
            assert response.is_success, f"{path}: {response.text}"
            return response.json() if response.content else None

        do("PUT", f"policies/%2F/{name}", pattern=name, definition={"max-length": 2})
        do("PUT", f"users/{name}", password="secret", tags="management")
        do("PUT", f"permissions/%2F/{name}", configure="", write="", read=".*")
        do("POST", f"bindings/%2F/e/amq.direct/q/{name}", routing_key=name)
        for text in "123":
            message = {"routing_key": name, "payload": text, "payload_encoding": "string", "properties": {}}
            assert do("POST", "exchanges/%2F/amq.direct/publish", **message) == {"routed": True}
        assert [one["payload"] for one in do("GET", f"{queue}/messages")["items"]] == ["2", "3"]
        got = do("POST", f"{queue}/get", count=1, ackmode="ack_requeue_false", encoding="auto")
        assert [one["payload"] for one in got] == ["2"]
        assert do("POST", f"{queue}/replay", count=1)["skipped"] == 1
        do("DELETE", f"{queue}/contents")
        assert bodies(channel, name) == []

        doomed = other.connect(name, "secret")
        eventually(lambda: read(client, f"connections/username/{name}"))
        do("DELETE", f"connections/username/{name}")
        eventually(lambda: _is_closed(doomed))
        for path in (queue, f"policies/%2F/{name}", f"users/{name}"):
            do("DELETE", path)
            eventually(lambda: others_client.get(path).status_code == 404)  # noqa: B023
    channel.connection.close()


def _is_closed(connection):
    with contextlib.suppress(pika.exceptions.ConnectionClosedByBroker):
        connection.process_data_events()
    return connection.is_closed


def talk_across(node, other):
    """A client of `node` calls a server on `other`, whose queue passes what it rejects back."""
    caller, server = node.channel(), other.channel()
    dead = caller.queue_declare("", exclusive=True).method.queue
    onward = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}
    requests = server.queue_declare("", exclusive=True, arguments=onward).method.queue
    replies = []
    caller.basic_consume("amq.rabbitmq.reply-to", lambda *got: replies.append(got[3]), auto_ack=True)
    caller.basic_publish("", requests, b"question", pika.BasicProperties(reply_to="amq.rabbitmq.reply-to"))
    delivery, properties, _ = take(server, requests)
    server.basic_publish("", properties.reply_to, b"answer")
    server.basic_reject(delivery.delivery_tag, requeue=False)
    assert take(caller, dead)[2] == b"question"
    assert eventually(lambda: caller.connection.process_data_events() or replies) == [b"answer"]
    for channel in (caller, server):
        channel.connection.close()
