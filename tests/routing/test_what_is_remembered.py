"""Which messages Python has to route by itself."""

import pytest

from broker.definitions import accounts, policies, topology
from broker.definitions.edit import Edit
from broker.definitions.records import Binding, Permission, Policy, TopicPermission, User, Vhost
from broker.native.routes import READERS_MAX
from broker.routing.replies import reply_queue
from tests.routing.bench import Bench, message


@pytest.fixture
def bench():
    bench = Bench([User("bob"), Permission("/", "bob", *[".*"] * 3)])
    for kind in "direct", "topic", "headers", "fanout":
        bench.exchange(kind, kind)
    return bench


def keyed(exchange, keys):
    return [message(exchange, key) for key in keys]


def test_keys_that_differ_only_in_words_that_nothing_names_share_an_answer(bench):
    bench.bind("topic", "q", "eu.*.sold")
    bench.bind("topic", "r", "#.lost")

    assert bench.misses(keyed("topic", (f"eu.{n}.{end}" for n in range(99) for end in ("sold", "lost")))) == 2


@pytest.mark.parametrize("exchange", ["direct", "headers", "fanout"])
def test_keys_that_nothing_reads_or_names_share_an_answer(bench, exchange):
    bench.bind(exchange, "q", "named")

    assert bench.misses(keyed(exchange, map(str, range(100)))) == 1


def test_headers_count_only_as_far_as_bindings_name_them(bench):
    bench.bind("headers", "q", arguments={"region": "eu", "size": 5})
    headers = [{"trace": str(n), "region": "eu" if n % 2 else str(n), "size": 10 + n} for n in range(100)]

    assert bench.misses([message("headers", "", one) for one in headers]) == 2


def test_delays_of_any_length_share_an_answer(bench):
    bench.exchange("later", "x-delayed-message", {"x-delayed-type": "fanout"})

    assert bench.misses([message("later", "", {"x-delay": delay}) for delay in range(-50, 50)]) == 2


@pytest.mark.parametrize(
    "extra", [{"user_id": b"ann"}, {"headers": {"CC": ["r"]}}, {"headers": {"BCC": ["r"]}}]
)
def test_a_user_id_or_more_keys_are_looked_at_once(bench, extra):
    bench.bind("direct", "q", "q")
    bench.bind("direct", "r", "r")
    messages = [message("direct", "q", message_id=b"%d" % n, **extra) for n in range(50)]

    assert (bench.misses(messages), bench.misses(messages)) == (1, 0)


def test_a_second_user_is_checked_once_and_then_has_the_answers_of_the_first(bench):
    for number in range(20):
        bench.bind("direct", "q", str(number))
    messages = keyed("direct", map(str, range(20)))

    assert (bench.misses(messages), bench.misses(messages, "bob")) == (20, 1)


def test_a_random_exchange_is_asked_once_and_still_chooses_for_each(bench):
    bench.exchange("random", "x-local-random")
    for queue in "qrs":
        bench.bind("random", queue)
    assert bench.misses(keyed("random", [""] * 10)) == 1
    bench.delete("s")

    shares = [len(got) for got in bench.publish(keyed("random", [""] * 2000))[0].values()]
    assert len(shares) == 2 and sum(shares) == 2000 and min(shares) > 800
    assert bench.routes.tallies["/", "random"].read() == (2010, 2010)


def test_a_random_exchange_behind_another_is_asked_each_time(bench):
    bench.exchange("random", "x-local-random")
    bench.bind("random", "q")
    bench.change(topology.bind, Binding("/", "fanout", "exchange", "random", b""))

    assert bench.misses(keyed("fanout", [""] * 10)) == 10


def test_tracing_costs_nothing_until_something_is_bound_for_it(bench):
    bench.change(accounts.add_standard_exchanges, "/")
    bench.change(Edit.put, Vhost("/", bench.catalog.vhost("/").record.id, tracing=True))
    assert bench.misses(keyed("fanout", "kkk")) == 1

    bench.bind(accounts.TRACE_EXCHANGE, "traces", "#")
    assert [len(got) for got in bench.publish(keyed("fanout", "kkk"))[0].values()] == [3]


