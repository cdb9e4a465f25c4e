"""Which workers have a client and a queue."""

from tests.support.traffic import declare


def worker_of(node, client):
    return node.worker_of(client.socket.getsockname()[1])


def queue_elsewhere(node, client):
    """Its name, and the name of its worker."""
    while True:
        name = declare(node)
        owners = dict(map(str.split, node.ctl("list_queues", "--silent", "name", "worker").splitlines()))
        if (owner := f"worker {owners[name]}") != worker_of(node, client):
            return name, owner
