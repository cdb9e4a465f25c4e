import pytest

from tests.store.client import Client


@pytest.fixture
def start(tmp_path):
    clients = []

    def start_client(**options):
        clients.append(Client(tmp_path / "store", **options))
        return clients[-1]

    yield start_client
    for client in clients:
        client.store.close()
