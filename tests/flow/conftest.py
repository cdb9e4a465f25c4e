import pytest

from tests.support.node import Node
from tests.support.waiting import eventually


@pytest.fixture(scope="session")
def _reused_node(tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("flow"))
    yield node.start()
    node.close()


@pytest.fixture
def node(_reused_node):
    """For tests that leave it as they found it. It has no other test's connections."""
    yield _reused_node
    _reused_node.hang_up_clients()
    children = _reused_node.children().values()
    eventually(lambda: not any(one.raddr for child in children for one in child.net_connections("tcp")))
    assert "Traceback" not in _reused_node.log
