"""A huge message crosses a link as a file, so the records behind it need not wait for its bytes."""

import itertools
import os
import random
from pathlib import Path

import psutil
import pytest

from broker.ipc import rings
from broker.native.batch import Batch, message_memory
from broker.native.link import RingLink, StreamLink
from broker.native.poller import Poller

OPERATION = 16
HUGE = random.Random(0).randbytes(4 << 20)


def batch_of(*bodies):
    messages = Batch()
    for body in bodies:
        messages.add(b"exchange", b"key", b"\0\0", body)
    return messages


def bodies_of(messages):
    return [messages.body(position) for position in range(len(messages))]


def files_held():
    return Path("/proc/self/maps").read_text().count("/memfd:message"), psutil.Process().num_fds()


@pytest.fixture
def poller():
    return Poller()


@pytest.fixture
def make_link(poller):
    made = []

    def make():
        fds = rings.create_link(1 << 16)
        made.append(RingLink(poller, list(map(os.dup, fds)), True, print))
        made.append(RingLink(poller, fds, False, lambda *_: None))
        return made[-2:]

    yield make
    for link in made:
        link.close()


def turn(poller):
    poller.flush()
    poller.poll(0)
    poller.handle_events()


def test_small_messages_behind_a_huge_one_arrive_in_the_same_turn_and_in_order(poller, make_link):
    sender, receiver = make_link()
    sender.send_entries(OPERATION, 1, 0, batch_of(b"before", HUGE, b"with"))
    sender.send_entries(OPERATION, 2, 0, batch_of(HUGE[::-1]))
    sender.send_entries(OPERATION, 3, 0, batch_of(b"after"))
    turn(poller)

    assert receiver.received.envelope(1)[:2] == (b"exchange", b"key")
    assert bodies_of(receiver.received) == [b"before", HUGE, b"with", HUGE[::-1], b"after"]


def test_it_is_passed_on_the_same_way_and_nothing_is_left_of_it(poller, make_link):
    (first, middle), (onward, last) = make_link(), make_link()
    before = files_held(), message_memory()
    first.send_entries(OPERATION, 1, 0, batch_of(HUGE))
    turn(poller)
    onward.send_entries(OPERATION, 1, 0, middle.received)
    turn(poller)
    poller.flush()

    assert bodies_of(last.received.take()) == [HUGE]
    assert (files_held(), message_memory()) == before


def test_one_that_goes_to_many_queues_is_mapped_once(poller, make_link):
    sender, receiver = make_link()
    before, original = message_memory(), batch_of(HUGE)
    for queue in range(10):
        original.copy_to(copy := Batch())
        sender.send_entries(OPERATION, queue, 0, copy)
    original.drop()
    turn(poller)
    turn(poller)

    assert len(receiver.received) == 10
    assert message_memory() - before == pytest.approx(len(HUGE), rel=0.01)


def test_its_sender_keeps_it_in_sight_of_the_memory_alarm_until_it_has_arrived(poller, make_link):
    sender, _ = make_link()
    before = message_memory()
    sender.send_entries(OPERATION, 1, 0, batch_of(HUGE))
    poller.flush()
    poller.flush()

    assert message_memory() - before > len(HUGE)


def test_more_of_them_than_a_process_keeps_files_for_arrive_all_the_same(poller, make_link):
    sender, receiver = make_link()
    descriptors = psutil.Process().num_fds()
    held = batch_of(*[HUGE] * 128)
    sender.send_entries(OPERATION, 1, 0, batch_of(HUGE[::-1], b"after"))
    sender.send_entries(OPERATION, 1, 0, held.take(1))
    while len(receiver.received) < 3:
        turn(poller)

    assert bodies_of(receiver.received) == [HUGE[::-1], b"after", HUGE]
    assert psutil.Process().num_fds() - descriptors <= 128


def settle(poller):
    turn(poller)
    while not poller.prepare_to_sleep():
        turn(poller)


def file_memory():
    return sum(one.rss for one in psutil.Process().memory_maps() if "memfd:message" in one.path)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_it_stays_whole_for_each_holder_whichever_lets_go_first(poller, make_link, order):
    (first, middle), (onward, last) = make_link(), make_link()
    body = HUGE * 3
    holders = [batch_of(body), middle.received, last.received]
    for holder, link in zip(holders, (first, onward), strict=False):
        holder.copy_to(copy := Batch())
        link.send_entries(OPERATION, 1, 0, copy)
        settle(poller)

    for number in order:
        assert bodies_of(holders[number]) == [body]
        holders[number].drop()
        settle(poller)
    assert not file_memory()


def test_it_is_mapped_in_and_given_back_a_little_in_each_turn(poller, make_link):
    sender, receiver = make_link()
    sender.send_entries(OPERATION, 1, 0, batch_of(HUGE * 8))
    settle(poller)
    sizes = [file_memory()]
    receiver.received.drop()
    while not poller.prepare_to_sleep():
        turn(poller)
        sizes.append(file_memory())

    assert (sizes[0] // len(HUGE), sizes[-1]) == (8, 0)
    assert max(before - after for before, after in itertools.pairwise(sizes)) == len(HUGE)


def test_between_nodes_it_goes_as_bytes(poller):
    near, far = StreamLink(poller, print), StreamLink(poller, lambda *_: None)
    near.send_entries(OPERATION, 1, 0, batch_of(HUGE))
    while data := bytes(near.take()):
        far.give(data)
        turn(poller)

    assert bodies_of(far.received) == [HUGE]
    near.close()
    far.close()
