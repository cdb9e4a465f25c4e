"""Backlogs that are on disk, on a node so short of memory that it pages out all it can, all the time."""

import pytest
from pamqp.commands import Basic, Queue

from tests.support.node import Node
from tests.support.traffic import Consumer, Publisher, declare, depth, drain, fill, numbers_of
from tests.support.waiting import eventually

MIB = 1 << 20
MODES = {"transient": False, "persistent": True, "mixed": lambda number: number % 11 % 2}


def size_of(number):
    return 9000 if number % 4 == 0 else 500


@pytest.fixture(scope="module")
def paging_node(tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("paging"), config="vm_memory_high_watermark_paging_ratio = 0.0001")
    yield node.start()
    node.close()
    assert "[error]" not in node.log


def wait_until_paged_out(node, queue):
    def in_memory():
        rows = node.ctl("list_queues", "--silent", "name", "memory").splitlines()
        return dict(row.split("\t") for row in rows)[queue]

    eventually(lambda: in_memory() == "0")


@pytest.mark.parametrize("mode", MODES)
def test_requeued_and_unacked_messages_keep_their_places(paging_node, mode):
    queue = declare(paging_node)
    fill(paging_node, queue, range(1500), size_of, persistent=MODES[mode])
    consumer = Consumer(paging_node, queue, prefetch=600)
    assert numbers_of(consumer.take(600)) == list(range(600))
    wait_until_paged_out(paging_node, queue)

    consumer.client.send(Basic.Nack(300, multiple=True, requeue=True))
    assert numbers_of(consumer.take(300)) == list(range(300))
    consumer.client.goodbye()

    back = drain(paging_node, queue)
    assert [(one.number, one.redelivered) for one in back] == [(n, n < 600) for n in range(1500)]


def test_priorities_hold_on_disk(paging_node):
    queue = declare(paging_node, max_priority=4)
    fill(paging_node, queue, range(1500), size_of, persistent=MODES["mixed"], priority=lambda n: n % 5)
    assert numbers_of(drain(paging_node, queue)) == sorted(range(1500), key=lambda n: -(n % 5))


@pytest.mark.parametrize("limit", [{"max_length": 700}, {"max_length_bytes": 700 * 2000}], ids=str)
def test_a_length_limit_dead_letters_the_head_from_disk(paging_node, limit):
    dead = declare(paging_node)
    queue = declare(paging_node, dead_letter_exchange="", dead_letter_routing_key=dead, **limit)
    fill(paging_node, queue, range(1500), 2000, persistent=MODES["mixed"])

    eventually(lambda: depth(paging_node, dead) == 800)
    assert numbers_of(drain(paging_node, dead)) == list(range(800))
    assert numbers_of(Consumer(paging_node, queue).take(700)) == list(range(800, 1500))


@pytest.mark.parametrize("per_message", [False, True])
def test_messages_expire_from_disk_with_nobody_looking(paging_node, per_message):
    dead, ttl = declare(paging_node), {} if per_message else {"message_ttl": 300}
    queue = declare(paging_node, dead_letter_exchange="", dead_letter_routing_key=dead, **ttl)
    fill(
        paging_node,
        queue,
        range(1000),
        size_of,
        persistent=MODES["mixed"],
        expiration_ms=300 * per_message or None,
    )

    assert numbers_of(Consumer(paging_node, dead).take(1000)) == list(range(1000))
    assert depth(paging_node, queue) == 0


def test_a_rejected_message_is_dead_lettered_from_disk(paging_node):
    dead = declare(paging_node)
    queue = declare(paging_node, dead_letter_exchange="", dead_letter_routing_key=dead)
    fill(paging_node, queue, range(100), size_of, persistent=MODES["mixed"])
    consumer = Consumer(paging_node, queue)
    consumer.take(100)
    wait_until_paged_out(paging_node, queue)

    consumer.client.send(Basic.Nack(100, multiple=True, requeue=False))

    assert numbers_of(Consumer(paging_node, dead).take(100)) == list(range(100))


def test_a_purge_takes_what_is_on_disk_and_spares_what_is_unacked(paging_node):
    queue, client = declare(paging_node), paging_node.wire()
    fill(paging_node, queue, range(500), size_of, persistent=MODES["mixed"])
    client.call(Basic.Get(queue=queue))
    assert client.call(Queue.Purge(queue=queue)).message_count == 499
    fill(paging_node, queue, [500], persistent=False)
    client.goodbye()
    assert numbers_of(drain(paging_node, queue)) == [0, 500]


def test_a_lazy_queue_pages_at_once_and_a_restart_empties_the_transient_store(make_node):
    node = make_node(workers=2).start()
    queue, empty_size = declare(node, queue_mode="lazy"), node.stored_size("msg_store_transient")
    fill(node, queue, range(100), 30_000, persistent=MODES["mixed"])
    assert node.stored_size("msg_store_transient") > empty_size + 50 * 30_000

    node.restart(cleanly=False)

    assert node.stored_size("msg_store_transient") == empty_size
    assert numbers_of(drain(node, queue)) == list(filter(MODES["mixed"], range(100)))


def test_a_transient_backlog_larger_than_the_memory_limit_drains_in_order(make_node):
    node = make_node(workers=2).start()
    queues, limit = [declare(node, durable=False) for _ in range(12)], node.memory() + 60 * MIB
    node.ctl("set_vm_memory_high_watermark", "absolute", limit)
    count = int(1.25 * limit / len(queues) / 100_000)

    for queue in queues:
        assert Publisher(node, queue).send(range(count), 100_000).wait().nacked == []
        assert node.memory() < limit

    for queue in queues:
        assert numbers_of(drain(node, queue)) == list(range(count))
    eventually(lambda: node.stored_size("msg_store_transient") < 40 * MIB)
