import itertools
import uuid

import httpx
import pytest

from tests.support.node import Node
from tests.support.waiting import PATIENCE_S

PLUGINS = "rabbitmq_management,rabbitmq_prometheus"
QUICK_SAMPLES = "collect_statistics_interval = 100\n"


class Api(httpx.Client):
    def __init__(self, node, auth=("guest", "guest"), prefix=""):
        self.node, self.root = node, f"http://127.0.0.1:{node.port + 10000}"
        # Plain HTTP needs no certificates, and loading them is slow.
        options = {"trust_env": False, "verify": False, "timeout": PATIENCE_S}
        super().__init__(base_url=f"{self.root}{prefix}/api/", auth=auth, **options)

    def read(self, path, **query):
        return self.get(path, params=query).raise_for_status().json()

    def make(self, path, **body):
        return self.put(path, json=body).raise_for_status()

    def ask(self, path, **body):
        response = self.post(path, json=body)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def metrics(self, path=""):
        return self.get(f"http://127.0.0.1:{self.node.port + 10020}/metrics{path}").raise_for_status().text


@pytest.fixture(scope="session")
def managed_node(tmp_path_factory):
    config = QUICK_SAMPLES + "management.http.max_body_size = 1000000"
    node = Node(tmp_path_factory.mktemp("managed"), workers=2, plugins=PLUGINS, config=config).start()
    yield node
    node.close()
    assert "Traceback" not in node.log, node.log


@pytest.fixture
def client_of():
    clients = []

    def make(*arguments, **options):
        clients.append(Api(*arguments, **options))
        return clients[-1]

    yield make
    for client in clients:
        client.close()


@pytest.fixture
def api(managed_node, client_of):
    return client_of(managed_node)


@pytest.fixture
def own_api(make_node, client_of):
    """own_api(config) starts a node for this test alone."""

    def make(config="", plugins=PLUGINS, workers=2, **options):
        return client_of(
            make_node(
                workers=workers,
                plugins=plugins,
                config=config if "statistics" in config else QUICK_SAMPLES + config,
            ).start(),
            **options,
        )

    return make


@pytest.fixture
def vhost(api):
    name = f"v{uuid.uuid4().hex[:8]}"
    api.make(f"vhosts/{name}")
    yield name
    api.delete(f"vhosts/{name}")


@pytest.fixture
def channel(api, vhost):
    opened = api.node.connect(vhost=vhost).channel()
    opened.confirm_delivery()
    return opened


@pytest.fixture
def user_with(api, vhost, client_of):
    """user_with(tags, **patterns) is the client of a new user, who has permissions in the test's vhost."""
    numbers = itertools.count()

    def make(tags="management", **patterns):
        name = f"{vhost}-{next(numbers)}"
        api.make(f"users/{name}", password="pässword", tags=tags)
        api.make(f"permissions/{vhost}/{name}", **{"configure": ".*", "write": ".*", "read": ".*"} | patterns)
        client = client_of(api.node, auth=(name, "pässword"))
        client.name = name
        return client

    return make
