"""Findings that name what is held: dead letters that cannot leave, and the memory behind an alarm."""

import pika
import pytest
from pamqp.commands import Tx

from tests.management.test_findings import appears, clears, publish
from tests.management.test_metrics_by_object import by_label
from tests.support import wire
from tests.support.waiting import eventually

INSISTING = {
    "x-queue-type": "quorum",
    "x-dead-letter-exchange": "amq.direct",
    "x-dead-letter-routing-key": "dead",
    "x-dead-letter-strategy": "at-least-once",
    "x-overflow": "reject-publish",
    "x-message-ttl": 0,
}


def test_waiting_dead_letters_are_counted_and_their_obstacle_is_named(api, vhost, channel):
    def says(words):
        eventually(lambda: words in appears(api, "letters_waiting", vhost)["summary"])

    def counts():
        metric = by_label(api, "/per-object", "leveret_queue_messages_dlx", "vhost", "queue")
        return api.read(f"queues/{vhost}/q")["messages_dlx"], metric[vhost, "q"]

    channel.queue_declare("q", durable=True, arguments=INSISTING)
    publish(channel, 30)
    says(f"'q' in vhost '{vhost}' keeps 30 dead letters until there is a route from exchange 'amq.direct'.")
    assert counts() == (30, 30)
    channel.queue_declare("dead", arguments={"x-max-length": 10, "x-overflow": "reject-publish"})
    channel.queue_bind("dead", "amq.direct", "dead")
    says("keeps 20 dead letters until there is room in queue 'dead'.")
    assert counts() == (20, 20)
    channel.basic_consume("dead", lambda *_: None, auto_ack=True)
    clears(api, "letters_waiting", vhost)
    eventually(lambda: counts() == (0, 0))


def test_waiting_dead_letters_are_still_reported_after_a_restart(own_api):
    api = own_api()
    channel = api.node.channel()
    channel.queue_declare("q", durable=True, arguments=INSISTING)
    publish(channel, 3)
    appears(api, "letters_waiting")
    api.node.restart()
    eventually(lambda: "keeps 3 dead letters" in appears(api, "letters_waiting")["summary"])


@pytest.fixture
def tenants(own_api, client_of):
    """An administrator, and the users "ann" and "bob", each with a vhost of that name."""
    api = own_api()
    for name in ("ann", "bob"):
        api.make(f"vhosts/{name}")
        api.make(f"users/{name}", password="secret", tags="management")
        api.make(f"permissions/{name}/{name}", configure=".*", write=".*", read=".*")
    return api, *(client_of(api.node, auth=(name, "secret")) for name in ("ann", "bob"))


def test_the_memory_alarm_names_its_holders_to_those_who_may_see_them(tenants):
    api, ann, bob = tenants
    channel = api.node.connect("ann", "secret", "ann").channel()
    channel.confirm_delivery()
    channel.queue_declare("orders")
    channel.basic_publish("", "orders", bytes(3 << 20), pika.BasicProperties())
    hoarder = api.node.wire(vhost="bob", response="\0bob\0secret")
    hoarder.call(Tx.Select())
    hoarder.send(*[wire.publish("amq.fanout", "", bytes(1 << 20), chunk=100_000)] * 5)
    hoarder.call(Tx.Select())
    api.node.ctl("set_vm_memory_high_watermark", "0")
    name = api.read("vhosts/bob/connections")[0]["name"]
    connection = f" Connection {name} of user 'bob' holds 5 MiB, with 5 uncommitted messages."
    queue = " Queue 'orders' in vhost 'ann' holds 3 MiB."
    finding = appears(api, "alarm")
    assert finding["summary"].endswith(connection + queue)
    assert finding["remedy"].startswith("Close the connection")
    blocked = f"Publishers are blocked by the memory alarm on {api.node.name}."
    assert appears(ann, "alarm")["summary"] == blocked + queue
    assert appears(bob, "alarm")["summary"] == blocked + connection
    hoarder.socket.close()
    channel.queue_purge("orders")
    eventually(lambda: "holds" not in appears(api, "alarm")["summary"])


def test_the_memory_alarm_names_a_connection_within_a_large_message(own_api):
    api = own_api()
    sender = api.node.wire()
    sender.send(wire.publish("amq.fanout", "", bytes(8 << 20), chunk=100_000)[: 7 << 20])
    eventually(lambda: api.read("connections")[0]["recv_oct"] >= 7 << 20)
    api.node.ctl("set_vm_memory_high_watermark", "0")
    assert "of user 'guest' holds" in appears(api, "alarm")["summary"]
