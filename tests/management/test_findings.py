"""Each finding is staged, appears, and clears once its remedy is applied."""

import json
from types import SimpleNamespace

import pika
import pytest

from broker.management.figures import ChurnFigures
from broker.management.findings import nodes
from broker.management.monitor import CHURN
from broker.management.series import History
from tests.cluster.conftest import etcd_binary, make_cluster  # noqa: F401
from tests.management.conftest import PLUGINS, QUICK_SAMPLES
from tests.support import wire
from tests.support.waiting import eventually


def found(api, kind, vhost=None):
    return next(
        (one for one in api.read(f"findings/{vhost}" if vhost else "findings") if one["kind"] == kind), None
    )


def appears(api, kind, vhost=None, *, while_doing=lambda: None):
    return eventually(lambda: (while_doing(), found(api, kind, vhost))[1])


def clears(api, kind, vhost=None):
    eventually(lambda: not found(api, kind, vhost))


def publish(channel, count, key="q", exchange=""):
    for _ in range(count):
        channel.basic_publish(exchange, key, b"m" * 1000)


@pytest.mark.parametrize(("prefetch", "shared"), [(3, False), (3, True), (0, False)])
def test_a_consumer_that_never_acks(api, vhost, channel, prefetch, shared):
    channel.queue_declare("q")
    channel.basic_qos(prefetch_count=prefetch, global_qos=shared)
    channel.basic_consume("q", lambda *_: None, consumer_tag="hung")
    publish(channel, 12)
    finding = appears(api, "stuck_consumer", vhost)
    assert finding["object"] == {"type": "queue", "vhost": vhost, "name": "q"}
    assert finding["severity"] == ("critical" if prefetch else "warning")
    assert "'hung'" in finding["summary"]
    assert api.read(f"vhosts/{vhost}/connections")[0]["name"] in finding["remedy"]
    channel.close()
    clears(api, "stuck_consumer", vhost)


def test_a_queue_that_grows_with_no_consumer(api, vhost, channel, user_with):
    channel.queue_declare("q")
    channel.queue_declare("waits", arguments={"x-message-ttl": 900_000, "x-dead-letter-exchange": ""})
    finding = appears(
        api, "no_consumer", vhost, while_doing=lambda: (publish(channel, 5, "waits"), publish(channel, 20))
    )
    assert "the disk alarm blocks all publishers in about" in finding["summary"]
    assert [one["object"]["name"] for one in api.read(f"findings/{vhost}")] == ["q"]
    stranger = user_with()
    api.delete(f"permissions/{vhost}/{stranger.name}")
    assert stranger.read("findings") == []
    channel.basic_consume("q", lambda *_: None, auto_ack=True)
    clears(api, "no_consumer", vhost)


def test_a_queue_that_fills_faster_than_it_drains(api, vhost, channel):
    channel.queue_declare("q")

    def work():
        publish(channel, 10)
        channel.basic_get("q", auto_ack=True)

    assert "faster than it drains" in appears(api, "falling_behind", vhost, while_doing=work)["summary"]
    channel.queue_purge("q")
    clears(api, "falling_behind", vhost)


def test_a_mistyped_key_even_from_a_connection_that_has_gone(api, vhost):
    def publish_and_leave():
        api.node.wire(vhost=vhost).goodbye(wire.publish("amq.topic", "ordr.new"))

    finding = appears(api, "unroutable", vhost, while_doing=publish_and_leave)
    assert finding["object"]["name"] == "amq.topic"
    assert "key 'ordr.new' and came from user 'guest' on 127.0.0.1:" in finding["summary"]
    clears(api, "unroutable", vhost)


def test_a_redelivery_loop(api, vhost, channel):
    channel.queue_declare("q")
    publish(channel, 1)
    appears(
        api,
        "redelivery_loop",
        vhost,
        while_doing=lambda: channel.basic_nack(channel.basic_get("q")[0].delivery_tag),
    )
    channel.basic_get("q", auto_ack=True)
    clears(api, "redelivery_loop", vhost)


def test_a_dead_letter_queue_that_fills(api, vhost, channel):
    channel.queue_declare("dead")
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead", "x-message-ttl": 0}
    channel.queue_declare("q", arguments=arguments)
    publish(channel, 3)
    assert "from queue 'q' (expired)" in appears(api, "dead_letters", vhost)["summary"]
    channel.queue_purge("dead")
    clears(api, "dead_letters", vhost)


def test_dead_letters_are_reported_for_as_long_as_they_stay(own_api):
    api = own_api()
    channel = api.node.channel()
    channel.queue_declare("dead", durable=True)
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    channel.queue_declare("q", durable=True, arguments=arguments)
    for _ in range(3):
        channel.basic_publish("", "q", b"m", pika.BasicProperties(delivery_mode=2))
        channel.basic_reject(channel.basic_get("q")[0].delivery_tag, requeue=False)
    eventually(lambda: api.read("queues/%2F/dead")["messages"] == 3)
    # The new process has seen no growth, just as the old one would have forgotten it.
    api.node.restart()
    assert "holds 3 messages" in appears(api, "dead_letters")["summary"]
    api.ask("queues/%2F/dead/replay", count=1)
    eventually(lambda: "holds 2 messages" in appears(api, "dead_letters")["summary"])
    api.ask("queues/%2F/dead/replay")
    clears(api, "dead_letters")
    assert appears(api, "no_consumer")["object"]["name"] == "q"


