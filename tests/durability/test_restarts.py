"""What comes back after a stop, and after kill -9 of the whole node."""

import pytest
from pamqp.commands import Basic, Exchange, Queue, Tx

from tests.support import wire
from tests.support.traffic import Consumer, Flood, declare, depth, drain, fill, numbers_of
from tests.support.waiting import eventually


def small_and_large(number):
    return 5000 if number % 3 == 0 else 100


@pytest.mark.parametrize("cleanly", [True, False], ids=["stop", "kill"])
def test_unacked_persistent_messages_come_back_in_order_and_flagged(node, cleanly):
    queue = declare(node)
    fill(node, queue, range(60), small_and_large, persistent=lambda number: number != 50)
    client = node.wire()
    for _ in range(20):
        client.call(Basic.Get(queue=queue))
    client.call(Tx.Select())  # A commit is the only way to know that acks are on disk.
    client.send(Basic.Ack(5, multiple=True), Basic.Ack(10), Basic.Reject(12, requeue=False))
    client.call(Tx.Commit())

    back = drain(node.restart(cleanly=cleanly), queue)

    assert numbers_of(back) == [number for number in range(5, 60) if number not in (9, 11, 50)]
    # After a crash nobody knows how far deliveries had come.
    assert [one.redelivered for one in back] == [one.number < 20 or not cleanly for one in back]


def test_the_redelivered_flag_outlasts_a_second_stop(node):
    queue = declare(node)
    fill(node, queue, range(4))
    Consumer(node, queue, prefetch=2).take(2)
    node.restart()
    fill(node, queue, range(4, 6))

    back = drain(node.restart(), queue)

    assert [(one.number, one.redelivered) for one in back] == [(number, number < 2) for number in range(6)]


def test_durable_definitions_outlive_a_kill_and_others_do_not(node):
    client = node.wire()
    for name, durable in (("kept", True), ("lost", False)):
        client.call(Exchange.Declare(exchange=name, exchange_type="topic", durable=durable))
        client.call(Queue.Declare(queue=name, durable=durable))
        client.call(Queue.Bind(queue=name, exchange=name, routing_key="a.*"))
    client.call(Queue.Declare(queue="exclusive", durable=True, exclusive=True))
    for name, request in (("deleted", Queue.Delete), ("purged", Queue.Purge)):
        fill(node, declare(node, name), range(10), small_and_large)
        client.call(request(queue=name))

    node.restart(cleanly=False)

    fill(node, "a.b", [1], exchange="kept")
    assert numbers_of(drain(node, "kept")) == [1]
    assert depth(node, "purged") == depth(node, declare(node, "deleted")) == 0
    for gone in (
        Exchange.Declare(exchange="lost", passive=True),
        *(Queue.Declare(queue=name, passive=True) for name in ("lost", "exclusive")),
    ):
        client = node.wire()
        client.send(gone)
        assert client.expect("Channel.Close").reply_code == 404


def test_repeated_kills_under_confirmed_publishing_lose_nothing(make_node):
    # Small files and a short journal, so that kills land in the middle of every kind of upkeep.
    node = make_node(
        config="msg_store_file_size_limit = 200000\nqueue_index_max_journal_entries = 200"
    ).start()
    plain = [declare(node), declare(node, queue_mode="lazy"), declare(node, queue_type="quorum")]
    ranked = declare(node, max_priority=2)
    for queue in (*plain, ranked):
        node.wire().call(Queue.Bind(queue=queue, exchange="amq.fanout"))

    with Flood(node, "", "amq.fanout", size=small_and_large, priority=lambda number: number % 7 % 3) as flood:
        for kill in range(5):
            flood.advance(150 + 70 * kill)
            node.restart(cleanly=False)
        flood.advance()

    for queue in (*plain, ranked):
        back = numbers_of(drain(node, queue))
        assert set(flood.acked) <= set(back)
        assert back == sorted(set(back), key=lambda number: (-(number % 7 % 3) * (queue == ranked), number))
    assert flood.nacked == []


def test_properties_and_a_body_of_many_files_come_back_byte_for_byte(make_node):
    node = make_node(config="msg_store_file_size_limit = 1000000").start()
    queue, body = declare(node), bytes(range(256)) * 40_000
    sent = b"\x30\x00" + wire.table((b"z", b"s\x00\x01"), (b"a", b"S" + wire.longstr(b"\xff"))) + b"\x02"
    client = node.wire()
    client.call(Tx.Select())
    client.send(wire.publish("", queue, body, sent, chunk=100_000))
    client.call(Tx.Commit())

    got = node.restart(cleanly=False).wire().call(Basic.Get(queue=queue))

    assert (got.routing_key, got.properties, got.body) == (queue, sent, body)


def test_disk_space_comes_back_after_a_drain_though_one_old_message_stays(make_node):
    node = make_node(config="msg_store_file_size_limit = 1000000").start()
    queue = declare(node)
    fill(node, queue, range(6000), lambda number: 12_000 if number % 2 else 3000)
    full_size = node.stored_size()
    assert node.wire().call(Basic.Get(queue=queue)).name == "Basic.GetOk"

    assert len(drain(node, queue)) == 5999

    eventually(lambda: node.stored_size() < full_size / 5)
    assert numbers_of(drain(node.restart(), queue)) == [0]


def test_a_body_in_many_queues_is_stored_once_and_stays_for_the_last(node):
    queues = [declare(node) for _ in range(6)]
    for queue in queues:
        node.wire().call(Queue.Bind(queue=queue, exchange="amq.fanout"))
    idle_size = node.stored_size()

    fill(node, "", range(200), 50_000, exchange="amq.fanout")

    assert node.stored_size() - idle_size < 2 * 200 * 50_000
    for queue in queues[1:]:
        node.wire().call(Queue.Purge(queue=queue))
    assert numbers_of(drain(node.restart(cleanly=False), queues[0])) == list(range(200))


def test_many_queues_need_few_open_files(node):
    clients = [node.wire() for _ in range(30)]  # Their declares share syncs.
    for number in range(600):
        clients[number % 30].send(
            Queue.Declare(queue=f"q{number}", durable=True, nowait=True),
            Queue.Bind(queue=f"q{number}", exchange="amq.fanout", nowait=True),
        )
    for client in clients:
        client.call(Basic.Qos())
    fill(node, "", range(4), small_and_large, exchange="amq.fanout")

    node.restart(cleanly=False)

    assert numbers_of(drain(node, "q599")) == list(range(4))
    assert max(child.num_fds() for child in node.children().values()) < 100
