"""Replicas that are stale, wiped, damaged or catching up. Only the founder has an etcd member."""

import shutil
import signal

import pytest

from tests.cluster.audit import Audit, await_identical, declare_quorum, leader_of, stored
from tests.cluster.operating import refused_start
from tests.cluster.queue_rows import await_in_sync, row, set_policy
from tests.support.traffic import Consumer, Publisher, body_for, declare, drain, fill, numbers_of
from tests.support.waiting import eventually

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]

WATCH_S = 12  # Longer than a lease and an election.
BACKLOG = 30_000


def mirrored_on(asked, leader, *followers, **arguments):
    names = [node.name for node in (leader, *followers)]
    set_policy(asked, "^q", {"ha-mode": "nodes", "ha-params": names})
    queue = declare(leader, **arguments)
    await_in_sync(asked, queue, leader, *followers)
    return queue


def kill_together(*nodes):
    """So that none takes another out of the in-sync set."""
    for node in nodes:
        node.children()["worker 0"].suspend()
    for node in nodes:
        node.kill()


def assert_waits(node, queue):
    """Returns the publisher of a message that is neither confirmed nor refused."""
    publisher = Publisher(node, queue).send([999_999])
    assert publisher.client.is_quiet(WATCH_S)
    return publisher


def flip_a_bit(node, number):
    """In every copy of that message's body."""
    flipped = 0
    for path in (node.data_dir / "msg_store_persistent").iterdir():
        data = bytearray(path.read_bytes())
        if (at := data.find(body_for(number, 100))) >= 0:
            data[at + 50] ^= 1
            path.write_bytes(data)
            flipped += 1
    assert flipped


def test_a_queue_waits_rather_than_be_led_by_a_stale_replica(make_cluster):
    a, leader, stale = make_cluster(3, ram=2, workers=1)
    queue = mirrored_on(a, leader, stale)
    fill(a, queue, range(100))
    stale.kill()
    fill(a, queue, range(100, 200))
    leader.kill()
    stale.start()
    publisher = assert_waits(stale, queue)
    leader.start()
    assert publisher.wait().acked
    await_in_sync(a, queue, leader, stale)
    assert len(await_identical([leader, stale], queue)) == 201
    assert numbers_of(drain(a, queue)) == [*range(200), 999_999]


@pytest.mark.parametrize("harm", ["wiped", "flipped"])
def test_a_queue_waits_rather_than_be_led_by_a_damaged_replica(make_cluster, harm):
    a, damaged, whole = make_cluster(3, ram=2, workers=1)
    queue = mirrored_on(a, damaged, whole)
    fill(a, queue, range(200))
    kill_together(damaged, whole)
    shutil.rmtree(damaged.data_dir / "msg_store_persistent") if harm == "wiped" else flip_a_bit(damaged, 77)
    damaged.start()
    publisher = assert_waits(damaged, queue)
    whole.start()
    assert publisher.wait().acked
    eventually(lambda: len(stored(damaged, queue)) == 201)
    assert len(await_identical([damaged, whole], queue)) == 201
    assert numbers_of(drain(a, queue)) == [*range(200), 999_999]


def test_only_an_operator_revives_a_queue_whose_replicas_are_all_wiped(make_cluster):
    a, first, second = make_cluster(3, ram=2, workers=1)
    queue = mirrored_on(a, first, second)
    fill(a, queue, range(200))
    kill_together(first, second)
    shutil.rmtree(first.data_dir / "msg_store_persistent")
    shutil.rmtree(second.data_dir / "msg_store_persistent")
    second.start()
    eventually(lambda: "waits for " + first.name in (row(a, queue)["stalled"] or ""))
    assert "accept_message_loss" in refused_start(first)  # No other replica is left to mend it.
    first.ctl("accept_message_loss")
    first.start()
    eventually(lambda: "force_promote_queue" in (row(a, queue)["stalled"] or ""))
    second.ctl("force_promote_queue", queue)
    await_in_sync(a, queue, first, second)
    fill(a, queue, [200])
    assert numbers_of(drain(a, queue)) == [200]


def with_the_leaders_last_record_flipped(a, leader, follower):
    """A queue of 200 messages, whose two replicas are left down."""
    queue = mirrored_on(a, leader, follower)
    fill(a, queue, range(200))
    kill_together(leader, follower)
    flip_a_bit(leader, 199)
    return queue


def test_a_flipped_bit_in_the_leaders_last_record_loses_nothing(make_cluster):
    a, leader, follower = cluster = make_cluster(3, ram=2, workers=1)
    queue = with_the_leaders_last_record_flipped(a, leader, follower)
    cluster.start(leader, follower)
    assert numbers_of(drain(a, queue)) == list(range(200))
    assert "damaged or torn" in leader.log


def test_a_leader_whose_last_record_flipped_waits_for_the_follower(make_cluster):
    a, damaged, whole = make_cluster(3, ram=2, workers=1)
    queue = with_the_leaders_last_record_flipped(a, damaged, whole)
    damaged.start()
    publisher = assert_waits(damaged, queue)
    assert f"waits to be mended from {whole.name}" in row(a, queue)["stalled"]
    whole.start()
    assert publisher.wait().acked
    assert numbers_of(drain(a, queue)) == [*range(200), 999_999]
    damaged.kill()
    damaged.start()
    assert damaged.log.count("replicas are checked against the others") == 1


