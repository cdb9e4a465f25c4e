"""kill -9 of single processes."""

import contextlib
import errno
import os
import signal
import socket

import psutil
import pytest
from pamqp.commands import Basic, Queue

from broker.node import children
from broker.process.errors import CrashLoop
from tests.support.traffic import Consumer, Flood, Publisher, declare, depth, drain, fill, numbers_of
from tests.support.waiting import PATIENCE_S, eventually

WORKERS = ["worker 0", "worker 1", "worker 2"]
STORES = ["msg_store_persistent", "msg_store_transient"]
STAY_PUT = "connection_handoff = false"


def size_of(number):
    return 5000 if number % 3 == 0 else 100


def on_every_worker(node, **arguments):
    """Three queues in a row get a worker each."""
    queues = [declare(node, **arguments) for _ in WORKERS]
    with node.wire() as client:
        for queue in queues:
            client.call(Queue.Bind(queue=queue, exchange="amq.fanout"))
    return queues


def worker_of(node, client):
    return node.worker_of(client.socket.getsockname()[1])


def elsewhere_than(node, worker, connect):
    return eventually(lambda: worker_of(node, (one := connect()).client) != worker and one)


def assert_none_lost(node, queues, flood):
    for queue in queues:
        back = numbers_of(drain(node, queue))
        assert set(flood.acked) <= set(back)
        assert back == sorted(set(back))


@pytest.mark.parametrize(
    "rounds",
    [
        [[name] for name in (*STORES, *WORKERS, "acceptor 0")],
        [WORKERS[:2], [WORKERS[2], STORES[0]], [WORKERS[0], *STORES, "acceptor 0"]],
    ],
    ids=["singly", "together"],
)
def test_killing_children_under_load_loses_no_confirmed_message(node, rounds):
    queues = on_every_worker(node) + on_every_worker(node, queue_mode="lazy")[:1]
    with Flood(node, "", "amq.fanout", burst=10, size=size_of) as flood:
        for names in rounds:
            flood.advance(50)
            node.kill_children(*names)
        flood.advance(50)
    assert_none_lost(node, queues, flood)


def test_a_child_may_be_killed_while_it_or_another_restarts(node):
    queues = on_every_worker(node)
    with Flood(node, "", "amq.fanout", burst=10, size=size_of) as flood:
        flood.advance(50)
        store = node.children()[STORES[0]]
        store.send_signal(signal.SIGSTOP)  # No worker can finish recovering.
        for name in (WORKERS[0], WORKERS[1], WORKERS[0], STORES[0], STORES[0]):
            node.kill_children(name)
        flood.advance(50)
    assert_none_lost(node, queues, flood)


def test_clients_notice_nothing_when_the_stores_are_killed(node):
    queue = declare(node, queue_mode="lazy")
    consumer = Consumer(node, queue, prefetch=10)
    with Flood(node, queue, size=size_of, persistent=lambda number: number % 2) as flood:
        flood.advance(600)
        node.kill_children(*STORES)
        flood.advance()

    assert flood.acked == list(range(len(flood.acked)))
    assert [consumer.take(1, ack=True)[0].number for _ in flood.acked] == flood.acked


def test_when_a_queues_worker_dies_publishes_in_doubt_are_nacked_and_consumers_told(make_node):
    node = make_node(config=STAY_PUT).start()
    queue, owner = declare(node), WORKERS[0]
    fill(node, queue, [1])
    fill(node, queue, [2], persistent=False)
    publisher = elsewhere_than(node, owner, lambda: Publisher(node, queue))
    consumer = publisher.client
    consumer.call(Basic.Consume(queue=queue))
    held = [consumer.expect("Basic.Deliver").delivery_tag for _ in range(2)]
    node.children()[owner].send_signal(signal.SIGSTOP)
    assert publisher.send([3]).client.is_quiet()

    node.kill_children(owner)

    assert {consumer.next().name, consumer.next().name} == {"Basic.Nack", "Basic.Cancel"}
    consumer.send(Basic.Ack(held[1], multiple=True))  # Too late, and no reason to close the channel.
    consumer.call(Basic.Qos())
    assert [(one.number, one.redelivered) for one in drain(node, queue)] == [(1, True)]


def test_what_the_clients_of_a_dead_worker_held_is_released(make_node):
    node = make_node(config=STAY_PUT).start()
    queue, short_lived = declare(node, durable=False), "auto-delete"
    fill(node, queue, [1])
    client = elsewhere_than(node, WORKERS[0], lambda: Publisher(node, queue)).client
    client.call(Queue.Declare(queue="exclusive", exclusive=True))
    client.call(Queue.Declare(queue=short_lived, auto_delete=True))
    client.call(Basic.Consume(queue=short_lived))
    client.call(Basic.Get(queue=queue))

    node.kill_children(worker_of(node, client))

    assert client.rest() == b""
    eventually(lambda: depth(node, queue) == 1)
    eventually(lambda: "exclusive" not in node.ctl("list_queues", "name"))


def test_a_crash_loop_stops_the_node_with_one_clear_line(node):
    processes = psutil.Process(node.process.pid).children()
    with contextlib.suppress(psutil.NoSuchProcess):
        while node.process.poll() is None:
            for child in set(psutil.Process(node.process.pid).children()) - set(processes[1:]):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()

    assert node.process.wait(PATIENCE_S) == 1
    assert "ended 6 times" in node.output.splitlines()[-1]
    assert not any(child.is_running() for child in processes)


async def test_a_child_that_never_starts_is_a_crash_loop_however_slow(autojump_clock, monkeypatch):
    class OutOfProcesses:
        def launch(self):
            raise OSError(errno.EAGAIN, "no more processes")

    monkeypatch.setattr(children, "LAUNCH_RETRY_S", 2 * children.CRASH_WINDOW_S)
    with pytest.raises(CrashLoop, match=r"worker 0 ended 6 times while starting .*no more processes"):
        await children.Child("worker", 0, None).keep_running(OutOfProcesses(), None)


def test_nothing_outlives_a_killed_supervisor_and_the_node_starts_again(node):
    queue = declare(node)
    fill(node, queue, [1])
    node.kill_children(WORKERS[1])  # A replacement is started in another way than the first.
    processes = list(node.children().values())
    shared = {map_.path for child in processes for map_ in child.memory_maps() if "/dev/shm/" in map_.path}
    assert shared
    processes[0].send_signal(signal.SIGSTOP)

    os.kill(node.process.pid, signal.SIGKILL)
    node.process.wait()

    def is_dead(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    eventually(lambda: all(map(is_dead, processes)))
    assert not any(os.path.exists(path.removesuffix(" (deleted)")) for path in shared)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", node.port))
    assert numbers_of(drain(node.start(), queue)) == [1]


def test_the_node_stops_cleanly_while_children_restart(node):
    queues = on_every_worker(node)
    fill(node, "", range(10), exchange="amq.fanout")
    node.kill_children(WORKERS[0], STORES[0])

    node.restart()

    assert [depth(node, queue) for queue in queues] == [10] * 3
