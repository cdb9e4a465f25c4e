"""What is put can be got, listed and deleted, under RabbitMQ's conventions."""

import json
from urllib.parse import quote

import pika
import pytest

from tests.support.waiting import eventually

POLICY = {"pattern": "^a", "definition": {"max-length": 5}, "priority": 2, "apply-to": "queues"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("exchanges/{v}/x", {"type": "topic", "durable": False, "arguments": {"alternate-exchange": "y"}}),
        ("queues/{v}/q", {"durable": True, "arguments": {"x-queue-type": "quorum", "x-max-length": 9}}),
        ("policies/{v}/p", POLICY),
        ("operator-policies/{v}/p", POLICY),
        ("parameters/federation-upstream/{v}/u", {"value": {"uri": "amqp://"}}),
        ("global-parameters/{v}", {"value": [1, {"a": None}]}),
        ("users/{v}", {"tags": ["monitoring"], "password_hash": ""}),
        ("vhosts/{v}-more", {"description": "d", "tags": ["t"], "default_queue_type": "quorum"}),
    ],
)
def test_an_object_comes_back_as_it_was_put(api, vhost, path, body):
    path = path.format(v=vhost)
    assert [api.put(path, json=body).status_code for _ in range(2)] == [201, 204]
    assert body.items() <= api.read(path).items()
    assert [api.delete(path).status_code for _ in range(2)] == [204, 404]
    assert api.get(path).json()["error"] == "Object Not Found"


@pytest.mark.parametrize("name", ["a/b", "100%2F", "<b>ü</b> ?#+", "contents"])
def test_any_name_survives_the_path(api, vhost, name):
    api.make(f"queues/{vhost}/{quote(name, safe='')}")
    assert [row["name"] for row in api.read(f"queues/{vhost}")] == [name]


def test_booleans_may_come_as_strings(api, vhost):
    api.make(f"queues/{vhost}/q", durable="false", auto_delete="true", arguments=[], node=None)
    assert api.read(f"queues/{vhost}/q", columns="durable,auto_delete") == {
        "durable": False,
        "auto_delete": True,
    }


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (b"{", 400, "not a JSON object"),
        (b"[]", 400, "not a JSON object"),
        (b'{"a": "\xff"}', 400, "not a JSON object"),
        (b'{"durable": "maybe"}', 400, "durable"),
        (b'{"durable": true}', 400, "inequivalent"),
        (b'{"arguments": {"a": 99999999999999999999999}}', 400, "64 bits"),
        (b'{"arguments": ' + b'{"a":' * 500 + b"1" + b"}" * 501, 400, "nested"),
        (b'{"a":' * 100_000, 400, "nested"),
        (b" " * 3_000_000, 413, "1000000 bytes"),
        (lambda: iter([b" " * 100_000] * 30), 413, "1000000 bytes"),
    ],
    ids=range(10),
)
def test_a_bad_body_is_refused_with_its_cause(api, vhost, content, status, cause):
    api.make(f"queues/{vhost}/q")
    response = api.put(f"queues/{vhost}/q", content=content() if callable(content) else content)
    assert (response.status_code, cause in response.json()["reason"]) == (status, True), response.text


def test_a_wrong_method_or_path_is_told_apart(api):
    assert api.post("overview").headers["allow"] == "HEAD, GET, OPTIONS"
    assert [api.get(path).status_code for path in ("nothing", "queues/none", "vhosts/%FF")] == [404, 404, 400]


def test_a_delete_keeps_to_its_conditions(api, vhost, channel):
    channel.queue_declare("q")
    channel.basic_publish("", "q", b"m")
    assert api.delete(f"queues/{vhost}/q", params={"if-empty": "true"}).status_code == 400
    assert api.delete(f"queues/{vhost}/q/contents").status_code == 204
    assert api.delete(f"queues/{vhost}/q", params={"if-empty": "true"}).status_code == 204


