"""Several registries on one real etcd, with no nodes around them."""

import contextlib
import itertools
import random

import pytest
import trio
from msgspec.structs import replace

from broker.amqp.errors import NotFound, PreconditionFailed, ResourceError
from broker.cluster import keys, layout
from broker.cluster import registry as registry_module
from broker.cluster import view as view_module
from broker.cluster.definitions import forget_node, import_definitions
from broker.cluster.etcd import answers, requests
from broker.cluster.etcd.client import Etcd
from broker.cluster.etcd.errors import Unavailable
from broker.cluster.keys import NodeRecord
from broker.cluster.registry import ClusterRegistry
from broker.cluster.state_writer import StateWriter, swap
from broker.cluster.view import View
from broker.config.settings import Settings
from broker.definitions import accounts, topology
from broker.definitions.records import Binding, Change, Exchange, GlobalParameter, Policy, Queue, Vhost
from broker.definitions.registry import Registry
from broker.definitions.storage import SqliteStorage
from broker.ipc.trio_control import wait_for
from tests.cluster.outside_etcd import OutsideEtcd


class Member:
    def __init__(self, name, url):
        self.name, self.etcd = name, Etcd([url])
        self.view = View(self.etcd)
        self.registry = ClusterRegistry(self.view, name, 2, "client-local")
        self.change, self.catalog = self.registry.change, self.registry.catalog
        self.told = []
        self.registry.on_own_changes = self.told.extend

    @property
    def vhost(self):
        return self.catalog.vhosts["/"]

    def contents(self):
        return {record.key: record for record in self.catalog.records()}

    async def tell(self, other):
        told, self.told[:] = list(self.told), []
        await other.registry.take_unstored(self.name, told)

    async def catch_up(self):
        await self.view.reach((await self.etcd.get(layout.HEAD)).revision)

    async def declare(self, name, **fields):
        await self.change(lambda edit: topology.declare_queue(edit, Queue("/", name, **fields)))

    async def bind(self, source, queue, connection=0):
        await self.change(
            lambda edit: topology.bind(edit, Binding("/", source, "queue", queue, b""), connection)
        )


@pytest.fixture(scope="module")
def server(tmp_path_factory, etcd_binary):
    with OutsideEtcd(tmp_path_factory.mktemp("etcd")) as running:
        yield running


@pytest.fixture
async def join(server, nursery):
    members = []

    async def join_one(name):
        member = Member(name, server.urls[0])
        record = keys.encode(NodeRecord(name, name, "localhost", 1, 2, 3))
        wipe = [] if members else [requests.delete_prefix(keys.ROOT)]
        await member.etcd.transact([], wipe)
        await member.etcd.transact([], [requests.put(keys.NODES + name, record)])
        nursery.start_soon(member.view.run, member.registry.settled, member.registry.take_update)
        nursery.start_soon(member.registry.run)
        await member.view.changed.until(lambda: member.view.revision)
        members.append(member)
        return member

    yield join_one
    for member in members:
        member.etcd.disconnect()


@pytest.fixture
async def pair(join):
    a, b = await join("a"), await join("b")
    await a.change(lambda edit: accounts.add_defaults(edit, Settings()))
    await b.catch_up()
    return a, b


def declare_many(edit, count):
    for number in range(count):
        topology.declare_queue(edit, Queue("/", f"q{number}"))
        topology.bind(edit, Binding("/", "amq.direct", "queue", f"q{number}", b"key"))


async def test_changes_that_race_on_several_nodes_each_count_once(pair):
    def add_one(edit):
        before = edit.catalog.global_parameters.get("count")
        edit.put(GlobalParameter("count", (before.value if before else 0) + 1))

    for outcome in [member.registry.propose(add_one) for member in pair for _ in range(20)]:
        await wait_for(outcome)
    for member in pair:
        await member.catch_up()
        assert member.catalog.global_parameters["count"].value == 40


async def test_of_two_nodes_that_declare_one_name_differently_one_is_refused(pair):
    outcomes = [
        member.registry.propose(
            lambda edit, durable=durable: topology.declare_queue(edit, Queue("/", "q", durable=durable))
        )
        for member, durable in zip(pair, (True, False), strict=True)
    ]
    with pytest.raises(PreconditionFailed, match="inequivalent arg 'durable'"):
        for outcome in outcomes:
            await wait_for(outcome)


