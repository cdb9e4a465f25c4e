import pytest

from broker.amqp.errors import NotAllowed, PreconditionFailed
from broker.bounds import BOUNDS
from broker.definitions.records import Permission
from broker.front.subscription import ConsumeOptions
from broker.native.client import ACK, DISCARD, REQUEUE
from tests.front.worker import RecordingOutlet, Worker

FIVE = [b"1", b"2", b"3", b"4", b"5"]


def test_tags_run_through_all_the_consumers_and_gets_of_a_channel(worker, ann):
    for name in ("other", "got"):
        ann.declare(name)
    first, second = ann.consume("q"), ann.consume("other", no_ack=True)
    for name in ("q", "other", "got", "q"):
        ann.publish(name, b"")
    got = worker.run(ann.channel.consumers.get("got", no_ack=False))
    assert (first.tags, second.tags, got.tag, got.ready) == ([1, 3], [2], 4, 0)
    assert worker.run(ann.channel.consumers.get("got", no_ack=False)) is None


def test_each_settled_delivery_makes_room_for_one_more(ann):
    ann.set_prefetch(2)
    outlet = ann.consume("q")
    ann.publish("q", *FIVE)
    assert outlet.bodies == FIVE[:2]
    ann.settle(2, DISCARD)
    assert outlet.bodies == FIVE[:3]
    ann.settle(3, ACK, with_earlier=True)
    assert outlet.bodies == FIVE


def test_a_shared_prefetch_counts_what_the_channel_held_before_it_was_set(ann):
    ann.declare("other")
    outlets = [ann.consume("q"), ann.consume("other")]
    ann.publish("q", b"earlier", b"earlier")
    ann.set_prefetch(3, is_shared=True)
    ann.publish("q", *FIVE)
    ann.publish("other", *FIVE)
    assert sum(len(outlet.tags) for outlet in outlets) == 3
    ann.settle(2, ACK, with_earlier=True)
    assert sum(len(outlet.tags) for outlet in outlets) == 5
    ann.set_prefetch(0)
    assert sum(len(outlet.tags) for outlet in outlets) == 12


def test_a_requeued_message_comes_again_flagged_and_its_old_tag_is_unknown(ann):
    outlet = ann.consume("q")
    ann.publish("q", b"1", b"2")
    ann.settle(1, REQUEUE)
    assert (outlet.tags, outlet.redelivered) == ([1, 2, 3], [b"1"])
    with pytest.raises(PreconditionFailed, match="unknown delivery tag 1"):
        ann.settle(1, ACK)


def test_a_cancelled_consumer_can_still_settle_and_a_release_requeues_the_rest(worker, ann):
    outlet = ann.consume("q")
    ann.publish("q", *FIVE[:3])
    worker.run(ann.channel.consumers.cancel(outlet.tag))
    ann.publish("q", *FIVE[3:])
    ann.settle(2, ACK)
    worker.run(ann.channel.finish())
    heir = worker.connect().consume("q")
    assert (outlet.bodies, outlet.is_cancelled) == (FIVE[:3], False)
    assert (heir.bodies, heir.redelivered) == ([b"1", b"3", b"4", b"5"], [b"1", b"3"])


def test_an_outlet_hears_when_its_queue_or_its_right_to_read_goes(worker, ann):
    for name in ("deleted", "kept"):
        ann.declare(name)
    outlets = [ann.consume(name) for name in ("q", "deleted", "kept")]
    worker.run(ann.client.delete_queue("deleted"))
    worker.put(Permission("/", "ann", ".*", ".*", "^kept$"))
    ann.client.recheck_permissions()
    assert [outlet.is_cancelled for outlet in outlets] == [True, True, False]


def test_a_tag_is_used_once_on_a_channel(worker, ann):
    options = ConsumeOptions(ann.consume("q").tag)
    with pytest.raises(NotAllowed, match="reuse consumer tag"):
        worker.run(ann.channel.consumers.subscribe("q", options, RecordingOutlet()))


def test_only_a_delivery_that_is_held_too_long_is_an_error():
    worker = Worker(consumer_timeout=10_000)
    client = worker.connect()
    client.declare("q")
    client.consume("q")
    client.publish("q", b"settled in time")
    worker.turn(after_s=9)
    client.settle(1, ACK)
    client.publish("q", b"held")
    worker.turn(after_s=9)
    assert not client.errors
    worker.turn(after_s=2)
    assert "Timeout value used: 10000 ms" in str(*client.errors)


def test_a_consumer_is_sent_more_than_a_window_only_once_its_socket_has_drained(worker, ann):
    outlet, body = ann.consume("q", no_ack=True), bytes(BOUNDS.delivery_window // 2)
    ann.publish("q", *[body] * 4)
    assert len(outlet.tags) == 2
    ann.client.flow.on_drained()
    worker.turn()
    assert len(outlet.tags) == 4
