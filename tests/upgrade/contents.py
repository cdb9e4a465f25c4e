"""Every kind of data that the release can hold: put in through one node, and looked for through another."""

import datetime
import functools

import httpx
import pika
import pytest
from pamqp.commands import Basic
from pika.exceptions import ChannelClosedByBroker, ProbableAccessDeniedError

from tests.support.traffic import Consumer, declare, depth, drain, fill, numbers_of
from tests.support.waiting import PATIENCE_S, eventually

PLUGINS = "rabbitmq_management,rabbitmq_prometheus"
# With small files and journals, a little data reaches the queue index, closed .rdq files and the journal.
CONFIG = """
msg_store_file_size_limit = 1048576
queue_index_max_journal_entries = 1024
collect_statistics_interval = 1000
"""
HOUR_MS = 3_600_000
PERSISTENT = pika.BasicProperties(delivery_mode=2)

# What is put at each path of the HTTP API, and must be read there afterwards.
DEFINITIONS = {
    "vhosts/shop": {"description": "Läden", "tags": ["eu", "live"], "default_queue_type": "quorum"},
    "users/ann": {"password": "sécret", "tags": ["monitoring"]},
    "users/bob": {"password_hash": "", "tags": []},
    "permissions/shop/ann": {"configure": "^ann", "write": "^(ann|amq)", "read": ".*"},
    "permissions/shop/guest": {"configure": ".*", "write": ".*", "read": ".*"},
    "topic-permissions/shop/ann": {"exchange": "amq.topic", "write": "^mine", "read": "^mine"},
    "vhost-limits/shop/max-queues": {"value": 7},
    "user-limits/ann/max-connections": {"value": 1},
    "policies/%2F/mirrored": {"pattern": "^mirrored", "definition": {"ha-mode": "all"}, "priority": 2},
    "policies/%2F/capped": {"pattern": "^capped", "definition": {"max-length": 3}, "apply-to": "queues"},
    "operator-policies/%2F/cap": {"pattern": "^capped", "definition": {"max-length": 2}},
    "parameters/federation-upstream/shop/up": {"value": {"uri": "amqp://127.0.0.1:1", "max-hops": 2}},
    "global-parameters/notes": {"value": {"list": [1, 2.5, None, "três"]}},
    "cluster-name": {"name": "upgraded"},
    "queues/shop/orders": {"durable": True, "arguments": {"x-max-length-bytes": 1 << 40}},
    "exchanges/%2F/direct": {"type": "direct", "arguments": {"alternate-exchange": "fanout"}},
    "exchanges/%2F/fanout": {"type": "fanout"},
    "exchanges/%2F/topic": {"type": "topic", "auto_delete": True},
    "exchanges/%2F/headers": {"type": "headers", "internal": True},
    "exchanges/%2F/delayed": {"type": "x-delayed-message", "arguments": {"x-delayed-type": "direct"}},
    "exchanges/%2F/shared": {"type": "fanout"},
}
LISTED = ("vhost-limits", "user-limits", "topic-permissions")  # These cannot be read where they are put.

BACKLOG = range(1500)
ACKED = {*range(100), *range(200, 600, 3)}
BACKLOGS = {
    "classic": {},
    "lazy": {"queue_mode": "lazy"},
    "priority": {"max_priority": 5},
    "quorum": {"queue_type": "quorum"},
    "mirrored": {},
    "expiring": {"message_ttl": HOUR_MS, "expires": HOUR_MS, "single_active_consumer": True},
}
KINDS = ("classic", "quorum")
HUGE = 3_000_000  # Larger than a file of the store.
EVERY_PROPERTY = pika.BasicProperties(
    *("text/plain", "utf-8"),
    {
        "text": "ü",
        "list": [1, True, None],
        "table": {"at": datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)},
    },
    *(2, 3, "correlation", "reply", str(HOUR_MS), "id", 1_600_000_000, "type", "guest", "app"),
)


def api(node):
    url = f"http://127.0.0.1:{node.port + 10000}/api/"
    return httpx.Client(
        base_url=url, auth=("guest", "guest"), trust_env=False, verify=False, timeout=PATIENCE_S
    )


def read(client, path):
    response = client.get(path)
    assert response.is_success, f"{path}: {response.text}"
    return response.json()


def size_of(number):
    return 100 if number % 50 else 20_000


def keyed(key):
    return pika.BasicProperties(delivery_mode=2, headers={"x-deduplication-header": key})


def delayed(delay_ms):
    return pika.BasicProperties(delivery_mode=2, headers={"x-delay": delay_ms})


