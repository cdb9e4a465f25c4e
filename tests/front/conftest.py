import pytest

from tests.front.worker import Worker


@pytest.fixture
def worker():
    return Worker()


@pytest.fixture
def ann(worker):
    """A client that has declared the queue "q"."""
    client = worker.connect()
    client.declare("q")
    return client
