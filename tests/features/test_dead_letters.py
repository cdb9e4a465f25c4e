import datetime

from tests.features.application import HOUR_MS, QUORUM, bodies, numbers, on_both_types
from tests.support.waiting import eventually

AT_LEAST_ONCE = {**QUORUM, "dead_letter_strategy": "at-least-once", "overflow": "reject-publish"}


def deaths(message):
    return [(death["queue"], death["reason"], death["count"]) for death in message.headers["x-death"]]


@on_both_types
def test_a_dead_letter_carries_its_history_and_loses_its_expiration(app, kind):
    source, exchange = app.exchange(), app.exchange()
    queue = app.queue(bind=(source, "key"), queue_type=kind, dead_letter_exchange=exchange)
    morgue = app.queue(bind=(exchange, "key"))
    app.publish("key", exchange=source, expiration=str(HOUR_MS), message_id="id", headers={"mine": 1})
    app.reject_next(queue)
    (letter,) = app.take(morgue)
    (death,) = letter.headers.pop("x-death")
    assert isinstance(death.pop("time"), datetime.datetime)
    where = {"exchange": source, "queue": queue, "reason": "rejected"}
    assert death == {**where, "count": 1, "routing-keys": ["key"], "original-expiration": str(HOUR_MS)}
    ends = {f"x-{end}-death-{part}": value for end in ("first", "last") for part, value in where.items()}
    assert letter.headers == {"mine": 1, **ends}
    assert (letter.exchange, letter.properties.expiration, letter.properties.message_id) == (
        exchange,
        None,
        "id",
    )


@on_both_types
def test_a_retry_loop_counts_each_queue_and_reason_newest_first(app, kind):
    work, wait = app.name(), app.name()
    app.queue(work, queue_type=kind, dead_letter_exchange="", dead_letter_routing_key=wait)
    app.queue(wait, queue_type=kind, dead_letter_exchange="", dead_letter_routing_key=work, message_ttl=1)
    app.publish(work)
    for _ in range(3):
        app.reject_next(work)
    (letter,) = app.take(work)
    assert deaths(letter) == [(wait, "expired", 3), (work, "rejected", 3)]
    assert (letter.headers["x-first-death-queue"], letter.headers["x-last-death-queue"]) == (work, wait)


def test_a_cycle_without_a_rejection_ends(app):
    forth, back = app.exchange("fanout"), app.exchange("fanout")
    first = app.queue(bind=(back,), max_length=0, dead_letter_exchange=forth)
    app.queue(bind=(forth,), max_length=0, dead_letter_exchange=back)
    witness = app.queue(bind=(back,))
    for body in numbers(3):
        app.publish(first, body)
        assert bodies(app.take(witness)) == [body]
    assert app.depth(witness) == 0


def test_a_history_that_a_publisher_sends_cannot_fake_a_cycle(app):
    queue, morgue = app.queue_with_morgue(message_ttl=0)
    history = [{"queue": morgue, "reason": "expired", "count": 4}, "junk"]
    app.publish(queue, headers={"x-death": history, "x-first-death-queue": morgue})
    (letter,) = app.take(morgue)
    assert (deaths(letter), letter.headers["x-first-death-queue"]) == ([(queue, "expired", 1)], queue)


def test_cc_keys_are_followed_again_unless_the_queue_sets_a_key(app):
    exchange = app.exchange()
    copied, keyed = app.queue(bind=(exchange, "copy")), app.queue(bind=(exchange, "set"))
    for extra in ({"dead_letter_routing_key": "set"}, {}):
        queue = app.queue(dead_letter_exchange=exchange, **extra)
        app.publish(queue, str(bool(extra)), headers={"CC": ["copy"]})
        app.reject_next(queue)
    assert (bodies(app.take(keyed)), bodies(app.take(copied))) == (["True"], ["False"])


def test_letters_nacked_together_keep_their_order(app):
    queue, morgue = app.queue_with_morgue()
    app.publish(queue, *numbers(5))
    app.channel.basic_nack(app.take(queue, 5, auto_ack=False)[-1].tag, multiple=True, requeue=False)
    assert bodies(app.take(morgue, 5)) == numbers(5)


