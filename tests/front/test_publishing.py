from functools import partial

import pytest

from broker.amqp.errors import AccessRefused, NotFound, PreconditionFailed
from broker.amqp.properties import Properties
from broker.definitions.records import Permission, User
from broker.front.confirms import Verdict
from broker.native.batch import MANDATORY
from broker.native.client import ACK
from broker.routing.replies import REPLY_TO


def test_a_run_is_confirmed_as_one_range_and_tags_count_from_the_selection(ann):
    ann.publish("q", b"before")
    ann.channel.select_confirms()
    ann.publish("q", b"1", b"2", b"3")
    ann.publish("nowhere", b"4")
    assert ann.confirms == [(1, 4, Verdict.SAFE), (4, 5, Verdict.SAFE)]


def test_what_a_full_queue_refuses_is_told_apart_from_what_it_took(ann):
    ann.declare("small", {"x-max-length": 2, "x-overflow": "reject-publish"})
    ann.channel.select_confirms()
    ann.publish("small", b"1", b"2", b"3")
    assert ann.confirms == [(1, 3, Verdict.SAFE), (3, 4, Verdict.REFUSED)]


def test_only_mandatory_messages_come_back(ann):
    ann.publish("nowhere", b"wanted", flags=MANDATORY)
    ann.publish("nowhere", b"dropped")
    counters = ann.channel.publisher.counters
    assert (ann.returned, counters.returned, counters.dropped) == ([b"wanted"], 1, 1)


def test_a_remembered_route_ends_with_the_permission_that_allowed_it(worker, ann):
    ann.publish("q", b"1", b"2")
    worker.put(Permission("/", "ann", ".*", "", ".*"))
    with pytest.raises(AccessRefused, match=r"exchange 'amq\.default'"):
        ann.publish("q", b"3")
    assert ann.count("q") == 2


def test_a_missing_exchange_is_named(ann):
    with pytest.raises(NotFound, match="no exchange 'x'"):
        ann.publish("q", b"", exchange="x")


def test_only_an_impersonator_claims_another_name(worker, ann):
    ann.publish("q", b"", b"", user_id=b"ann")
    with pytest.raises(PreconditionFailed, match="user_id property set to 'bob'"):
        ann.publish("q", b"", user_id=b"bob")
    worker.put(User("ann", tags=("impersonator",)))
    ann.publish("q", b"", user_id=b"bob")
    worker.put(User("ann"))
    with pytest.raises(PreconditionFailed, match="user_id property set to 'bob'"):
        ann.publish("q", b"", user_id=b"bob")
    assert ann.count("q") == 3


def test_a_transaction_takes_effect_at_its_commit_and_not_after_a_rollback(worker, ann):
    ann.declare("out")
    ann.publish("q", b"job")
    ann.consume("q")
    ann.channel.select_transactions()
    for result, end in (
        (b"undone", ann.channel.roll_back),
        (b"done", lambda: worker.run(ann.channel.commit())),
    ):
        ann.publish("out", result)
        ann.settle(1, ACK)
        assert ann.count("out") == 0
        end()
    worker.run(ann.client.release())
    other = worker.connect()
    assert (other.count("q"), other.consume("out").bodies) == (0, [b"done"])


def test_a_channel_has_confirms_or_transactions_and_not_both(worker, ann):
    ann.channel.select_confirms()
    with pytest.raises(PreconditionFailed, match="from confirm to tx"):
        ann.channel.select_transactions()
    with pytest.raises(PreconditionFailed, match="not transactional"):
        worker.run(ann.channel.commit())


def test_a_direct_reply_finds_the_client_that_asked(worker, ann):
    server = worker.connect()
    replies, requests = ann.consume(REPLY_TO, no_ack=True), server.consume("q")
    ann.publish("q", b"question", reply_to=REPLY_TO.encode())
    server.publish(Properties(requests.envelopes[0].properties).values["reply_to"].decode(), b"answer")
    assert replies.bodies == [b"answer"]


@pytest.mark.parametrize("alarm_ends", [True, False])
def test_an_ack_counts_only_with_the_publish_that_an_alarm_held_before_it(worker, ann, alarm_ends):
    ann.declare("out")
    ann.publish("q", b"job")
    ann.consume("q")
    parking, worker.front.alarms = ann.client.parking, ("memory",)
    parking.park_publish(2, partial(ann.publish, "out", b"result"), 100, is_large=False)
    ann.settle(1, ACK)
    assert (ann.blocks, ann.count("out")) == (["low on memory"], 0)
    if alarm_ends:
        worker.front.alarms = ()
        parking.take_publishes()
    parking.stop()
    worker.run(ann.client.release())
    other = worker.connect()
    assert (other.count("q"), other.count("out")) == ((0, 1) if alarm_ends else (1, 0))
