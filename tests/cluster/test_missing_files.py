"""A member whose store files are gone."""

import pytest

from tests.cluster.audit import await_identical, stored
from tests.cluster.test_faults_replicas import await_in_sync, kill_together, mirrored_on
from tests.durability.test_missing_files import errors, refusal_of, remove_folder, remove_journal
from tests.support.traffic import declare, depth, drain, fill, numbers_of
from tests.support.waiting import eventually


def remove_bodies(node):
    for path in node.data_dir.glob("msg_store_persistent/*.rdq"):
        path.unlink()


@pytest.mark.parametrize("remove", [remove_journal, remove_bodies])
def test_a_leader_with_missing_files_starts_and_is_mended(make_cluster, remove):
    a, leader, follower = cluster = make_cluster(3, ram=2, workers=1)
    queue = mirrored_on(a, leader, follower)
    fill(a, queue, range(100), size=5000)
    leader.restart()
    await_in_sync(a, queue, leader, follower)
    fill(a, queue, range(100, 200))
    kill_together(leader, follower)
    remove(leader)

    cluster.start(leader, follower)

    eventually(lambda: len(stored(leader, queue)) == 200)
    assert len(await_identical([leader, follower], queue)) == 200
    assert numbers_of(drain(a, queue)) == list(range(200))
    assert "The message store lost" in errors(leader)
    assert "The message store lost" not in errors(follower)


def test_a_member_that_lost_a_queues_only_copy_waits_for_the_operator(make_cluster):
    a, b, c = make_cluster(3, ram=2, workers=1)
    mirrored, only_here = mirrored_on(a, b, c), declare(b, "only-here")
    fill(a, mirrored, range(200))
    fill(a, only_here, range(30))
    b.stop()
    remove_folder(b)

    assert "It has lost 230 messages of 2 queues" in refusal_of(b)
    assert "queue 'only-here' in vhost '/' lost 30 messages\n" in b.log
    assert "lost 200 messages in this replica" in errors(b)
    b.ctl("accept_message_loss")
    b.start()

    await_in_sync(a, mirrored, b, c)
    assert len(await_identical([b, c], mirrored)) == 200
    assert depth(a, only_here) == 0
