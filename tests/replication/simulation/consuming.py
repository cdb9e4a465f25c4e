"""A world whose leader crashes, restarts and hands over, while no link between living nodes fails.

Every claim then comes in time, so what its consumers see can be held to the rules of a single node.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from broker.native.batch import REDELIVERED
from broker.native.client import ACK, DISCARD, REQUEUE
from broker.queues import links
from tests.replication.simulation.world import NODES, QUEUE, STEP_S, Worker, World, _ids


class Delivery(NamedTuple):
    body: bytes
    redelivered: bool
    returns: int


class Client:
    """A consumer, or one get."""

    def __init__(self, worker, prefetch=0, gets=False, **options):
        self.worker, self.world, self.prefetch, self.id = worker, worker.world, prefetch, next(_ids)
        self.held, self.deliveries, self.notices = {}, [], []
        self.no_ack = options.pop("no_ack", False)
        self.is_subscribed = not gets
        self.world.clients.append(self)
        request = links.Get if gets else links.Subscribe
        options |= {} if gets else {"prefetch": prefetch}
        self.answer = worker.link.request(request(QUEUE.id, self.id, self.no_ack, **options), self)

    @property
    def is_alive(self):
        return self.world.workers.get(self.worker.name) is self.worker

    def deliver(self, messages, count, size):
        messages = messages.take()  # A failed assertion must leave nothing in a shared batch.
        for position in range(count):
            entry = messages.entry(position)
            delivery = Delivery(messages.body(position), bool(entry.flags & REDELIVERED), entry.returns)
            self.world.note_delivery(self, delivery)
            if self.no_ack:
                self.world.note_settled(self, delivery, ACK)
            else:
                self.held[len(self.deliveries)] = delivery
            self.deliveries.append(delivery)
        assert not self.prefetch or len(self.held) <= self.prefetch, "a prefetch count was exceeded"

    def notify(self, notice):
        self.notices.append(notice)

    def settle(self, number, outcome=ACK):
        self.world.note_settled(self, self.held.pop(number), outcome)
        self.worker.link.settle(self.id, number, number + 1, outcome)

    def cancel(self):
        self.is_subscribed = False
        return self.worker.link.request(links.Cancel(self.id))

    def close(self):
        self.world.clients.remove(self)
        for delivery in self.held.values():
            self.world.note_settled(self, delivery, REQUEUE)
        self.held = {}
        return self.worker.link.request(links.Release([self.id]))


class ConsumingWorld(World):
    """Nothing is published, consumed or harmed unless `is_busy`."""

    def __init__(self, random, kind="quorum", **settings):
        self.clients, self.is_busy = [], False
        self.seen, self.settlers, self.returners = Counter(), defaultdict(list), defaultdict(list)
        self.needlessly_flagged = set()
        super().__init__(random, kind, **settings)
        self.is_calm = True
        self.set_state(replace(self.state, minimum=2, floor=2))
        self.until(lambda: len(self.state.in_sync) == len(NODES))

    def until(self, condition, limit_s=60):
        for _ in range(round(limit_s / STEP_S)):
            if condition():
                return
            self.step()
        raise AssertionError(f"it never came to that: {self.state}")

    def wait(self, seconds):
        for _ in range(round(seconds / STEP_S)):
            self.step()

    def fill(self, count, name="b", priority=0):
        bodies = [self.workers[name].publish(priority) for _ in range(count)]
        self.until(lambda: set(bodies) <= self.confirmed | self.nacked)
        return bodies

    def client(self, name, *arguments, **options):
        client = Client(self.workers[name], *arguments, **options)
        self.until(lambda: client.answer.done)
        return client

    def hand_over(self, name):
        self.set_state(replace(self.state, leader=name, epoch=self.state.epoch + 1))

    @property
    def served(self):
        worker = self.workers.get(self.state.leader)
        queue = worker and worker.host.hosted.get(QUEUE.id)
        is_serving = queue and queue.storage.epoch == self.state.epoch and not queue.messages.awaited_claims
        return queue.messages if is_serving else None

    # What must hold

    def note_delivery(self, client, delivery):
        body = delivery.body
        for other in (one for one in self.clients if one.is_alive):
            assert body not in (held.body for held in other.held.values()), "a held message came again"
            is_rival = other is not client and other.is_subscribed and other.held and client.is_subscribed
            assert not (is_rival and self.settings.single_active_consumer), "two consumers are active"
        assert not any(one.is_alive for one in self.settlers[body]), "a settled message came again"
        assert delivery.redelivered or not self.seen[body], "a repeat was not flagged"
        returns = [count for one, count in self.returners[body] if one.is_alive]
        if self.queue.kind.counts_returns:
            assert delivery.returns >= max(returns, default=0), "a return was not counted"
        if delivery.redelivered and not self.seen[body]:
            self.needlessly_flagged.add(body)
        self.seen[body] += 1

    def note_settled(self, client, delivery, outcome):
        if outcome == REQUEUE:
            self.returners[delivery.body].append((client, delivery.returns + 1))
            if self.settings.delivery_limit is None or delivery.returns < self.settings.delivery_limit:
                return
        self.settlers[delivery.body].append(client)
        self.acked.add(delivery.body)

    def check_copies(self):
        """A queue lets go of a message before its consumer has it, or knows that it has met its limit."""
        if self.settings.delivery_limit is None and not any(client.no_ack for client in self.clients):
            super().check_copies()

    # At random

    def use(self, worker):
        if not self.is_busy:
            return
        random, own = self.random, [client for client in self.clients if client.worker is worker]
        if random.random() < 0.3:
            worker.publish(random.choice((0, 0, 9)))
        if len(own) < 4 and random.random() < 0.03:
            gets = not self.settings.single_active_consumer and random.random() < 0.4
            Client(worker, 0 if gets else random.randint(1, 4), gets)
        for client in (one for one in own if one.answer.done):
            for number in list(client.held):
                if random.random() < 0.05:
                    client.settle(number, random.choice((ACK, ACK, ACK, REQUEUE, DISCARD)))
            if client.is_subscribed and random.random() < 0.002:
                client.cancel()
            elif not client.is_subscribed and not client.held and random.random() < 0.1:
                client.close()

    def do_harm(self):
        harm = self.random.choice(("hand over", "hand over", "restart", "restart the store", "crash"))
        leader = self.state.leader
        if missing := [name for name in NODES if name not in self.workers]:
            self.workers[missing[0]] = Worker(self, missing[0])
        elif harm == "hand over":
            self.hand_over(self.random.choice(sorted(self.state.in_sync)))
        elif harm == "restart":
            self.workers[leader] = Worker(self, leader)
        elif harm == "restart the store":
            self.workers[leader].restart_store()
        else:
            del self.workers[leader]

    def run(self, steps):
        self.is_busy = True
        for _ in range(steps):
            if self.random.random() < 0.02:
                self.do_harm()
            self.step()
        self.is_busy = False
        self.heal()
        for client in [one for one in self.clients if one.is_alive]:
            client.close()
        self.client("a", no_ack=True)
        self.until(lambda: self.is_at_rest() and not any(one.link._holdings for one in self.others("a")))

    def others(self, name):
        return [worker for worker in self.workers.values() if worker.name != name]
