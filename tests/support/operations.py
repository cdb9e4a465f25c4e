"""Management operations called straight on a node's control socket, which is quicker than a command."""

import contextlib
import uuid

import pytest
from pika.exceptions import AMQPError

from broker.calls import operation_client
from broker.config.environment import control_socket_path
from tests.support.waiting import PATIENCE_S


def perform(node, operation, /, **arguments):
    return operation_client.perform(control_socket_path(node.name), operation, arguments, PATIENCE_S)


class Tenant:
    """A vhost of its own, and a user of the same name who may do anything in it."""

    def __init__(self, node):
        self.node, self.name = node, uuid.uuid4().hex
        perform(node, "put_vhost", name=self.name)
        perform(node, "put_user", name=self.name, password="secret")
        self.permit()
        self._connections = []

    def do(self, operation, /, **arguments):
        return perform(self.node, operation, vhost=self.name, **arguments)

    def permit(self, configure=".*", write=".*", read=".*"):
        self.do("set_permissions", user=self.name, configure=configure, write=write, read=read)

    def connect(self):
        self._connections.append(self.node.connect(self.name, "secret", self.name))
        return self._connections[-1]

    def channel(self):
        channel = self.connect().channel()
        channel.confirm_delivery()
        return channel

    def queue(self, name):
        return self.do("list_queues", name=name)[0]

    def close(self):
        for connection in self._connections:
            with contextlib.suppress(AMQPError):
                connection.close()


@pytest.fixture
def tenant(shared_node):
    with contextlib.closing(Tenant(shared_node)) as made:
        yield made
