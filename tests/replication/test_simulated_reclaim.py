"""Consumers through changes of leader, in the simulation."""

import os
import random
import secrets

import pytest
from msgspec.structs import replace

from broker.capabilities import OWN, Capability
from broker.native.client import ACK, DISCARD, REQUEUE
from broker.queues import delivered_mark, links, reclaiming
from broker.queues.delivered_mark import DeliveredMark
from broker.queues.links import Counts
from broker.replication import holdings, roll_call
from broker.replication.roll_call import RollCalls
from broker.worker import cluster as worker_cluster
from tests.replication.simulation.consuming import Client, ConsumingWorld
from tests.replication.simulation.network import Mesh
from tests.replication.simulation.world import QUEUE, Worker

SEEDS = int(os.environ.get("LEVERET_SIMULATION_SEEDS", 12))
AHEAD = 2


@pytest.fixture
def make_world(monkeypatch):
    monkeypatch.setattr(worker_cluster, "Mesh", Mesh)
    monkeypatch.setattr(delivered_mark, "AHEAD_MIN", AHEAD)
    monkeypatch.setattr(delivered_mark, "AHEAD_MAX", AHEAD)
    monkeypatch.setattr(holdings, "CLAIMS_IN_A_REQUEST", 2)
    # A step is 0.1 s, and a link takes a few to be missed and dialled again.
    monkeypatch.setattr(roll_call, "DIALLING_S", 4)
    monkeypatch.setattr(Mesh, "set_peers", _all_live(Mesh.set_peers))

    def make(seed=0, **settings):
        chance = random.Random(seed)
        monkeypatch.setattr(secrets, "randbits", chance.getrandbits)
        return ConsumingWorld(chance, **settings)

    return make


def _all_live(set_peers):
    """A node serves no clients before it is live, and the simulation's would."""
    return lambda mesh, peers: set_peers(mesh, [replace(peer, live=True) for peer in peers])


def _run_seeds(make_world, seeds):
    for seed in range(seeds):
        world = make_world(seed, single_active_consumer=seed % 3 == 2, kind=("quorum", "classic")[seed % 2])
        try:
            world.run(600)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        yield world


def test_consumers_of_living_nodes_notice_no_change_of_leader(make_world):
    worlds = list(_run_seeds(make_world, SEEDS))
    assert sum(world.state.epoch for world in worlds) > 4 * SEEDS
    assert sum(world.seen.total() for world in worlds) > 200 * SEEDS


BROKEN_RULES = {
    "a held message came again": (RollCalls, "begin", lambda *_: None),
    "a settled message came again|a return was not counted": (reclaiming, "resettle", lambda *_: Counts()),
    "a repeat was not flagged": (DeliveredMark, "allow", lambda mark, lane, count: count),
}


@pytest.mark.parametrize("noticed", BROKEN_RULES)
def test_the_simulation_notices_a_broken_rule(make_world, monkeypatch, noticed):
    monkeypatch.setattr(*BROKEN_RULES[noticed])
    with pytest.raises(AssertionError, match=noticed):
        list(_run_seeds(make_world, 100))


def _restart(world):
    world.workers["a"] = Worker(world, "a")


CHANGES = {
    "handover": lambda world: world.hand_over("c"),
    "crash": lambda world: world.workers.pop("a"),
    "worker": _restart,
    "store": lambda world: world.workers["a"].restart_store() or world.hand_over("a"),
}
changes = pytest.mark.parametrize("change", CHANGES)


def _change_leader(world, change, meanwhile=lambda: None):
    """The first node leads until then."""
    epoch = world.state.epoch
    CHANGES[change](world)
    meanwhile()
    world.until(lambda: world.state.epoch > epoch and world.served)
    world.wait(3)


def _bodies(client):
    return [delivery.body for delivery in client.deliveries]


def _take_the_rest(world):
    client = world.client("b", no_ack=True)
    world.wait(10)
    return client


@changes
def test_only_what_is_under_the_mark_is_flagged(make_world, change):
    world = make_world()
    bodies = world.fill(30)
    holder = world.client("b", prefetch=5)
    world.until(lambda: len(holder.held) == 5)
    _change_leader(world, change)
    assert _bodies(_take_the_rest(world)) == bodies[5:]
    assert world.needlessly_flagged == (set() if change == "handover" else set(bodies[5 : 5 + AHEAD]))


