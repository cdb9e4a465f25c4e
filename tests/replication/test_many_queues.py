"""More replicas start, or fail over, at once than the links between slow nodes carry in a time-out."""

import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from broker.calls import cluster_protocol
from broker.calls.queue_states import QueueState
from broker.definitions.records import Change, Queue
from broker.native.batch import Batch
from broker.replication.leader import SILENCE_MAX_S
from broker.worker import cluster as worker_cluster
from tests.replication.simulation.network import Mesh
from tests.replication.simulation.world import NODES, STEP_S, Worker, World

QUEUES = [Queue("/", f"q{number}", number, "quorum") for number in range(100, 400)]
RECORDS_IN_A_STEP = 4  # On each link.


class SlowWorld(World):
    def __init__(self):
        super().__init__(random.Random(0))
        self.is_calm, self.hung = True, set()
        self.states = {self.state.queue_id: self.state}
        self.workers = {}
        for name in NODES:
            self.add_worker(name)
        self.set_states([QueueState(queue.id, "a", NODES, 2, 2) for queue in QUEUES])

    def add_worker(self, name):
        worker = Worker(self, name)
        for queue in QUEUES:
            worker.routes.catalog.apply(Change(queue))
        for other in self.workers.values():
            worker.mesh.dial(other.mesh)
            other.mesh.dial(worker.mesh)
        self.workers[name] = worker
        return worker

    def set_states(self, states):
        states = [replace(state, revision=state.revision + 1) for state in states]
        self.states.update((state.queue_id, state) for state in states)
        self.tell(cluster_protocol.SetStates(states))

    def step(self):
        self.now_s += STEP_S
        proposals, self.proposals = self.proposals, []
        won = {
            one.queue_id: one for _, one in proposals if one.revision == self.states[one.queue_id].revision
        }
        self.set_states(won.values())
        for worker in self.workers.values():
            worker.scheduler.elapsed_s = self.now_s
            for end in worker.mesh.ends:
                for _ in range(min(RECORDS_IN_A_STEP, len(end.arriving))):
                    end.deliver_one()
            if worker.name not in self.hung:
                worker.store.step(worker.host.context.persistent)
            while worker.news:
                call = worker.news.popleft()
                worker.handlers[type(call)](call)
            worker.scheduler.run_due()

    def until(self, is_so, within_s):
        """Returns how long it took."""
        began_s = self.now_s
        while not is_so():
            assert self.now_s - began_s < within_s, "it never happened"
            self.step()
        return self.now_s - began_s

    def settle(self, *nodes):
        def serves(queue):
            state = self.states[queue.id]
            return state.in_sync.keys() == set(nodes) and queue.id in self.workers[state.leader].host.hosted

        return self.until(lambda: all(map(serves, QUEUES)), 100)

    def publish(self, queue):
        """Returns a list that gets its receipt."""
        message, receipts = Batch(), []
        message.add(b"", queue.name.encode(), b"\0\0", b"body")
        receipt = SimpleNamespace(part_done=lambda safe, refused=(): receipts.append(safe))
        self.workers["b"].routes.link_to(queue).enqueue(queue.id, message, receipt)
        return receipts

    def epochs(self):
        return {self.states[queue.id].epoch for queue in QUEUES}


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr(worker_cluster, "Mesh", Mesh)
    return SlowWorld()


def test_new_queues_all_come_to_serve_with_no_election(world):
    receipts = [world.publish(queue) for queue in QUEUES[::10]]

    assert world.settle(*NODES) > 2 * SILENCE_MAX_S

    world.until(lambda: all(receipts), 60)
    assert receipts == [[True]] * len(receipts)
    assert world.epochs() == {1}


def test_a_leader_that_is_taking_up_many_queues_keeps_them(world):
    world.settle(*NODES)

    world.set_states([replace(world.states[queue.id], leader="b", epoch=2) for queue in QUEUES])

    assert world.settle(*NODES) > 2 * SILENCE_MAX_S
    assert world.epochs() == {2}


def test_a_follower_whose_disk_hangs_is_dropped_as_soon_as_ever(world):
    world.settle(*NODES)
    world.hung.add("c")

    receipts = world.publish(QUEUES[0])

    world.until(lambda: receipts, SILENCE_MAX_S + 2)
    assert receipts == [True]


@pytest.mark.long
def test_a_dead_nodes_queues_all_fail_over_once_and_take_it_back_when_it_returns(world, caplog):
    receipts = [world.publish(queue) for queue in QUEUES]
    world.settle(*NODES)
    world.until(lambda: all(receipts), 60)
    del world.workers["a"]
    world.live.remove("a")
    world.tell(cluster_protocol.SetPeers(world.peers()))
    for worker in world.workers.values():
        for end in [end for end in worker.mesh.ends if end.node_id == "a"]:
            end.close()

    world.settle("b", "c")
    world.until(lambda: not any(end.arriving for one in world.workers.values() for end in one.mesh.ends), 60)

    assert "without word" not in caplog.text
    assert world.epochs() == {2}
    world.live.add("a")
    returned = world.add_worker("a")
    world.tell(cluster_protocol.SetPeers(world.peers()))
    returned.news.append(cluster_protocol.SetStates(list(world.states.values())))
    world.settle(*NODES)
    assert world.epochs() == {2}
