"""After every node has stopped, a log that cannot have lost its end is not kept waiting for the absent."""

import random

import pytest
from msgspec.structs import replace

from broker.replication.leader import SILENCE_MAX_S
from broker.worker import cluster as worker_cluster
from tests.replication.simulation.network import Mesh
from tests.replication.simulation.world import NODES, QUEUE, STEP_S, Worker, World

SHORT_S = SILENCE_MAX_S - 0.5


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr(worker_cluster, "Mesh", Mesh)
    world = World(random.Random(0))
    world.is_calm = True
    world.set_state(replace(world.state, minimum=2, floor=2))
    for worker in world.workers.values():
        worker.consumer = "none"
    confirm(world, "a")
    while len(world.state.in_sync) < len(NODES):
        world.step()
    return world


def run_for(world, seconds):
    for _ in range(round(seconds / STEP_S)):
        world.step()


def confirm(world, name):
    body = world.workers[name].publish()
    while body not in world.confirmed:
        world.step()
    return body


def stop(world, name):
    world.workers[name].cluster._replicas[QUEUE.id].seal()
    run_for(world, 1)
    del world.workers[name]


def start(world, names):
    world.live = set(names)
    world.workers = {name: Worker(world, name) for name in names}


def serves_soon(world):
    body = next(iter(world.workers.values())).publish()
    run_for(world, SHORT_S)
    return body in world.confirmed


@pytest.mark.parametrize("started", ["ca", "cb"], ids=["its leader", "its follower"])
def test_a_sealed_replica_and_a_stale_one_serve_without_waiting_for_the_third(world, started):
    stop(world, "c")
    confirm(world, "a")
    stop(world, "b")
    stop(world, "a")
    start(world, started)
    assert serves_soon(world)
    world.run(0)


def test_a_replica_that_crashed_waits_to_be_compared(world):
    stop(world, "b")
    confirm(world, "a")
    start(world, "ab")
    assert not serves_soon(world)


def test_a_seal_holds_for_one_start(world):
    for name in "cba":
        stop(world, name)
    start(world, "abc")
    assert serves_soon(world)
    stop(world, "b")
    confirm(world, "a")
    start(world, "ab")
    assert not serves_soon(world)


def test_a_disk_that_lost_its_end_has_lost_the_seal_too_and_is_mended(world):
    stop(world, "c")
    confirm(world, "a")
    kept = {log: dict(entries) for log, entries in world.disks["a"].synced.items()}
    body = confirm(world, "a")
    stop(world, "b")
    stop(world, "a")
    world.disks["a"].sync()
    world.disks["a"].synced.clear()
    world.disks["a"].synced.update(kept)
    world.rotten["a"].add(body)
    start(world, "ac")
    assert not serves_soon(world)
    world.run(0)
    assert body in world.acked


def test_a_sealed_replica_takes_no_more_entries(world):
    world.workers["b"].cluster._replicas[QUEUE.id].seal()
    body = confirm(world, "a")
    run_for(world, 3)
    assert body not in world.disks["b"].bodies(QUEUE.id)
    assert "b" not in world.state.in_sync