def test_a_handover_under_load_flags_nothing(make_world):
    for seed in range(4):
        world = make_world(seed)
        clients = [world.client(name, prefetch=3) for name in "abc"]
        for step in range(300):
            world.workers["abc"[step % 3]].publish(confirms=step % 2)
            for client in clients:
                for number in list(client.held)[:1]:
                    client.settle(number)
            if step % 60 == 20:
                world.hand_over("bc"[world.state.leader == "b"])
            world.step()
        assert (world.state.epoch, world.needlessly_flagged, max(world.seen.values())) == (6, set(), 1)


def test_a_replica_that_is_forced_to_lead_does_not_trust_its_mark(make_world):
    world = make_world()
    world.fill(10)
    world.wait(2)
    del world.workers["c"]
    holder = world.client("b", prefetch=8)
    world.until(lambda: len(holder.held) == 8)
    world.workers = {"c": Worker(world, "c")}
    world.set_state(replace(world.state, leader="c", epoch=world.state.epoch + 1, in_sync={}, floor=1))
    taker = world.client("c", no_ack=True)
    world.until(lambda: len(taker.deliveries) == 10)
    assert all(delivery.redelivered for delivery in taker.deliveries)


@changes
@pytest.mark.parametrize("when", ["unreplicated", "with no leader", "afterwards"])
def test_every_outcome_counts_once(make_world, change, when):
    world = make_world(delivery_limit=1)
    bodies = world.fill(5)
    holder = world.client("b", prefetch=5)
    world.until(lambda: len(holder.held) == 5)
    holder.settle(3, REQUEUE)
    world.until(lambda: len(holder.held) == 5)
    holder.cancel()
    world.wait(3)

    def settle():
        for number, outcome in ((0, ACK), (1, REQUEUE), (2, DISCARD), (5, REQUEUE)):
            holder.settle(number, outcome)

    if when == "unreplicated":
        world.cuts["a", "b"] = world.cuts["a", "c"] = world.now_s + 1
        settle()
        world.until(lambda: len(world.served.holders[max(world.served.holders)].held) == 1)
        for end in list(world.workers["a"].mesh.ends) if change in ("crash", "worker") else ():
            end.other.arriving.clear()
    _change_leader(world, change, settle if when == "with no leader" else lambda: None)
    if when == "afterwards":
        settle()
    assert _take_the_rest(world).deliveries == [(bodies[1], True, 1)]
    holder.close()
    world.until(lambda: world.seen[bodies[4]] == 2)


@changes
def test_the_line_for_a_single_active_consumer_stays(make_world, change):
    world = make_world(single_active_consumer=True)
    line = [world.client(name) for name in "cbcb"]
    _change_leader(world, change)
    line.append(world.client("c"))
    world.hand_over("b")
    for client in line:
        world.fill(1)
        world.until(lambda client=client: client.held)
        client.settle(0)
        client.close()


@changes
def test_an_outranked_active_consumer_first_finishes_what_it_holds(make_world, change):
    world = make_world(single_active_consumer=True)
    low = world.client("b")
    world.fill(1)
    high = world.client("c", priority=5)
    later = world.fill(2)
    _change_leader(world, change)
    assert (len(low.held), high.deliveries) == (1, [])
    low.settle(0)
    world.until(lambda: _bodies(high) == later)


@changes
@pytest.mark.parametrize("overflow", ["drop-head", "reject-publish"])
def test_what_is_held_takes_no_room_in_a_full_queue(make_world, change, overflow):
    world = make_world(max_length=3, overflow=overflow)
    holder = world.client("b", prefetch=3)
    world.fill(3)
    ready = world.fill(2)
    _change_leader(world, change, lambda: ready.append(world.workers["c"].publish()))
    assert (len(holder.held), world.nacked, _bodies(_take_the_rest(world))) == (3, set(), ready)


@changes
def test_an_exclusive_consumer_keeps_a_newcomer_out(make_world, change):
    world, newcomers = make_world(), []
    owner = world.client("b", exclusive=True)
    _change_leader(world, change, lambda: newcomers.append(Client(world.workers["c"])))
    assert "exclusive use" in str(newcomers[0].answer.error)
    assert links.Notice.CANCELLED not in owner.notices


