"""A confirmed repeat means that the queue has the message as safely as was asked."""

import pytest
from pamqp.commands import Basic, Confirm, Queue

from tests.support import wire
from tests.support.bounds import bounds
from tests.support.traffic import body_for, declare, depth, drain, numbers_of
from tests.support.waiting import eventually


def keyed(queue, key, number, persistent=True):
    headers = wire.table((b"x-deduplication-header", b"I" + key.to_bytes(4)))
    return wire.publish("", queue, body_for(number, 100), b"\x30\x00" + headers + bytes([1 + persistent]))


def confirms(node, *publishes):
    """Whether each was acked. They go in one write."""
    client, answers = node.wire(), []
    client.call(Confirm.Select())
    client.send(*publishes)
    while len(answers) < len(publishes):
        got = client.expect("Basic.Ack", "Basic.Nack")
        answers += [got.name == "Basic.Ack"] * (got.delivery_tag - len(answers))
    client.goodbye()
    return answers


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_repeat_of_a_refused_message_is_refused_too(shared_node, kind):
    limits = {"max_length": 2, "overflow": "reject-publish"}
    queue = declare(shared_node, queue_type=kind, message_deduplication=True, **limits)
    sent = [keyed(queue, key, number) for number, key in enumerate([1, 1, 2, 3, 3, 2])]
    assert confirms(shared_node, *sent) == [True, True, True, False, False, True]


@pytest.mark.parametrize("cleanly", [True, False])
def test_a_persistent_repeat_of_a_transient_original_outlives_a_restart(make_node, cleanly):
    node = make_node(workers=1).start()
    queues = {
        "in memory": declare(node, message_deduplication=True),
        "on disk": declare(node, message_deduplication=True, queue_mode="lazy"),
        "held": declare(node, message_deduplication=True),
        "acked": declare(node, message_deduplication=True),
        "purged": declare(node, message_deduplication=True, queue_mode="lazy"),
    }
    client = node.wire()
    for state, queue in queues.items():
        assert confirms(node, keyed(queue, 7, 1, persistent=False)) == [True]
        got = client.call(Basic.Get(queue=queue)) if state in ("held", "acked") else None
        assert confirms(node, keyed(queue, 7, 2), keyed(queue, 7, 3)) == [True, True]
        assert depth(node, queue) == (0 if got else 1)
        if state == "acked":
            client.send(Basic.Ack(got.delivery_tag))
    client.call(Queue.Purge(queue=queues["purged"]))

    node.restart(cleanly=cleanly)

    assert confirms(node, keyed(queues["on disk"], 7, 4)) == [True]
    left = {state: numbers_of(drain(node, queue)) for state, queue in queues.items()}
    assert left == {"in memory": [2], "on disk": [2], "held": [2], "acked": [], "purged": []}


def test_backups_are_never_delivered_beside_their_originals(tiny_node):
    queue = declare(tiny_node, message_deduplication=True)
    sent = []
    for key in range(200):
        sent += [keyed(queue, key, key, persistent=bool(key % 3)), keyed(queue, key, 1000 + key)]
    assert all(confirms(tiny_node, *sent))
    assert depth(tiny_node, queue) == 200
    assert numbers_of(drain(tiny_node, queue)) == list(range(200))


def test_a_repeat_that_cannot_be_backed_up_is_nacked(make_node):
    node = make_node(workers=1, env=bounds(backups=1)).start()
    queue = declare(node, message_deduplication=True)
    assert confirms(node, *(keyed(queue, key, key, persistent=False) for key in (1, 2))) == [True, True]
    assert confirms(node, keyed(queue, 1, 1), keyed(queue, 2, 2)) == [True, False]


def test_a_start_does_not_wait_for_the_keys_and_their_queue_does(make_node):
    node = make_node(workers=1, env=bounds(read_size=1)).start()
    queue, other = declare(node, message_deduplication=True), declare(node)
    assert all(confirms(node, *(keyed(queue, key, key) for key in range(5000))))
    node.restart()
    with node.frozen("msg_store_persistent"):
        assert confirms(node, keyed(other, 0, 0, persistent=False)) == [True]
        client = node.wire()
        client.send(keyed(queue, 4999, 0), keyed(queue, 5000, 5000))
    assert client.call(Queue.Declare(queue=queue, passive=True)).message_count == 5001
    eventually(lambda: depth(node, other) == 1)
