import pytest

from broker.amqp import tables
from broker.amqp.errors import PreconditionFailed
from broker.definitions import queue_settings, topology
from broker.definitions.catalog import Catalog
from broker.definitions.records import Policy, Queue, Vhost
from broker.routing.delay import delay_ms


def queue(arguments, kind="classic"):
    return Queue(
        "/", "q", type=kind, arguments=tables.encode({"x-" + key: v for key, v in arguments.items()})
    )


def declare(queue):
    topology.with_queue_type(Catalog([Vhost("/")]).vhost("/"), queue, queue.type)


def effective(arguments, policy, operator_policy, kind="classic"):
    policies = Policy("/", "p", "q", policy), Policy("/", "o", "q", operator_policy, operator=True)
    return queue_settings.effective_settings(
        Catalog([Vhost("/"), *policies]).vhost("/"), queue(arguments, kind)
    )


@pytest.mark.parametrize("key", queue_settings.OPTIONS)
@pytest.mark.parametrize("value", [None, 1.5, [1], {"a": 1}, b"bytes", "x" * 256])
def test_a_value_of_the_wrong_kind_is_refused_by_name(key, value):
    with pytest.raises(PreconditionFailed, match=f"invalid .*arg 'x-{key}'"):
        declare(queue({key: value}, queue_settings.OPTIONS[key].queue_types[0]))


@pytest.mark.parametrize(
    ("key", "value"),
    [("expires", 0), ("max-priority", 256), ("max-length", True), ("delivery-limit", 1), ("max-age", "1D")],
)
def test_what_a_classic_queue_cannot_honour_is_refused_by_name(key, value):
    with pytest.raises(PreconditionFailed, match=f"invalid arg 'x-{key}'"):
        declare(queue({key: value}))


def test_the_lowest_limit_wins_and_otherwise_the_argument():
    settings = effective(
        {"max-length": 5, "message-ttl": 1, "dead-letter-exchange": "argument"},
        {"max-length": 4, "message-ttl": 2, "dead-letter-exchange": "policy", "max-priority": 3},
        {"max-length": 3},
    )
    assert settings == queue_settings.QueueSettings(
        max_length=3, message_ttl=1, dead_letter_exchange="argument"
    )


def test_any_delivery_limit_is_lower_than_none():
    assert effective({"delivery-limit": -1}, {"delivery-limit": 50}, {}, "quorum").delivery_limit == 50


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (5, 5),
        ("5", 5),
        (4.6, 5),
        (-5, 0),
        (True, 0),
        ("nan", 0),
        ("inf", 0),
        (2**62, queue_settings.TTL_MS_MAX),
    ],
)
def test_a_delay_is_a_positive_number_or_none(value, expected):
    assert delay_ms(tables.decode(tables.encode({"x-delay": value}))) == expected
