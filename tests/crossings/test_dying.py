"""Length limits and expiry where dead letters pile up, or their target takes none."""

import itertools
import uuid

import pytest
from pamqp.commands import Basic, Exchange, Queue

from tests.support import wire
from tests.support.bounds import TINY, bounds
from tests.support.operations import perform
from tests.support.traffic import Consumer, Publisher, body_for, declare, depth, drain, fill, numbers_of
from tests.support.waiting import eventually

MIB = 1 << 20
AT_LEAST_ONCE = {
    "queue_type": "quorum",
    "dead_letter_strategy": "at-least-once",
    "overflow": "reject-publish",
}


def feeding(node, target, **arguments):
    return declare(node, dead_letter_exchange="", dead_letter_routing_key=target, **arguments)


def call(node, method):
    with node.wire() as client:
        answer = client.call(method)
        client.goodbye()
    return answer


def set_policy(node, queue, definition):
    perform(node, "set_policy", vhost="/", name=queue, pattern=f"^{queue}$", definition=definition)


def full_queue(node):
    queue = declare(node, overflow="reject-publish")
    set_policy(node, queue, {"max-length": 0})
    return queue


def make_room(node, queue):
    set_policy(node, queue, {"max-length": 10**9})


def collect(node, queue, count):
    eventually(lambda: depth(node, queue) >= count, 100)
    return numbers_of(drain(node, queue))


def fanout(node, *queues):
    name = uuid.uuid4().hex
    call(node, Exchange.Declare(exchange=name, exchange_type="fanout", durable=True))
    for queue in queues:
        call(node, Queue.Bind(queue=queue, exchange=name))
    return name


@pytest.mark.parametrize("kind", [{}, {"queue_mode": "lazy"}, {"queue_type": "quorum"}], ids=str)
@pytest.mark.parametrize("then", ["consume", "get", "purge", "delete"])
def test_what_is_over_the_limit_is_dead_lettered_whatever_comes_next(tiny_node, kind, then):
    morgue = declare(tiny_node)
    queue = feeding(tiny_node, morgue, **kind)
    fill(tiny_node, queue, range(600))

    set_policy(tiny_node, queue, {"max-length": 10})

    if then == "consume":
        assert numbers_of(Consumer(tiny_node, queue).take(10)) == list(range(590, 600))
    elif then == "get":
        assert call(tiny_node, Basic.Get(queue=queue)).body == body_for(590, 100)
    else:
        assert depth(tiny_node, queue) == 10
        assert (
            call(tiny_node, (Queue.Purge if then == "purge" else Queue.Delete)(queue=queue)).message_count
            == 10
        )
    assert collect(tiny_node, morgue, 590) == list(range(590))


def test_a_purge_leaves_what_has_expired_to_the_dead_letter_exchange(tiny_node):
    morgue = declare(tiny_node)
    queue = feeding(tiny_node, morgue)
    fill(tiny_node, queue, range(600))
    set_policy(tiny_node, queue, {"message-ttl": 0})
    assert call(tiny_node, Queue.Purge(queue=queue)).message_count == 0
    assert collect(tiny_node, morgue, 600) == list(range(600))


@pytest.mark.parametrize("overflow", ["drop-head", "reject-publish-dlx"])
def test_a_publisher_is_slowed_to_the_pace_of_the_dead_letters(make_node, overflow):
    node = make_node(workers=1).start()
    morgue = declare(node)
    queue, idle_memory = feeding(node, morgue, max_length=10, overflow=overflow, durable=False), node.memory()
    client = node.wire()
    # With the store stopped no letter is safe, so none leaves.
    with node.frozen("msg_store_persistent"):
        pieces = (wire.publish("", queue, body_for(n, 4000), wire.PERSISTENT) for n in itertools.count())
        sent, rest = client.send_until_stuck(pieces)
        assert depth(node, queue) == 10
        assert node.memory() - idle_memory < 24 * MIB
    client.goodbye(rest)
    dead = list(range(sent - 10)) if overflow == "drop-head" else list(range(10, sent))
    assert collect(node, morgue, len(dead)) == dead


