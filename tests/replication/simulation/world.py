"""Three nodes and one replicated queue, with a publisher and a consumer on each node."""

import itertools
from collections import deque
from types import SimpleNamespace

from msgspec.structs import replace

from broker.calls import cluster_protocol
from broker.calls.queue_states import IDENTITY_BIT, Identity, Peer, QueueState
from broker.definitions.catalog import Catalog
from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Queue, Vhost
from broker.front.routes import Routes
from broker.native.batch import REDELIVERED, Batch
from broker.native.client import ACK, REQUEUE
from broker.queues import links
from broker.queues.context import QueueContext
from broker.queues.host import QueueHost
from broker.queues.storage import LANE_SHIFT
from broker.scheduling import Future, Scheduler
from broker.worker.cluster import WorkerCluster
from tests.replication.simulation.disk import Disk

NODES = ("a", "b", "c")
QUEUE = Queue("/", "q", 7)
STEP_S = 0.1
SERVES_WITHIN_S = 45  # The longest harm lasts 21 s, and its last proposal may take 8 s more.
HARMS = (
    *("crash", "wipe", "freeze", "hang", "deafen", "cut", "isolate", "reset", "hand over", "exile", "rot"),
    *("restart", "restart the store"),
)
_ids = itertools.count(1)


class Worker:
    """One life of a node's worker. It is also its own control channel and its consumer's sink."""

    def __init__(self, world, name):
        self.world, self.name, self.serial = world, name, next(_ids)
        self.scheduler = Scheduler()
        self.scheduler.elapsed_s = world.now_s
        self.routes = Routes(Catalog([Vhost("/"), world.queue]))
        self.host = QueueHost(QueueContext(self.scheduler, self.routes, world.undeclare, started=True))
        self.routes.links[0] = self.host
        self.store = world.disks[name].restart(world.random)
        self.host.context.persistent.connect(self.store)
        self.handlers, self.news = {}, deque()
        front = SimpleNamespace(
            scheduler=self.scheduler, host=self.host, routes=self.routes, worker=0, ids=_ids
        )
        entering = cluster_protocol.EnterCluster(
            Identity("", "", name, "", "", ""), world.peers(), [world.state]
        )
        self.cluster = WorkerCluster(entering, self, None, front, 1, lambda _: world.settings)
        if world.disks[name].shows_damage:
            noted = self.handlers[cluster_protocol.DistrustReplicas](None)
            noted.then(lambda: setattr(world.disks[name], "shows_damage", False))
        self.cluster.start()
        self.mesh, self.link = self.cluster._mesh, self.routes.link_to(world.queue)
        self.frozen_until_s = self.disk_hangs_until_s = self.deaf_until_s = 0
        self.published = self.delivered = 0
        self.consumer, self.unacked = None, {}

    def serve(self, request, handler):
        self.handlers[request] = handler

    def call(self, request):
        self.world.proposals += [
            (self.world.now_s + self.world.etcd_delay_s(), one) for one in request.states
        ]

    def publish(self, priority=0, confirms=True):
        body, message = b"%d %d" % (self.serial, self.published), Batch()
        self.published += 1
        message.add(b"", b"q", b"\x08\0%c" % priority, body)
        self.world.published.add(body)

        def part_done(safe, refused=()):
            (self.world.confirmed if safe and not refused else self.world.nacked).add(body)

        receipt = SimpleNamespace(part_done=part_done) if confirms else None
        self.link.enqueue(QUEUE.id, message, receipt)
        return body

    def restart_store(self):
        self.store = self.world.disks[self.name].restart(self.world.random)
        self.host.context.persistent.connect(self.store)

    def consume(self):
        consumer = self.consumer = next(_ids)
        self.delivered, self.unacked = 0, {}
        answer = self.link.request(links.Subscribe(QUEUE.id, consumer, False, 4), self)
        answer.then(lambda: answer.error and self.notify(links.Notice.CANCELLED))

    def deliver(self, messages, count, size):
        for position in range(count):
            body, entry = messages.body(position), messages.entry(position)
            self.world.deliveries.append((body, bool(entry.flags & REDELIVERED), entry.log_index))
            self.unacked[self.delivered] = body
            self.delivered += 1
        messages.drop()

    def notify(self, notice):
        if notice == links.Notice.CANCELLED:
            self.consumer, self.unacked = None, {}

    def settle(self, number, outcome):
        body = self.unacked.pop(number)
        if outcome == ACK:
            self.world.acked.add(body)
        self.link.settle(self.consumer, number, number + 1, outcome)

    def step(self):
        world, random = self.world, self.world.random
        self.scheduler.elapsed_s = world.now_s
        for end in list(self.mesh.ends):
            if not world.is_cut(end.node_id, self.name):
                for _ in range(
                    len(end.arriving) if random.random() < 0.7 else random.randint(0, len(end.arriving))
                ):
                    end.deliver_one()
            if (
                end.other.closed or end.other.mesh.listener not in world.clusters()
            ) and random.random() < 0.3:
                end.close()
        if world.now_s >= self.disk_hangs_until_s and random.random() < 0.8:
            self.store.step(self.host.context.persistent)
        while self.news and world.now_s >= self.deaf_until_s and random.random() < 0.7:
            call = self.news.popleft()
            self.handlers[type(call)](call)
        self.scheduler.run_due()