def bodies(channel, queue):
    return list(iter(lambda: channel.basic_get(queue, auto_ack=True)[2], None))


def take(channel, queue):
    """Waits for a message, and leaves it unacknowledged."""
    return eventually(lambda: (got := channel.basic_get(queue))[0] and got)


class Contents:
    def __init__(self, *nodes):
        """Fills them. The queues are declared through each in turn, which spreads their leaders."""
        self._nodes, self._declared = nodes, 0
        self._fill_definitions(nodes[0])
        channel = nodes[-1].channel()
        self._fill_routes(channel)
        self._fill_backlogs(nodes[0], channel)
        for kind in KINDS:
            self._fill_histories(channel, kind)
        self._fill_letters_for_a_full_queue(channel)
        channel.connection.close()

    def _declare(self, name, **arguments):
        self._declared += 1
        return declare(self._nodes[self._declared % len(self._nodes)], name, **arguments)

    def _fill_definitions(self, node):
        with api(node) as client:
            for path, body in DEFINITIONS.items():
                response = client.put(path, json={"durable": True} | body if "exchanges" in path else body)
                assert response.is_success, f"{path}: {response.text}"
            self._definitions = self._read_definitions(client)

    @staticmethod
    def _read_definitions(client):
        found = {path: read(client, path) for path in LISTED}
        for path, body in DEFINITIONS.items():
            if not path.startswith(LISTED):
                row, also = read(client, path), ("password_hash", "hashing_algorithm", "type", "durable")
                found[path] = {key: row[key] for key in (*body, *also) if key in row}
        return found

    def _fill_routes(self, channel):
        for name in ("direct", "fanout", "topic", "headers", "delayed"):
            self._declare(f"by-{name}")
        channel.queue_bind("by-direct", "direct", "schlüssel")
        channel.queue_bind("by-fanout", "fanout")
        channel.queue_bind("by-topic", "topic", "a.*.#")
        channel.exchange_bind("headers", "topic", "h.#")
        channel.queue_bind("by-headers", "headers", arguments={"x-match": "any", "size": 5, "colour": "red"})
        channel.queue_bind("by-delayed", "delayed", "later")
        channel.basic_publish("delayed", "later", b"in an hour", delayed(HOUR_MS))
        self._declare("capped")

    def _fill_backlogs(self, node, channel):
        for name, arguments in BACKLOGS.items():
            self._declare(name, **arguments)
            fill(node, name, BACKLOG, size_of, priority=self._priority_in(name))
            if name != "priority":
                consumer = Consumer(node, name)
                tags = {one.number: one.tag for one in consumer.take(len(BACKLOG))}
                consumer.client.goodbye(*(Basic.Ack(tags[number]) for number in ACKED))
        for kind in KINDS:
            for copy in "ab":
                channel.queue_bind(self._declare(f"shared-{kind}-{copy}", queue_type=kind), "shared")
        fill(node, "", range(40), lambda number: 30_000 if number else HUGE, exchange="shared")
        drain(node, "shared-classic-a")  # The others still refer to those bodies.

    @staticmethod
    def _priority_in(queue):
        return lambda number: number % 6 if queue == "priority" else 0

    def _fill_histories(self, channel, kind):
        declare_one = functools.partial(self._declare, queue_type=kind)
        channel.basic_publish("", declare_one(f"properties-{kind}"), b"", EVERY_PROPERTY)
        unique = declare_one(f"unique-{kind}", message_deduplication=True)
        for key in ("text", 7):
            channel.basic_publish("", unique, str(key).encode(), keyed(key))
        dead = declare_one(f"dead-{kind}", dead_letter_exchange="", dead_letter_routing_key=f"dying-{kind}")
        dying = declare_one(f"dying-{kind}", dead_letter_exchange="", dead_letter_routing_key=dead)
        channel.basic_publish("", dying, b"rejected", PERSISTENT)
        channel.basic_reject(take(channel, dying)[0].delivery_tag, requeue=False)
        eventually(lambda: channel.queue_declare(dead, passive=True).method.message_count)
        if kind == "quorum":
            channel.basic_publish("", declare_one("counted", delivery_limit=3), b"returned", PERSISTENT)
            for _ in range(2):
                channel.basic_reject(take(channel, "counted")[0].delivery_tag)

    def _fill_letters_for_a_full_queue(self, channel):
        self._declare("full", max_length=1, overflow="reject-publish")
        channel.basic_publish("", "full", b"first", PERSISTENT)
        safely = {"dead_letter_strategy": "at-least-once", "overflow": "reject-publish"}
        self._declare(
            "waiting", queue_type="quorum", dead_letter_exchange="", dead_letter_routing_key="full", **safely
        )
        channel.basic_publish("", "waiting", b"letter", pika.BasicProperties(delivery_mode=2, expiration="1"))

    def before_stopping(self, node):
        """What has to be done at the last moment."""
        channel = node.channel()
        channel.basic_publish("delayed", "later", b"soon", delayed(1000))
        # Its confirm shows that the acks and requeues before it are on disk too.
        channel.basic_publish("", "capped", b"stored", PERSISTENT)
        channel.connection.close()

    def check_definitions(self, node):
        with api(node) as client:
            assert_holds(self._read_definitions(client), self._definitions)

    def check(self, node):
        """Uses it all up."""
        self.check_definitions(node)
        self._check_access(node)
        channel = node.channel()
        self._check_routes(channel)
        self._check_backlogs(node)
        for kind in KINDS:
            self._check_histories(channel, kind)
        assert channel.basic_get("full", auto_ack=True)[2] == b"first"
        assert take(channel, "full")[2] == b"letter"
        channel.connection.close()

    @staticmethod
    def _check_access(node):
        connection = node.connect("ann", "sécret", "shop")
        with pytest.raises(ProbableAccessDeniedError, match="limit"):
            node.connect("ann", "sécret", "shop")
        channel = connection.channel()
        channel.confirm_delivery()
        channel.basic_publish("amq.topic", "mine.1", b"")
        with pytest.raises(ChannelClosedByBroker, match="403"):
            channel.basic_publish("amq.topic", "theirs.1", b"")
        with pytest.raises(ChannelClosedByBroker, match="403"):
            connection.channel().queue_declare("bob's", durable=True)
        connection.close()

    @staticmethod
    def _check_routes(channel):
        for exchange, key in (
            ("direct", "schlüssel"),
            ("direct", "other"),
            ("topic", "a.b.c"),
            ("topic", "h"),
        ):
            channel.basic_publish(exchange, key, key.encode(), pika.BasicProperties(headers={"size": 5}))
        routed = [bodies(channel, f"by-{name}") for name in ("direct", "fanout", "topic", "headers")]
        assert routed == [["schlüssel".encode()], [b"other"], [b"a.b.c"], [b"h"]]
        assert take(channel, "by-delayed")[2] == b"soon"
        assert b"in an hour" not in bodies(channel, "by-delayed")
        for body in (b"1", b"2", b"3"):
            channel.basic_publish("", "capped", body)
        assert bodies(channel, "capped") == [b"2", b"3"]

    def _check_backlogs(self, node):
        for name in BACKLOGS:
            if name == "priority":
                assert depth(node, name) == len(BACKLOG)
                consumer = Consumer(node, name, no_ack=True)
                expected = sorted(BACKLOG, key=self._priority_in(name), reverse=True)
                assert numbers_of(consumer.take(len(BACKLOG))) == expected
            else:
                left = drain(node, name)
                assert numbers_of(left) == [number for number in BACKLOG if number not in ACKED], name
                assert all(one.redelivered for one in left), name
        assert depth(node, "shared-classic-a") == 0
        for name in ("shared-classic-b", "shared-quorum-a", "shared-quorum-b"):
            assert numbers_of(drain(node, name)) == list(range(40)), name

    @staticmethod
    def _check_histories(channel, kind):
        _, properties, body = channel.basic_get(f"properties-{kind}", auto_ack=True)
        properties.headers.pop("x-delivery-count", None)
        assert (vars(properties), body) == (vars(EVERY_PROPERTY), b"")
        for key in ("text", 7, "new"):
            channel.basic_publish("", f"unique-{kind}", b"again", keyed(key))
        assert bodies(channel, f"unique-{kind}") == [b"text", b"7", b"again"]
        for queue in (f"dead-{kind}", f"dying-{kind}"):
            channel.basic_reject(take(channel, queue)[0].delivery_tag, requeue=False)
        deaths = take(channel, f"dead-{kind}")[1].headers["x-death"]
        assert {one["queue"]: one["count"] for one in deaths} == {f"dying-{kind}": 2, f"dead-{kind}": 1}
        if kind == "quorum":
            for count in (2, 3):
                delivery, properties, _ = take(channel, "counted")
                assert properties.headers["x-delivery-count"] == count
                channel.basic_reject(delivery.delivery_tag)
            assert bodies(channel, "counted") == []


def assert_holds(found, expected, path=""):
    """A later version may add keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{path} {key}"
            assert_holds(found[key], value, f"{path} {key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), path
        for one, other in zip(found, expected, strict=True):
            assert_holds(one, other, path)
    else:
        assert found == expected, path
