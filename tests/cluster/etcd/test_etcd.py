"""The client against a real etcd, which would silently ignore a misspelt field."""

import contextlib
import uuid

import pytest
import trio

from broker.cluster.etcd import answers, requests
from broker.cluster.etcd.client import Etcd, Guard
from broker.cluster.etcd.errors import Compacted, EtcdError, Foreign, Full, Refused, Unavailable
from broker.cluster.etcd.requests import absent, delete, delete_prefix, nested, present, put, unchanged
from tests.cluster.outside_etcd import OutsideEtcd
from tests.support.node import claim_port
from tests.support.waiting import PATIENCE_S


@pytest.fixture(scope="module")
def server(etcd_binary, tmp_path_factory):
    with OutsideEtcd(tmp_path_factory.mktemp("etcd")) as running:
        yield running


@pytest.fixture
def three(etcd_binary, tmp_path):
    with OutsideEtcd(tmp_path, 3) as running:
        yield running


@pytest.fixture
async def etcd(server):
    client = Etcd(server.urls)
    yield client
    client.disconnect()


@pytest.fixture
def under():
    return f"/{uuid.uuid4().hex}/"


async def write(etcd, *operations):
    with trio.fail_after(PATIENCE_S):
        while True:
            with contextlib.suppress(Unavailable):
                return (await etcd.transact([], operations)).revision
            await trio.sleep(0.05)


async def until(check):
    with trio.fail_after(PATIENCE_S):
        while not check():
            await trio.sleep(0.01)


class Mirror(dict):
    snapshots = 0

    async def load(self, snapshot):
        self.snapshots += 1
        self.clear()
        self.update({entry.key: entry.value for entry in snapshot.entries})

    async def apply(self, events):
        for event in events:
            if event.deleted:
                del self[event.entry.key]
            else:
                self[event.entry.key] = event.entry.value


async def test_any_key_and_value_read_back_with_their_revision(etcd, under):
    key, value = under + 'é \0"', bytes(range(256))
    revision = await write(etcd, put(key, value), put(under + "empty", b""))

    entry = await etcd.get(key)
    assert (entry.key, entry.value, entry.revision) == (key, value, revision)
    assert (await etcd.get(under + "empty")).value == b""
    assert await etcd.get(under + "missing") is None


async def test_each_comparison_can_hold_and_can_fail(etcd, under):
    key, other = under + "a", under + "b"
    revision = await write(etcd, put(key, b"1"))
    pairs = [
        (unchanged(key, revision), unchanged(key, revision - 1)),
        (absent(other), absent(key)),
        (present(key), present(other)),
        (requests.none_written_after(under, revision), requests.none_written_after(under, revision - 1)),
    ]
    for holds, fails in pairs:
        assert (await etcd.transact([holds], [])).succeeded
        refused = await etcd.transact([holds, fails], [put(key, b"2")])
        assert not refused.succeeded
        assert (await etcd.get(key)).value == b"1"


async def test_nested_transactions_succeed_and_fail_on_their_own(etcd, under):
    await write(etcd, put(under + "taken", b"old"))
    swaps = [nested([absent(under + name)], [put(under + name, b"new")]) for name in ("taken", "free")]

    outcome = await etcd.transact([], swaps)

    assert [one.nested.succeeded for one in outcome.responses] == [False, True]
    assert [entry.value for entry in (await etcd.range(under)).entries] == [b"new", b"old"]


async def test_deleting_a_prefix_spares_its_neighbours(etcd, under):
    await write(etcd, *(put(under + name, b"") for name in ("a", "a/", "a/ÿ", "a0", "b")))
    await write(etcd, delete_prefix(under + "a/"), delete(under + "b"))
    assert [entry.key for entry in (await etcd.range(under)).entries] == [under + "a", under + "a0"]


async def test_all_pages_of_a_range_are_of_one_revision(etcd, under, nursery):
    names = [f"{under}{number:02}" for number in range(40)]

    async def rewrite():
        for turn in range(10**6):
            await write(etcd, *(put(name, b"%d" % turn) for name in names))

    await write(etcd, *(put(name, b"first") for name in names))
    nursery.start_soon(rewrite)
    revision, entries = await etcd.range(under, page_size=2)

    assert [entry.key for entry in entries] == names
    assert len({entry.value for entry in entries}) == 1
    assert entries[0].revision <= revision < (await etcd.get(names[0])).revision


