import pika
import pytest

from tests.features.application import HOUR_MS, QUORUM, refused
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"message_ttl": -1}, "x-message-ttl"),
        ({"max_length": "5"}, "x-max-length"),
        ({"dead_letter_routing_key": "key"}, "x-dead-letter-routing-key"),
        ({"queue_type": "stream"}, "unsupported queue type 'stream'"),
        ({**QUORUM, "max_priority": 3}, "x-max-priority"),
        ({**QUORUM, "durable": False}, "non-durable"),
        ({**QUORUM, "exclusive": True}, "exclusive-owner"),
    ],
)
def test_a_bad_declaration_is_refused_by_name_and_makes_nothing(app, options, named):
    name = app.name()
    with refused(406, named):
        app.queue(name, **options)
    assert not app.exists(name)


@pytest.mark.parametrize(
    ("change", "named"),
    [({"durable": False}, "durable"), ({"max_length": 1}, "x-max-length"), (QUORUM, "x-queue-type")],
)
def test_a_queue_declared_again_differently_is_refused(app, change, named):
    queue = app.queue()
    with refused(406, f"inequivalent arg '{named}'"):
        app.queue(queue, **change)


def test_declaring_again_overlooks_what_rabbitmq_overlooks(app):
    queue = app.queue(exclusive=True, consumer_timeout=HOUR_MS, message_deduplication=True, custom=1)
    app.publish(queue)
    app.queue(queue, exclusive=True, durable=False, queue_type="classic")
    assert app.depth(queue) == 1


def test_an_exchange_declared_again_differently_is_refused(app):
    with refused(406, "inequivalent arg 'type'"):
        app.exchange("topic", app.exchange("direct"))


@pytest.mark.parametrize(
    ("kind", "text"), [("x-unheard-of", "unknown exchange type"), ("x-delayed-message", "x-delayed-type")]
)
def test_an_exchange_of_no_known_type_is_refused(app, kind, text):
    with refused(406, text):
        app.exchange(kind)


def test_reserved_names_and_the_default_exchange_are_protected(app):
    queue = app.queue()
    for attempt in (
        lambda: app.queue("amq.mine"),
        lambda: app.exchange(name="amq.mine"),
        lambda: app.channel.exchange_delete("amq.direct"),
        lambda: app.channel.queue_bind(queue, "", "key"),
    ):
        with refused(403):
            attempt()
        app.reopen()


def test_the_empty_name_means_the_queue_that_the_server_named(app):
    name = app.channel.queue_declare("", exclusive=True).method.queue
    app.publish(name)
    assert name.startswith("amq.gen-")
    assert app.channel.queue_purge("").method.message_count == 1


def test_an_exclusive_queue_is_locked_and_goes_with_its_connection(app, connect):
    owner = connect()
    queue = owner.queue(exclusive=True)
    for attempt in (app.get, app.depth, app.consume, app.queue):
        with refused(405):
            attempt(queue)
        app.reopen()
    owner.connection.close()
    assert not app.exists(queue)


def test_an_auto_delete_queue_goes_with_its_last_consumer(app, connect):
    queue = app.queue(auto_delete=True)
    first, second = app.consume(queue), connect().consume(queue)
    first.cancel()
    assert app.exists(queue)
    second.cancel()
    assert not app.exists(queue)


def test_delete_honours_its_conditions_and_counts_what_was_ready(app, connect):
    queue = app.queue()
    app.publish(queue, "held", "ready")
    with refused(406, "not empty"):
        connect().channel.queue_delete(queue, if_empty=True)
    app.consume(queue, prefetch=1).take()
    with refused(406, "in use"):
        connect().channel.queue_delete(queue, if_unused=True)
    assert [app.channel.queue_delete(queue).method.message_count for _ in range(2)] == [1, 0]


def test_an_unused_queue_expires_though_messages_keep_coming(app):
    idle, consumed = app.name(), app.name()
    app.consume(app.queue(consumed, expires=1000))
    app.queue(idle, expires=1000)

    def is_gone():
        try:
            app.publish(idle, mandatory=True)
        except pika.exceptions.UnroutableError:
            return True

    eventually(is_gone)
    assert app.exists(consumed)


def test_a_connection_can_update_its_secret(app):
    app.connection.update_secret("rotated", "the old one ran out")
    assert app.depth(app.queue()) == 0
