"""Expiry, length limits, priorities and the rules of quorum queues."""

import pika
import pytest

from tests.features.application import HOUR_MS, QUORUM, bodies, numbers, on_both_types
from tests.support.waiting import eventually


@on_both_types
def test_the_shorter_of_the_two_ttls_counts(app, kind):
    short, long = app.queue(queue_type=kind, message_ttl=20), app.queue(queue_type=kind, message_ttl=2**37)
    app.publish(short, expiration=str(HOUR_MS))
    app.publish(long, "brief", expiration="20")
    app.publish(long, "lasting")
    eventually(lambda: (app.depth(short), app.depth(long)) == (0, 1))
    assert app.drain(long) == ["lasting"]


def test_an_expired_message_behind_a_live_one_is_never_delivered(app):
    queue = app.queue()
    app.publish(queue, "first")
    app.publish(queue, "expired", expiration="0")
    app.publish(queue, "last")
    app.connection.sleep(0.005)
    assert app.drain(queue) == ["first", "last"]


def test_a_ttl_of_zero_reaches_a_waiting_consumer_and_expires_on_requeue(app):
    queue, morgue = app.queue_with_morgue(message_ttl=0)
    app.publish(queue, "nobody waits")
    assert bodies(app.take(morgue)) == ["nobody waits"]
    inbox = app.consume(queue)
    app.publish(queue, "awaited")
    (held,) = inbox.take()
    inbox.cancel()
    app.channel.basic_reject(held.tag)
    assert bodies(app.take(morgue)) == ["awaited"]


@on_both_types
@pytest.mark.parametrize("limit", [{"max_length": 2}, {"max_length_bytes": 2}])
@pytest.mark.parametrize(
    ("overflow", "nacked", "kept", "dead"),
    [
        ("drop-head", "", "34", "012"),
        ("reject-publish", "234", "01", ""),
        ("reject-publish-dlx", "234", "01", "234"),
    ],
)
def test_a_full_queue_follows_its_overflow_mode(app, kind, limit, overflow, nacked, kept, dead):
    queue, morgue = app.queue_with_morgue(queue_type=kind, overflow=overflow, **limit)
    refusals = ""
    for body in numbers(5):
        try:
            app.publish(queue, body)
        except pika.exceptions.NackError:
            refusals += body
    assert (refusals, app.drain(queue)) == (nacked, list(kept))
    letters = app.take(morgue, len(dead))
    assert [(one.body, one.headers["x-first-death-reason"]) for one in letters] == [
        (b, "maxlen") for b in dead
    ]


def test_other_queues_keep_their_copy_of_a_nacked_message(app):
    exchange = app.exchange("fanout")
    app.queue(bind=(exchange,), max_length=0, overflow="reject-publish")
    roomy = app.queue(bind=(exchange,))
    with pytest.raises(pika.exceptions.NackError):
        app.publish("", exchange=exchange)
    assert app.depth(roomy) == 1


def test_unacknowledged_messages_do_not_count_towards_the_limit(app):
    queue = app.queue(max_length=1)
    inbox = app.consume(queue, prefetch=2)
    app.publish(queue, *numbers(4))
    assert (bodies(inbox.rest()), app.drain(queue)) == (["0", "1"], ["3"])


def test_higher_priorities_go_first_up_to_the_maximum_and_keep_their_place_on_requeue(app):
    queue = app.queue(max_priority=5)
    for priority in (None, 1, 5, 9, 0, 3):
        app.publish(queue, str(priority), priority=priority)
    app.take(queue, 4, auto_ack=False)
    app.channel.basic_recover(requeue=True)
    assert app.drain(queue) == ["5", "9", "3", "1", "None", "0"]


def test_a_quorum_queue_serves_two_high_messages_for_each_normal_one(app):
    queue = app.queue(**QUORUM)
    app.publish(queue, *"abc", priority=4)
    app.publish(queue, *"ABCDE", priority=5)
    assert "".join(app.drain(queue)) == "ABaCDbEc"


def test_a_quorum_queue_counts_deliveries_and_gives_up_at_the_limit(app):
    queue, morgue = app.queue_with_morgue(**QUORUM, delivery_limit=2)
    app.publish(queue)
    counts = [app.reject_next(queue, requeue=True).headers.get("x-delivery-count") for _ in range(3)]
    assert counts == [None, 1, 2]
    assert app.take(morgue)[0].headers["x-first-death-reason"] == "delivery_limit"


@pytest.mark.parametrize(("limit", "left"), [({}, 0), ({"delivery_limit": -1}, 1)])
def test_the_delivery_limit_is_20_unless_it_is_lifted(app, limit, left):
    queue = app.queue(**QUORUM, **limit)
    app.publish(queue)
    for _ in range(21):
        app.reject_next(queue, requeue=True)
    assert app.depth(queue) == left
