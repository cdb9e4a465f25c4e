"""A disk that is slow, full or failing."""

import itertools

import pytest
from pamqp.commands import Basic, Queue, Tx

from tests.support import wire
from tests.support.traffic import Consumer, Publisher, body_for, declare, drain, fill, numbers_of
from tests.support.waiting import eventually


@pytest.fixture
def node(make_node, disk):
    return make_node(env=disk.env).start()


def publish_until_nacked(publisher, numbers, **options):
    """A full disk has room for a while in what the store has allocated already."""
    eventually(lambda: publisher.send(itertools.islice(numbers, 100), **options).wait().nacked)


def publish_until_acked(publisher, numbers, **options):
    before = len(publisher.acked)
    eventually(lambda: len(publisher.send([next(numbers)], **options).wait().acked) > before)


def test_confirms_commits_and_declares_wait_for_their_syncs(node, disk):
    queue = declare(node)
    publisher, transactor = Publisher(node, queue), node.wire()
    transactor.call(Tx.Select())

    for number, (size, synced) in enumerate([(100, ".journal"), (5000, ".journal"), (5000, ".rdq")]):
        with disk.fault("stall", synced):
            publisher.send([number], size)
            disk.wait_for_stall()
            assert publisher.client.is_quiet()
        assert publisher.wait().acked[-1] == number

    transactor.call(Basic.Get(queue=queue))
    for work in (wire.publish("", queue, b"x", wire.PERSISTENT), Basic.Ack(1)):
        with disk.fault("stall"):
            transactor.send(work, Tx.Commit())
            disk.wait_for_stall()
            assert transactor.is_quiet()
        transactor.expect("Tx.CommitOk")

    with disk.fault("stall", "definitions.sqlite"):
        transactor.send(Queue.Declare(queue="another", durable=True))
        disk.wait_for_stall()
        assert transactor.is_quiet()
    transactor.expect("Queue.DeclareOk")


def test_a_stalled_disk_holds_up_no_transient_traffic(node, disk):
    durable, other = declare(node), declare(node)
    with disk.fault("stall"):
        publisher = Publisher(node, durable).send([1])
        disk.wait_for_stall()
        fill(node, other, range(100), persistent=False)
        assert numbers_of(drain(node, other)) == list(range(100))
    assert publisher.wait().acked == [1]


@pytest.mark.parametrize(("error", "size"), [("ENOSPC", 1000), ("EIO", 5000)])
def test_failing_writes_are_nacked_while_consumers_go_on_and_the_node_resumes(node, disk, error, size):
    backlog, queue, numbers = declare(node, queue_mode="lazy"), declare(node), itertools.count()
    fill(node, backlog, range(300), size)
    publisher = Publisher(node, queue)

    with disk.fault(error):
        publish_until_nacked(publisher, numbers, size=size)
        assert numbers_of(drain(node, backlog)) == list(range(300))
        transactor = node.wire()
        transactor.call(Tx.Select())
        transactor.send(wire.publish("", queue, body_for(next(numbers), size), wire.PERSISTENT), Tx.Commit())
        assert transactor.expect("Channel.Close").reply_code == 406
        assert "Publishes are refused until writing works again" in node.log
    publish_until_acked(publisher, numbers, size=size)

    node.restart(cleanly=False)
    assert set(publisher.acked) <= set(numbers_of(drain(node, queue)))
    assert drain(node, backlog) == []


def test_a_node_stops_starts_and_delivers_on_a_full_disk(node, disk):
    queue = declare(node)
    publisher = Publisher(node, queue).send(range(100), 5000).wait()
    with disk.fault("ENOSPC", str(node.data_dir)):
        publish_until_nacked(publisher, itertools.count(100), size=5000)
        node.restart()
        assert set(publisher.acked) <= set(numbers_of(drain(node, queue)))
        assert drain(node.restart(), queue) == []


def test_a_queue_that_cannot_page_out_nacks_and_keeps_what_it_confirmed(node, disk):
    queue, numbers = declare(node, queue_mode="lazy"), itertools.count()
    publisher = Publisher(node, queue)
    with disk.fault("ENOSPC", "/msg_store_transient"):
        publish_until_nacked(publisher, numbers, size=5000, persistent=False)
    publish_until_acked(publisher, numbers, persistent=False)

    back = numbers_of(drain(node, queue))
    assert set(publisher.acked) <= set(back)
    assert back == sorted(set(back))


def test_a_declare_that_cannot_be_stored_is_refused_and_others_go_on(node, disk):
    client = node.wire()
    with disk.fault("EIO", "definitions.sqlite"):
        client.send(Queue.Declare(queue="durable", durable=True))
        assert client.expect("Connection.Close").reply_code == 506
        queue = declare(node, durable=False)
        fill(node, queue, [1])
        assert numbers_of(Consumer(node, queue).take(1)) == [1]
    fill(node, declare(node, "durable"), [2])
    assert numbers_of(drain(node.restart(cleanly=False), "durable")) == [2]


def test_a_node_serves_though_the_disk_has_no_room_for_its_pid_file(make_node, tmp_path):
    (pid_file := tmp_path / "node.pid").symlink_to("/dev/full")
    node = make_node(workers=1, env={"RABBITMQ_PID_FILE": str(pid_file)}).start()
    assert f"cannot write the pid file {pid_file}: No space left on device" in node.log
    assert node.channel().queue_declare("q").method.queue == "q"


def test_a_publisher_without_confirms_waits_for_a_failing_disk_and_loses_nothing(node, disk):
    queue, client = declare(node), node.wire()
    with disk.fault("EIO"):
        publish_until_nacked(Publisher(node, declare(node)), itertools.count())
        sent, rest = client.send_until_stuck(
            wire.publish("", queue, body_for(n, 4000), wire.PERSISTENT) for n in itertools.count()
        )
    client.goodbye(rest)
    assert numbers_of(drain(node.restart(), queue)) == list(range(sent))
