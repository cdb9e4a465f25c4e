import itertools
import os
import random
import secrets

import pytest
from msgspec.structs import replace

from broker.ipc.store_protocol import ToStore
from broker.queues import delivered_mark
from broker.queues.links import Counts
from broker.queues.senders import SenderSession
from broker.queues.storage import MARK_LANE
from broker.replication import replica
from broker.replication.follower import Follower
from broker.replication.leader import Leader
from broker.replication.ranges import subtract
from broker.replication.replica import Replica
from broker.replication.sender_table import SenderTable
from broker.replication.session import Session
from broker.scheduling import Scheduler, spawn
from broker.worker import cluster as worker_cluster
from tests.replication.simulation.network import Mesh
from tests.replication.simulation.world import NODES, QUEUE, STEP_S, Worker, World

STEPS = 500
ORDERS = ["".join(order) for order in itertools.permutations(NODES)]
SEEDS = int(os.environ.get("LEVERET_SIMULATION_SEEDS", 25))


@pytest.fixture
def simulate(monkeypatch):
    monkeypatch.setattr(worker_cluster, "Mesh", Mesh)
    monkeypatch.setattr(delivered_mark, "AHEAD_MIN", 2)

    def run(seed):
        chance = random.Random(seed)
        monkeypatch.setattr(secrets, "randbits", chance.getrandbits)
        world = World(chance)
        try:
            world.run(STEPS)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        return world

    return run


def test_nothing_is_lost_or_stored_twice_whatever_fails_and_a_majority_serves_afterwards(simulate):
    confirmed = epochs = 0
    for seed in range(SEEDS):
        world = simulate(seed)
        confirmed, epochs = confirmed + len(world.confirmed), epochs + world.state.epoch
    assert confirmed > 20 * SEEDS
    assert epochs > 3 * SEEDS


def _confirm_alone(leader):
    leader.safe_sequence = min(leader.context.store.safe_sequence, leader.sequence)
    while leader._waiters and leader._waiters[0][0] <= leader.safe_sequence:
        leader._waiters.popleft()[1](True)


async def _wipe_on_rejoining(follower, *identity, introduce=Follower.introduce):
    follower._context.store.change(ToStore.DELETE, follower._queue_id)
    await introduce(follower, *identity)


def _members_of(which):
    def members(leader):
        state = getattr(leader._replica, which) or leader._replica.state
        return [member for member in state.in_sync.items() if member[0] != leader.context.node_id]

    return members


def _stand_though_out_of_sync(one, review=Replica.review):
    state, me = one.state, one.context.node_id
    if one.id and state.in_sync and me not in state.in_sync and not one.context.is_live(state.leader):
        one.propose(replace(state, leader=me, epoch=state.epoch + 1, in_sync={**state.in_sync, me: one.id}))
    review(one)


async def _send_nothing(session, lane, lacked):
    pass


BROKEN_RULES = {
    "confirm once all in sync have it": (Leader, "_commit", _confirm_alone),
    "only the in-sync lead": (Replica, "review", _stand_though_out_of_sync),
    "a wiped replica is another": (replica, "_new_replica_id", lambda: 1),
    "refuse lower epochs": (Replica, "_is_fenced", lambda *_: False),
    "never wipe on rejoining": (Follower, "introduce", _wipe_on_rejoining),
    "wait for a member until it is out": (Leader, "_members", _members_of("proposal")),
    "a newcomer has everything first": (Session, "_send_ranges", _send_nothing),
    "a proposal may still apply": (Leader, "_members", _members_of("state")),
}


@pytest.mark.parametrize("rule", BROKEN_RULES)
def test_the_simulation_notices_a_broken_rule(simulate, monkeypatch, rule):
    monkeypatch.setattr(*BROKEN_RULES[rule])
    with pytest.raises(AssertionError, match="lacks a message"):
        for seed in range(400):
            simulate(seed)


