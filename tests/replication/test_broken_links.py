"""Publishes to a queue that is not replicated, when the link to its node breaks and comes back."""

import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from broker.calls.queue_states import QueueState
from broker.native.batch import Batch
from broker.queues import links
from broker.worker import cluster as worker_cluster
from tests.replication.simulation.network import Mesh
from tests.replication.simulation.world import NODES, QUEUE, Worker, World


def _step_until(world, condition):
    for _ in range(300):
        if condition():
            return
        world.step()
    raise AssertionError("it never came to that")


def _world(**fields):
    world = World(random.Random(0))
    world.queue, world.state = replace(QUEUE, **fields), QueueState(QUEUE.id, "a", ("a",), revision=1)
    world.use = world.check_copies = lambda *_: None
    world.workers = {name: Worker(world, name) for name in NODES}
    return world


@pytest.mark.parametrize("fields", [{"exclusive_to": 1, "owner": 0}, {}], ids=["exclusive", "shared"])
def test_what_the_queue_may_have_is_not_sent_again(monkeypatch, fields):
    monkeypatch.setattr(worker_cluster, "Mesh", Mesh)
    world = _world(**fields)
    a, b = world.workers["a"], world.workers["b"]
    b.publish()
    _step_until(world, lambda: world.confirmed)
    counters = a.host.hosted[QUEUE.id].counters

    world.cuts["a", "b"] = world.now_s + 60
    # A nack may make its channel go on at once, with a request that finds the link broken.
    receipt = SimpleNamespace(part_done=lambda *_: b.link.request(links.Count(QUEUE.id)))
    b.link.enqueue(QUEUE.id, Batch(), receipt)
    bodies = {b.publish() for _ in range(3)}
    _step_until(world, lambda: counters.published == 4)
    b.mesh.outgoing["a", 0][0].close()
    world.cuts.clear()
    _step_until(world, lambda: bodies <= world.confirmed | world.nacked)
    assert (counters.published, world.nacked) == (4, bodies)