def test_many_letters_all_arrive_in_order_though_their_queue_is_deleted_at_once(connect):
    app = connect(confirms=False)
    queue, morgue = app.queue_with_morgue()
    app.publish(queue, *numbers(3000))
    app.channel.basic_nack(app.consume(queue).take(3000)[-1].tag, multiple=True, requeue=False)
    app.channel.queue_delete(queue)
    assert bodies(app.consume(morgue, auto_ack=True).take(3000)) == numbers(3000)


def test_the_exchange_is_looked_up_late_and_a_purge_bypasses_it(app):
    exchange = app.name()
    queue = app.queue(dead_letter_exchange=exchange)
    morgue = app.queue(bind=(app.exchange("fanout", exchange),))
    app.publish(queue, "purged")
    app.channel.queue_purge(queue)
    app.publish(queue, "rejected")
    app.reject_next(queue)
    assert bodies(app.take(morgue)) == ["rejected"]


def test_at_least_once_letters_wait_for_a_route_and_let_others_pass(app):
    source, exchange = app.exchange("fanout"), app.exchange()
    app.queue(bind=(source,), **AT_LEAST_ONCE, message_ttl=0, dead_letter_exchange=exchange)
    routed = app.queue(bind=(exchange, "routed"))
    for body in numbers(6):
        app.publish("stranded", body, exchange=source)
        app.publish("routed", body, exchange=source)
    assert bodies(app.take(routed, 6)) == numbers(6)
    assert sorted(bodies(app.take(app.queue(bind=(exchange, "stranded")), 6))) == numbers(6)


def test_at_least_once_letters_wait_for_room_in_a_full_queue(app):
    morgue = app.queue(max_length=1, overflow="reject-publish")
    queue = app.queue(**AT_LEAST_ONCE, message_ttl=0, dead_letter_exchange="", dead_letter_routing_key=morgue)
    app.publish(morgue, "in the way")
    app.publish(queue, "letter")
    eventually(lambda: app.depth(queue) == 0)
    assert bodies(app.take(morgue, 2)) == ["in the way", "letter"]


@on_both_types
def test_bcc_keys_route_each_dead_letter_and_are_never_shown(app, kind):
    first, second = app.exchange(), app.exchange()
    queue = app.queue(queue_type=kind, dead_letter_exchange=first)
    blind = app.queue(bind=(first, "blind"), dead_letter_exchange=second)
    last = app.queue(bind=(second, "blind"))
    app.publish(queue, headers={"CC": ["copy"], "BCC": ["blind"]})
    assert app.reject_next(queue).headers == {"CC": ["copy"]}
    letters = [app.reject_next(blind), *app.consume(last).take()]
    for letter in letters:
        assert "BCC" not in letter.headers
        assert letter.headers["x-death"][0]["routing-keys"] == [queue, "copy"]


def test_a_dead_letter_key_replaces_all_keys_for_good_and_leaves_the_cc_header(app):
    first, second = app.exchange(), app.exchange()
    queue = app.queue(dead_letter_exchange=first, dead_letter_routing_key="set")
    middle = app.queue(bind=(first, "set"), dead_letter_exchange=second)
    ends = {key: app.queue(bind=(second, key)) for key in ("copy", "blind", "set")}
    app.publish(queue, headers={"CC": ["copy"], "BCC": ["blind"]})
    app.reject_next(queue)
    app.reject_next(middle)
    (letter,) = app.take(ends["set"])
    assert letter.headers["CC"] == ["copy"]
    assert [death["routing-keys"] for death in letter.headers["x-death"]] == [["set"], [queue, "copy"]]
    assert (app.depth(ends["copy"]), app.depth(ends["blind"])) == (0, 0)


def test_letters_nacked_together_go_in_the_order_of_their_delivery(app):
    queue, morgue = app.queue_with_morgue(max_priority=5)
    for body, priority in (("low", 0), ("high", 5), ("middle", 2)):
        app.publish(queue, body, priority=priority)
    app.channel.basic_nack(app.take(queue, 3, auto_ack=False)[-1].tag, multiple=True, requeue=False)
    assert bodies(app.take(morgue, 3)) == ["high", "middle", "low"]
