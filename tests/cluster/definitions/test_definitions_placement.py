"""Where queues go, and what a supervisor may do to their states."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from broker.amqp import tables
from broker.calls.queue_states import QueueState
from broker.capabilities import Capability
from broker.cluster import partitions, placement
from broker.cluster.keys import NodeRecord
from broker.cluster.placement import Nodes
from broker.config.settings import Settings
from broker.definitions.records import DELAY, QUORUM, Queue

CLASSIC = Queue("/", "q")
ALL = {"ha-mode": "all"}


def nodes(ids="abc", available=None, **leading):
    return Nodes({node: f"rabbit@{node}" for node in ids}, set(available or ids), Counter(leading))


def first(queue=CLASSIC, policy=None, among=None, locator="client-local"):
    return placement.first_state(queue, policy or {}, among or nodes(), "a", locator)


def running(leader="a", in_sync="abc", floor=2, queue_id=1):
    return QueueState(queue_id, leader, ("a", "b", "c"), 2, floor, 1, dict.fromkeys(in_sync, 7), revision=9)


def quorum(**arguments):
    return Queue("/", "q", type=QUORUM, arguments=tables.encode(arguments))


@pytest.mark.parametrize(
    ("queue", "policy", "ids", "count", "minimum"),
    [
        (CLASSIC, {}, "abc", 1, 1),
        (CLASSIC, ALL, "ab", 2, 1),
        (CLASSIC, ALL, "abcde", 5, 2),
        (CLASSIC, ALL | {"ha-min-in-sync": 9}, "abc", 3, 3),
        (CLASSIC, ALL | {"ha-min-in-sync": 1}, "abc", 3, 1),
        (CLASSIC, {"ha-mode": "exactly", "ha-params": 2}, "abc", 2, 1),
        (CLASSIC, {"ha-mode": "exactly", "ha-params": 9}, "abc", 3, 2),
        (CLASSIC, {"ha-mode": "nodes", "ha-params": ["rabbit@absent"]}, "abc", 1, 1),
        (Queue("/", "q", exclusive_to=5), ALL, "abc", 1, 1),
        (Queue("/", "q", type=DELAY), {}, "abc", 1, 1),
        (quorum(), {}, "abcde", 3, 2),
        (quorum(), ALL | {"ha-min-in-sync": 1}, "ab", 2, 2),
        (quorum(**{"x-quorum-initial-group-size": 5}), {}, "abcde", 5, 3),
    ],
)
def test_a_new_queue_gets_its_replicas_and_minimum(queue, policy, ids, count, minimum):
    state = first(queue, policy, nodes(ids))
    assert (state.leader, len(state.replicas), state.minimum, state.floor) == ("a", count, minimum, minimum)
    assert "a" in state.replicas


def test_a_delayed_exchange_grows_once_every_member_can_replicate_it_and_never_shrinks_back():
    queue, upgraded = Queue("/", "later", type=DELAY), nodes("abcd")
    upgraded.capabilities = frozenset(Capability)

    grown = placement.settled(first(queue), queue, {}, upgraded)

    assert (grown.leader, len(grown.replicas), grown.minimum, grown.floor) == ("a", 3, 2, 1)
    assert placement.settled(grown, queue, {}, nodes("abcd")) == grown


def test_a_list_of_nodes_overrules_the_locator():
    state = first(policy={"ha-mode": "nodes", "ha-params": ["rabbit@b", "rabbit@c"]})
    assert state.replicas == ("b", "c")
    assert state.leader in state.replicas


def test_an_argument_beats_a_policy_and_a_policy_the_setting():
    busy, policy = nodes(a=2, b=1), {"queue-master-locator": "client-local"}
    asking = Queue("/", "q", arguments=tables.encode({"x-queue-master-locator": "min-masters"}))
    assert first(among=busy, locator="min-masters").leader == "c"
    assert first(policy=policy, among=busy, locator="min-masters").leader == "a"
    assert first(asking, policy, busy).leader == "c"


def test_no_queue_starts_on_a_node_that_is_down_or_drained():
    leaders = {first(among=nodes(available="bc"), locator="random").leader for _ in range(100)}
    assert leaders == {"b", "c"}
    assert first(among=nodes(available="b")).leader == "b"


def test_a_dead_node_keeps_its_replica():
    state = running()
    policy = {"ha-mode": "exactly", "ha-params": 3}
    assert placement.settled(state, CLASSIC, policy, nodes("abcd", available="abd")) == state


def test_a_smaller_count_keeps_the_replicas_that_are_in_sync_and_lowers_the_floor():
    state = placement.settled(running(in_sync="ac"), CLASSIC, {"ha-mode": "exactly", "ha-params": 2}, nodes())
    assert (state.replicas, state.minimum, state.floor) == (("a", "c"), 1, 1)


def test_a_raised_minimum_leaves_the_floor_for_the_leader_to_raise():
    state = placement.settled(first(), CLASSIC, ALL, nodes())
    assert (state.minimum, state.floor) == (2, 1)


def test_a_stopping_node_stays_in_sync_if_the_minimum_needs_it():
    assert set(placement.out_of_sync(running(), "c").in_sync) == {"a", "b"}
    assert placement.out_of_sync(running(in_sync="ac"), "c") == running(in_sync="ac")
    assert placement.out_of_sync(running(), "a") == running()


def test_a_forgotten_leader_is_followed_by_a_replica_that_is_in_sync():
    state = placement.without(running(in_sync="ac"), "a")
    assert (state.leader, state.epoch, state.in_sync, state.floor) == ("c", 2, {"c": 7}, 1)
    assert not state.is_held_by("a")


def test_forgetting_the_only_complete_replica_promotes_another_or_leaves_nothing():
    state = placement.without(running(in_sync="a", floor=1), "a")
    assert (state.leader, state.epoch, state.in_sync) == ("b", 2, {})
    assert placement.without(first(), "a") is None


def test_rebalancing_evens_leaders_out_and_uses_only_replicas_in_sync():
    rng = random.Random(1)
    states = [running(in_sync=rng.choice(["ab", "ac", "abc"]), queue_id=number) for number in range(90)]
    moved = {state.queue_id: state for state in placement.rebalanced(states, nodes())}
    after = [moved.get(state.queue_id, state) for state in states]
    assert Counter(state.leader for state in after) == {"a": 30, "b": 30, "c": 30}
    assert all(state.leader in state.in_sync and state.epoch == 2 for state in moved.values())
    assert placement.rebalanced(after, nodes()) == []


@pytest.mark.parametrize(
    ("state", "live", "survivable", "cause"),
    [
        (running(), "abc", 1, None),
        (running(), "bc", 0, None),
        (running(in_sync="ab"), "ac", -1, "it needs 2 replicas in sync, and has 1 running"),
        (running(in_sync="ab"), "c", -1, "no in-sync replica is running; it waits for A, B"),
        (replace(first(), queue_id=1), "bc", -1, "A is down"),
    ],
)
def test_a_queue_tells_how_many_failures_it_can_survive(state, live, survivable, cause):
    assert placement.failures_survivable(state, live) == survivable
    assert placement.why_stalled(state, live, str.upper) == cause


@pytest.mark.parametrize(
    ("mode", "voters", "answering", "pauses"),
    [
        (None, 3, ["a"], True),
        (None, 2, ["a"], False),
        ("ignore", 3, ["a"], False),
        ("autoheal", 3, ["a"], False),
        ("pause_minority", 2, ["a"], True),
        ("pause_if_all_down", 3, ["a"], True),
        ("pause_if_all_down", 3, ["a", "listed"], False),
    ],
)
def test_the_partition_mode_decides_whether_a_node_that_is_cut_off_pauses(mode, voters, answering, pauses):
    settings = Settings(cluster_partition_handling=mode, pause_if_all_down_nodes=("listed", "other"))
    members = [NodeRecord(str(at), str(at), "localhost", 1, 2, 3, voter=at < voters) for at in range(3)]
    assert partitions.should_pause(settings, members, answering) == pauses


@pytest.mark.parametrize(("size", "new", "existing"), [(1, 1, 3), (5, 5, 5)])
def test_the_setting_sizes_quorum_queues_and_shrinks_none_below_three(size, new, existing):
    among = nodes("abcde")
    among.quorum_size = size
    assert len(first(quorum(), among=among).replicas) == new
    assert len(placement.settled(running(), quorum(), {}, among).replicas) == existing
    assert len(first(quorum(**{"x-quorum-initial-group-size": 2}), among=among).replicas) == 2
