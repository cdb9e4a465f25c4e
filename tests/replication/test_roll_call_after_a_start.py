"""A node that starts can dial the others, and so come to lead, before it lets them dial it."""

import random

from msgspec.structs import replace

from broker.calls import cluster_protocol
from broker.worker import cluster as worker_cluster
from tests.replication.simulation.consuming import ConsumingWorld
from tests.replication.simulation.network import Mesh
from tests.replication.simulation.world import QUEUE, Worker


def test_a_leader_whose_node_is_slow_to_start_waits_for_those_that_could_not_dial_it(monkeypatch):
    monkeypatch.setattr(worker_cluster, "Mesh", Mesh)
    world = ConsumingWorld(random.Random(0))
    world.set_state(replace(world.state, replicas=("a", "b")))  # The other cannot lead alone.
    world.until(lambda: len(world.state.in_sync) == 2)
    world.fill(2)
    holder = world.client("b", prefetch=2)
    world.until(lambda: len(holder.held) == 2)
    rival = world.client("c")

    refused, dial = {"b", "c"}, Mesh.dial

    def dial_unless_refused(mesh, other):
        if other.node_id != "a" or mesh.node_id not in refused:
            dial(mesh, other)

    monkeypatch.setattr(Mesh, "dial", dial_unless_refused)
    peers = world.peers
    world.live.discard("a")
    not_live = peers()
    world.peers = lambda: not_live
    a = world.workers["a"] = Worker(world, "a")
    world.until(lambda: QUEUE.id in a.host.hosted)
    world.wait(8)
    assert world.state.leader == "a"

    world.peers, world.live = peers, set(world.workers)
    world.tell(cluster_protocol.SetPeers(peers()))
    refused.remove("c")
    world.until(lambda: a.host.consumers)
    refused.remove("b")
    world.until(lambda: world.served)
    world.wait(3)
    assert (len(holder.held), rival.deliveries) == (2, [])
