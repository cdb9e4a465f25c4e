import pytest

from broker.amqp.errors import NotFound, PreconditionFailed
from tests.support.waiting import eventually


def set_policy(tenant, definition, name="p", pattern="^q", **options):
    tenant.do("set_policy", name=name, pattern=pattern, definition=definition, **options)


def fill(tenant, count, name="q", **arguments):
    channel = tenant.channel()
    channel.queue_declare(name, arguments=arguments)
    for number in range(count):
        channel.basic_publish("", name, b"%d" % number)
    return channel


def test_a_policy_applies_at_once_to_a_queue_that_exists_and_ends_with_it(tenant):
    channel = fill(tenant, 5)
    fill(tenant, 5, "other")
    set_policy(tenant, {"max-length": 2})
    assert [tenant.queue(name)["messages"] for name in ("q", "other")] == [2, 5]
    assert channel.basic_get("q", auto_ack=True)[2] == b"3"
    tenant.do("clear_policy", name="p")
    fill(tenant, 5)
    assert (tenant.queue("q")["messages"], tenant.queue("q")["policy"]) == (6, None)


def test_only_the_policy_of_highest_priority_applies(tenant):
    set_policy(tenant, {"max-length": 1, "expires": 100_000}, "low")
    set_policy(tenant, {"max-length": 3}, "high", priority=1)
    set_policy(tenant, {"max-length": 2}, "for others", priority=2, apply_to="quorum_queues")
    fill(tenant, 5)
    row = tenant.queue("q")
    assert (row["messages"], row["policy"], row["effective_policy_definition"]) == (
        3,
        "high",
        {"max-length": 3},
    )


@pytest.mark.parametrize(("argument", "policy", "operator"), [(2, 3, 4), (4, 2, 3), (3, 4, 2)])
def test_the_lowest_limit_wins(tenant, argument, policy, operator):
    set_policy(tenant, {"max-length": policy})
    set_policy(tenant, {"max-length": operator}, operator=True)
    fill(tenant, 5, **{"x-max-length": argument})
    row = tenant.queue("q")
    assert (row["messages"], row["effective_policy_definition"]) == (2, {"max-length": min(policy, operator)})


def test_a_new_ttl_dead_letters_messages_that_were_waiting(tenant):
    fill(tenant, 3)
    fill(tenant, 0, "dead")
    set_policy(tenant, {"message-ttl": 1, "dead-letter-exchange": "", "dead-letter-routing-key": "dead"})
    assert eventually(lambda: tenant.queue("dead")["messages"] == 3)


def test_a_new_expiry_deletes_an_idle_queue(tenant):
    fill(tenant, 1)
    set_policy(tenant, {"expires": 1})
    assert eventually(lambda: not tenant.do("list_queues"))


def test_an_alternate_exchange_comes_and_goes_with_its_policy(tenant):
    channel = fill(tenant, 0)
    channel.queue_bind("q", "amq.fanout")
    channel.basic_publish("amq.direct", "lost", b"before")
    set_policy(tenant, {"alternate-exchange": "amq.fanout"}, pattern="direct", apply_to="exchanges")
    channel.basic_publish("amq.direct", "lost", b"during")
    tenant.do("clear_policy", name="p")
    channel.basic_publish("amq.direct", "lost", b"after")
    assert [channel.basic_get("q")[2] for _ in range(2)] == [b"during", None]


def test_mirroring_keys_are_kept(tenant):
    definition = {"ha-mode": "nodes", "ha-params": ["a@b"], "ha-sync-mode": "automatic"}
    set_policy(tenant, definition)
    assert tenant.do("list_policies")[0]["definition"] == definition


@pytest.mark.parametrize(
    ("definition", "operator", "cause"),
    [
        ({}, False, "empty"),
        ({"max-lenght": 1}, False, "did you mean 'max-length'"),
        ({"max-length": -1}, False, "max-length: -1"),
        ({"message-ttl": True}, False, "expected an integer"),
        ({"overflow": ["drop-head"]}, False, "expected one of"),
        ({"max-priority": 3}, False, "not recognised"),
        ({"ha-mode": "exactly"}, False, "positive count"),
        ({"dead-letter-exchange": "x"}, True, "operator policy setting"),
        ({"federation-upstream": "x" * 2**20}, False, "larger than"),
    ],
)
def test_a_bad_definition_is_refused_with_its_cause(tenant, definition, operator, cause):
    with pytest.raises(PreconditionFailed, match=cause):
        set_policy(tenant, definition, operator=operator)
    assert tenant.do("list_policies", operator=operator) == []


def test_a_slow_pattern_matches_nothing_and_leaves_the_vhost_usable(tenant):
    for number in range(20):
        fill(tenant, 1, "a" * 100 + str(number))
    set_policy(tenant, {"max-length": 0}, pattern=r"^(a|aa)+\1$")
    assert {(row["policy"], row["messages"]) for row in tenant.do("list_queues")} == {(None, 1)}


def test_a_shovel_is_kept_with_a_warning_and_its_password_is_not_logged(tenant):
    value = {"src-uri": "amqp://user:hidden-word@localhost"}
    tenant.do("set_parameter", component="shovel", name="s", value=value)
    assert [row["value"] for row in tenant.do("list_parameters")] == [value]
    assert "moves no messages" in tenant.node.log
    assert "hidden-word" not in tenant.node.log
    tenant.do("clear_parameter", component="shovel", name="s")
    with pytest.raises(NotFound):
        tenant.do("clear_parameter", component="shovel", name="s")


def test_a_parameter_nested_too_deep_is_refused(tenant):
    value = []
    for _ in range(70):
        value = [value]
    with pytest.raises(PreconditionFailed, match="nested"):
        tenant.do("set_parameter", component="shovel", name="s", value=value)
