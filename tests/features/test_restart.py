"""Each scenario runs up to its `yield`, the node is restarted once for all, and each runs on."""

import pytest

from tests.features.application import HOUR_MS, QUORUM, Application, bodies, numbers, refused
from tests.support.waiting import eventually


def routing_is_as_it_was(app):
    rest, inner = app.exchange("fanout"), app.exchange("headers", internal=True)
    outer = app.exchange("topic", arguments={"alternate-exchange": rest})
    app.channel.exchange_bind(inner, outer, "a.#")
    matched, unmatched = app.queue(bind=(inner, "", {"x-match": "any", "n": 1})), app.queue(bind=(rest,))
    app = yield
    for key in ("a.b", "c"):
        app.publish(key, key, exchange=outer, headers={"n": 1})
    assert (app.drain(matched), app.drain(unmatched)) == (["a.b"], ["c"])


def what_is_not_durable_is_gone(app):
    queues, exchange = [app.queue(durable=False), app.queue(exclusive=True)], app.exchange(durable=False)
    classic, quorum = app.queue(), app.queue(**QUORUM)
    for queue in (classic, quorum):
        app.publish(queue, "transient", delivery_mode=1)
        app.publish(queue, "persistent")
    app = yield
    assert not any([*map(app.exists, queues), app.exists(exchange=exchange)])
    assert (app.drain(classic), app.drain(quorum)) == (["persistent"], ["transient", "persistent"])


def priorities_and_limits_hold(app):
    queue = app.queue(max_priority=9, max_length=4, overflow="reject-publish")
    for priority in (1, 9, 5):
        app.publish(queue, str(priority), priority=priority)
    app = yield
    app.reopen(confirms=False)
    app.publish(queue, "7", "too many", priority=7)
    assert app.drain(queue) == ["9", "7", "5", "1"]
    with refused(406, "x-max-length"):
        app.queue(queue, max_priority=9)


def a_held_message_comes_back_flagged(app):
    queue = app.queue()
    app.publish(queue, "held", "next")
    app.get(queue)
    app = yield
    first, second = app.take(queue, 2)
    assert (first.body, first.redelivered, second.body) == ("held", True, "next")


def messages_and_queues_still_expire(app):
    by_queue, first_morgue = app.queue_with_morgue(message_ttl=1500)
    by_message, second_morgue = app.queue_with_morgue()
    app.publish(by_queue)
    app.publish(by_message, expiration="1500")
    exchange = app.exchange(auto_delete=True)
    app.queue(bind=(exchange,), expires=1500)
    app = yield
    for morgue in (first_morgue, second_morgue):
        assert app.take(morgue)[0].headers["x-first-death-reason"] == "expired"
    eventually(lambda: not app.exists(exchange=exchange))


def deaths_and_deliveries_are_counted_on(app):
    looped, quorum, fence = app.queue(dead_letter_exchange=""), app.queue(**QUORUM), app.queue()
    app.publish(looped, "small", "large" * 2000)
    app.publish(quorum)
    app.reject_next(quorum, requeue=True)
    app.reject_next(looped)
    app.reject_next(looped)
    eventually(lambda: app.depth(looped) == 2 and app.depth(quorum))
    app.publish(fence, "one sync", "and another")
    app = yield
    assert app.get(quorum).headers["x-delivery-count"] == 1
    again = set()
    while len(again) < 2:  # A crash may have repeated a letter.
        letter = app.reject_next(looped)
        if letter.headers.get("x-death", [{}])[0].get("count") == 2:
            again.add(letter.body[:5])
    assert again == {"small", "large"}


def a_letter_without_a_route_is_kept(app):
    morgue = app.name()
    arguments = {"dead_letter_exchange": "", "dead_letter_routing_key": morgue, "message_ttl": 0}
    app.publish(app.queue(**QUORUM, dead_letter_strategy="at-least-once", **arguments), "letter")
    app = yield
    assert bodies(app.take(app.queue(morgue))) == ["letter"]


def delayed_messages_come_when_due(app):
    exchange = app.delayed_exchange()
    queue = app.queue(bind=(exchange,))
    app.publish("", "much later", exchange=exchange, headers={"x-delay": HOUR_MS})
    app.publish("", *numbers(3), exchange=exchange, headers={"x-delay": 1500})
    app = yield
    assert bodies(app.take(queue, 3)) == numbers(3)
    app.publish("", "new", exchange=exchange, headers={"x-delay": 1})
    assert bodies(app.take(queue)) == ["new"]


def repeats_are_still_known(app):
    queue = app.queue(message_deduplication=True)
    app.publish(queue, "first", headers={"x-deduplication-header": "a"})
    app = yield
    app.publish(queue, "repeat", headers={"x-deduplication-header": "a"})
    assert app.drain(queue) == ["first"]
    app.publish(queue, "after", headers={"x-deduplication-header": "a"})
    assert app.drain(queue) == ["after"]


def a_commit_stands_and_the_rest_does_not(app):
    source, target = app.queue(), app.queue()
    app.publish(source, "committed", "open")
    app.reopen(confirms=False)
    app.channel.tx_select()
    for finish in (app.channel.tx_commit, lambda: None):
        message = app.get(source)
        app.publish(target, message.body)
        app.channel.basic_ack(message.tag)
        finish()
    app = yield
    assert (app.drain(source), app.drain(target)) == (["open"], ["committed"])


SCENARIOS = [
    routing_is_as_it_was,
    what_is_not_durable_is_gone,
    priorities_and_limits_hold,
    a_held_message_comes_back_flagged,
    deaths_and_deliveries_are_counted_on,
    a_letter_without_a_route_is_kept,
    repeats_are_still_known,
    a_commit_stands_and_the_rest_does_not,
    messages_and_queues_still_expire,
    delayed_messages_come_when_due,
]


@pytest.mark.parametrize("cleanly", [True, False], ids=["stop", "crash"])
def test_features_outlive_a_restart(node, cleanly, subtests):
    running = [scenario(Application(node)) for scenario in SCENARIOS]
    for scenario in running:
        next(scenario)
    node.restart(cleanly=cleanly)
    for scenario in running:
        with subtests.test(scenario.__name__), pytest.raises(StopIteration):
            scenario.send(Application(node))
