"""A worker dies after it has withdrawn a queue that is to be mirrored, and before that has an epoch."""

import random

from msgspec.structs import replace

from broker.calls.queue_states import QueueState
from broker.native.client import ACK
from broker.worker import cluster as worker_cluster
from tests.replication.simulation.network import Mesh
from tests.replication.simulation.world import NODES, QUEUE, Worker, World


def _step_until(world, condition):
    for _ in range(300):
        if condition():
            return
        world.step()
    raise AssertionError("it never came to that")


def test_an_ack_from_before_takes_no_new_message(monkeypatch):
    monkeypatch.setattr(worker_cluster, "Mesh", Mesh)
    world = World(random.Random(0))
    world.is_calm, world.state = True, QueueState(QUEUE.id, "a", ("a",), revision=1)
    world.use = world.check_copies = lambda *_: None
    world.workers = {name: Worker(world, name) for name in NODES}
    b = world.workers["b"]
    b.consume()
    b.publish()
    _step_until(world, lambda: b.unacked)
    b.settle(0, ACK)

    world.etcd_delay_s = lambda: 1000
    world.set_state(replace(world.state, replicas=("a", "b")))
    _step_until(world, lambda: world.proposals and not b.link._holdings.term)
    del world.etcd_delay_s
    a = world.workers["a"] = Worker(world, "a")
    if a.cluster.is_ours(world.queue):  # As a real worker's start does.
        a.host.add(world.queue, world.settings)
    body = a.publish()
    world.cuts["b", "a"] = world.now_s + 1
    _step_until(world, lambda: body in world.confirmed)
    _step_until(world, lambda: body in b.unacked.values())
