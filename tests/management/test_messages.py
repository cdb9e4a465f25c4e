"""Publish, get, browse, replay and route."""

import base64
from concurrent.futures import ThreadPoolExecutor

import pika
import pytest

from tests.support import wire
from tests.support.waiting import eventually

PERSISTENT = pika.BasicProperties(delivery_mode=2)


def drain(channel, queue):
    """The body and the redelivered flag of each."""
    got = iter(lambda: channel.basic_get(queue, auto_ack=True), (None, None, None))
    return [(body.decode(), method.redelivered) for method, _, body in got]


def browse(api, vhost, queue="q", **query):
    items = api.read(f"queues/{vhost}/{queue}/messages", **query)["items"]
    return [(one["payload"], one["redelivered"]) for one in items]


def dead_letter(channel, queue, bodies):
    """Has them die in `queue`, and end in "dead"."""
    channel.queue_declare("dead", durable=True)
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    channel.queue_declare(queue, durable=True, arguments=arguments)
    channel.queue_bind(queue, "amq.direct", f"to.{queue}")
    expected = channel.queue_declare("dead", passive=True).method.message_count + len(bodies)
    for body in bodies:
        channel.basic_publish("amq.direct", f"to.{queue}", body, PERSISTENT)
        channel.basic_reject(channel.basic_get(queue)[0].delivery_tag, requeue=False)
    eventually(lambda: channel.queue_declare("dead", passive=True).method.message_count == expected)