async def test_random_changes_on_two_nodes_leave_both_with_what_a_newcomer_loads(pair, join):
    rng = random.Random(7)

    def any_rule():
        exchange, queue = f"x{rng.randrange(3)}", f"q{rng.randrange(4)}"
        binding, auto_delete = Binding("/", exchange, "queue", queue, b""), rng.random() < 0.5
        return rng.choice(
            [
                lambda edit: topology.declare_exchange(
                    edit, Exchange("/", exchange, "fanout", auto_delete=auto_delete)
                ),
                lambda edit: topology.declare_queue(edit, Queue("/", queue)),
                lambda edit: topology.bind(edit, binding),
                lambda edit: topology.bind(edit, binding),
                lambda edit: topology.unbind(edit, binding),
                lambda edit: topology.delete_exchange(edit, "/", exchange),
                lambda edit: topology.delete_queue(edit, edit.catalog.vhost("/").queue(queue).id),
            ]
        )

    for outcome in [rng.choice(pair).registry.propose(any_rule()) for _ in range(300)]:
        with contextlib.suppress(NotFound, PreconditionFailed):
            await wait_for(outcome)
    newcomer = await join("c")
    assert newcomer.view.states.keys() == newcomer.catalog.queues_by_id.keys()
    assert len(newcomer.view.records) == len(newcomer.contents())
    for member in pair:
        await member.catch_up()
        assert member.contents() == newcomer.contents()


async def test_changes_that_wait_together_share_a_transaction(pair):
    a, _ = pair
    before = a.view.head
    rules = [lambda edit, n=n: topology.declare_queue(edit, Queue("/", f"q{n}")) for n in range(200)]
    for outcome in list(map(a.registry.propose, rules)):
        assert await wait_for(outcome)
    assert a.view.head - before <= 2