def test_two_queues_that_feed_each_other_under_load_do_not_wait_for_each_other(tiny_node):
    witness = declare(tiny_node)
    exchanges = [fanout(tiny_node, witness) for _ in range(2)]
    limits = {"max_length": 0, "overflow": "reject-publish-dlx"}
    queues = [declare(tiny_node, **limits, dead_letter_exchange=exchange) for exchange in exchanges]
    for queue, exchange in zip(queues, reversed(exchanges), strict=True):
        call(tiny_node, Queue.Bind(queue=queue, exchange=exchange))
    publishers = [Publisher(tiny_node, queue).send(range(200)) for queue in queues]
    assert [len(one.wait().nacked) for one in publishers] == [200, 200]
    assert sorted(collect(tiny_node, witness, 800)) == sorted(list(range(200)) * 4)


def test_live_messages_pass_letters_that_wait_on_disk_for_a_full_target(make_node):
    node = make_node(workers=2).start()
    target = full_queue(node)
    queue = feeding(node, target, **AT_LEAST_ONCE, expires=1500)
    fill(node, queue, range(3000), 10_000, expiration_ms=0)
    fill(node, queue, range(3000, 3005))

    assert call(node, Basic.Get(queue=queue)).body == body_for(3000, 100)
    assert numbers_of(drain(node, queue)) == list(range(3000, 3005))
    eventually(lambda: perform(node, "list_queues", vhost="/", name=queue)[0]["memory"] == 0)
    assert f"wait for room in queue '{target}'" in node.log
    unused = declare(node, expires=2000)
    eventually(lambda: unused not in node.ctl("list_queues"))

    make_room(node, target)
    assert collect(node, target, 3000) == list(range(3000))
    eventually(lambda: queue not in node.ctl("list_queues"))


def test_waiting_letters_outlive_a_restart_and_reach_each_target_once(make_node):
    node = make_node(workers=2, env=bounds(**TINY)).start()
    full, roomy = full_queue(node), declare(node)
    queue = declare(node, **AT_LEAST_ONCE, dead_letter_exchange=fanout(node, full, roomy))
    fill(node, queue, range(100))
    consumer = Consumer(node, queue)
    consumer.take(100, ack=False)
    consumer.client.goodbye(Basic.Nack(100, multiple=True, requeue=False))
    eventually(lambda: depth(node, roomy) == 100)

    node.restart().restart(cleanly=False)

    assert drain(node, queue) == []
    make_room(node, full)
    eventually(lambda: depth(node, full) == 100)
    assert b"rejected" in call(node, Basic.Get(queue=full)).properties
    assert [numbers_of(drain(node, one)) for one in (full, roomy)] == [list(range(100))] * 2


def test_letters_for_one_full_target_do_not_hold_up_those_for_another(tiny_node):
    full, roomy = full_queue(tiny_node), declare(tiny_node)
    queue = declare(tiny_node, **AT_LEAST_ONCE, message_ttl=0, dead_letter_exchange="")
    source = fanout(tiny_node, queue)
    for key in (full, roomy):
        fill(tiny_node, key, range(300), exchange=source)
    assert collect(tiny_node, roomy, 300) == list(range(300))
    make_room(tiny_node, full)
    assert collect(tiny_node, full, 300) == list(range(300))


def test_letters_take_another_route_when_the_target_that_they_wait_for_is_deleted(tiny_node):
    full, other = full_queue(tiny_node), declare(tiny_node)
    exchange = fanout(tiny_node, full)
    queue = declare(tiny_node, **AT_LEAST_ONCE, message_ttl=0, dead_letter_exchange=exchange)
    fill(tiny_node, queue, range(50))
    eventually(lambda: f"room in queue '{full}'" in tiny_node.log)
    call(tiny_node, Queue.Delete(queue=full))
    eventually(lambda: f"a route from exchange '{exchange}'" in tiny_node.log)
    call(tiny_node, Queue.Bind(queue=other, exchange=exchange))
    assert sorted(collect(tiny_node, other, 50)) == list(range(50))


