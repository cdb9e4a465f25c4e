"""Consumers through handovers between the two versions, and once the last node is upgraded."""

import pytest
from pamqp.commands import Basic

from tests.cluster.queue_rows import await_in_sync, row
from tests.support.traffic import Consumer, declare, drain, fill, numbers_of
from tests.support.waiting import eventually

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("upgrade"), pytest.mark.timeout(600)]

COUNT = 200


def test_deliveries_come_again_flagged_until_the_last_node_is_upgraded(release, make_cluster):
    first, second, old = cluster = make_cluster(3, ram=2, workers=1, env=release.env)
    for node in (first, second):
        release.replace_on(node)
        node.restart()
    queue = declare(first, queue_type="quorum")
    await_in_sync(first, queue, *cluster)
    fill(first, queue, range(COUNT))

    def hand_over(leader, heir, bystander):
        """The bystander takes no queue while it is drained, and its clients are closed."""
        bystander.ctl("drain")
        consumer = Consumer(heir, queue, prefetch=3)
        consumer.take(3)
        leader.ctl("drain")
        eventually(lambda: row(first, queue)["leader"] == heir.name)
        for node in (leader, bystander):
            node.ctl("revive")
        return consumer

    for turn in ((first, old, second), (old, second, first), (second, first, old)):
        consumer = hand_over(*turn)
        assert [one[:2] for one in consumer.take(3)] == [(number, True) for number in range(3)]
        consumer.client.goodbye()

    release.replace_on(old)
    old.restart()
    await_in_sync(first, queue, *cluster)
    eventually(lambda: cluster.status(first)["older_nodes"] == [])
    fill(first, queue, range(COUNT, 2 * COUNT))
    consumer = hand_over(first, second, old)
    consumer.client.goodbye(Basic.Ack(3, multiple=True))
    left = drain(first, queue)
    assert numbers_of(left) == list(range(3, 2 * COUNT))
    assert [one.number for one in left if one.redelivered] == list(range(3, COUNT))