def test_the_simulation_notices_a_majority_that_waits_for_the_rest(simulate, monkeypatch):
    monkeypatch.setattr(Leader, "_has_compared_enough", lambda one: one._fetched_from >= set(one._members()))
    with pytest.raises(AssertionError, match="a majority stalls"):
        for seed in range(400):
            simulate(seed)


def test_the_simulation_notices_a_publish_in_doubt_that_is_sent_again(simulate, monkeypatch):
    monkeypatch.setattr(SenderSession, "open", lambda one: Counts(0, one._queue.storage.epoch))
    with pytest.raises(AssertionError, match="stored twice"):
        for seed in range(400):
            simulate(seed)


def _filled(seed, **settings):
    """Each replica has the same three confirmed messages, of three priorities."""
    world = World(random.Random(seed), max_priority=2, **settings)
    world.is_calm = True  # So that etcd answers at once.
    for priority, worker in enumerate(world.workers.values()):
        worker.consumer = "none"
        worker.publish(priority)
    while world.confirmed != world.published or len(world.state.in_sync) < len(NODES):
        world.step()
    assert {log % 256 for log in world.disks["a"].synced if log >> 8 == QUEUE.id} - {MARK_LANE} == {0, 1, 2}
    return world


@pytest.mark.usefixtures("simulate")
@pytest.mark.parametrize("noticed", [True, False])
def test_replicas_that_each_lost_another_message_mend_each_other(noticed):
    for seed in range(20):
        world = _filled(seed)
        for name, body in zip(NODES, world.random.sample(sorted(world.confirmed), 3), strict=True):
            world.rot(name, body, noticed)
        world.run(0)


@pytest.mark.usefixtures("simulate")
@pytest.mark.parametrize("damaged", [1, 2])
def test_damaged_replicas_wait_through_restarts_for_one_that_is_whole(damaged):
    for seed in range(8):
        world = _filled(seed)
        early, body = world.random.sample(NODES, damaged), min(world.confirmed)
        world.workers.clear()
        for name in early:
            world.rot(name, body)
        for _ in range(2):
            world.workers = {name: Worker(world, name) for name in early}
            for _ in range(round(20 / STEP_S)):
                world.step()
            assert (len(world.state.in_sync), world.deliveries) == (len(NODES), [])
        world.run(0)
        assert not world.state.is_leader_damaged


def _run_for(world, seconds):
    for _ in range(round(seconds / STEP_S)):
        world.step()


def _stopped_in_turn(seed, order):
    """The first to stop lacks the last message."""
    world = _filled(seed)
    world.set_state(replace(world.state, minimum=2, floor=2))
    del world.workers[order[0]]
    body = world.workers[order[1]].publish()
    while body not in world.confirmed:
        world.step()
    world.workers.clear()
    return world, body


@pytest.mark.usefixtures("simulate")
@pytest.mark.parametrize("order", ORDERS)
def test_a_replica_in_sync_and_a_stale_one_serve_without_the_third(order):
    world, _ = _stopped_in_turn(0, order)
    world.workers = {name: Worker(world, name) for name in order[:2]}
    world.workers[order[0]].publish()
    _run_for(world, 20)
    assert world.acked == world.confirmed == world.published
    world.run(0)


@pytest.mark.usefixtures("simulate")
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("noticed", "started"), [(True, 2), (False, 1)])
def test_a_replica_that_is_damaged_or_could_not_serve_anyway_waits_to_be_compared(order, noticed, started):
    world, body = _stopped_in_turn(0, order)
    world.rot(order[1], body, noticed)
    world.workers = {name: Worker(world, name) for name in (order[1], order[0])[:started]}
    _run_for(world, 20)
    assert world.deliveries == []
    world.run(0)
    assert body in world.acked


def _with_a_publish_on_its_way(seed, confirms=True, **settings):
    """From b. The leader, a, has stored it, and waits for c's disk."""
    world = _filled(seed, **settings)
    world.workers["c"].disk_hangs_until_s = world.now_s + 2
    body = world.workers["b"].publish(confirms=confirms)
    while not all(body in world.disks[name].bodies(QUEUE.id) for name in "ab"):
        world.step()
    assert body not in world.confirmed
    return world, body


