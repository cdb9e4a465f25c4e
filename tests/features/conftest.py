import pytest

pytest.register_assert_rewrite("tests.features.application")

from tests.features.application import Application  # noqa: E402
from tests.support.node import Node  # noqa: E402


@pytest.fixture(scope="session")
def scattered_node(tmp_path_factory):
    """Connections stay in the worker that accepted them, so most traffic crosses a ring."""
    node = Node(tmp_path_factory.mktemp("scattered"), config="connection_handoff = false").start()
    yield node
    node.close()
    assert "Traceback" not in node.log, node.log


@pytest.fixture(params=["shared_node", "scattered_node"])
def connect(request):
    node, opened = request.getfixturevalue(request.param), []

    def make(**options):
        opened.append(Application(node, **options))
        return opened[-1]

    yield make
    for application in opened:
        if application.connection.is_open:
            application.connection.close()


@pytest.fixture
def app(connect):
    return connect()
