import pytest

from tests.features.application import HOUR_MS, bodies, numbers, on_both_types


def keyed(value):
    return {"x-deduplication-header": value}


@pytest.mark.parametrize("delivery_mode", [1, 2])
def test_delayed_messages_come_in_the_order_that_they_are_due(app, delivery_mode):
    exchange = app.delayed_exchange()
    queue = app.queue(bind=(exchange,))
    app.reopen(confirms=False)
    for delay in (HOUR_MS, 500, "30"):
        app.publish(
            "", str(delay), exchange=exchange, headers={"x-delay": delay}, delivery_mode=delivery_mode
        )
    assert [(one.body, one.headers) for one in app.take(queue, 2)] == [
        ("30", {"x-delay": -30}),
        ("500", {"x-delay": -500}),
    ]
    assert app.depth(queue) == 0


def test_a_message_without_a_positive_delay_goes_at_once(app):
    exchange = app.delayed_exchange()
    queue = app.queue(bind=(exchange,))
    for headers in (None, {"x-delay": 0}, {"x-delay": -5}, {"x-delay": "soon"}):
        app.publish("", exchange=exchange, headers=headers)
    assert app.depth(queue) == 4


def test_a_delayed_message_is_not_returned_and_is_routed_when_due_by_all_its_keys(app):
    exchange = app.delayed_exchange("topic")
    app.publish("to.nobody", exchange=exchange, mandatory=True, headers={"x-delay": HOUR_MS})
    queues = [app.queue(bind=(exchange, f"{word}.*")) for word in ("a", "b", "c")]
    app.publish("a.1", exchange=exchange, headers={"x-delay": 1, "CC": ["b.1"], "BCC": ["c.1"]})
    assert [app.take(queue)[0].headers for queue in queues] == [{"x-delay": -1, "CC": ["b.1"]}] * 3


def test_many_scattered_delays_release_each_message_once(connect):
    app = connect(confirms=False)
    exchange = app.delayed_exchange()
    queue = app.queue(bind=(exchange,))
    for number in range(1500):
        headers = {"x-delay": 1 + number * 7919 % 200}
        app.publish("", str(number), exchange=exchange, headers=headers, delivery_mode=1 + number % 2)
    assert sorted(bodies(app.consume(queue, auto_ack=True).take(1500)), key=int) == numbers(1500)
    assert app.depth(queue) == 0


def test_deleting_a_delayed_exchange_drops_what_it_holds(app):
    exchange = app.delayed_exchange()
    app.publish("", "old", exchange=exchange, headers={"x-delay": 200})
    app.channel.exchange_delete(exchange)
    app.exchange("x-delayed-message", exchange, arguments={"x-delayed-type": "fanout"})
    queue = app.queue(bind=(exchange,))
    app.publish("", "new", exchange=exchange, headers={"x-delay": 200})
    assert bodies(app.take(queue)) == ["new"]


@on_both_types
def test_a_repeat_is_confirmed_and_dropped_until_the_first_is_acknowledged(app, connect, kind):
    queue = app.queue(queue_type=kind, message_deduplication=True)
    app.publish(queue, "first", "repeat", headers=keyed("a"))
    app.publish(queue, "plain", "plain")
    held = app.get(queue)
    connect().publish(queue, "while held", headers=keyed("a"))
    app.channel.basic_ack(held.tag)
    app.publish(queue, "after", headers=keyed("a"))
    assert [held.body, *app.drain(queue)] == ["first", "plain", "plain", "after"]


@pytest.mark.parametrize("mode", ["default", "lazy"])
def test_a_key_is_free_again_however_its_message_left(app, mode):
    queue = app.queue(message_deduplication=True, queue_mode=mode)
    for leave in (app.channel.queue_purge, app.reject_next, app.take, app.take):
        app.publish(queue, headers=keyed(7))
        assert app.depth(queue) == 1
        leave(queue)


def test_a_dead_letter_is_not_taken_for_a_repeat_of_itself(app):
    queue = app.queue(message_deduplication=True, dead_letter_exchange="")
    app.publish(queue, headers=keyed("a"))
    app.reject_next(queue)
    assert app.take(queue)[0].headers["x-death"][0]["count"] == 1