def test_a_disk_that_fails(make_node, client_of, disk):
    api = client_of(make_node(workers=1, plugins=PLUGINS, config=QUICK_SAMPLES, env=disk.env).start())
    channel = api.node.channel()
    channel.queue_declare("q", durable=True)
    with disk.fault("EIO"):
        with pytest.raises(pika.exceptions.NackError):
            channel.basic_publish("", "q", b"m", pika.BasicProperties(delivery_mode=2))
        finding = appears(api, "disk_failing")
        assert (finding["severity"], finding["object"]["name"]) == ("critical", api.node.name)
        assert "Input/output error" in finding["summary"]
    clears(api, "disk_failing")


def test_a_node_without_its_clusters_majority(make_cluster, client_of):  # noqa: F811
    voter, other = make_cluster(2, ram=1, workers=1, plugins=PLUGINS, config=QUICK_SAMPLES)
    api = client_of(other)
    voter.stop()
    finding = appears(api, "no_majority")
    assert (finding["severity"], finding["object"]["name"]) == ("critical", other.name)
    voter.start()
    clears(api, "no_majority")


def test_publishes_that_a_full_queue_refuses(api, vhost, channel):
    channel.queue_declare("q", arguments={"x-max-length": 0, "x-overflow": "reject-publish"})

    def be_refused():
        with pytest.raises(pika.exceptions.NackError):
            publish(channel, 1)

    assert appears(api, "publishes_refused", vhost, while_doing=be_refused)["object"]["type"] == "channel"
    clears(api, "publishes_refused", vhost)


def test_an_alarm_comes_first_and_the_doctor_prints_it(own_api):
    api = own_api()
    assert "Nothing is wrong." in api.node.ctl("doctor")
    channel = api.node.channel()
    channel.queue_declare("q")
    appears(api, "no_consumer", while_doing=lambda: publish(channel, 1))
    api.node.ctl("set_vm_memory_high_watermark", "0")
    assert "memory alarm" in appears(api, "alarm")["summary"]
    assert api.get("health/checks/alarms").status_code == 503
    assert (
        api.post("exchanges/%2F/amq.default/publish", json={"routing_key": "q", "payload": ""}).status_code
        == 503
    )
    told = api.node.run("leveretctl", "doctor", "-q")
    assert (told.returncode, told.stdout.split()[:3]) == (69, ["CRITICAL:", "Publishers", "are"])
    api.node.ctl("set_vm_memory_high_watermark", "0.4")
    clears(api, "alarm")


def test_a_publisher_held_back_by_a_stalled_store(own_api):
    api = own_api(workers=1)
    api.make("queues/%2F/q", durable=True)
    publisher, store = api.node.wire(), api.node.children()["msg_store_persistent"]
    store.suspend()
    publisher.send(wire.publish("", "q", b"m" * (5 << 20), wire.PERSISTENT, chunk=100_000))
    assert "flow control: msg_store_persistent is slow" in appears(api, "flow")["summary"]
    assert "msg_store_persistent" in appears(api, "unresponsive")["summary"]
    assert api.read("overview")["object_totals"]["connections"] == 1
    store.resume()
    clears(api, "flow")
    clears(api, "unresponsive")


def test_connection_churn(own_api):
    api = own_api("collect_statistics_interval = 300")
    finding = appears(
        api, "connection_churn", while_doing=lambda: [api.node.wire().goodbye() for _ in range(20)]
    )
    assert "user 'guest' from 127.0.0.1" in finding["summary"]
    clears(api, "connection_churn")


@pytest.mark.parametrize(("per_second", "kinds"), [(3, []), (9, []), (10, ["connection_churn"])])
def test_a_few_short_connections_are_no_churn(per_second, kinds):
    history = History()
    node = SimpleNamespace(
        name="n", alarms=(), stores={}, members=[], stalled=[], unknown_queues=None, strays=[]
    )
    departures = [SimpleNamespace(departed=[("probe", "127.0.0.1")])]
    mirror = SimpleNamespace(nodes={"n": node}, own=node, samples=lambda _: departures)
    for second in range(0, 60, 5):
        history.advance(1000 * second)
        history.record(CHURN, ChurnFigures(per_second * second, per_second * second))
    assert [one.kind for one in nodes.examine(mirror, history)] == kinds


def test_a_healthy_busy_broker_shows_none(own_api):
    api = own_api()
    channel = api.node.channel()
    channel.queue_declare("q")
    channel.basic_qos(prefetch_count=10)
    deliveries = channel.consume("q")
    channel.basic_publish("", "q", b"first")
    channel.basic_ack(next(deliveries)[0].delivery_tag)
    while len(api.read("queues/%2F/q", lengths_age=60)["messages_details"]["samples"]) < 25:
        publish(channel, 30)
        for _ in range(30):
            channel.basic_ack(next(deliveries)[0].delivery_tag)
        assert api.read("findings") == []


def test_the_doctor_watches_by_itself_without_management(make_node):
    node = make_node(workers=1).start()
    channel = node.channel()
    channel.queue_declare("q")
    channel.basic_qos(prefetch_count=2)
    channel.basic_consume("q", lambda *_: None)
    publish(channel, 3)
    told = node.run("leveretctl", "doctor", "--formatter", "json")
    assert [one["kind"] for one in json.loads(told.stdout)] == ["stuck_consumer"]