async def test_a_change_beyond_etcds_limits_is_made_while_another_node_keeps_writing(pair, nursery):
    a, b = pair

    async def keep_writing():
        for number in range(5):
            await b.declare(f"other{number}")

    nursery.start_soon(keep_writing)
    await a.change(lambda edit: declare_many(edit, layout.WRITES_MAX // 2))
    await a.view.changed.until(lambda: "other4" in a.vhost.queues)
    await b.catch_up()
    assert len(b.vhost.bindings_from["amq.direct"]) == layout.WRITES_MAX // 2
    await b.change(lambda edit: accounts.delete_vhost(edit, "/"))
    await a.catch_up()
    assert (a.catalog.vhosts, a.view.states) == ({}, {})


@pytest.fixture
def interrupted(pair, monkeypatch):
    """Has the first node stop after some writes of a change of three parts. Setting `resumed` revives it."""
    monkeypatch.setattr(layout, "WRITES_MAX", 4)
    monkeypatch.setattr(registry_module, "ABANDONED_AFTER_S", 0.2)
    a, b = pair
    transact_on_a, transact_on_b = a.etcd.transact, b.etcd.transact

    async def interrupt(writes):
        stopped, resumed, counter = trio.Event(), trio.Event(), itertools.count()

        async def stopping(*arguments):
            if next(counter) == writes:
                stopped.set()
                await resumed.wait()
            return await transact_on_a(*arguments)

        async def not_too_early(*arguments):
            await stopped.wait()
            return await transact_on_b(*arguments)

        monkeypatch.setattr(a.etcd, "transact", stopping)
        monkeypatch.setattr(b.etcd, "transact", not_too_early)
        outcome = a.registry.propose(lambda edit: declare_many(edit, 3))
        await stopped.wait()
        return outcome, resumed

    return interrupt


@pytest.mark.parametrize("writes", range(1, 8))
async def test_a_large_change_whose_node_dies_is_made_whole_or_not_at_all(pair, interrupted, writes):
    _, b = pair
    seen = []

    async def count_queues(_):
        seen.append(len(b.vhost.queues))

    b.registry.watchers.append(count_queues)
    await interrupted(writes)
    await b.catch_up()
    await b.view.changed.until(lambda: not b.view.staged)
    await b.catch_up()
    assert seen == ([3] if writes >= 4 else [])
    assert len(b.view.states) == len(b.vhost.bindings_from.get("amq.direct", ())) == sum(seen)


@pytest.mark.parametrize("writes", [2, 5])
async def test_a_large_change_whose_node_was_taken_for_dead_is_made_once(pair, interrupted, join, writes):
    a, b = pair
    outcome, resumed = await interrupted(writes)
    newcomer = await join("c")
    await newcomer.declare("other")
    resumed.set()
    await wait_for(outcome)
    for member in (a, b, newcomer):
        await member.catch_up()
        assert sorted(member.vhost.queues) == ["other", "q0", "q1", "q2"]
        assert member.view.states.keys() == member.catalog.queues_by_id.keys()


async def test_large_values_are_split_and_one_too_large_is_refused(pair):
    a, _ = pair
    await a.change(lambda edit: [edit.put(GlobalParameter(f"p{n}", "x" * 900_000)) for n in range(3)])
    with pytest.raises(PreconditionFailed, match="too large for a cluster"):
        await a.change(lambda edit: edit.put(GlobalParameter("huge", "x" * 2_000_000)))
    assert set(a.catalog.global_parameters) == {"p0", "p1", "p2"}


async def test_a_write_whose_answer_was_lost_is_made_once(pair, monkeypatch):
    a, _ = pair
    transact = a.etcd.transact

    async def losing_the_answer(*arguments):
        monkeypatch.undo()
        await transact(*arguments)
        raise Unavailable("timed out")

    monkeypatch.setattr(a.etcd, "transact", losing_the_answer)
    assert await a.change(lambda edit: topology.declare_queue(edit, Queue("/", "q"))) is True


async def test_without_a_majority_only_short_lived_queues_can_be_declared(pair, monkeypatch):
    a, _ = pair
    monkeypatch.setattr(view_module, "SILENCE_MAX_S", 0)
    a.etcd.use([])
    refused = a.registry.propose(lambda edit: topology.declare_queue(edit, Queue("/", "q")))
    await a.declare("amq.gen-1", exclusive_to=1, owner=0)
    with pytest.raises(ResourceError, match="no majority"):
        await wait_for(refused)
    assert list(a.vhost.queues) == ["amq.gen-1"]


async def test_a_node_that_missed_compacted_changes_loads_them(pair, server):
    a, b = pair
    await a.change(lambda edit: declare_many(edit, 3))
    await b.catch_up()
    b.etcd.use([])
    await a.change(lambda edit: accounts.delete_vhost(edit, "/"))
    await a.change(lambda edit: accounts.add_vhost(edit, Vhost("/"), Settings()))
    await a.change(lambda edit: declare_many(edit, 2))
    await a.etcd.call(requests.compact(a.view.head), answers.Answer)
    b.etcd.use(server.urls)
    await b.catch_up()
    assert (b.contents(), b.view.states) == (a.contents(), a.view.states)
    assert b.catalog.queues_by_id == a.catalog.queues_by_id


async def test_server_named_exclusive_queues_reach_the_others_without_etcd(pair):
    a, b = pair
    before = (await a.etcd.range(keys.ROOT)).revision
    await a.declare("amq.gen-1", exclusive_to=1, owner=1)
    await a.bind("amq.fanout", "amq.gen-1", 1)
    await a.tell(b)
    assert b.contents() == a.contents()
    assert b.registry.state_of(b.vhost.queues["amq.gen-1"].id).leader == "a"
    await a.change(lambda edit: topology.delete_exclusive_queues(edit, 1))
    await a.tell(b)
    assert (b.vhost.queues, b.vhost.bindings_from, b.registry.states()) == ({}, {}, [])
    assert (await a.etcd.range(keys.ROOT)).revision == before


async def test_a_binding_that_arrives_after_its_exchange_was_deleted_is_dropped(pair):
    a, b = pair
    await a.change(lambda edit: topology.declare_exchange(edit, Exchange("/", "x", "fanout")))
    await a.declare("amq.gen-1", exclusive_to=1, owner=0)
    await a.bind("x", "amq.gen-1", 1)
    await b.catch_up()
    await b.change(lambda edit: topology.delete_exchange(edit, "/", "x"))
    await a.tell(b)
    await a.catch_up()
    assert a.vhost.bindings_from == b.vhost.bindings_from == {}


async def test_an_auto_delete_exchange_goes_with_the_last_short_lived_queue_of_any_node(pair):
    a, b = pair
    await a.change(
        lambda edit: topology.declare_exchange(edit, Exchange("/", "x", "fanout", auto_delete=True))
    )
    for connection, (member, other) in enumerate([(a, b), (b, a)], 1):
        await member.catch_up()
        await member.declare(f"amq.gen-{connection}", exclusive_to=connection, owner=0)
        await member.bind("amq.fanout", f"amq.gen-{connection}", connection)
        await member.tell(other)
        await member.bind("x", f"amq.gen-{connection}", connection)
    await a.catch_up()
    assert a.contents() == b.contents()
    await a.change(lambda edit: topology.delete_exclusive_queues(edit, 1))
    assert "x" in a.vhost.exchanges
    await b.change(lambda edit: topology.delete_exclusive_queues(edit, 2))
    await a.catch_up()
    assert "x" not in a.vhost.exchanges
    assert (a.vhost.queues, a.vhost.bindings_from, a.view.states) == ({}, {}, {})


async def test_a_whole_telling_replaces_what_a_node_had_told(pair):
    a, b = pair
    await a.declare("amq.gen-1", exclusive_to=1, owner=0)
    await a.bind("amq.fanout", "amq.gen-1", 1)
    await a.tell(b)
    await a.change(lambda edit: topology.delete_exclusive_queues(edit, 1))
    await a.declare("amq.gen-2", exclusive_to=2, owner=0)
    await b.registry.take_unstored("a", list(map(Change, a.registry.shared.records_of("a"))), whole=True)
    assert b.contents() == a.contents()


async def test_a_proposal_on_an_old_revision_or_a_deleted_queue_changes_nothing(pair):
    a, _ = pair
    await a.declare("q")
    (state,) = a.view.states.values()
    assert await StateWriter(a.view).change(lambda: [replace(state, epoch=1)])
    assert await swap(a.etcd, [replace(state, epoch=2)]) == []
    (state,) = a.view.states.values()
    assert state.epoch == 1
    await a.change(lambda edit: topology.delete_queue(edit, state.queue_id))
    assert await swap(a.etcd, [state]) == []


async def test_imported_queues_keep_their_ids_and_stay_on_their_node(join, tmp_path):
    a = await join("a")
    with contextlib.closing(SqliteStorage(tmp_path / "definitions")) as storage:
        single = Registry(storage, 3)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(single.run)
            await single.change(lambda edit: (accounts.add_defaults(edit, Settings()), declare_many(edit, 3)))
            nursery.cancel_scope.cancel()
    for _ in range(2):
        await import_definitions(a.etcd, tmp_path / "definitions", "a")
    await a.catch_up()
    assert a.contents().keys() == {record.key for record in single.catalog.records()}
    assert {key: state.replicas for key, state in a.view.states.items()} == dict.fromkeys(
        single.catalog.queues_by_id, ("a",)
    )


async def test_forgetting_a_node_deletes_what_only_it_held_and_says_so(pair):
    a, b = pair
    await b.change(lambda edit: edit.put(Policy("/", "ha", "^mirrored", {"ha-mode": "all"})))
    await b.declare("lone")
    await b.bind("amq.fanout", "lone")
    await b.declare("mirrored")
    await a.declare("elsewhere")
    await a.etcd.transact([], [requests.delete(keys.NODES + "b")])
    assert await forget_node(a.etcd, "b") == [
        "queue 'lone' in vhost '/' is deleted, with its messages",
        "queue 'mirrored' in vhost '/' goes on from a replica that was not in sync, and may lack messages",
    ]
    await a.catch_up()
    assert (set(a.vhost.queues), a.vhost.bindings_from) == ({"mirrored", "elsewhere"}, {})
    assert {state.replicas for state in a.view.states.values()} == {("a",)}
    assert await forget_node(a.etcd, "b") == []
