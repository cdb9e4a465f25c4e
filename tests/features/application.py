"""A client application in few words."""

import contextlib
import uuid
from types import SimpleNamespace

import pika
import pytest

from tests.support.waiting import eventually

HOUR_MS = 3_600_000
QUORUM = {"queue_type": "quorum"}
on_both_types = pytest.mark.parametrize("kind", ["classic", "quorum"])


def numbers(*span):
    return [str(number) for number in range(*span)]


def bodies(messages):
    return [message.body for message in messages]


def _message(method, properties, body):
    return SimpleNamespace(
        tag=method.delivery_tag,
        exchange=method.exchange,
        key=method.routing_key,
        redelivered=method.redelivered,
        properties=properties,
        headers=properties.headers or {},
        body=body.decode(),
    )


@contextlib.contextmanager
def refused(code, text=""):
    """The broker must close the channel, and only the channel."""
    with pytest.raises(pika.exceptions.ChannelClosedByBroker) as caught:
        yield
    assert caught.value.reply_code == code
    assert text in caught.value.reply_text


class Application:
    """One connection. Its channel has confirms on, so a message is in its queues once it is published."""

    def __init__(self, node, confirms=True):
        self.node = node
        self.connection = node.connect()
        self.reopen(confirms)

    def reopen(self, confirms=True):
        self.channel = self.connection.channel()
        if confirms:
            self.channel.confirm_delivery()

    @staticmethod
    def name():
        return uuid.uuid4().hex

    def queue(self, name=None, *, bind=(), durable=True, exclusive=False, auto_delete=False, **arguments):
        """message_ttl=5 stands for x-message-ttl. `bind` is (exchange, key, arguments)."""
        name = name or self.name()
        arguments = {"x-" + key.replace("_", "-"): value for key, value in arguments.items()}
        self.channel.queue_declare(name, False, durable, exclusive, auto_delete, arguments)
        if bind:
            self.channel.queue_bind(name, *bind)
        return name

    def queue_with_morgue(self, **arguments):
        morgue = self.queue()
        return self.queue(dead_letter_exchange="", dead_letter_routing_key=morgue, **arguments), morgue

    def exchange(self, kind="direct", name=None, **options):
        name = name or self.name()
        self.channel.exchange_declare(name, kind, **{"durable": True, **options})
        return name

    def delayed_exchange(self, kind="fanout"):
        return self.exchange("x-delayed-message", arguments={"x-delayed-type": kind})

    def publish(self, key, *texts, exchange="", mandatory=False, **properties):
        properties = pika.BasicProperties(**{"delivery_mode": 2, **properties})
        for text in texts or ["message"]:
            self.channel.basic_publish(exchange, key, text, properties, mandatory)

    def get(self, queue, auto_ack=False):
        method, properties, body = self.channel.basic_get(queue, auto_ack)
        return method and _message(method, properties, body)

    def take(self, queue, count=1, auto_ack=True):
        """Waits for each."""
        return [eventually(lambda: self.get(queue, auto_ack)) for _ in range(count)]

    def reject_next(self, queue, requeue=False):
        (message,) = self.take(queue, auto_ack=False)
        self.channel.basic_reject(message.tag, requeue)
        return message

    def drain(self, queue):
        return bodies(iter(lambda: self.get(queue, True), None))

    def depth(self, queue):
        return self.channel.queue_declare(queue, passive=True).method.message_count

    def exists(self, queue=None, exchange=None):
        channel = self.connection.channel()
        try:
            channel.queue_declare(queue, True) if queue else channel.exchange_declare(exchange, passive=True)
        except pika.exceptions.ChannelClosedByBroker as error:
            return error.reply_code != 404
        channel.close()
        return True

    def consume(self, queue, prefetch=None, **options):
        if prefetch is not None:
            self.channel.basic_qos(prefetch_count=prefetch)
        return Inbox(self, queue, **options)


class Inbox:
    def __init__(self, application, queue, **options):
        self._application, self._queue, self._arrived = application, queue, []
        self.tag = application.channel.basic_consume(
            queue, lambda _, *parts: self._arrived.append(_message(*parts)), **options
        )

    def count(self):
        self._application.connection.process_data_events(0)
        return len(self._arrived)

    def take(self, count=1):
        eventually(lambda: self.count() >= count)
        taken, self._arrived = self._arrived[:count], self._arrived[count:]
        return taken

    def rest(self):
        """All that the queue has sent: its answer to a declare comes behind its deliveries.

        What it must first read from disk can come later, so wait for that before asking.
        """
        self._application.depth(self._queue)
        return self.take(self.count())

    def cancel(self):
        self._application.channel.basic_cancel(self.tag)
