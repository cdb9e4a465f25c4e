"""The order in which a single node's registry stores, announces and answers."""

import threading

import pytest
import trio
import trio.testing

from broker.amqp.errors import InternalError, ResourceError
from broker.definitions.records import Vhost
from broker.definitions.registry import Registry
from broker.definitions.storage import Snapshot, StorageError
from broker.ipc.trio_control import wait_for


class SlowStorage:
    """Each commit ends when the test says so. A vhost named "bad" cannot be stored."""

    def __init__(self):
        self.begun, self.may_end = [], threading.Semaphore(0)

    def snapshot(self):
        return Snapshot(0, [])

    def compare_and_swap(self, revision, changes):
        self.begun.append(names := [change.record.name for change in changes])
        self.may_end.acquire()
        if "bad" in names:
            raise StorageError("no room")
        return revision + 1


class Bench:
    def __init__(self):
        self.storage, self.announced, self.may_return = SlowStorage(), [], trio.Semaphore(0)
        self.registry = Registry(self.storage, 1)
        self.registry.watchers.append(self.watch)

    async def watch(self, changes):
        self.announced.append([change.record.name for change in changes])
        await self.may_return.acquire()

    def add(self, name):
        return self.registry.propose(lambda edit: edit.put(Vhost(name)))

    def let_all_through(self):
        for _ in range(20):
            self.storage.may_end.release()
            self.may_return.release()


async def until(condition):
    with trio.fail_after(30):
        while not condition():
            await trio.sleep(0.001)


@pytest.fixture
async def bench(nursery):
    made = Bench()
    nursery.start_soon(made.registry.run)
    yield made
    made.let_all_through()


async def test_a_group_is_synced_while_the_one_before_is_announced(bench):
    first = bench.add("a")
    await until(lambda: bench.storage.begun)
    second, third = bench.add("b"), bench.add("c")
    assert bench.announced == []

    bench.storage.may_end.release()
    await until(lambda: bench.storage.begun == [["a"], ["b", "c"]] and bench.announced == [["a"]])
    assert not first.done

    bench.may_return.release()
    await wait_for(first)
    assert (bench.announced, second.done, third.done) == ([["a"]], False, False)

    bench.let_all_through()
    await wait_for(third)
    assert bench.announced == [["a"], ["b", "c"]]


async def test_a_settled_catalog_holds_only_what_is_stored_and_announced(bench, nursery):
    seen = []

    async def look():
        async with bench.registry.settled:
            seen.append((list(bench.registry.catalog.vhosts), list(bench.announced)))

    bench.add("a")
    await until(lambda: bench.storage.begun)
    last = bench.add("b")
    nursery.start_soon(look)
    await trio.testing.wait_all_tasks_blocked()
    bench.let_all_through()
    await wait_for(last)

    assert seen == [(["a"], [["a"]])]


async def test_a_change_that_cannot_be_stored_is_never_announced_and_fails_alone(bench):
    bench.add("a")
    await until(lambda: bench.storage.begun)
    bad, good = bench.add("bad"), bench.add("b")
    bench.let_all_through()
    await wait_for(good)

    assert isinstance(bad.error, ResourceError)
    assert (bench.announced, list(bench.registry.catalog.vhosts)) == ([["a"], ["b"]], ["a", "b"])


async def test_a_bug_in_a_rule_fails_its_request_and_is_logged(bench, caplog):
    def rule(edit):
        edit.put(Vhost("half"))
        raise KeyError("oops")

    with pytest.raises(InternalError):
        await bench.registry.change(rule)

    assert not bench.registry.catalog.vhosts
    assert "Traceback" in caplog.text


async def test_a_successor_gets_the_waiting_proposals_and_the_later_ones_in_order(bench, nursery):
    successor = Bench()
    successor.let_all_through()
    async with bench.registry.settled:
        bench.add("a")
        await trio.testing.wait_all_tasks_blocked()
        bench.add("b")
        bench.registry.forward_to(successor.registry)
    successor.add("c")
    last = bench.add("d")
    nursery.start_soon(successor.registry.run)
    await wait_for(last)

    assert (bench.storage.begun, successor.storage.begun) == ([], [["a", "b", "c", "d"]])
