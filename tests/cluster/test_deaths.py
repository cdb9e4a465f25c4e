"""Judging that a node has died, and hurrying etcd's election, against a real etcd."""

import socket

import pytest
import trio

from broker.cluster import deaths, keys
from broker.cluster.etcd import answers, election, requests
from broker.cluster.etcd.client import Etcd
from broker.cluster.etcd.errors import Unavailable
from broker.cluster.keys import NodeRecord
from broker.cluster.layout import Live
from broker.cluster.view import View
from tests.cluster.outside_etcd import OutsideEtcd
from tests.support.waiting import PATIENCE_S

KEY = keys.LIVE + "n"


@pytest.fixture(scope="module")
def server(etcd_binary, tmp_path_factory):
    with OutsideEtcd(tmp_path_factory.mktemp("etcd")) as running:
        yield running


@pytest.fixture
async def view(server):
    view = View(Etcd(server.urls))
    view.live["n"] = Live(1, 1)
    view.revision = (await view.etcd.transact([], [requests.put(KEY, b"")])).revision
    yield view
    view.etcd.disconnect()


@pytest.fixture
def port():
    """It refuses connections until it listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


async def keeps_its_lease(view, port, is_reached):
    await deaths.declare_dead(
        view, NodeRecord("n", "n", "127.0.0.1", port.getsockname()[1], 0, 0), is_reached
    )
    return await view.etcd.get(KEY) is not None


async def nobody():
    return False


async def test_a_node_that_refuses_connections_loses_its_lease(view, port):
    assert not await keeps_its_lease(view, port, nobody)


async def test_a_node_that_is_too_busy_even_to_accept_keeps_it(view, port):
    port.listen()
    assert await keeps_its_lease(view, port, nobody)


async def test_a_node_that_another_still_reaches_keeps_it(view, port):
    async def another():
        return True

    assert await keeps_its_lease(view, port, another)


async def test_a_node_that_starts_again_during_the_verdict_keeps_its_new_one(view, port):
    async def starts():
        port.listen()
        view.revision = (await view.etcd.transact([], [requests.put(KEY, b"again")])).revision
        return False

    assert await keeps_its_lease(view, port, starts)


async def statuses(urls):
    found = []
    for url in urls:
        client = Etcd([url])
        found.append(await client.call(requests.status(), answers.Status, PATIENCE_S))
        client.disconnect()
    return found


@pytest.mark.long
async def test_a_survivor_is_made_to_stand_and_a_leader_that_lives_is_left_alone(
    etcd_binary, tmp_path, monkeypatch
):
    # Left to themselves, the members would not vote within the time that they are given.
    monkeypatch.setattr(election, "PATIENCE_S", 8)
    monkeypatch.setattr(election, "ANSWER_S", 4)
    with OutsideEtcd(tmp_path, 3, ["--heartbeat-interval=500", "--election-timeout=10000"]) as three:
        voters = dict(zip(three.urls, three.peer_urls, strict=True))
        before = await statuses(voters)
        assert await election.ensure_leader(voters, 2, None)
        assert [one.term for one in await statuses(voters)] == [one.term for one in before]

        leader = next(at for at, one in enumerate(before) if one.leader == one.header.member_id)
        three.kill(leader)
        del voters[three.urls[leader]]
        assert not await election.ensure_leader(dict(list(voters.items())[:1]), 2, None)
        assert await election.ensure_leader(voters, 2, None)


async def test_a_call_that_is_abandoned_fails_at_once_and_keeps_to_its_member(port):
    port.listen()
    urls = [f"http://127.0.0.1:{port.getsockname()[1]}", "unix:/nonexistent"]
    etcd = Etcd(urls)

    async def keep_abandoning():
        while True:
            await trio.sleep(0.01)
            etcd.abandon_calls()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(keep_abandoning)
        with pytest.raises(Unavailable, match="leader changed"):
            await etcd.transact([], [])
        nursery.cancel_scope.cancel()
    assert etcd.endpoints == urls
