"""What the tests of definitions and replicas ask of nodes. It spares them a process for each question."""

from broker.calls import operation_client
from broker.config.environment import control_socket_path
from tests.support.waiting import PATIENCE_S, eventually


def perform(node, operation, patience_s=PATIENCE_S, **arguments):
    return operation_client.perform(control_socket_path(node.name), operation, arguments, patience_s)


def row(node, queue):
    return perform(node, "list_queues", vhost="/", name=queue)[0]


def queue_names(node):
    return {one["name"] for one in perform(node, "list_queues")}


def set_policy(node, pattern, definition):
    perform(node, "set_policy", vhost="/", name=pattern, pattern=pattern, definition=definition)


def await_in_sync(node, queue, *nodes):
    def is_in_sync():
        found = row(node, queue)
        return found["in_sync"] == sorted(one.name for one in nodes) and found["state"] == "running"

    eventually(is_in_sync)


def is_listening(node):
    return any(one["protocol"] == "amqp" for one in perform(node, "list_listeners"))
