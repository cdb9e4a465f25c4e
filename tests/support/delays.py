"""Publishing to a delayed exchange, and checking what comes out of it."""

import time
import uuid

from pamqp.commands import Basic, Confirm, Exchange, Queue

from tests.cluster.queue_rows import perform
from tests.support import wire
from tests.support.traffic import Consumer, body_for, drain, numbers_of
from tests.support.waiting import eventually

HOUR_MS = 3_600_000


def declare_delayed(node, *queues, durable=True, name=None):
    """A fanout to them."""
    name, client = name or f"later-{uuid.uuid4().hex[:8]}", node.wire()
    arguments = {"x-delayed-type": "fanout"}
    client.call(Exchange.Declare(0, name, "x-delayed-message", durable=durable, arguments=arguments))
    for queue in queues:
        client.call(Queue.Bind(queue=queue, exchange=name))
    client.goodbye()
    return name


def delayed(exchange, number, delay_ms, *, persistent=True):
    header = wire.table((b"x-delay", b"I" + delay_ms.to_bytes(4)))
    return wire.publish(exchange, "", body_for(number, 50), b"\x30\x00" + header + bytes([1 + persistent]))


class Sending:
    """Publishes with confirms."""

    def __init__(self, node, exchange, numbers, delay_ms, **options):
        self.client, self.numbers = node.wire(), list(numbers)
        self.client.call(Confirm.Select())
        self.due_s = time.time() + delay_ms / 1000  # At the earliest.
        self.client.send(*(delayed(exchange, number, delay_ms, **options) for number in numbers))

    def acked(self):
        acked, answered = [], 0
        while answered < len(self.numbers):
            got = self.client.expect("Basic.Ack", "Basic.Nack")
            acked += self.numbers[answered : got.delivery_tag] * (got.name == "Basic.Ack")
            answered = got.delivery_tag
        self.client.goodbye()
        return acked


def send(node, exchange, numbers, delay_ms, **options):
    """Returns the time before which none may come."""
    sending = Sending(node, exchange, numbers, delay_ms, **options)
    assert sending.acked() == list(numbers)
    return sending.due_s


def status(node, exchange):
    return next(row for row in perform(node, "list_delayed_exchanges") if row["name"] == exchange)


def await_status(node, exchange, **wanted):
    seen = {}

    def matches():
        seen.update(status(node, exchange))
        return seen.items() >= wanted.items()

    try:
        eventually(matches, 60)
    except AssertionError:
        raise AssertionError(f"{wanted} never held; the last was {seen}") from None
    return seen


def await_replicas(node, exchange, *nodes):
    return await_status(node, exchange, state="running", in_sync=sorted(one.name for one in nodes))


def released(node, exchange, queue, due_s=0, left=0):
    """The numbers that reach the queue until the exchange has only `left`. None may be early."""
    consumer = Consumer(node, queue, prefetch=1)
    consumer.take(1)
    assert time.time() >= due_s
    consumer.client.goodbye(Basic.Reject(1, requeue=True))
    await_status(node, exchange, messages_delayed=left, messages_held_up=0)
    return numbers_of(drain(node, queue))
