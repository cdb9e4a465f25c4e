import pika
import pytest
from pamqp.commands import Basic, Queue

from tests.features.application import QUORUM, bodies, numbers, on_both_types, refused
from tests.support.waiting import eventually


@on_both_types
def test_consumers_take_turns(app, connect, kind):
    queue = app.queue(queue_type=kind)
    inboxes = [connect().consume(queue) for _ in range(3)]
    app.publish(queue, *numbers(9))
    assert [bodies(inbox.rest()) for inbox in inboxes] == [numbers(first, 9, 3) for first in range(3)]


def test_a_lower_priority_gets_only_what_the_higher_has_no_room_for(app, connect):
    queue = app.queue()
    low = connect().consume(queue, arguments={"x-priority": -1})
    high = app.consume(queue, prefetch=2, arguments={"x-priority": 7})
    app.publish(queue, *numbers(3))
    app.channel.basic_ack(high.take(2)[0].tag)
    app.publish(queue, "3", "4")
    assert (bodies(high.rest()), bodies(low.rest())) == (["3"], ["2", "4"])


def test_prefetch_holds_for_each_consumer_and_an_ack_makes_room(app):
    queues = app.queue(), app.queue()
    inboxes = [app.consume(queue, prefetch=2) for queue in queues]
    for queue in queues:
        app.publish(queue, *numbers(5))
    first, second = (inbox.rest() for inbox in inboxes)
    assert (len(first), len(second)) == (2, 2)
    app.channel.basic_ack(second[0].tag, multiple=True)
    assert [bodies(inbox.rest()) for inbox in inboxes] == [["2", "3"], ["2"]]


def test_global_prefetch_is_shared_across_queues_and_can_be_raised(app):
    queues = [app.queue() for _ in range(3)]
    for queue in queues:
        app.publish(queue, *numbers(5))
    app.channel.basic_qos(prefetch_count=4, global_qos=True)
    for queue in queues:
        app.consume(queue)
    for left, step in (
        (11, lambda: app.channel.basic_qos(prefetch_count=6, global_qos=True)),
        (9, lambda: app.channel.basic_ack(3, multiple=True)),
        (6, lambda: app.channel.basic_qos(prefetch_count=100)),
    ):
        eventually(lambda left=left: sum(map(app.depth, queues)) <= left)
        assert sum(map(app.depth, queues)) == left
        step()
    eventually(lambda: not any(map(app.depth, queues)))


@on_both_types
def test_requeued_messages_return_to_their_places_flagged(app, kind):
    queue = app.queue(queue_type=kind)
    app.publish(queue, *numbers(5))
    held = app.take(queue, 4, auto_ack=False)
    app.channel.basic_reject(held[2].tag)
    app.channel.basic_ack(held[1].tag)
    app.channel.basic_nack(held[0].tag)
    app.channel.close()
    app.reopen()
    again = [(one.body, one.redelivered) for one in app.take(queue, 4)]
    assert again == [("0", True), ("2", True), ("3", True), ("4", False)]


def test_a_second_ack_closes_the_channel(app):
    queue = app.queue()
    app.publish(queue)
    tag = app.get(queue).tag
    with refused(406, f"unknown delivery tag {tag}"):
        app.channel.basic_ack(tag)
        app.channel.basic_ack(tag)
        app.depth(queue)


def test_a_cancelled_consumer_keeps_what_it_holds(app):
    queue = app.queue()
    app.publish(queue, "acked", "returned")
    inbox = app.consume(queue)
    held = inbox.take(2)
    inbox.cancel()
    assert app.depth(queue) == 0
    app.channel.basic_ack(held[0].tag)
    app.channel.basic_reject(held[1].tag)
    assert app.drain(queue) == ["returned"]


def test_deleting_a_queue_tells_its_consumers_and_their_acks_stay_harmless(app, connect):
    queue, cancelled = app.queue(), []
    app.channel.add_on_cancel_callback(lambda frame: cancelled.append(frame.method.consumer_tag))
    app.publish(queue)
    inbox = app.consume(queue)
    (held,) = inbox.take()
    connect().channel.queue_delete(queue)
    eventually(lambda: app.connection.process_data_events(0) or cancelled)
    app.channel.basic_ack(held.tag)
    assert (cancelled, app.depth(app.queue())) == ([inbox.tag], 0)


@pytest.mark.parametrize("exclusive_first", [True, False])
def test_an_exclusive_consumer_shares_its_queue_with_nobody(app, connect, exclusive_first):
    queue = app.queue()
    app.consume(queue, exclusive=exclusive_first)
    with refused(403, "in exclusive use"):
        connect().consume(queue, exclusive=not exclusive_first)


@on_both_types
def test_the_next_consumer_takes_over_from_a_single_active_one(app, connect, kind):
    queue, leaver = app.queue(queue_type=kind, single_active_consumer=True), connect()
    first, second, third = leaver.consume(queue), connect().consume(queue), connect().consume(queue)
    app.publish(queue, *numbers(3))
    assert (bodies(first.rest()), second.rest()) == (numbers(3), [])
    leaver.connection.close()
    assert (bodies(second.rest()), third.rest()) == (numbers(3), [])


def test_on_a_classic_queue_priority_does_not_choose_the_single_active_consumer(app):
    queue = app.queue(single_active_consumer=True)
    first, urgent = app.consume(queue), app.consume(queue, arguments={"x-priority": 5})
    app.publish(queue)
    assert (len(first.rest()), urgent.rest()) == (1, [])


def test_on_a_quorum_queue_a_higher_priority_takes_over_once_the_active_has_finished(app, connect):
    queue = app.queue(**QUORUM, single_active_consumer=True)
    first = app.consume(queue)
    app.publish(queue, "held")
    urgent = connect().consume(queue, arguments={"x-priority": 5})
    app.publish(queue, "waiting")
    (held,) = first.rest()
    assert urgent.rest() == []
    app.channel.basic_ack(held.tag)
    assert bodies(urgent.take()) == ["waiting"]


def test_a_consumer_timeout_closes_the_channel_and_requeues(app):
    queue = app.queue(consumer_timeout=50)
    app.publish(queue)
    app.consume(queue)
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="timed out"):
        app.channel.start_consuming()
    app.reopen()
    assert app.take(queue)[0].redelivered


@on_both_types
def test_a_client_that_deletes_a_queue_that_it_consumes_gets_delete_ok_before_the_cancel(app, kind):
    queue, client = app.queue(queue_type=kind), app.node.wire()
    client.call(Basic.Consume(queue=queue, consumer_tag="mine"))
    client.send(Queue.Delete(queue=queue))
    assert [client.next().name for _ in range(2)] == ["Queue.DeleteOk", "Basic.Cancel"]
