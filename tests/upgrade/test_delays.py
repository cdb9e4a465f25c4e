"""The last release keeps a delayed exchange's messages on one node."""

import pytest

from tests.support.delays import (
    HOUR_MS,
    Sending,
    await_replicas,
    await_status,
    declare_delayed,
    released,
    send,
    status,
)
from tests.support.traffic import declare, depth
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("upgrade"), pytest.mark.timeout(600)]

NUMBERS = list(range(300))


def test_delayed_messages_are_replicated_once_the_last_member_is_upgraded(release, make_cluster):
    founder, home, last = cluster = make_cluster(3, ram=2, workers=2, env=release.env)
    queue = declare(founder)
    exchange = declare_delayed(home, queue)
    send(last, exchange, range(100), HOUR_MS)

    release.replace_on(founder)
    founder.restart()
    home.stop()
    await_status(founder, exchange, state="stalled", problem=f"{home.name} is down")
    assert Sending(founder, exchange, [0], 1).acked() == []
    eventually(lambda: f"delayed exchange '{exchange}' in vhost '/' cannot be reached" in founder.log)
    release.replace_on(home)
    home.start()
    newer = declare_delayed(home, queue, durable=False)
    send(last, exchange, range(20), HOUR_MS, persistent=False)
    send(last, newer, range(30), HOUR_MS)
    send(last, exchange, NUMBERS, 100)
    assert released(founder, exchange, queue, left=120) == NUMBERS
    assert status(founder, exchange)["members"] == status(founder, newer)["members"] == [home.name]
    assert "stays on its node until every member is upgraded" in founder.ctl("grow", last.name, "all")

    last.stop()
    due_s = send(founder, exchange, NUMBERS, 5000, persistent=False)
    release.replace_on(last)
    last.start()
    for name in (exchange, newer):
        await_replicas(founder, name, *cluster)
    eventually(lambda: depth(founder, queue) >= len(NUMBERS))
    assert released(founder, exchange, queue, due_s, left=120) == NUMBERS

    home.kill()
    await_status(founder, newer, messages_delayed=30)
    send(last, exchange, NUMBERS, 100)
    assert released(founder, exchange, queue, left=120) == NUMBERS
