import pika
import pytest

from tests.features.application import bodies, numbers, refused

REPLY_TO = "amq.rabbitmq.reply-to"


def test_a_queue_gets_one_copy_however_many_bindings_match(app):
    exchange = app.exchange("topic")
    queue = app.queue(bind=(exchange, "a.*"))
    app.channel.queue_bind(queue, exchange, "#")
    other = app.queue(bind=(exchange, "b.#"))
    app.publish("a.b", exchange=exchange)
    assert (app.depth(queue), app.depth(other)) == (1, 0)


def test_bind_and_unbind_hold_at_once_for_other_connections(app, connect):
    exchange, queue, publishers = app.exchange(), app.queue(), [connect() for _ in range(3)]
    for change, expected in ((app.channel.queue_bind, 3), (app.channel.queue_unbind, 0)) * 2:
        change(queue, exchange, "key")
        for publisher in publishers:
            publisher.publish("key", exchange=exchange)
        assert len(app.drain(queue)) == expected


def test_a_cycle_of_exchanges_delivers_once(app):
    first, second = app.exchange("fanout"), app.exchange("fanout")
    app.channel.exchange_bind(first, second)
    app.channel.exchange_bind(second, first)
    queue = app.queue(bind=(second,))
    app.publish("", exchange=first)
    assert [message.exchange for message in app.take(queue)] == [first]
    assert app.depth(queue) == 0


def test_headers_are_matched_for_each_message(app):
    exchange = app.exchange("headers")
    every = app.queue(bind=(exchange, "", {"a": 1, "b": "two"}))
    some = app.queue(bind=(exchange, "", {"x-match": "any", "a": 1, "b": "two"}))
    for body, headers in (("both", {"a": 1, "b": "two"}), ("one", {"a": 1}), ("none", {"a": "1"})):
        app.publish("", body, exchange=exchange, headers=headers)
    assert (app.drain(every), app.drain(some)) == (["both"], ["both", "one"])


def test_an_unknown_match_mode_is_refused(app):
    with refused(406, "x-match"):
        app.queue(bind=(app.exchange("headers"), "", {"x-match": "most"}))


def test_a_random_exchange_gives_each_message_to_one_queue(app):
    exchange = app.exchange("x-local-random")
    queues = [app.queue(bind=(exchange,)) for _ in range(2)]
    app.publish("", *numbers(40), exchange=exchange, delivery_mode=1)
    first, second = map(app.drain, queues)
    assert first and second
    assert sorted(first + second, key=int) == numbers(40)


def test_alternate_exchanges_take_only_what_no_binding_matches(app):
    last = app.exchange("fanout")
    middle = app.exchange(arguments={"alternate-exchange": last})
    first = app.exchange(arguments={"alternate-exchange": middle})
    bound, rest = app.queue(bind=(first, "known")), app.queue(bind=(last,))
    for key in ("known", "unknown"):
        app.publish(key, key, exchange=first, mandatory=True)
    assert (app.drain(bound), app.drain(rest)) == (["known"], ["unknown"])


@pytest.mark.parametrize("alternate", ["", "missing"])
def test_a_mandatory_message_comes_back_if_the_alternate_leads_nowhere(app, alternate):
    exchange = app.exchange(arguments={"alternate-exchange": alternate})
    with pytest.raises(pika.exceptions.UnroutableError) as caught:
        app.publish(app.queue(), "lost", exchange=exchange, mandatory=True)
    assert [(one.method.reply_code, one.body) for one in caught.value.messages] == [(312, b"lost")]


def test_an_internal_exchange_takes_messages_only_from_exchanges(app):
    inner, outer = app.exchange("fanout", internal=True), app.exchange("fanout")
    app.channel.exchange_bind(inner, outer)
    queue = app.queue(bind=(inner,))
    app.publish("", exchange=outer)
    assert app.depth(queue) == 1
    with refused(403, "internal"):
        app.publish("", exchange=inner)


def test_auto_delete_exchanges_go_with_their_last_binding_in_a_chain(app):
    outer, inner = app.exchange(auto_delete=True), app.exchange(auto_delete=True)
    app.channel.exchange_bind(inner, outer)
    first, second = app.queue(bind=(inner,)), app.queue(bind=(inner,))
    app.channel.queue_delete(first)
    assert app.exists(exchange=inner)
    app.channel.queue_delete(second)
    assert not app.exists(exchange=inner)
    assert not app.exists(exchange=outer)


def test_cc_and_bcc_add_keys_and_bcc_is_hidden(app):
    to, copied, blind = queues = [app.queue() for _ in range(3)]
    app.publish(to, headers={"CC": [copied, to], "BCC": [blind]})
    for queue in queues:
        assert [(one.key, one.headers) for one in app.take(queue)] == [(to, {"CC": [copied, to]})]
        assert app.depth(queue) == 0


@pytest.mark.parametrize(
    ("properties", "text"),
    [
        ({"headers": {"CC": "one"}}, "CC"),
        ({"user_id": "somebody"}, "user_id"),
        ({"expiration": "-1"}, "invalid expiration"),
        ({"expiration": "1.5"}, "invalid expiration"),
        ({"reply_to": REPLY_TO}, "fast reply consumer does not exist"),
    ],
)
def test_a_message_with_a_bad_property_is_refused(app, properties, text):
    queue = app.queue()
    app.publish(queue, "good", user_id="guest")
    with refused(406, text):
        app.publish(queue, "bad", **properties)
    app.reopen()
    assert app.drain(queue) == ["good"]


def test_direct_replies_reach_their_own_requesters(app, connect):
    requests, requesters = app.queue(), [connect() for _ in range(3)]
    inboxes = [requester.consume(REPLY_TO, auto_ack=True) for requester in requesters]
    for number, requester in enumerate(requesters):
        requester.publish(requests, str(number), reply_to=REPLY_TO)
    for request in app.take(requests, 3):
        app.publish(request.properties.reply_to, request.body)
    assert [bodies(inbox.take()) for inbox in inboxes] == [["0"], ["1"], ["2"]]


def test_a_reply_address_exists_only_while_its_consumer_does(app, connect):
    requests, requester = app.queue(), connect()
    inbox = requester.consume(REPLY_TO, auto_ack=True)
    requester.publish(requests, reply_to=REPLY_TO)
    address = app.get(requests).properties.reply_to
    assert app.exists(address)
    inbox.cancel()
    assert not app.exists(address)


@pytest.mark.parametrize("passive", [False, True])
def test_the_reply_pseudo_queue_can_be_declared(app, passive):
    answer = app.channel.queue_declare(REPLY_TO, passive).method
    assert (answer.queue, answer.message_count, answer.consumer_count) == (REPLY_TO, 0, 1)


def test_a_reply_consumer_cannot_acknowledge(app):
    with refused(406, "cannot acknowledge"):
        app.consume(REPLY_TO)
