"""Whatever changes, a worker that remembers routes does what a new one does that remembers none."""

import random

import pytest

from broker.amqp import tables
from broker.definitions import accounts, policies, topology
from broker.definitions.edit import Edit
from broker.definitions.records import (
    Binding,
    Exchange,
    Permission,
    Policy,
    Queue,
    TopicPermission,
    User,
    Vhost,
)
from broker.routing.replies import reply_queue
from tests.routing.bench import Bench, message

USERS = ("ann", "bob")
QUEUES = ("a", "b", "a.b", "c")
EXCHANGES = ("w", "x", "y", "z")
# Among fewer types, more messages nearly match, and that is where a signature could be too coarse.
MIXES = (("topic",), ("headers",), ("direct", "topic", "fanout"), ("topic", "direct", "headers", "fanout"))
WORDS = ("a", "b", "c", "")
VALUES = ("a", b"a", "b", b"b", 1, 2, -1, tables.Field("B", 1, b"B\1")) * 2 + (
    None,
    0,
    1.0,
    True,
    [1],
    {"a": 1},
)
HEADERS = ("h", "i") * 3 + ("x-j", "CC", "x-delay")


class Story:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.types, self.published = MIXES[seed % len(MIXES)], 0
        self.pick = self.random.choice
        self.bench = Bench([User("bob"), Permission("/", "bob", *[".*"] * 3)])
        self.bench.change(accounts.add_standard_exchanges, "/")
        self.bench.bind(accounts.TRACE_EXCHANGE, "traces", "#")
        for change in [self.declare_exchange] * 8 + [self.declare_queue] * 8 + [self.bind] * 8:
            change()
        # The same ones come again and again, or nothing that is remembered would be used.
        self.messages = [self.message() for _ in range(60)]

    @property
    def vhost(self):
        return self.bench.catalog.vhost("/")

    def key(self, words=WORDS):
        return ".".join(self.random.choices(words, k=self.pick((0, 1, 1, 2, 2, 3))))

    def headers(self, names):
        return {name: self.pick(VALUES) for name in self.random.sample(names, self.pick((0, 1, 2, 2, 3)))}

    def message(self):
        headers = self.headers((*HEADERS[:-2], "x-delay", "other"))
        if self.random.random() < 0.15:
            headers[self.pick(("CC", "BCC"))] = self.pick(
                ([self.key()], [self.key(), 1, self.key()], [], "a")
            )
        table = tables.encode(headers) + tables.encode(self.pick(({}, {}, {}, self.headers(HEADERS[:4]))))
        user_id = {"user_id": self.pick(USERS).encode()} if self.random.random() < 0.08 else {}
        exchange, key = self.pick(("", "w", "w", "w", *EXCHANGES)), self.key((*WORDS, "d", "*", "#"))
        if not exchange:
            address = reply_queue(self.vhost.record, self.pick((0, 1)), self.pick(range(4))).name
            key = self.pick((*QUEUES, address, address, key))
        return message(exchange, key, table, **user_id)

    def declare_exchange(self):
        kind, arguments = self.pick(self.types), self.pick(({}, {"alternate-exchange": self.pick(EXCHANGES)}))
        if self.random.random() < 0.15:
            kind, arguments = "x-delayed-message", {**arguments, "x-delayed-type": kind}
        internal = self.random.random() < 0.05
        wanted = Exchange(
            "/", self.pick(EXCHANGES), kind, internal=internal, arguments=tables.encode(arguments)
        )
        self.bench.change(topology.declare_exchange, wanted)

    def delete_exchange(self):
        self.bench.change(topology.delete_exchange, "/", self.pick(EXCHANGES))

    def declare_queue(self):
        self.bench.change(topology.declare_queue, Queue("/", self.pick(QUEUES)))

    def delete_queue(self):
        self.bench.delete(self.pick(QUEUES))

    def put_queue_again(self):
        queue = self.pick(list(self.vhost.queues.values()))
        self.bench.change(Edit.put, queue)

    def bind(self):
        destination = self.pick([("queue", self.pick(QUEUES))] * 3 + [("exchange", self.pick(EXCHANGES))])
        mode = self.pick(("all", "any", "all-with-x", "any-with-x"))
        arguments = tables.encode({"x-match": mode, **self.headers(HEADERS)})
        key = self.key((*WORDS, "*", "#", "#")).encode()
        self.bench.change(
            topology.bind, Binding("/", self.pick(("w", *EXCHANGES)), *destination, key, arguments)
        )

    def unbind(self):
        if bindings := [one for one in self.vhost.bindings() if one.source in EXCHANGES]:
            self.bench.change(topology.unbind, self.pick(bindings))

    def set_policy(self):
        definition = self.pick(({"alternate-exchange": self.pick(EXCHANGES)}, {"max-length": 1}))
        policy = Policy("/", self.pick("pq"), self.pick(EXCHANGES), definition, priority=self.pick((0, 1)))
        self.bench.change(policies.set_policy, policy)

    def clear_policy(self):
        self.bench.change(policies.clear_policy, "/", self.pick("pq"), False)

    def permit(self):
        write = self.pick((".*", ".*", ".*", "^[wx]$", "y|default"))
        self.bench.change(accounts.grant, Permission("/", self.pick(USERS), ".*", write, ".*"))

    def permit_topics(self):
        write = self.pick((".*", "^a", "d|^$", "^[^b]*$"))
        self.bench.change(
            accounts.grant, TopicPermission("/", self.pick(USERS), self.pick(EXCHANGES), write, "")
        )

    def clear_topics(self):
        if permissions := list(self.vhost.topic_permissions.values()):
            self.bench.change(Edit.remove, self.pick(permissions))

    def tag(self):
        user = User(self.pick(USERS), tags=self.pick(((), ("impersonator",))))
        self.bench.change(Edit.put, user)

    def trace(self):
        for tracing in True, False:
            self.bench.change(Edit.put, Vhost("/", self.vhost.record.id, tracing=tracing))
            self.compare()

    def change(self):
        rare = [
            self.delete_exchange,
            self.delete_queue,
            self.put_queue_again,
            self.set_policy,
            self.clear_policy,
        ]
        rare += [self.permit, self.permit_topics, self.clear_topics, self.tag, self.trace]
        self.pick(
            rare + [self.declare_exchange, self.declare_queue] * 2 + [self.bind] * 8 + [self.unbind] * 5
        )()

    def compare(self):
        fresh = Bench(self.bench.catalog.records(), remembers=False)
        self.messages[:6] = [self.message() for _ in range(6)]
        self.random.shuffle(self.messages)
        for at in range(0, len(self.messages), 3):
            run, user = self.messages[at : at + 3], self.pick(USERS)
            assert self.bench.publish(run, user) == fresh.publish(run, user)
        self.published += fresh.routed


@pytest.mark.parametrize("seed", range(12))
def test_remembered_routes_equal_the_matchers_answers(seed, monkeypatch):
    if seed % 3 == 2:
        # Each bound is reached.
        monkeypatch.setattr("broker.routing.readings.READERS_MAX", 1)
        monkeypatch.setattr("broker.native.routes.PLANS_SIZE_MAX", 3000)
        monkeypatch.setattr("broker.front.routes.REPLY_TARGETS_MAX", 1)
    story = Story(seed)
    for _ in range(150):
        story.change()
        story.compare()

    assert story.bench.routed < 0.8 * story.published
