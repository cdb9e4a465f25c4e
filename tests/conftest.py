import itertools
import signal

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.faulty_disk import FaultyDisk, compile_library  # noqa: E402
from tests.support.node import Node  # noqa: E402


def pytest_configure():
    # Nodes have sessions of their own, so only the fixtures can end them when a run is cut short.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _finish(node):
    node.close()
    assert "Traceback" not in node.log, node.log


@pytest.fixture
def make_node(tmp_path):
    """make_node(**options) gives a Node that is not started yet. No process may fail unnoticed."""
    nodes, numbers = [], itertools.count()

    def make(**options):
        nodes.append(Node(tmp_path / f"node{next(numbers)}", **options))
        return nodes[-1]

    yield make
    for node in nodes:
        node.close()
    for node in nodes:
        _finish(node)


@pytest.fixture
def node(make_node):
    """A running node of the test's own, with three workers."""
    return make_node().start()


@pytest.fixture(scope="session")
def shared_node(tmp_path_factory):
    """For tests that use names of their own, and stop nothing."""
    node = Node(tmp_path_factory.mktemp("shared")).start()
    yield node
    _finish(node)


@pytest.fixture(scope="session")
def faulty_disk_library(tmp_path_factory):
    return compile_library(tmp_path_factory.mktemp("faulty_disk"))


@pytest.fixture
def disk(faulty_disk_library, tmp_path):
    """Makes the disk of a node with `env=disk.env` stall or fail."""
    return FaultyDisk(faulty_disk_library, tmp_path / "switches")