@pytest.mark.parametrize(
    ("key", "arguments"), [("", {}), ("~", {}), ("a/b #%", {}), ("k", {"n": 1, "a": [2]})]
)
def test_the_location_of_a_binding_deletes_it(api, vhost, key, arguments):
    api.make(f"queues/{vhost}/q")
    between = f"bindings/{vhost}/e/amq.topic/q/q"
    api.ask(between, routing_key="other")
    made = api.post(between, json={"routing_key": key, "arguments": arguments})
    location = made.url.join(made.headers["location"])
    assert (made.status_code, api.get(location).json()["arguments"]) == (201, arguments)
    assert api.delete(location).status_code == 204
    assert [row["routing_key"] for row in api.read(f"queues/{vhost}/q/bindings")] == ["q", "other"]


def test_bindings_are_listed_from_both_ends(api, vhost):
    api.ask(f"bindings/{vhost}/e/amq.topic/e/amq.fanout", routing_key="k")
    (row,) = api.read(f"exchanges/{vhost}/amq.topic/bindings/source")
    assert (
        api.read(f"exchanges/{vhost}/amq.fanout/bindings/destination")
        == api.read(f"bindings/{vhost}")
        == [row]
    )


def test_lists_are_filtered_sorted_and_paged(api, vhost, channel):
    for number in range(7):
        channel.queue_declare(f"Job{number}", arguments={"x-max-length": 20 - number})
        for _ in range(number):
            channel.basic_publish("", f"Job{number}", b"")
    channel.queue_declare("other")

    def names(**query):
        return [row["name"] for row in api.read(f"queues/{vhost}", page_size=3, **query)["items"]]

    page = api.read(f"queues/{vhost}", page=3, page_size=3, name="job", columns="name,message_stats.publish")
    assert page == {
        "items": [{"name": "Job6", "message_stats": {"publish": 6}}],
        "page": 3,
        "page_size": 3,
        "page_count": 3,
        "item_count": 1,
        "filtered_count": 7,
        "total_count": 8,
    }
    assert names(page=1, sort="messages", sort_reverse="true") == ["Job6", "Job5", "Job4"]
    assert names(page=1, sort="arguments.x-max-length") == ["other", "Job6", "Job5"]
    assert names(page=1, sort="", name="[25]$", use_regex="true") == ["Job2", "Job5"]
    assert names(page=1, name="none") == []
    for query in (
        {"page": 0},
        {"page": 9999},
        {"page": 1, "page_size": 501},
        {"page": 1, "name": "(", "use_regex": "true"},
    ):
        assert api.get("queues", params=query).status_code == 400


def test_a_queue_tells_its_consumers_age_and_settings(api, vhost, channel):
    api.make(f"policies/{vhost}/caps", pattern=".", definition={"max-length": 50, "message-ttl": 900_000})
    channel.queue_declare("q", arguments={"x-max-length": 10})
    channel.basic_qos(prefetch_count=1)
    channel.basic_consume("q", lambda *_: None, consumer_tag="mine")
    for _ in range(3):
        channel.basic_publish("", "q", b"m")
    queue = api.read(f"queues/{vhost}/q")
    assert (queue["messages_ready"], queue["messages_unacknowledged"]) == (2, 1)
    assert queue["oldest_message_age"] >= 0
    assert [(one["consumer_tag"], one["messages_unacknowledged"]) for one in queue["consumer_details"]] == [
        ("mine", 1)
    ]
    assert queue["effective_settings"] == [
        {"name": "max-length", "value": 10, "source": "argument", "policy": None},
        {"name": "message-ttl", "value": 900_000, "source": "policy", "policy": "caps"},
    ]


def test_a_connection_is_shown_and_closed_with_a_reason(api, vhost, channel):
    (connection,) = api.read(f"vhosts/{vhost}/connections")
    path = f"connections/{quote(connection['name'])}"
    (shown,) = api.read(f"{path}/channels")
    assert api.read(f"channels/{quote(shown['name'])}")["confirm"] is True
    assert api.delete(path, headers={"X-Reason": "büsy".encode()}).status_code == 204
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match="büsy"):
        channel.queue_declare("q")
    assert api.get(path).status_code == 404


