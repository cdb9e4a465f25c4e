from tests.management.conftest import api, client_of, managed_node, own_api, vhost  # noqa: F401
from tests.support.operations import tenant  # noqa: F401
