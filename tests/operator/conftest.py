import pytest

from tests.support.operations import Tenant


@pytest.fixture
def tenant(shared_node):
    return Tenant(shared_node)
