"""A steady stream of delayed messages through random faults, and a large backlog through a failover."""

import itertools
import random
import threading

import pytest

from tests.cluster.queue_rows import perform
from tests.support.bounds import bounds
from tests.support.delays import HOUR_MS, Sending, await_replicas, await_status, declare_delayed, send
from tests.support.traffic import declare, depth, drain, numbers_of
from tests.support.waiting import eventually

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

ROUND = 50


def hand_over(node):
    perform(node, "drain")
    perform(node, "revive")


# Each with whether it may repeat a round of releases.
FAULTS = [
    (hand_over, False),
    (lambda node: node.restart(), False),
    (lambda node: node.restart(cleanly=False), True),
    (lambda node: node.kill_children("worker 0"), True),
    (lambda node: node.kill_children("msg_store_persistent"), True),
]


def test_no_confirmed_message_is_lost_and_only_a_failing_leader_repeats_any(make_cluster):
    rng = random.Random(5)
    steady, *others = make_cluster(4, ram=3, workers=1, env=bounds(released_count=ROUND))
    queue = declare(steady)
    exchange = declare_delayed(others[0], queue)
    for node in others:  # So that the node with the clients, which no fault strikes, never leads.
        steady.ctl("add_member", "--exchange", exchange, node.name)
    steady.ctl("shrink", steady.name)
    acked, stopping, repeats_max = [], threading.Event(), 0

    def publish():
        for first in itertools.count(step=40):
            acked.extend(Sending(steady, exchange, range(first, first + 40), 1 + first % 1700).acked())
            if stopping.wait(0.05):
                return

    publisher = threading.Thread(target=publish)
    publisher.start()
    try:
        for fault, may_repeat in rng.sample(FAULTS * 2, 2 * len(FAULTS)):
            leader = await_replicas(steady, exchange, *others)["leader"]
            victim = rng.choices(others, [6 if one.name == leader else 1 for one in others])[0]
            repeats_max += ROUND * (may_repeat and victim.name == leader)
            fault(victim)
            goal = len(acked) + 200
            eventually(lambda goal=goal: len(acked) > goal, 120)
    finally:
        stopping.set()
        publisher.join()

    await_status(steady, exchange, messages_delayed=0, messages_held_up=0, messages_dropped=0)
    got = numbers_of(drain(steady, queue))
    assert set(acked) <= set(got)
    assert len(got) - len(set(got)) <= repeats_max


def test_a_backlog_stays_out_of_memory_on_every_replica_and_outlives_its_leader(make_cluster):
    a, b, c = cluster = make_cluster(3, ram=2, workers=1)
    queue, count = declare(a), 300_000
    exchange = declare_delayed(b, queue)
    await_replicas(a, exchange, *cluster)
    send(a, exchange, range(20_000), HOUR_MS)
    before = [node.memory() for node in cluster]
    for first in range(20_000, count, 20_000):
        send(a, exchange, range(first, first + 20_000), HOUR_MS + first % 977)
    grown = [node.memory() - size for node, size in zip(cluster, before, strict=True)]
    assert max(grown) < 100 * count  # Each takes some 170 bytes while it is in memory.

    b.kill()
    send(c, exchange, [0], 1)
    eventually(lambda: depth(a, queue) == 1, 120)
    await_status(c, exchange, messages_delayed=count)


def test_a_stalled_exchange_goes_on_from_a_replica_that_is_promoted_by_force(make_cluster):
    a, b, c = cluster = make_cluster(3, ram=2, workers=1)
    queue = declare(a)
    exchange = declare_delayed(b, queue, name=queue)
    await_replicas(a, exchange, *cluster)
    send(b, exchange, range(9), HOUR_MS)
    b.kill()
    c.kill()
    await_status(a, exchange, state="stalled")

    a.ctl("force_promote_queue", "--exchange", exchange)

    send(a, exchange, [9], 1)
    eventually(lambda: depth(a, queue) == 1)
    cluster.start(b, c)
    assert await_replicas(b, exchange, *cluster)["messages_delayed"] == 9
    assert depth(a, queue) == 1