def _come_to_rest(world):
    _run_for(world, 15)
    for worker in world.workers.values():
        worker.consume()
    world.run(0)


def _move_to(world, leader):
    world.set_state(replace(world.state, leader=leader, epoch=world.state.epoch + 1))


def _restart(world, name):
    world.workers[name] = Worker(world, name)


REBUILDS = {
    "its store restarts": lambda world: world.workers["a"].restart_store(),
    "it begins another epoch": lambda world: _move_to(world, "a"),
    "it hands over": lambda world: _move_to(world, "b"),
    "it dies": lambda world: world.workers.pop("a"),
}


@pytest.mark.usefixtures("simulate")
@pytest.mark.parametrize("rebuild", REBUILDS)
def test_a_publish_on_its_way_is_confirmed_and_stored_once_when_the_leader_is_rebuilt(rebuild):
    for seed in range(3):
        world, _ = _with_a_publish_on_its_way(seed)
        REBUILDS[rebuild](world)
        _come_to_rest(world)
        assert world.confirmed == world.published


@pytest.mark.usefixtures("simulate")
def test_a_leader_that_has_forgotten_its_senders_nacks_what_they_had_on_its_way():
    world, body = _with_a_publish_on_its_way(0)
    _restart(world, "a")
    _move_to(world, "a")
    later = world.workers["b"].publish()
    _come_to_rest(world)
    assert body in world.nacked
    assert later in world.confirmed | world.nacked


def _lose_the_only_copy(confirms):
    world = _filled(0)
    world.cuts["a", "b"] = world.cuts["a", "c"] = world.now_s + 1
    body = world.workers["b"].publish(confirms=confirms)
    while body not in world.disks["a"].bodies(QUEUE.id):
        world.step()
    for worker in world.workers.values():
        for end in list(worker.mesh.ends):
            end.close()
    world.disks["a"].lose(QUEUE.id, body)
    world.workers["a"].restart_store()
    _move_to(world, "a")
    _come_to_rest(world)
    return world, body


@pytest.mark.usefixtures("simulate")
def test_a_publish_whose_only_copy_vanished_with_the_store_is_not_confirmed(monkeypatch):
    world, body = _lose_the_only_copy(confirms=True)
    assert body in world.nacked
    monkeypatch.setattr(SenderTable, "note_appended", lambda *_: None)
    with pytest.raises(AssertionError, match="lacks a message"):
        _lose_the_only_copy(confirms=True)


@pytest.mark.usefixtures("simulate")
def test_a_publish_in_doubt_that_cannot_be_nacked_is_sent_again():
    world, body = _lose_the_only_copy(confirms=False)
    assert body in world.acked


@pytest.mark.usefixtures("simulate")
def test_what_a_queue_took_after_refusing_a_publish_is_not_stored_twice():
    world = _filled(0, max_length=3, overflow="reject-publish")
    sender = world.workers["b"]
    refused = sender.publish()
    _run_for(world, 2)
    assert world.nacked == {refused}
    sender.consume()
    _run_for(world, 3)
    world.workers["c"].disk_hangs_until_s = world.now_s + 2
    body = sender.publish()
    while body not in world.disks["b"].bodies(QUEUE.id):
        world.step()
    del world.workers["a"]
    _come_to_rest(world)
    assert body in world.acked


def test_subtracting_ranges_is_subtracting_sets():
    chance = random.Random(1)

    def indexes(ranges):
        return {index for first, end in ranges for index in range(first, end)}

    for _ in range(500):
        edges = [sorted(chance.sample(range(30), 2 * chance.randint(0, 6))) for _ in range(2)]
        ours, theirs = (list(zip(one[::2], one[1::2], strict=True)) for one in edges)
        assert indexes(spawn(subtract(ours, theirs, Scheduler())).result()) == indexes(ours) - indexes(theirs)