def test_what_a_newly_bound_exchange_reads_counts_from_then_on(bench):
    bench.bind("direct", "q", "eu.1")
    bench.misses(keyed("topic", ["eu.1"]))
    bench.change(topology.bind, Binding("/", "topic", "exchange", "direct", b"eu.*"))

    [got] = bench.publish(keyed("topic", ["eu.1", "eu.2"]))[0].values()
    assert [key for _, _, key in got] == [b"eu.1"]


def test_a_binding_for_any_of_its_headers_renews_the_answers_for_each(bench):
    bench.bind("headers", "q", arguments={"a": 1, "b": 1})
    messages = [message("headers", "", {name: 1}) for name in "ab"]
    assert bench.publish(messages) == ({}, None)

    bench.bind("headers", "r", arguments={"x-match": "any", "a": 1, "b": 1})
    assert [len(got) for got in bench.publish(messages)[0].values()] == [2]


def test_a_change_forgets_only_what_it_can_affect(bench):
    for name in map(str, range(20)):
        bench.bind("direct", name, name)
        bench.bind("topic", name, f"device.{name}.#")
        bench.bind("headers", name, arguments={"kind": "device", "id": name})

    def sample(name):
        by_headers = message("headers", "", {"kind": "device", "id": name})
        return [message("", name), message("direct", name), message("topic", f"device.{name}"), by_headers]

    messages = [one for name in map(str, range(20)) for one in sample(name)]
    assert bench.misses(messages) == 80

    bench.bind("direct", "new", "new")
    bench.bind("topic", "new", "device.new.#")
    bench.bind("headers", "new", arguments={"kind": "device", "id": "new"})
    bench.bind("fanout", "new")
    bench.exchange("another", "topic")
    bench.change(policies.set_policy, Policy("/", "p", "", {"max-length": 5}))
    bench.change(accounts.grant, Permission("/", "bob", "", "", ""))
    bench.delete("new")
    assert bench.misses(messages) == 0

    bench.delete("7")
    assert bench.misses(messages) == 4


def test_more_exchanges_on_the_way_than_can_be_asked_are_remembered_by_the_whole_key(bench):
    for name in map(str, range(READERS_MAX + 1)):
        bench.exchange(name, "topic")
        bench.change(topology.bind, Binding("/", "fanout", "exchange", name, b""))
    messages = keyed("fanout", "aabb")
    assert (bench.misses(messages), bench.misses(messages)) == (2, 0)

    bench.bind("3", "q", "a")
    assert [len(got) for got in bench.publish(messages)[0].values()] == [2]


def test_keys_that_never_come_again_do_not_push_out_those_that_do(monkeypatch):
    monkeypatch.setattr("broker.native.routes.PLANS_SIZE_MAX", size_max := 40_000)
    bench = Bench()
    bench.exchange("topic", "topic")
    # With a topic permission each key needs an answer of its own.
    bench.change(accounts.grant, TopicPermission("/", "ann", "topic", "^.", ""))
    useful = keyed("topic", map(str, range(100)))
    bench.misses(useful)

    bench.misses(keyed("topic", (f"once.{number}" for number in range(5000))))
    assert bench.misses(useful) == 0

    # These get in, and fill it many times over.
    for turn in range(60):
        bench.misses(keyed("topic", (f"twice.{turn}.{number // 2}" for number in range(40))))
        assert bench.misses(useful) == 0
    assert size_max / 2 < bench.routes.cache.plans_size <= size_max


def test_a_message_too_large_to_remember_is_routed_all_the_same(bench):
    bench.bind("direct", "q", "last")
    large = message("direct", "", {"CC": [*map(str, range(5000)), "last"]})

    assert [len(got) for got in bench.publish([large, large])[0].values()] == [2]
    assert bench.routed == 2


def test_reply_addresses_are_forgotten_without_the_rest(bench, monkeypatch):
    monkeypatch.setattr("broker.front.routes.REPLY_TARGETS_MAX", 10)
    bench.bind("fanout", "q")
    bench.misses(keyed("", "q"))
    for secret in range(100):
        bench.misses(keyed("", [reply_queue(bench.catalog.vhost("/").record, 0, secret).name]))

    assert bench.misses(keyed("", "q")) == 0
    assert len(bench.routes.targets) < 15


def test_queues_that_come_and_go_leave_nothing(bench):
    for name in map(str, range(100)):
        bench.bind("fanout", name)
        assert len(bench.publish(keyed("fanout", "k"))[0]) == 1
        bench.delete(name)

    assert len(bench.routes.targets) == 2