def test_limits_and_topic_permissions_are_set_one_by_one(api, vhost, user_with):
    user = user_with().name
    for kind, owner, limit in (("vhost", vhost, "max-queues"), ("user", user, "max-channels")):
        api.make(f"{kind}-limits/{owner}/max-connections", value=3)
        api.make(f"{kind}-limits/{owner}/{limit}", value=4)
        api.delete(f"{kind}-limits/{owner}/max-connections")
        assert api.read(f"{kind}-limits/{owner}") == [{kind: owner, "value": {limit: 4}}]
    for exchange in "xy":
        api.make(f"topic-permissions/{vhost}/{user}", exchange=exchange, write="a", read="b")
    api.delete(f"topic-permissions/{vhost}/{user}/x")
    assert [row["exchange"] for row in api.read(f"users/{user}/topic-permissions")] == ["y"]
    api.ask("users/bulk-delete", users=[user, "nobody"])
    assert api.read(f"vhosts/{vhost}/topic-permissions") == []


@pytest.mark.parametrize("as_form", [False, True])
def test_exported_definitions_can_be_imported(api, vhost, as_form):
    api.make(f"queues/{vhost}/q", durable=True)
    exported = json.dumps(api.read(f"definitions/{vhost}"), indent=1)
    api.delete(f"queues/{vhost}/q")
    sent = {"files": {"file": ("d.json", exported)}} if as_form else {"content": exported}
    assert api.post(f"definitions/{vhost}", **sent).status_code == 204
    assert api.read(f"queues/{vhost}/q")["durable"] is True


def test_rates_and_samples_follow_the_traffic(api, vhost, channel):
    channel.queue_declare("q")
    for _ in range(5):
        channel.basic_publish("", "q", b"m")
    (shown,) = api.read(f"vhosts/{vhost}/channels")
    for path, figure in (
        (f"queues/{vhost}/q", "publish"),
        (f"vhosts/{vhost}", "publish"),
        (f"exchanges/{vhost}/amq.default", "publish_in"),
        (f"channels/{quote(shown['name'])}", "confirm"),
    ):

        def samples(path=path, figure=figure):
            found = api.read(path, msg_rates_age=60)["message_stats"][figure + "_details"]["samples"]
            return found and found[0]["sample"] == 5 and found

        found = eventually(samples)
        assert found[-1]["sample"] == 0
        assert found[-1]["rate"] is None
        assert max(one["rate"] for one in found[:-1]) > 0


def test_the_oldest_sample_of_a_range_has_its_rate(api, vhost, channel):
    channel.queue_declare("q", arguments={"x-max-length": 1})

    def samples(age_s):
        channel.basic_publish("", "q", b"m")
        stats = api.read(f"queues/{vhost}/q", msg_rates_age=age_s, msg_rates_incr=1)["message_stats"]
        return stats["publish_details"]["samples"]

    eventually(lambda: len(samples(60)) > 3)
    assert eventually(lambda: samples(1)[-1]["rate"]) > 0


def test_the_overview_and_nodes_have_what_exporters_read(api, vhost, channel):
    channel.queue_declare("q")
    channel.basic_publish("", "q", b"m")
    overview, (node,) = api.read("overview"), api.read("nodes")
    assert overview["node"] == node["name"] == api.node.name
    assert min(overview["queue_totals"]["messages"], overview["message_stats"]["publish"]) >= 1
    assert overview["object_totals"]["queues"] == len(api.read("queues"))
    assert 0 < node["mem_used"] < node["mem_limit"]
    assert {one["name"]: one["pid"] for one in node["processes"]} == {
        "supervisor": api.node.process.pid,
        **{name: child.pid for name, child in api.node.children().items()},
    }


def test_health_checks_pass_and_fail(api):
    passing = ["alarms", "local-alarms", "virtual-hosts", "is-in-service", "protocol-listener/amqp091"]
    passing += [f"port-listener/{api.node.port}", "node-is-quorum-critical", "certificate-expiration/1/days"]
    assert {api.read(f"health/checks/{check}")["status"] for check in passing} == {"ok"}
    for check in ("port-listener/1", "protocol-listener/mqtt"):
        response = api.get(f"health/checks/{check}")
        assert (response.status_code, response.json()["status"]) == (503, "failed")
