"""Numbered messages in bulk, so that a test can say exactly which were confirmed and which came back."""

import contextlib
import itertools
import threading
import uuid
from typing import NamedTuple

from pamqp.commands import Basic, Confirm, Queue

from tests.support import wire
from tests.support.waiting import PATIENCE_S, eventually

NUMBER_SIZE = 10
END = 999_999_999  # The number that `drain` puts behind the rest.


def body_for(number, size):
    """Every part of it tells its number, so neither damage nor a mix-up can pass."""
    return (b"%09d " % number * (size // NUMBER_SIZE + 1))[: max(size, NUMBER_SIZE)]


def properties(persistent=True, priority=0, expiration_ms=None):
    if expiration_ms is None:
        return b"\x18\x00%c%c" % (1 + persistent, priority)
    return b"\x19\x00%c%c" % (1 + persistent, priority) + wire.shortstr(b"%d" % expiration_ms)


def declare(node, name=None, durable=True, **arguments):
    """Returns its name. The argument max_length stands for x-max-length."""
    name = name or f"q-{uuid.uuid4().hex[:8]}"
    arguments = {"x-" + key.replace("_", "-"): value for key, value in arguments.items()}
    with node.wire() as client:
        client.call(Queue.Declare(queue=name, durable=durable, arguments=arguments))
        client.goodbye()
    return name


def depth(node, queue):
    with node.wire() as client:
        count = client.call(Queue.Declare(queue=queue, passive=True)).message_count
        client.goodbye()
    return count


class Publisher:
    """Publishes with confirms, and keeps what the broker said of each number."""

    def __init__(self, node, key, exchange="", **options):
        self.client = node.wire(**options)
        self.client.call(Confirm.Select())
        self.acked, self.nacked = [], []
        self.blocked_by = None  # The reason, between connection.blocked and connection.unblocked.
        self._method = wire.method(Basic.Publish(exchange=exchange, routing_key=key))
        self._sent = []

    @property
    def unanswered(self):
        return len(self._sent) - len(self.acked) - len(self.nacked)

    def send(self, numbers, size=100, **options):
        """The size and each option of `properties` is a value, or a function of the number."""
        frames = []
        for number in numbers:
            own = {name: value(number) if callable(value) else value for name, value in options.items()}
            body = body_for(number, size(number) if callable(size) else size)
            frames += [self._method, wire.content(body, properties(**own), chunk=131_064)]
            self._sent.append(number)
        self.client.send(*frames)
        return self

    def read_one(self):
        got = self.client.expect("Basic.Ack", "Basic.Nack", "Connection.Blocked", "Connection.Unblocked")
        if got.name.startswith("Connection"):
            self.blocked_by = getattr(got, "reason", None)
            return
        numbers = self._sent[len(self.acked) + len(self.nacked) : got.delivery_tag]
        assert len(numbers) == 1 or (numbers and got.multiple)
        (self.acked if got.name == "Basic.Ack" else self.nacked).extend(numbers)

    def wait(self):
        while self.unanswered:
            self.read_one()
        return self


def fill(node, queue, numbers, size=100, exchange="", **options):
    publisher = Publisher(node, queue, exchange)
    for at in range(0, len(numbers), 500):
        publisher.send(numbers[at : at + 500], size, **options).wait()
    publisher.client.goodbye()
    assert publisher.nacked == []


class Flood:
    """While its `with` block runs, a thread publishes rising numbers, and connects again when it must."""

    def __init__(self, node, key, exchange="", burst=20, **options):
        self.acked, self.nacked = [], []
        self._connect = lambda: Publisher(node, key, exchange)
        self._numbers, self._burst, self._options = itertools.count(), burst, options
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._error = None

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, failure, *_):
        self._stopping.set()
        if not failure:
            self._thread.join(PATIENCE_S)
            assert not self._thread.is_alive(), "a publish was never answered"
            assert not self._error, self._error

    def advance(self, count=100):
        """Returns once this many more are confirmed."""
        wanted = len(self.acked) + count
        eventually(lambda: len(self.acked) >= wanted or self._error)
        assert not self._error, self._error

    def _run(self):
        try:
            while not self._stopping.wait(0.02):
                with contextlib.suppress(ConnectionError, EOFError):
                    self._publish(self._connect())
        except Exception as error:
            self._error = error

    def _publish(self, publisher):
        with publisher.client:
            # The pause leaves the processor to a node that is restarting.
            while not self._stopping.wait(0.005):
                acked, nacked = len(publisher.acked), len(publisher.nacked)
                try:
                    publisher.send(itertools.islice(self._numbers, self._burst), **self._options).wait()
                finally:
                    self.acked += publisher.acked[acked:]
                    self.nacked += publisher.nacked[nacked:]


class Delivery(NamedTuple):
    number: int
    redelivered: bool
    tag: int


class Consumer:
    def __init__(self, node, queue, prefetch=0, no_ack=False, **options):
        self.client = node.wire(**options)
        self.client.call(Basic.Qos(prefetch_count=prefetch))
        self.client.call(Basic.Consume(queue=queue, no_ack=no_ack))

    def take(self, count, ack=False):
        """Checks each body."""
        taken = []
        for left in reversed(range(count)):
            got = self.client.expect("Basic.Deliver")
            number = int(got.body[:NUMBER_SIZE])
            assert got.body == body_for(number, len(got.body))
            taken.append(Delivery(number, got.redelivered, got.delivery_tag))
            if ack and not left % 50:
                self.client.send(Basic.Ack(got.delivery_tag, multiple=True))
        return taken


def drain(node, queue):
    """Consumes and acks all that is there, and returns the deliveries."""
    consumer = Consumer(node, queue, prefetch=500)
    consumer.client.send(wire.publish("", queue, body_for(END, 0), properties(persistent=False)))
    taken = []
    while (delivery := consumer.take(1)[0]).number != END:
        taken.append(delivery)
        if not delivery.tag % 100:
            consumer.client.send(Basic.Ack(delivery.tag, multiple=True))
    consumer.client.goodbye(Basic.Ack(delivery.tag, multiple=True))
    return taken


def numbers_of(deliveries):
    return [delivery.number for delivery in deliveries]
