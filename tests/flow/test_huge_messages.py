"""Messages that cross between a node's processes as files, among small ones that do not."""

import resource

import pytest

from tests.support.placement import worker_of
from tests.support.traffic import Publisher, declare, drain, numbers_of
from tests.support.waiting import eventually

NUMBERS = list(range(15))


def size_of(number):
    return 5 << 20 if number % 3 == 1 else 100


def files_held(node, *names):
    children = node.children()
    maps = (one for name in names for one in children[name].memory_maps())
    return sum("memfd:message" in one.path for one in maps)


@pytest.fixture
def node(make_node):
    return make_node(workers=2, config="connection_handoff = false").start()


@pytest.fixture
def queue(node):
    """The first queue is worker 0's."""
    return declare(node)


@pytest.fixture
def publisher(node, queue):
    """On the other worker."""
    return eventually(lambda: worker_of(node, (one := Publisher(node, queue)).client) == "worker 1" and one)


@pytest.mark.parametrize("persistent", [True, False])
def test_they_keep_their_order_through_rings_and_stores_and_leave_nothing(node, queue, publisher, persistent):
    publisher.send(NUMBERS, size_of, persistent=persistent).wait()

    assert numbers_of(drain(node, queue)) == NUMBERS
    eventually(lambda: not files_held(node, "worker 0", "worker 1"))


def test_those_that_were_confirmed_outlive_a_kill(node, queue, publisher):
    assert publisher.send(NUMBERS, size_of).wait().acked == NUMBERS
    node.restart(cleanly=False)

    assert numbers_of(drain(node, queue)) == NUMBERS


def test_one_on_its_way_to_a_store_that_dies_is_sent_again(node, queue, publisher):
    store = node.children()["msg_store_persistent"]
    store.suspend()
    publisher.send([1], size_of)
    eventually(lambda: files_held(node, "worker 0"))
    node.kill_children("msg_store_persistent")

    assert publisher.wait().acked == [1]
    assert numbers_of(drain(node.restart(cleanly=False), queue)) == [1]


def test_a_worker_that_may_not_make_files_so_large_copies_them(node, queue, publisher):
    node.children()["worker 1"].rlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    publisher.send(NUMBERS, size_of).wait()

    assert numbers_of(drain(node, queue)) == NUMBERS