class World:
    def __init__(self, random, kind="classic", auto_delete=False, **settings):
        self.queue, self.deletions = replace(QUEUE, type=kind, auto_delete=auto_delete), []
        self.random, self.now_s, self.settings = random, 0.0, QueueSettings(**settings)
        minimum = random.choice((1, 2, 2))
        self.state = QueueState(QUEUE.id, "a", NODES, minimum, minimum, revision=1)
        self.proposals, self.cuts, self.live = [], {}, set(NODES)
        self.published, self.confirmed, self.acked, self.deliveries = set(), set(), set(), []
        self.nacked = set()
        # A run with few kinds of harm goes deeper into each.
        self.harms = random.sample(HARMS, random.choice((2, 3, len(HARMS))))
        self.is_calm = self.has_wiped = False
        self.rotten = {name: set() for name in NODES}  # What each disk has lost to damage.
        self.disks = {name: Disk() for name in NODES}
        self.workers = {}
        for name in NODES:
            self.workers[name] = Worker(self, name)

    def undeclare(self, queue):
        self.deletions.append(queue)
        return Future()

    def peers(self):
        return [Peer(name, "", 0, 1, name in self.live, name, ()) for name in NODES]

    def clusters(self):
        return [worker.cluster for worker in self.workers.values()]

    def etcd_delay_s(self):
        return 0 if self.is_calm else self.random.choice((0, 0.3, 1.5, 8))

    def is_cut(self, sender, receiver):
        return self.cuts.get((sender, receiver), 0) > self.now_s

    def tell(self, call):
        for worker in self.workers.values():
            worker.news.append(call)

    def step(self):
        random = self.random
        self.now_s += STEP_S
        for proposal in [one for one in self.proposals if one[0] <= self.now_s]:
            self.proposals.remove(proposal)
            if proposal[1].revision == self.state.revision:
                self.set_state(proposal[1])
        awake = [worker for worker in self.workers.values() if worker.frozen_until_s <= self.now_s]
        if (live := {worker.name for worker in awake}) != self.live and random.random() < 0.05:
            self.live = live
            self.tell(cluster_protocol.SetPeers(self.peers()))
        for one, other in itertools.permutations(awake, 2):
            is_open = not (self.is_cut(one.name, other.name) or self.is_cut(other.name, one.name))
            if is_open and (other.name, 0) not in one.mesh.outgoing and random.random() < 0.5:
                one.mesh.dial(other.mesh)
        for worker in random.sample(awake, len(awake)):
            self.use(worker)
            worker.step()
        self.check_copies()

    def set_state(self, state):
        self.state = replace(state, revision=state.revision + 1)
        self.tell(cluster_protocol.SetStates([self.state]))

    def use(self, worker):
        random = self.random
        if not self.is_calm and random.random() < 0.15:
            worker.publish()
        if not worker.consumer and (self.is_calm or random.random() < 0.005):
            worker.consume()
        for number in list(worker.unacked):
            if self.is_calm or random.random() < 0.05:
                worker.settle(number, ACK if self.is_calm or random.random() < 0.8 else REQUEUE)

    def do_harm(self):
        random = self.random
        name = random.choice((self.state.leader, *NODES))
        until_s, worker = self.now_s + random.choice((0.5, 3, 9)), self.workers.get(name)
        harm = random.choice(self.harms)
        if not worker or harm == "restart":
            self.workers[name] = Worker(self, name)
        elif harm == "restart the store":
            worker.restart_store()
        elif harm == "crash":
            del self.workers[name]
        elif harm == "wipe" and not self.has_wiped and self.state.floor > 1 and len(self.state.in_sync) > 1:
            self.has_wiped, self.disks[name] = True, Disk()
            self.workers[name] = Worker(self, name)
        elif harm == "rot" and (spared := self.held_by_every_member()):
            self.rot(name, random.choice(sorted(spared)))
        elif harm == "freeze":
            worker.frozen_until_s = until_s
        elif harm == "hang":
            worker.disk_hangs_until_s = until_s
        elif harm == "deafen":
            worker.deaf_until_s = until_s
        elif harm == "cut":
            self.cuts[name, random.choice(NODES)] = until_s
        elif harm == "isolate":
            self.isolate(name, until_s)
        elif harm == "reset" and worker.mesh.ends:
            random.choice(worker.mesh.ends).close()
        elif harm == "hand over" and name in self.state.in_sync:
            self.set_state(replace(self.state, leader=name, epoch=self.state.epoch + 1))
        elif harm == "exile" and name == self.state.leader:
            # It is replaced while it is away, and comes back believing that it leads.
            self.isolate(name, until_s + 9)
            worker.deaf_until_s = until_s + 12
            for other in self.workers.values():
                for end in [end for end in other.mesh.ends if name in (end.node_id, other.name)]:
                    end.close()

    def isolate(self, name, until_s):
        self.cuts.update({pair: until_s for other in NODES for pair in ((name, other), (other, name))})

    def held_by_every_member(self):
        """Only while losing one copy leaves another, whatever is being proposed."""
        if self.state.floor < 2 or len(self.state.in_sync) < 2 or "wipe" in self.harms:
            return set()
        held = set.intersection(*(disk.bodies(QUEUE.id) for disk in self.disks.values()))
        return held.difference(*self.rotten.values())

    def rot(self, name, body, noticed=True):
        """It crashes, and loses one message."""
        self.workers.pop(name, None)
        self.disks[name].sync()
        self.disks[name].lose(QUEUE.id, body)
        self.disks[name].shows_damage |= noticed
        self.rotten[name].add(body)

    def heal(self):
        self.is_calm = True
        for name in NODES:
            self.workers[name] = self.workers.get(name) or Worker(self, name)

    def replica_id_on(self, name):
        identities = self.disks[name].synced.get((QUEUE.id | IDENTITY_BIT) << 8)
        return identities and int.from_bytes(identities[max(identities)].body[:8], "little")

    def check_copies(self):
        """Whoever may lead next has every confirmed message that nobody has acked."""
        state, owed = self.state, self.confirmed - self.acked
        assert not state.in_sync or state.leader in state.in_sync, "a replica that is not in sync leads"
        held = {name: disk.bodies(QUEUE.id) for name, disk in self.disks.items()}
        for name, replica_id in state.in_sync.items():
            if self.replica_id_on(name) == replica_id:
                assert owed <= held[name] | self.rotten[name], f"{name} is in sync and lacks a message"
        assert owed <= set().union(*held.values()), "every disk lacks a message"

    def is_at_rest(self):
        whole = all(self.state.in_sync.get(name) == self.replica_id_on(name) for name in NODES)
        for disk in self.disks.values():
            disk.sync()
        empty = not any(disk.bodies(QUEUE.id) for disk in self.disks.values())
        return whole and empty and self.confirmed <= self.acked

    def is_whole_and_in_sync(self, name):
        replica = self.workers[name].cluster._replicas[QUEUE.id]
        return self.state.in_sync.get(name) == replica.id and not replica.is_damaged

    def check_that_a_majority_serves(self):
        """The faults stop with one node down for good. The others may have to start first."""
        self.is_calm, absent = True, self.random.choice(NODES)
        self.workers.pop(absent, None)
        for name in NODES:
            if name != absent and (name not in self.workers or self.random.random() < 0.5):
                self.workers[name] = Worker(self, name)
        body = self.random.choice(list(self.workers.values())).publish()
        for _ in range(round(SERVES_WITHIN_S / STEP_S)):
            self.step()
            if body in self.nacked:
                body = self.random.choice(list(self.workers.values())).publish()
            elif body in self.confirmed & self.acked:
                return
        assert not any(map(self.is_whole_and_in_sync, self.workers)), f"a majority stalls: {self.state}"

    def run(self, steps):
        for _ in range(steps):
            if self.random.random() < 0.04:
                self.do_harm()
            self.step()
        if steps:
            self.check_that_a_majority_serves()
        self.heal()
        for _ in range(round(120 / STEP_S)):
            self.step()
            if self.is_at_rest():
                return self.check_deliveries()
        raise AssertionError(f"the cluster never came to rest: {self.state}")

    def check_deliveries(self):
        assert {body for body, _, _ in self.deliveries} <= self.published, "a message was invented"
        stored = {(body, index) for body, _, index in self.deliveries}
        assert len({body for body, _ in stored}) == len(stored), "a message was stored twice"
        unflagged = [(body, index) for body, redelivered, index in self.deliveries if not redelivered]
        assert len({body for body, _ in unflagged}) == len(unflagged), "a repeat was not flagged"
        by_position = [
            (index >> LANE_SHIFT, *map(int, body.split()))
            for body, index in sorted(unflagged, key=lambda one: one[1])
        ]
        assert sorted(by_position, key=lambda one: one[:2]) == sorted(by_position), (
            "a sender's order was lost"
        )
