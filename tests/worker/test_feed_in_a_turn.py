"""What a worker reads in the middle of a turn may follow from a change that was made after the turn began."""

import os
import socket
from types import SimpleNamespace

import pytest

from broker.calls.topology_feed import FollowFeed
from broker.definitions.records import Change, Queue
from broker.ipc.control import ControlChannel
from broker.ipc.framing import ON_HOST
from broker.ipc.rings import create_shared_memory
from broker.native.broadcast import Broadcast
from broker.process.loads import create_load_table
from broker.process.turns import TurnLoop
from broker.worker.inbox import Inbox
from broker.worker.topology_feed import FeedReader


@pytest.fixture
def worker():
    """Its turn has begun, and then a queue is declared."""
    applied, loop, fd = [], TurnLoop(), create_shared_memory(4096)
    ends = socket.socketpair()
    supervisor, control = (ControlChannel(end, print) for end in ends)
    reader = FeedReader(0, lambda queues: None, applied.extend)
    reader.serve(control, loop)
    supervisor.call(FollowFeed(0), [fd])
    control.receive()
    Broadcast(fd).write(ON_HOST.pack(Change(Queue("/", "new"))))
    yield SimpleNamespace(applied=applied, loop=loop, reader=reader, supervisor=supervisor, control=control)
    os.close(fd)
    for end in ends:
        end.close()


def test_an_answer_of_the_supervisor_finds_the_change_applied(worker):
    seen = []
    worker.supervisor.serve(FollowFeed, lambda _: None)
    worker.control.call(FollowFeed(0)).then(lambda: seen.append(len(worker.applied)))
    worker.supervisor.receive()
    worker.control.receive()

    assert seen == [1]


def test_a_socket_from_the_inbox_finds_the_change_applied(worker, monkeypatch):
    seen, poller = [], worker.loop.poller
    monkeypatch.setattr(
        Inbox, "_open", lambda _, fd, uses_tls: (os.close(fd), seen.append(len(worker.applied)))
    )
    connections = SimpleNamespace(context=SimpleNamespace(worker=0), watch_count=lambda _: None)
    acceptor, own = socket.socketpair(type=socket.SOCK_DGRAM)
    inbox = Inbox(poller, connections, [create_load_table(1), own.detach()], worker.reader.catch_up)
    with acceptor:
        socket.send_fds(acceptor, [b"\0"], [acceptor.fileno()])
    poller.poll(0)
    poller.handle_events()
    inbox.close()

    assert seen == [1]