@pytest.mark.parametrize(
    "operations",
    [
        [put(f"/many/{number}", b"") for number in range(requests.OPERATIONS_MAX + 1)],
        [put("/large", bytes(requests.REQUEST_SIZE_MAX + 1))],
        [put("/huge", bytes(3 * 2**20))],
        [put("/twice", b""), put("/twice", b"")],
    ],
    ids=["many", "large", "huge", "twice"],
)
async def test_what_etcd_will_never_take_is_refused_and_not_undecided(etcd, operations):
    with pytest.raises(Refused):
        await etcd.transact([], operations)


async def test_a_revoked_lease_takes_its_key_and_cannot_be_renewed(etcd, under):
    lease = await etcd.grant_lease(60)
    await write(etcd, put(under, b"", lease))
    assert (await etcd.get(under)).lease == lease
    assert await etcd.renew_lease(lease)

    await etcd.revoke_lease(lease)
    await etcd.revoke_lease(lease)

    assert await etcd.get(under) is None
    assert not await etcd.renew_lease(lease)


async def test_a_watch_gives_each_change_once_across_reconnections(etcd, under, nursery):
    seen = []

    async def note(events):
        seen.extend((event.entry.revision, event.deleted) for event in events)

    nursery.start_soon(etcd.watch, under, await write(etcd, put(under + "before", b"")), note)
    expected = []
    for turn in range(6):
        expected.append((await write(etcd, delete(under) if turn % 2 else put(under, b"")), bool(turn % 2)))
        await until(lambda: len(seen) >= len(expected))
        etcd.disconnect()
    assert seen == expected


async def test_a_watch_from_a_compacted_revision_says_so(etcd, under):
    first = await write(etcd, put(under, b"1"))
    await etcd.call(requests.compact(await write(etcd, put(under, b"2"))), answers.Answer)
    with pytest.raises(Compacted), trio.fail_after(PATIENCE_S):
        await etcd.watch(under, first, Mirror().apply)


async def test_following_sees_a_delete_at_the_very_revision_that_was_compacted(server, etcd, under, nursery):
    follower, mirror = Etcd(server.urls), Mirror()
    await write(etcd, put(under + "doomed", b""), put(under + "kept", b""))
    nursery.start_soon(follower.follow, under, mirror.load, mirror.apply)
    await until(lambda: len(mirror) == 2)

    follower.use([])
    await etcd.call(requests.compact(await write(etcd, delete(under + "doomed"))), answers.Answer)
    follower.use(server.urls)

    await until(lambda: list(mirror) == [under + "kept"])
    assert mirror.snapshots == 2


async def test_a_dead_endpoint_is_passed_over_even_by_a_write(server, under):
    port, claim = claim_port()
    with claim:
        client = Etcd([f"http://127.0.0.1:{port}", *server.urls])
        assert (await client.transact([], [put(under, b"")])).succeeded
        with pytest.raises(Unavailable, match="refused"):
            await Etcd([f"http://127.0.0.1:{port}"]).get(under)
    client.disconnect()


@pytest.mark.parametrize(
    "reply", [b"", b"nonsense\r\n\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n<>"]
)
async def test_a_write_without_a_proper_answer_is_not_sent_again(server, etcd, under, nursery, reply):
    async def answer(stream):
        await stream.receive_some()
        await stream.send_all(reply)

    (listener,) = await nursery.start(
        lambda task_status: trio.serve_tcp(answer, 0, host="127.0.0.1", task_status=task_status)
    )
    client = Etcd([f"http://127.0.0.1:{listener.socket.getsockname()[1]}", *server.urls])
    with pytest.raises(Unavailable):
        await client.transact([], [put(under, b"")])
    assert await etcd.get(under) is None


