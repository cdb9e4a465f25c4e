"""Declares, policies and definitions files, on a running RabbitMQ and on Leveret."""

import json
import re

import pytest

from broker.definitions import policies
from tests.definitions import declarations
from tests.support.rabbitmq import RabbitMQ, slow_start

pytestmark = [slow_start, pytest.mark.xdist_group("definitions beside RabbitMQ")]

# The cases of `declarations` in which Leveret answers otherwise, by what users gain.
DIFFERENCES = {
    "it accepts what RabbitMQ refuses": (
        r"classic x-(expires|message-ttl|max-\S+|queue-version) timestamp"
        r"|classic x-max-in-memory-.*(?<!added)"
        r"|.* x-queue-master-locator .*|.*x-queue-type void|a quorum queue deleted if .*|x-local-random .*"
    ),
    "it refuses what RabbitMQ would take and ignore": (
        r".* x-consumer-timeout .*|quorum x-delivery-limit word|a long dead-letter exchange"
    ),
    "an exclusive queue's bindings are its owner's": "another's queue unbound",
    "it shows no Erlang terms": r"(redeclared with \S+|x-match|alternate-exchange) (array|table).*",
    "of two causes it names the nearer": (
        "classic to quorum, with more|no last queue|default exchange with no type"
    ),
}
KEY_VALUES = {
    **dict.fromkeys(
        ("max-length", "max-length-bytes", "message-ttl", "expires", "consumer-timeout"), 600_000
    ),
    **dict.fromkeys(("delivery-limit", "target-group-size", "initial-cluster-size", "queue-version"), 2),
    **dict.fromkeys(("max-in-memory-length", "max-in-memory-bytes", "stream-filter-size-bytes"), 16),
    **dict.fromkeys(("alternate-exchange", "dead-letter-exchange", "dead-letter-routing-key"), "x"),
    "stream-max-segment-size-bytes": 600_000,
    "overflow": "reject-publish",
    "dead-letter-strategy": "at-most-once",
    "queue-mode": "lazy",
    "queue-leader-locator": "balanced",
    "queue-master-locator": "min-masters",
    "max-age": "7D",
}


@pytest.fixture(scope="module")
def rabbit(tmp_path_factory):
    with RabbitMQ(tmp_path_factory.mktemp("rabbit"), plugins="rabbitmq_management").start() as started:
        yield started


@pytest.fixture
def theirs(rabbit, client_of):
    return client_of(rabbit)


@pytest.fixture
def ours(own_api):
    return own_api(workers=1)


def test_declares_binds_and_deletes_get_rabbitmqs_replies(theirs, ours):
    for api in (theirs, ours):
        api.make("vhosts/replies")
    expected, got = (declarations.replies(api.node, "replies") for api in (theirs, ours))
    theirs.delete("vhosts/replies")
    # A text may go on to say what is allowed.
    other = [case for case in expected if expected[case] not in (got[case], got[case].rpartition(" (")[0])]
    unexplained = [case for case in other if not re.fullmatch("|".join(DIFFERENCES.values()), case)]
    assert [(case, expected[case], got[case]) for case in unexplained] == []


def test_each_policy_key_applies_to_rabbitmqs_types_of_queue(theirs, ours):
    found = []
    for api in (theirs, ours):
        api.make("vhosts/keys")
        api.make("exchanges/keys/subject", type="direct")
        for kind in ("classic", "quorum"):
            api.make(f"queues/keys/subject-{kind}", durable=True, arguments={"x-queue-type": kind})
        found.append(chosen := {})
        for path, field in (("policies", "policy"), ("operator-policies", "operator_policy")):
            api.make(f"{path}/keys/next", pattern="subject", definition={"max-length": 1})
            for key, value in KEY_VALUES.items():
                body = {"pattern": "subject", "priority": 1, "definition": {key: value}}
                if api.put(f"{path}/keys/first", json=body).is_success:
                    rows = api.read("queues/keys", disable_stats="true", sort="name")
                    chosen[path, key] = [row.get(field) for row in rows]
    assert found[1] == found[0]
    not_in_rabbitmq_4 = ("ha-", "federation-", "message-deduplication")
    assert KEY_VALUES.keys() == {key for key in policies.KEYS if not key.startswith(not_in_rabbitmq_4)}


def in_vhost(document, vhost):
    """What an export says of that vhost and of the user of its name, in an order of its own."""
    found = {}
    for section, rows in document.items():
        if isinstance(rows, list):
            own = (row for row in rows if vhost in (row.get("vhost"), row.get("name")))
            found[section] = sorted(own, key=lambda row: json.dumps(row, sort_keys=True))
    return found


def assert_includes(whole, part, path="definitions"):
    """Leveret's rows have some more fields."""
    if isinstance(part, dict):
        for key, value in part.items():
            assert_includes(whole[key], value, f"{path}.{key}")
    elif isinstance(part, list):
        for one, other in zip(whole, part, strict=True):
            assert_includes(one, other, path)
    else:
        assert whole == part, path


def test_rabbitmqs_exports_survive_and_go_back(rabbit, theirs, own_api):
    theirs.make("vhosts/shop", description="Tills", tags="a,b", default_queue_type="quorum")
    theirs.ask("vhosts/shop/deletion/protection")
    theirs.make("vhost-limits/shop/max-queues", value=5)
    theirs.make("users/shop", password="secret", tags="monitoring")
    theirs.make("user-limits/shop/max-channels", value=9)
    theirs.make("permissions/shop/shop", configure=r"^[\w-.]+$", write=r"\Qa.b\E", read="")
    theirs.make("topic-permissions/shop/shop", exchange="", write="^{username}", read=".*")
    theirs.make("policies/shop/long", pattern="", priority=1.5, definition={"message-ttl": 2**50})
    theirs.make("operator-policies/shop/cap", pattern="", definition={"max-length": 7})
    theirs.make("global-parameters/shop", value="open")
    channel = rabbit.connect(vhost="shop").channel()
    channel.exchange_declare("x", "headers", durable=True, arguments={"alternate-exchange": "amq.fanout"})
    channel.queue_declare("q", durable=True, arguments={"x-delivery-limit": "never", "void": None})
    channel.queue_bind("q", "x", arguments={"x-match": "any", "nested": {"a": [1, True]}})
    channel.exchange_bind("amq.topic", "x", "k")
    channel.queue_declare("mine", exclusive=True)
    channel.queue_bind("mine", "x")
    over_http = theirs.read("definitions")
    expected = in_vhost(over_http, "shop")

    for document in (over_http, json.loads(rabbit.ctl("export_definitions", "-"))):
        ours = own_api(workers=1)
        assert (
            "kept without effect: invalid arg 'x-delivery-limit'"
            in ours.post("definitions", json=document).text
        )
        assert_includes(in_vhost(ours.read("definitions"), "shop"), expected)
        assert ours.delete("vhosts/shop").status_code == 412
        assert ours.node.connect("shop", "secret", "shop").is_open

    ours.make("queues/shop/odd", durable=True, arguments={"void": None, "at": 2**64 - 1})
    exported = ours.read("definitions/shop")
    channel.connection.close()
    theirs.make("vhosts/back")
    assert theirs.post("definitions/back", json=exported).status_code == 204
    assert {row["name"] for row in theirs.read("queues/back")} == {"q", "odd"}
