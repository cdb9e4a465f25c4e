"""Which policy a queue gets, and what choosing it costs."""

import random

import pytest

from broker import pcre
from broker.definitions import policy_choice
from broker.definitions.catalog import Catalog
from broker.definitions.queue_settings import effective_settings
from broker.definitions.records import Change, Exchange, Policy, Queue, Vhost

QUORUM = {"x-queue-type": "quorum"}


def set_policy(tenant, name, definition, **options):
    tenant.do("set_policy", name=name, pattern="^q", definition=definition, **options)


def fill(tenant, name, count, arguments=None):
    channel = tenant.channel()
    channel.queue_declare(name, durable=True, arguments=arguments)
    for _ in range(count):
        channel.basic_publish("", name, b"x")
    return channel


@pytest.mark.parametrize("operator", [False, True])
def test_a_policy_passes_over_a_queue_whose_type_lacks_one_of_its_keys(tenant, operator):
    set_policy(tenant, "p", {"delivery-limit": 5, "max-length-bytes": 2}, operator=operator)
    fill(tenant, "q1", 6)
    fill(tenant, "q2", 6, QUORUM)
    assert [tenant.queue(name)["messages"] for name in ("q1", "q2")] == [6, 2]


def test_the_next_policy_applies_in_its_place(tenant):
    set_policy(tenant, "retries", {"delivery-limit": 5}, priority=1)
    set_policy(
        tenant, "dead", {"dead-letter-exchange": "", "dead-letter-routing-key": "dead", "max-length": 1}
    )
    fill(tenant, "dead", 0)
    fill(tenant, "q1", 0)
    fill(tenant, "q2", 0, QUORUM)
    assert [tenant.queue(name)["policy"] for name in ("q1", "q2")] == ["dead", "retries"]


def test_a_priority_may_have_a_fraction(tenant):
    for name, priority in (("a", -1), ("b", -0.75), ("c", -0.5)):
        set_policy(tenant, name, {"max-length": 1}, priority=priority)
    fill(tenant, "q", 0)
    assert tenant.queue("q")["policy"] == "c"


def test_a_policy_for_streams_drops_nothing_and_is_warned_of(tenant):
    fill(tenant, "q", 6)
    definition = '{"max-age":"7D","max-length-bytes":2}'
    done = tenant.node.run("leveretctl", "set_policy", "-p", tenant.name, "p", "", definition)
    assert (done.returncode, "applies to no queue: classic queues have no 'max-age'" in done.stderr) == (
        0,
        True,
    )
    assert (tenant.queue("q")["messages"], tenant.queue("q")["policy"]) == (6, None)


def test_a_policys_overflow_beats_the_argument_only_on_a_quorum_queue(tenant):
    set_policy(tenant, "p", {"overflow": "drop-head", "max-length": 1})
    for name, arguments in (("q1", {}), ("q2", QUORUM)):
        fill(tenant, name, 0, arguments | {"x-overflow": "reject-publish"})
    found = [tenant.do("explain_queue", name=name) for name in ("q1", "q2")]
    assert [row["source"] for rows in found for row in rows if row["name"] == "overflow"] == [
        "argument",
        "policy",
    ]
    fill(tenant, "q2", 3, QUORUM | {"x-overflow": "reject-publish"})


def test_remembered_choices_are_those_of_a_fresh_search():
    chance, catalog = random.Random(1), Catalog([Vhost("/")])
    vhost, names = catalog.vhost("/"), ["a", "ab", "b", "bc", "c"]
    subjects = [Queue("/", name, type=kind) for name in names for kind in ("classic", "quorum")]
    subjects += [Exchange("/", name, "direct") for name in names]
    for _ in range(3000):
        policy = Policy(
            "/",
            chance.choice("pqrstu"),
            chance.choice(["", "^a", "^ab?", "^ab|c", "b", "c$", "x"]),
            {chance.choice(["max-length", "delivery-limit", "ha-params"]): chance.randint(1, 2)},
            chance.choice(["all", "queues", "exchanges", "quorum_queues"]),
            chance.randint(0, 2),
            chance.random() < 0.2,
            typed=True,
        )
        catalog.apply(Change(policy, removed=chance.random() < 0.3))
        for subject in chance.sample(subjects, 3):
            fitting = [
                one
                for one in vhost.policies.values()
                if one.operator == policy.operator
                and policy_choice.suits(one, policy_choice.kind_of(subject))
                and pcre.matches(one.pattern, subject.name)
            ]
            best = min(fitting, key=policy_choice.rank, default=None)
            assert vhost.policy_for(subject, operator=policy.operator) == best


@pytest.mark.parametrize(("name", "pattern", "priority"), [("new", "none", 500), ("fallback", ".", -1)])
def test_a_change_costs_one_match_for_each_queue(monkeypatch, name, pattern, priority):
    queues = [Queue("/", f"team{number}.jobs") for number in range(200)]
    policies = [Policy("/", f"p{n}", rf"team{n}\.", {"max-length": n}, priority=n) for n in range(100)]
    catalog = Catalog(
        [Vhost("/"), Policy("/", "fallback", "", {"expires": 1}, priority=-1), *policies, *queues]
    )
    vhost, matched, matches = catalog.vhost("/"), [], pcre.matches
    before = [effective_settings(vhost, queue).max_length for queue in queues]
    monkeypatch.setattr(pcre, "matches", lambda *asked: matched.append(asked) or matches(*asked))

    catalog.apply(Change(Policy("/", name, pattern, {"expires": 2}, priority=priority)))

    assert [effective_settings(vhost, queue).max_length for queue in queues] == before
    assert 0 < len(matched) <= len(queues)
