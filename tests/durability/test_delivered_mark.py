"""After a crash, only the messages under a queue's delivered mark come back flagged."""

import itertools

import pytest
from pamqp.commands import Basic

from tests.support.traffic import Consumer, Publisher, body_for, declare, depth, drain, fill, numbers_of
from tests.support.waiting import eventually

COUNT = 5000


def flagged(deliveries):
    return [one.number for one in deliveries if one.redelivered]


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_backlog_is_flagged_only_a_little_beyond_its_deliveries(node, kind):
    untouched, begun = (declare(node, queue_type=kind) for _ in range(2))
    for queue in (untouched, begun):
        fill(node, queue, range(COUNT))
    Consumer(node, begun, prefetch=300).take(300)

    for _ in range(2):  # The second start has only what the first has left.
        node.restart(cleanly=False)

    assert flagged(drain(node, untouched)) == []
    back = drain(node, begun)
    assert (numbers_of(back), flagged(back)) == (list(range(COUNT)), list(range(len(flagged(back)))))
    assert 300 <= len(flagged(back)) < COUNT // 2


def test_each_priority_has_its_own_mark_and_the_last_priority_is_no_mark(node):
    few, many = declare(node, max_priority=9), declare(node, max_priority=255)
    for queue, top in ((few, 9), (many, 255)):
        fill(node, queue, range(400), priority=lambda number, top=top: top * (number >= 200))
        Consumer(node, queue, prefetch=1).take(1)

    node.restart(cleanly=False)

    assert {200} <= set(flagged(drain(node, few))) <= {*range(64), *range(200, 265)}
    assert flagged(drain(node, many)) == [*range(200, 400), *range(200)]


def test_nothing_is_delivered_before_the_mark_is_ahead_of_it(node):
    queue = declare(node)
    fill(node, queue, range(10))
    with node.frozen("msg_store_persistent"):
        consumer = Consumer(node, queue)
        assert consumer.client.is_quiet()
    assert flagged(consumer.take(10)) == []


def test_consumers_that_keep_up_do_not_wait_for_the_store(node):
    queue = declare(node)
    fill(node, queue, range(10))
    consumer = Consumer(node, queue)
    consumer.take(10)
    with node.frozen("msg_store_persistent"):
        Publisher(node, queue).send(range(10, 1000))
        assert numbers_of(consumer.take(990)) == list(range(10, 1000))


def test_what_was_delivered_on_a_full_disk_comes_back_flagged(make_node, disk):
    node = make_node(env=disk.env).start()
    queue, probe, numbers = declare(node), Publisher(node, declare(node)), itertools.count()
    fill(node, queue, range(500))
    with disk.fault("ENOSPC"):
        eventually(lambda: probe.send(itertools.islice(numbers, 100)).wait().nacked)
        Consumer(node, queue).take(500)
    acked = len(probe.acked)
    eventually(lambda: len(probe.send([0]).wait().acked) > acked)
    assert len(flagged(drain(node.restart(cleanly=False), queue))) == 500


def test_no_mark_is_trusted_after_damage(node):
    queue = declare(node)
    fill(node, queue, range(100))
    node.kill()
    for file in (node.data_dir / "msg_store_persistent").iterdir():
        if body_for(7, 100) in (content := file.read_bytes()):
            file.write_bytes(content.replace(body_for(7, 100), body_for(8, 100)))
    assert flagged(drain(node.start(), queue)) == [number for number in range(100) if number != 7]


def test_a_mark_from_before_the_queue_was_emptied_hides_no_delivery(node):
    queue = declare(node)
    fill(node, queue, range(10))
    node.channel().queue_purge(queue)
    fill(node.restart(), queue, range(200))
    client = node.wire()
    for _ in range(100):
        client.call(Basic.Get(queue=queue))
    assert depth(node.restart(cleanly=False), queue) == 200
    assert flagged(drain(node, queue))[:100] == list(range(100))