async def test_nothing_is_written_to_an_etcd_that_the_guard_refuses(server, etcd, under):
    def check(value):
        if value != b"ours":
            raise Foreign("not ours")

    client = Etcd(server.urls, guard=Guard(under + "id", check))
    with pytest.raises(Foreign):
        await client.transact([], [put(under, b"")])
    assert await etcd.get(under) is None

    await write(etcd, put(under + "id", b"ours"))
    assert (await client.transact([], [put(under, b"")])).succeeded
    client.disconnect()


async def test_a_learner_is_added_moved_and_removed_and_not_promoted_unseen(three):
    client = Etcd(three.urls)
    (port, claim), (other_port, other_claim) = claim_port(), claim_port()
    with claim, other_claim, trio.fail_after(PATIENCE_S):
        added = None
        while not added:
            with contextlib.suppress(Refused):  # etcd wants its members to have been connected for 5 s.
                added = await client.call(requests.add_learner(f"http://127.0.0.1:{port}"), answers.Members)
            await trio.sleep(0.1)
        (learner,) = [one for one in await client.members() if one.is_learner]
        with pytest.raises(Refused, match="in sync with leader"):
            await client.call(requests.promote_member(learner.id), answers.Answer)
        await client.call(requests.move_member(learner.id, f"http://127.0.0.1:{other_port}"), answers.Answer)
        assert [f"http://127.0.0.1:{other_port}"] in [one.peer_urls for one in await client.members()]
        await client.call(requests.remove_member(learner.id), answers.Answer)
    assert sorted(one.name for one in await client.members()) == ["m0", "m1", "m2"]

    status = await client.call(requests.status(), answers.Status)
    members = {one.id: int(one.name[1]) for one in await client.members()}
    heir = next(one for one in members if one != status.leader)
    leader = Etcd([three.urls[members[status.leader]]])
    await leader.call(requests.transfer_leadership(heir), answers.Answer)
    assert (await leader.call(requests.status(), answers.Status)).leader == heir


@pytest.mark.parametrize("fault", ["kill", "freeze"])
async def test_following_goes_on_when_its_member_fails(three, nursery, fault):
    follower, writer, mirror = Etcd(three.urls), Etcd(three.urls[1:]), Mirror()
    nursery.start_soon(follower.follow, "/", mirror.load, mirror.apply)
    await write(writer, put("/a", b"1"))
    await until(lambda: mirror)

    getattr(three, fault)(0)
    await write(writer, put("/a", b"2"))

    await until(lambda: mirror == {"/a": b"2"})


async def test_a_minority_serves_no_read(three):
    three.kill(1)
    three.kill(2)
    with pytest.raises(Unavailable):
        await Etcd(three.urls).call(requests.get("/"), answers.Page, 1)


async def test_a_full_etcd_takes_writes_again_after_compacting(etcd_binary, tmp_path):
    with OutsideEtcd(tmp_path, flags=["--quota-backend-bytes=1000000"]) as small:
        client = Etcd(small.urls)
        with pytest.raises(Full), trio.fail_after(PATIENCE_S):
            while True:
                await client.transact([], [put("/a", bytes(100_000))])
        status = await client.call(requests.status(), answers.Status)
        await client.call(requests.compact(status.revision), answers.Answer)
        await client.call(requests.defragment(), answers.Answer)
        (alarm,) = (await client.call(requests.list_alarms(), answers.Alarms)).alarms
        await client.call(requests.clear_space_alarm(alarm.member), answers.Answer)

        assert (await client.transact([], [put("/a", b"")])).succeeded
        assert (await client.call(requests.status(), answers.Status)).size_bytes < status.size_bytes


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (b'{"error": "etcdserver: request timed out", "code": 14}', Unavailable),
        (b'{"code": 2, "message": "context deadline exceeded"}', Unavailable),
        (b'{"error": {"grpc_code": 14, "message": "etcdserver: no leader"}}', answers.NotTaken),
        (b'{"error": "etcdserver: unhealthy cluster", "code": 14}', Refused),
        (b"<html>", Unavailable),
    ],
)
def test_an_error_says_whether_the_request_may_have_been_applied(body, kind):
    error = answers.failure(body)
    assert isinstance(error, EtcdError)
    assert type(error) is kind
