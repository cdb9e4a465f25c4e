import pytest

from tests.features.application import on_both_types, refused
from tests.support.waiting import eventually


@pytest.fixture
def tx(connect):
    application = connect(confirms=False)
    application.channel.tx_select()
    return application


@on_both_types
def test_publishes_appear_on_commit_and_vanish_on_rollback(app, tx, kind):
    queues = [app.queue(queue_type=kind) for _ in range(3)]
    for body, end in (("undone", tx.channel.tx_rollback), ("done", tx.channel.tx_commit)):
        for queue in queues:
            tx.publish(queue, body, body)
            assert tx.depth(queue) == 0
        end()
    assert [app.drain(queue) for queue in queues] == [["done", "done"]] * 3


def test_a_rolled_back_ack_can_be_made_again(app, tx):
    queue = app.queue()
    app.publish(queue, "acked", "rolled back", "uncommitted")
    tags = [message.tag for message in tx.take(queue, 3, auto_ack=False)]
    tx.channel.basic_ack(tags[1], multiple=True)
    tx.channel.tx_rollback()
    tx.channel.basic_ack(tags[0])
    tx.channel.tx_commit()
    tx.channel.basic_ack(tags[2])
    tx.channel.close()
    assert app.drain(queue) == ["rolled back", "uncommitted"]


def test_a_reject_waits_for_the_commit(app, tx):
    queue = app.queue()
    app.publish(queue)
    tx.reject_next(queue, requeue=True)
    assert tx.depth(queue) == 0
    tx.channel.tx_commit()
    assert app.depth(queue) == 1


def test_an_unroutable_mandatory_message_is_returned_at_the_commit(tx):
    returned = []
    tx.channel.add_on_return_callback(lambda *parts: returned.append(parts[-1]))
    tx.publish("nowhere", "undone", mandatory=True)
    tx.channel.tx_rollback()
    tx.publish("nowhere", "done", mandatory=True)
    tx.channel.tx_commit()
    assert eventually(lambda: tx.connection.process_data_events(0) or returned) == [b"done"]


def test_a_commit_that_a_full_queue_refuses_fails_and_keeps_what_it_would_have_acked(app, tx):
    source, full = app.queue(), app.queue(max_length=0, overflow="reject-publish")
    app.publish(source, "moved")
    tx.channel.basic_ack(tx.get(source).tag)
    tx.publish(full, "moved")
    with refused(406, "partial tx completion"):
        tx.channel.tx_commit()
    assert app.take(source)[0].body == "moved"


def test_transactions_and_confirms_exclude_each_other(app, tx):
    with refused(406, "cannot switch from confirm to tx"):
        app.channel.tx_select()
    with refused(406, "cannot switch from tx to confirm"):
        tx.channel.confirm_delivery()


def test_a_commit_needs_a_transaction(app):
    with refused(406, "not transactional"):
        app.channel.tx_commit()
