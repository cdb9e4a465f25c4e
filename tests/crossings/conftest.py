import pytest

from tests.support.bounds import TINY, bounds
from tests.support.node import Node


@pytest.fixture(scope="session")
def tiny_node(tmp_path_factory):
    """Its buffers fill at once. For tests that use names of their own, and stop nothing."""
    node = Node(tmp_path_factory.mktemp("tiny"), workers=2, env=bounds(**TINY)).start()
    yield node
    node.close()
    assert "Traceback" not in node.log and "[error]" not in node.log, node.log
