"""Records between the two ends of a ring, and the poller that hands them out."""

import os

import pytest

from broker.ipc import rings
from broker.native.batch import IN_TRANSIENT, Batch
from broker.native.link import RingLink
from broker.native.poller import Poller

JOINED, OTHER = 16, 17


@pytest.fixture
def carry():
    """Sends (operation, a, b, bodies) records in one turn, and returns the same for what arrived."""
    poller, fds, arrived = Poller(), rings.create_link(1 << 16), []

    def on_record(kind, a, b, c, d, count, payload):
        messages = receiver.received.take(count)
        arrived.append((kind, a, b, b"".join(map(messages.body, range(count)))))

    sender = RingLink(poller, list(map(os.dup, fds)), True, on_record)
    receiver = RingLink(poller, fds, False, on_record)
    receiver.join(JOINED)

    def send(*records):
        for operation, a, b, bodies in records:
            messages = Batch()
            for body in bodies:
                messages.add(b"", b"", b"\0\0", bytes([body]))
            sender.send_entries(operation, a, b, messages)
        poller.flush()
        poller.poll(0)
        poller.handle_events()
        return arrived

    yield send
    sender.close()
    receiver.close()


def test_publishes_for_one_queue_are_joined_in_order(carry):
    arrived = carry((JOINED, 1, 0, b"a"), (JOINED, 1, 0, b"bc"), (JOINED, 2, 0, b"d"), (JOINED, 1, 0, b"e"))

    assert arrived == [(JOINED, 1, 0, b"abc"), (JOINED, 2, 0, b"d"), (JOINED, 1, 0, b"e")]


@pytest.mark.parametrize("apart", [(JOINED, 1, 7, b"x"), (JOINED, 1, 0, b""), (OTHER, 1, 0, b"x")])
def test_a_record_that_is_answered_or_counted_stays_apart(carry, apart):
    records = [(JOINED, 1, 0, b"a"), apart, apart, (JOINED, 1, 0, b"b")]

    assert carry(*records) == records


def test_a_batch_with_a_body_on_disk_is_refused_whole():
    poller, fds, arrived = Poller(), rings.create_link(1 << 16), []
    sender = RingLink(poller, list(map(os.dup, fds)), True, print)
    receiver = RingLink(poller, fds, False, lambda operation, *_: arrived.append(operation))
    paged, messages = Batch(), Batch()
    paged.add(b"", b"", b"\0\0", b"on disk")
    paged.copy_unstored(Batch(), 0, IN_TRANSIENT)
    paged.strip()
    messages.add(b"", b"", b"\0\0", b"in memory")
    paged.move_to(messages)

    with pytest.raises(ValueError, match="body is not in memory"):
        sender.send_entries(JOINED, 1, 0, messages)
    sender.send(OTHER)
    poller.flush()
    poller.poll(0)
    poller.handle_events()
    sender.close()
    receiver.close()

    assert (arrived, len(messages)) == ([OTHER], 2)


@pytest.mark.parametrize("busy_descriptors", [0, 100])
def test_a_link_that_has_long_been_quiet_is_heard_in_the_next_turn(busy_descriptors):
    near, far, fds, arrived = Poller(), Poller(), rings.create_link(1 << 16), []
    sender = RingLink(near, list(map(os.dup, fds)), True, print)
    receiver = RingLink(far, fds, False, lambda operation, number, *_: arrived.append(number))
    busy = [os.eventfd(1) for _ in range(busy_descriptors)]
    for fd in busy:
        far.watch(fd, lambda: None)

    for quiet_turns in range(200):
        for _ in range(quiet_turns):
            near.poll(0)
            far.poll(0)
        sender.send(OTHER, quiet_turns)
        near.flush()
        far.poll(0)
        far.handle_events()
        assert arrived.pop() == quiet_turns

    sender.close()
    receiver.close()
    for fd in busy:
        os.close(fd)


def test_an_event_of_a_closed_source_reaches_no_later_one():
    poller, called = Poller(), []
    *ready, quiet = os.eventfd(1), os.eventfd(1), os.eventfd(0)

    def replace_both():
        called.append("old")
        for unwatch in watches:
            unwatch()
        poller.watch(quiet, lambda: called.append("new"))

    watches = [poller.watch(fd, replace_both) for fd in ready]
    assert poller.poll(0) == 2
    poller.handle_events()
    for fd in (*ready, quiet):
        os.close(fd)

    assert called == ["old"]