def test_waiting_letters_count_against_their_queues_limit(tiny_node):
    target = full_queue(tiny_node)
    queue = feeding(tiny_node, target, **AT_LEAST_ONCE, message_ttl=0, max_length=20)
    publisher, numbers = Publisher(tiny_node, queue), itertools.count()
    eventually(lambda: publisher.send([next(numbers)]).wait().nacked)
    make_room(tiny_node, target)
    assert collect(tiny_node, target, len(publisher.acked)) == publisher.acked


def test_a_letter_that_will_be_offered_again_is_not_dead_lettered_by_its_full_target(tiny_node):
    morgue = declare(tiny_node)
    target = feeding(tiny_node, morgue, overflow="reject-publish-dlx")
    set_policy(tiny_node, target, {"max-length": 0})
    fill(tiny_node, feeding(tiny_node, target, **AT_LEAST_ONCE, message_ttl=0), range(5))
    eventually(lambda: f"room in queue '{target}'" in tiny_node.log)
    make_room(tiny_node, target)
    assert (collect(tiny_node, target, 5), depth(tiny_node, morgue)) == (list(range(5)), 0)


def test_a_clean_stop_repeats_no_dead_letter_and_loses_none(make_node):
    node = make_node(workers=2, env=bounds(shipment_count=8)).start()
    end = declare(node)
    middle = feeding(node, end, max_length=0, overflow="reject-publish-dlx")
    expiring, rejecting = feeding(node, middle), feeding(node, middle, queue_type="quorum")
    fill(node, expiring, range(4000))
    fill(node, rejecting, range(4000, 8000))
    consumer = Consumer(node, rejecting)
    consumer.take(4000)
    set_policy(node, expiring, {"message-ttl": 0})
    consumer.client.goodbye(Basic.Nack(4000, multiple=True, requeue=False))

    node.restart()

    assert sorted(collect(node, end, 8000)) == list(range(8000))
    assert (drain(node, rejecting), depth(node, end)) == ([], 0)


def test_a_clean_stop_repeats_no_delayed_message(make_node):
    node = make_node(workers=2, env=bounds(shipment_count=4, released_count=2000)).start()
    queue, client = declare(node), node.wire()
    arguments = {"x-delayed-type": "fanout"}
    client.call(
        Exchange.Declare(exchange="d", exchange_type="x-delayed-message", durable=True, arguments=arguments)
    )
    client.call(Queue.Bind(queue=queue, exchange="d"))
    properties = b"\x30\x00" + wire.table((b"x-delay", b"I" + (300).to_bytes(4))) + b"\x02"
    client.goodbye(*(wire.publish("d", "", body_for(n, 50), properties) for n in range(12_000)))
    eventually(lambda: depth(node, queue))

    node.restart()

    assert sorted(collect(node, queue, 12_000)) == list(range(12_000))


def test_deleting_a_queue_while_it_is_read_from_disk_reports_no_loss(make_node):
    node = make_node(workers=1, env=bounds(reads=1)).start()
    queues = [declare(node, queue_mode="lazy") for _ in range(3)]
    for queue in queues:
        fill(node, queue, range(100))
    with node.frozen("msg_store_persistent"):
        consumers = [Consumer(node, queue) for queue in queues]
        for queue in queues[1:]:
            call(node, Queue.Delete(queue=queue))
    consumers[0].take(100)
    fill(node, last := declare(node, queue_mode="lazy"), [1])
    assert numbers_of(drain(node, last)) == [1]
    assert "lost" not in node.log