@changes
def test_a_close_is_answered_once_the_next_leader_has_taken_all_back(make_world, change):
    world = make_world()
    world.fill(3)
    holder = world.client("b")
    world.until(lambda: len(holder.held) == 3)
    CHANGES[change](world)
    closed = holder.close()
    world.until(lambda: closed.done)
    world.until(lambda: world.served)
    assert [delivery.returns for delivery in _take_the_rest(world).deliveries] == [1, 1, 1]


@changes
def test_an_auto_delete_queue_goes_with_a_last_consumer_that_leaves_during_the_change(make_world, change):
    world = make_world(kind="classic", auto_delete=True)
    _change_leader(world, change, world.client("b").close)
    assert world.deletions


def test_an_auto_delete_queue_waits_for_consumers_that_have_yet_to_reclaim(make_world):
    world = make_world(kind="classic", auto_delete=True)
    slow, quick = world.client("b"), world.client("c")
    world.workers["b"].deaf_until_s = world.now_s + 3
    world.hand_over("c")
    world.until(lambda: QUEUE.id in world.workers["c"].host.hosted and world.workers["c"].host.consumers)
    quick.close()
    world.fill(1, "c")
    world.until(lambda: slow.held)
    assert world.deletions == []


def test_a_close_does_not_wait_long_for_a_queue_that_has_no_leader(make_world):
    world = make_world()
    world.fill(1)
    holder = world.client("b")
    world.until(lambda: holder.held)
    del world.workers["a"], world.workers["c"]
    world.workers["b"].publish()
    closed = holder.close()
    world.until(lambda: closed.done, limit_s=8)
    world.heal()
    assert _take_the_rest(world).deliveries[0].returns == 1


def test_a_get_whose_channel_closes_while_it_waits_for_a_commit_takes_nothing(make_world):
    world = make_world()
    world.fill(1)
    world.workers["c"].disk_hangs_until_s = world.now_s + 2
    world.workers["b"].publish()
    Client(world.workers["b"], gets=True).close()
    assert [delivery.redelivered for delivery in _take_the_rest(world).deliveries] == [False, False]


def test_a_worker_that_misses_the_roll_call_keeps_what_nobody_else_was_given(make_world, caplog):
    world = make_world()
    bodies = world.fill(4)
    late = world.client("b", prefetch=4)
    world.until(lambda: len(late.held) == 4)
    late.cancel()
    other = world.client("c", prefetch=1)
    world.clients.remove(late)
    world.workers["b"].deaf_until_s = world.now_s + 12
    world.hand_over("c")
    world.until(lambda: other.held)
    assert "serves without word from 1 workers" in caplog.text
    world.wait(15)
    assert not late.worker.link._holdings.has_all([(late.id, 0)])
    for number in range(4):
        late.settle(number)
    world.wait(2)
    assert (_bodies(other), world.served.backlog.count) == (bodies[:1], 0)


def test_publishes_do_not_wait_for_the_roll_call(make_world):
    world = make_world()
    world.fill(1)
    late = world.client("b")
    world.until(lambda: late.held)
    world.workers["b"].deaf_until_s = world.now_s + 12
    world.hand_over("c")
    world.until(lambda: QUEUE.id in world.workers["c"].host.hosted)
    assert set(world.fill(1, "c")) <= world.confirmed
    assert not world.served


def test_while_a_node_cannot_reclaim_all_comes_again_and_no_mark_is_written(make_world, monkeypatch):
    older = {"old": [one for one in OWN if one != Capability.RECLAIM]}
    monkeypatch.setattr(Mesh, "capabilities_by_name", lambda _: older)
    world = make_world()
    bodies = world.fill(4)
    holder = world.client("b", prefetch=2)
    world.until(lambda: len(holder.held) == 2)
    assert world.disks["a"].bodies(QUEUE.id) == set(bodies)
    holder.held.clear()
    _change_leader(world, "handover")
    assert _bodies(holder) == 2 * bodies[:2]

    older.clear()  # The last node is upgraded.
    for worker in world.workers.values():
        worker.cluster.on_links_changed()
    for leader in "ac":  # A term that began before that ends as it would have.
        holder.held = holder.held if leader == "c" else {}
        world.hand_over(leader)
        world.wait(8)
    assert _bodies(holder) == 3 * bodies[:2]
    holder.settle(4)
    world.until(lambda: _bodies(holder)[-1] == bodies[2])