@pytest.mark.parametrize("by", ["command", "policy"])
def test_a_damaged_leader_can_be_made_to_go_on_alone(make_cluster, by):
    a, damaged, whole = make_cluster(3, ram=2, workers=1)
    queue = with_the_leaders_last_record_flipped(a, damaged, whole)
    damaged.start()
    eventually(lambda: "waits to be mended" in (row(a, queue)["stalled"] or ""))
    if by == "command":
        damaged.ctl("force_promote_queue", queue)
    else:
        names = [damaged.name, whole.name]
        set_policy(a, "^q", {"ha-mode": "nodes", "ha-params": names, "ha-promote-on-failure": "always"})
    eventually(lambda: row(a, queue)["state"] == "running")
    assert numbers_of(drain(a, queue)) == list(range(199))


def test_replicas_with_different_holes_mend_each_other(make_cluster):
    a, first, second = cluster = make_cluster(3, ram=2, workers=1)
    queue = mirrored_on(a, first, second)
    fill(a, queue, range(200))
    kill_together(first, second)
    for node, holes in ((first, (3, 77, 199)), (second, (4, 150))):
        for number in holes:
            flip_a_bit(node, number)
    cluster.start(first, second)
    eventually(lambda: row(a, queue)["state"] == "running")
    assert len(await_identical([first, second], queue)) == 200
    assert numbers_of(drain(a, queue)) == list(range(200))


def test_a_bit_that_flipped_in_the_last_record_is_mended_when_only_the_store_restarts(make_cluster):
    a, leader, follower = make_cluster(3, ram=2, workers=1)
    queue = mirrored_on(a, leader, follower)
    fill(a, queue, range(200))
    flip_a_bit(leader, 199)
    leader.kill_children("msg_store_persistent")
    eventually(lambda: "damaged or torn" in leader.log and len(stored(leader, queue)) == 200)
    assert numbers_of(drain(a, queue)) == list(range(200))


def test_a_leader_that_reads_a_flipped_bit_is_replaced_and_mended(make_cluster):
    a, _, c = cluster = make_cluster(3, ram=2, workers=1)
    set_policy(a, "^q", {"ha-mode": "all", "queue-mode": "lazy"})
    queue = declare(c)
    await_in_sync(a, queue, *cluster)
    fill(a, queue, range(3000), size=5000)
    for path in (c.data_dir / "msg_store_persistent").glob("*.rdq"):
        if (at := path.read_bytes().find(body_for(77, 5000))) >= 0:
            with path.open("r+b") as file:
                file.seek(at + 50)
                file.write(b"?")
    consumer = Consumer(a, queue, prefetch=100)
    assert 77 in numbers_of(consumer.take(100))
    consumer.client.goodbye()
    assert "is mended from the others" in c.log
    eventually(lambda: len(stored(c, queue)) == 3000)
    assert len(await_identical(cluster, queue)) == 3000
    assert numbers_of(drain(a, queue)) == list(range(3000))


@pytest.mark.parametrize("outcome", ["late", "lost"])
def test_a_leader_waits_for_a_dead_follower_until_etcd_has_answered(make_cluster, outcome):
    a, b, c = cluster = make_cluster(3, ram=2, workers=1)
    queue = declare_quorum(cluster, b)
    with Audit(queue, [a, b], a) as audit:
        audit.advance()
        etcd = cluster.etcd_process(a)
        etcd.suspend()
        c.kill()
        audit.assert_stalled()
        etcd.send_signal(signal.SIGCONT if outcome == "late" else signal.SIGKILL)
        audit.advance()
        b.kill()
        c.start()
        audit.advance(a)
        assert leader_of(cluster, queue) is a
        b.start()
        audit.finish(cluster)
        audit.assert_undisturbed(a)


@pytest.mark.parametrize("doomed", ["leader", "newcomer"])
@pytest.mark.parametrize("priorities", [1, 4])
def test_a_kill_in_the_midst_of_catching_up_loses_nothing_and_revives_nothing(
    make_cluster, priorities, doomed
):
    a, leader, newcomer = cluster = make_cluster(3, ram=2, workers=1)
    set_policy(a, "^q", {"ha-mode": "all"})
    queue = declare(leader, max_priority=priorities)
    await_in_sync(a, queue, *cluster)
    options = {"priority": lambda number: number % priorities}
    fill(a, queue, range(1000), **options)
    newcomer.kill()
    # The newcomer still has these. Should one come back, the audit takes it for an invention.
    consumer = Consumer(a, queue)
    consumer.take(1000, ack=True)
    consumer.client.goodbye()
    backlog = range(1000, 1000 + BACKLOG)
    fill(a, queue, backlog, size=2000, **options)
    with Audit(queue, [a], **options) as audit:
        audit.expect(backlog)
        newcomer.launch()
        eventually(lambda: newcomer.stored_size() > 10 << 20)
        store = newcomer.children()["msg_store_persistent"]
        store.suspend()
        audit.advance()
        assert newcomer.name not in row(a, queue)["in_sync"]
        victim = leader if doomed == "leader" else newcomer
        victim.kill()
        if victim is leader:
            store.resume()
        audit.advance()
        victim.start()
        audit.finish(cluster)
        audit.assert_undisturbed(a)
