import pytest
from pamqp.commands import Basic, Queue

from tests.support import wire
from tests.support.node import Node

CONFIG = "max_message_size = 1000000\nhandshake_timeout = 1500"


@pytest.fixture(scope="session")
def one_worker(tmp_path_factory):
    """With one worker, every client shares a process with the one that misbehaves."""
    node = Node(tmp_path_factory.mktemp("protocol"), workers=1, config=CONFIG)
    yield node.start()
    node.close()


@pytest.fixture
def node(one_worker):
    """A bystander is in the middle of a publish throughout the test, and must notice nothing."""
    with one_worker.wire() as bystander:
        queue = bystander.call(Queue.Declare(exclusive=True)).queue
        frames = wire.publish("", queue, b"unharmed")
        bystander.send(frames[:-5])
        yield one_worker
        bystander.send(frames[-5:])
        assert bystander.call(Basic.Get(queue=queue)).body == b"unharmed"
    assert "Traceback" not in one_worker.log
