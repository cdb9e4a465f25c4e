"""A connection moves to the worker that owns its queue, and its client cannot tell."""

import random

import pytest
from pamqp.commands import Basic, Confirm, Queue

from tests.support import wire
from tests.support.placement import queue_elsewhere, worker_of
from tests.support.traffic import body_for, declare
from tests.support.waiting import eventually

FULL_FRAME = 131_064


def consume(node, queue, count):
    consumer = node.wire()
    consumer.call(Basic.Consume(queue=queue, no_ack=True))
    return [consumer.expect("Basic.Deliver").body for _ in range(count)]


def test_a_consumer_moves_before_its_first_delivery(node):
    client = node.wire()
    queue, owner = queue_elsewhere(node, client)

    def consumes_at_the_owner():
        # An attempt is given up if the worker is kept waiting, and a consumer gets only one.
        with node.wire() as consumer:
            consumer.call(Basic.Consume(queue=queue))
            return worker_of(node, consumer) == owner

    assert all(eventually(consumes_at_the_owner) for _ in range(3))


@pytest.mark.parametrize("size", [100, 300_000])
def test_a_publisher_that_is_always_inside_a_message_moves(node, size):
    client = node.wire()
    queue, owner = queue_elsewhere(node, client)
    client.call(Confirm.Select())
    sent, rest = 0, b""

    def send_some_and_look():
        nonlocal sent, rest
        for _ in range(20):
            frames = wire.publish("", queue, body_for(sent, size), chunk=FULL_FRAME)
            client.send(rest + frames[:-50])
            assert not sent or client.expect("Basic.Ack").delivery_tag == sent
            sent, rest = sent + 1, frames[-50:]
        return worker_of(node, client) == owner

    eventually(send_some_and_look)
    client.send(rest)

    assert client.expect("Basic.Ack").delivery_tag == sent
    assert consume(node, queue, sent) == [body_for(number, size) for number in range(sent)]


@pytest.mark.parametrize("seed", range(3))
def test_bodies_of_all_sizes_arrive_whole_however_they_are_cut(shared_node, seed):
    rng, queue, client = random.Random(seed), declare(shared_node), shared_node.wire()
    sizes = [0, 10, 20_000, 65_535, 65_536, FULL_FRAME, FULL_FRAME + 1, 2 * FULL_FRAME + 900, 1 << 20]
    bodies = [rng.randbytes(rng.choice(sizes)) for _ in range(60)]
    stream = memoryview(
        b"".join(
            wire.publish("", queue, body, chunk=rng.choice([4088, 70_000, FULL_FRAME]))
            + rng.choice([b"", wire.frame(wire.HEARTBEAT, 0, b"")])
            for body in bodies
        )
    )
    while stream:
        stream = stream[client.socket.send(stream[: rng.choice([1, 7, 1000, 50_000, 3 << 20])]) :]

    assert client.call(Queue.Declare(queue=queue, passive=True)).message_count == len(bodies)
    assert consume(shared_node, queue, len(bodies)) == bodies
    client.call(Queue.Delete(queue=queue))