def test_a_message_goes_out_and_comes_back_whole(api, vhost):
    api.make(f"queues/{vhost}/q")
    properties = {"delivery_mode": 2, "headers": {"a": [1, {"b": True}]}, "type": "ü", "timestamp": 5}
    message = {
        "payload": base64.b64encode(b"\xff\0").decode(),
        "payload_encoding": "base64",
        "properties": properties,
    }
    path = f"exchanges/{vhost}/amq.default/publish"
    assert [api.ask(path, routing_key=key, **message)["routed"] for key in ("q", "none")] == [True, False]
    assert api.ask(f"queues/{vhost}/q/get", count=5, ackmode="ack_requeue_false") == [
        message
        | {"exchange": "", "routing_key": "q", "redelivered": False, "payload_bytes": 2, "message_count": 0}
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"routing_key": "k" * 256}, "255 bytes"),
        ({"payload_encoding": "base64", "payload": "!"}, "base64"),
        ({"properties": {"priority": 256}}, "priority"),
        ({"properties": {"type": "t" * 256}}, "type"),
        ({"properties": {"headers": "text"}}, "headers"),
        ({"properties": {"headers": {"CC": 5}}}, "CC"),
        ({"properties": {"expiration": "soon"}}, "expiration"),
        ({"properties": {"user_id": "other"}}, "user_id"),
        ({"routing_key": "full"}, "queue limits"),
    ],
)
def test_a_bad_publish_is_refused_with_its_cause(api, vhost, change, cause):
    api.make(f"queues/{vhost}/full", arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
    response = api.post(
        f"exchanges/{vhost}/amq.default/publish", json={"routing_key": "q", "payload": ""} | change
    )
    assert (response.status_code, cause in response.json()["reason"]) == (400, True), response.text


@pytest.mark.parametrize(
    ("ackmode", "left", "dead"),
    [
        ("ack_requeue_true", 3, 0),
        ("reject_requeue_true", 3, 0),
        ("ack_requeue_false", 1, 0),
        ("reject_requeue_false", 1, 2),
    ],
)
def test_a_get_settles_as_it_is_told(api, vhost, channel, ackmode, left, dead):
    dead_letter(channel, "q", [])
    for body in ("aü", "b", "c"):
        channel.basic_publish("", "q", body)
    got = api.ask(f"queues/{vhost}/q/get", count=2, ackmode=ackmode, truncate=2)
    assert [(one["payload"], one["message_count"]) for one in got] == [("a", 2), ("b", 1)]
    eventually(lambda: [row["messages"] for row in api.read(f"queues/{vhost}")] == [dead, left])


def test_an_exclusive_queue_keeps_its_messages_private(api, vhost, channel):
    channel.queue_declare("q", exclusive=True)
    assert "exclusive" in api.get(f"queues/{vhost}/q/messages").json()["reason"]


@pytest.mark.parametrize(
    "arguments", [{}, {"x-queue-mode": "lazy"}, {"x-max-priority": 3}, {"x-queue-type": "quorum"}]
)
def test_browsing_shows_what_a_consumer_then_gets(api, vhost, channel, arguments):
    channel.queue_declare("q", durable=True, arguments=arguments)
    for number in range(40):
        properties = pika.BasicProperties(delivery_mode=1 + (number % 3 == 0), priority=number % 4)
        channel.basic_publish("", "q", str(number).ljust(100_000 * (number % 2)), properties)
    tags = [channel.basic_get("q")[0].delivery_tag for _ in range(5)]
    channel.basic_nack(tags[2], multiple=True)
    channel.queue_declare("q", passive=True)
    before = api.read(f"queues/{vhost}/q")["message_stats"]["deliver_get"]
    whole = browse(api, vhost, count=500, truncate=100_000)
    paged = [
        one
        for offset in range(0, 42, 7)
        for one in browse(api, vhost, offset=offset, count=7, truncate=100_000)
    ]
    assert api.read(f"queues/{vhost}/q")["message_stats"]["deliver_get"] == before
    assert len(whole) == 38
    assert whole == paged == drain(channel, "q")


def test_browsing_reads_requeued_and_recovered_messages_from_disk(own_api):
    api = own_api()
    channel = api.node.channel()
    channel.queue_declare("q", durable=True)
    for number in range(9):
        channel.basic_publish("", "q", str(number), PERSISTENT)
    channel.basic_nack([channel.basic_get("q")[0].delivery_tag for _ in range(3)][-1], multiple=True)
    api.make("policies/%2F/lazy", pattern="q", definition={"queue-mode": "lazy"})
    expected = [(str(number), number < 3) for number in range(9)]
    assert browse(api, "%2F") == expected
    api.node.restart()
    assert api.read("queues/%2F/q")["oldest_message_age"] > 0
    assert browse(api, "%2F", offset=2) == expected[2:]
    assert drain(api.node.channel(), "q") == expected


def test_a_replay_returns_each_to_its_own_queue_only(api, vhost, channel):
    dead_letter(channel, "a", ["1", "2"])
    channel.basic_publish("", "dead", "stray")
    channel.basic_publish("", "dead", "odd", pika.BasicProperties(headers={"x-death": [5]}))
    dead_letter(channel, "gone", ["3"])
    dead_letter(channel, "b", ["4", "5"])
    channel.queue_delete("gone")
    channel.queue_bind("b", "amq.direct", "to.a")
    done = api.ask(f"queues/{vhost}/dead/replay", count=6)
    assert done["destinations"] == [{"queue": "a", "count": 2}, {"queue": "b", "count": 1}]
    assert (done["replayed"], done["skipped"], len(done["reasons"])) == (3, 3, 3)
    first = api.read(f"queues/{vhost}/a/messages")["items"][0]
    assert (first["exchange"], first["routing_key"]) == ("amq.direct", "to.a")
    assert drain(channel, "a") + drain(channel, "b") == [(body, False) for body in "124"]
    assert drain(channel, "dead") == [(body, False) for body in ("stray", "odd", "3", "5")]


def test_a_replay_keeps_what_a_full_queue_refuses(api, vhost, channel):
    dead_letter(channel, "q", list("1234"))
    api.make(
        f"policies/{vhost}/cap", pattern="^q", definition={"max-length": 1, "overflow": "reject-publish"}
    )
    assert api.ask(f"queues/{vhost}/dead/replay")["reasons"] == [{"reason": "queue 'q' is full", "count": 3}]
    assert [body for queue in ("q", "dead") for body, _ in drain(channel, queue)] == list("1234")


def test_a_replay_ends_though_its_messages_die_again(api, vhost, channel):
    dead_letter(channel, "q", list("123"))
    api.make(f"policies/{vhost}/ttl", pattern="^q", definition={"message-ttl": 0})
    assert api.ask(f"queues/{vhost}/dead/replay")["replayed"] == 3
    eventually(lambda: [body for body, _ in browse(api, vhost, "dead")] == list("123"))


def test_a_crash_during_a_replay_loses_nothing(own_api):
    api, count = own_api(), 4000
    channel = api.node.channel()
    dead_letter(channel, "q", [])
    api.make("policies/%2F/die", pattern="^q", definition={"max-length": 0})
    api.node.wire().goodbye(
        *(wire.publish("", "q", b"%d" % number, wire.PERSISTENT) for number in range(count))
    )
    eventually(lambda: api.read("queues/%2F/dead")["messages"] == count)
    api.delete("policies/%2F/die")
    api.node.restart()
    channel = api.node.channel()
    with ThreadPoolExecutor() as pool:
        pool.submit(api.post, "queues/%2F/dead/replay")
        eventually(lambda: channel.queue_declare("q", passive=True).method.message_count > 0)
        api.node.kill()
    api.node.start()
    assert api.ask("queues/%2F/dead/replay")["skipped"] == 0
    got = api.ask("queues/%2F/q/get", count=2 * count, ackmode="ack_requeue_false")
    assert {int(one["payload"]) for one in got} == set(range(count))


def test_a_route_is_told_and_nothing_is_published(api, vhost, channel):
    channel.exchange_declare("x", "topic", arguments={"alternate-exchange": "amq.fanout"})
    channel.exchange_bind("amq.headers", "x", "order.#")
    for queue, exchange, arguments in (
        ("new", "x", {}),
        ("big", "amq.headers", {"size": 9}),
        ("rest", "amq.fanout", {}),
    ):
        channel.queue_declare(queue)
        channel.queue_bind(queue, exchange, "*.new", arguments)
    asked = [("order.new", {"size": 9}), ("typo", {}), ("order.old", {})]
    answers = [
        api.ask(f"exchanges/{vhost}/x/route", routing_key=key, headers=headers) for key, headers in asked
    ]
    assert [one["queues"] for one in answers] == [["big", "new"], ["rest"], []]
    assert api.read(f"vhosts/{vhost}")["messages"] == 0


def test_the_firehose_copies_a_publish_and_a_get(api, vhost, channel):
    for name in ("q", "tap"):
        channel.queue_declare(name)
    channel.queue_bind("tap", "amq.rabbitmq.trace", "#")
    api.make(f"vhosts/{vhost}", tracing=True)
    api.ask(f"exchanges/{vhost}/amq.default/publish", routing_key="q", payload="traced")
    eventually(lambda: channel.queue_declare("tap", passive=True).method.message_count)
    api.ask(f"queues/{vhost}/q/get", count=5, ackmode="ack_requeue_false", encoding="auto")
    eventually(lambda: channel.queue_declare("tap", passive=True).method.message_count >= 2)
    copies = [channel.basic_get("tap", auto_ack=True) for _ in range(2)]
    assert [(method.routing_key, body) for method, _, body in copies] == [
        ("publish.", b"traced"),
        ("deliver.q", b"traced"),
    ]
    for _, properties, _ in copies:
        assert (properties.headers["user"], properties.headers["connection"]) == ("guest", "HTTP API")
