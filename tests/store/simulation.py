"""Runs the real store on a simulated disk under a seeded random workload.

After every write, sync, rename and unlink, a copy of the disk is crashed and recovered, and held
against what the store has promised so far. Now and then the run goes on from such a copy.

    python -m tests.store.simulation FIRST_SEED END_SEED
"""

import logging
import random
import sys
import traceback
from dataclasses import dataclass, field

from broker.ipc.store_protocol import ToStore, log_id
from broker.native.batch import ALL
from broker.store.errors import StoreIncomplete
from tests.store.client import Client, batch_of, bodies_of, body_for
from tests.store.simulated_disk import Faults, SimulatedDisk

QUEUES = (1, 2, 3)
LOGS = [log_id(1, 0), log_id(1, 4), log_id(2, 0), log_id(3, 0)]
SIZES = (0, 30, 300, 700, 1500, 5000)
EMBED_BELOW = 1000
TURNS = 70
ACTIONS = {
    "publish": 12,
    "settle": 7,
    "delete": 0.3,
    "barrier": 2,
    "read": 1,
    "work": 7,
    "step": 3,
    "rest": 1.5,
    "crash": 1.5,
    "stop": 0.5,
    "change_weather": 2,
}


class BrokenPromise(AssertionError):
    pass


@dataclass
class Promises:
    """Sets of (log, index)."""

    confirmed: set = field(default_factory=set)
    settled: set = field(default_factory=set)  # The store may have dropped these,
    gone_after_kill: set = field(default_factory=set)  # and it must have dropped these.
    gone: set = field(default_factory=set)

    def copy(self):
        return Promises(*map(set, vars(self).values()))


class Simulation:
    def __init__(self, seed, ignored_sync=None):
        self.random = random.Random(seed)
        self.durable = seed % 5 != 4
        self.fails = seed % 2 == 1
        self.faults = Faults(self.random, ignored_sync)
        self.faults.on_step = self._crash_a_copy
        self.options = {
            "durable": self.durable,
            "embed_below": EMBED_BELOW,
            "file_size_limit": self.random.choice([8192, 30_000]),
            "max_journal_entries": self.random.choice([4, 15, 60]),
        }
        self.bodies = {}
        self.next_index = {log: self.random.choice([0, 16370]) for log in LOGS}
        self.promises = Promises()
        self.unsafe = []  # (sequence, what SAFE will promise, how to send it again)
        self.client = None
        self.crashes = 0
        self.crashed_in = set()
        self.disk = SimulatedDisk(self.faults)

    def run(self, script=None):
        """Takes the actions that the script names, or a random mix."""
        logger = logging.getLogger("leveret.store")
        logger.disabled = True
        try:
            self._start()
            for action in script or self.random.choices(list(ACTIONS), list(ACTIONS.values()), k=TURNS):
                getattr(self, f"_{action}")()
                self._raise_bug()
            self._finish()
        finally:
            logger.disabled = False
        return self

    def _start(self):
        self.client = None
        while self.client is None:
            try:
                self.client = Client(self.disk.directory, disk=self.disk, **self.options)
            except OSError:
                self._raise_bug()
                self.disk = self.disk.after_kill(self.faults)
                self.faults.failure_chance *= 0.99  # Or a start that reads many files would never succeed.
        resent, self.unsafe = self.unsafe, []
        for _, promise, send in resent:
            self._send(promise, send)

    def _send(self, promise, send):
        send()
        self.unsafe.append((self.client.sequence, promise, send))

    def _collect(self):
        while self.client and self.unsafe and self.unsafe[0][0] <= self.client.safe:
            self.unsafe.pop(0)[1]()

    def _publish(self):
        if self.client.failing:
            return self._settle()
        count = self.random.choice([1, 1, 3, 8])
        bodies = [body_for(self.random.getrandbits(30), self.random.choice(SIZES)) for _ in range(count)]
        batch = batch_of(bodies)
        for log in self.random.sample(LOGS, self.random.choice([1, 1, 3])):
            first = self.next_index[log] + self.random.choice([0, 0, 5])
            self.next_index[log] = first + count
            keys = [(log, index) for index in range(first, first + count)]
            self.bodies.update(zip(keys, bodies, strict=True))
            self._send(
                lambda keys=keys: self.promises.confirmed.update(keys),
                lambda log=log, first=first: self.client.append(log, first, batch),
            )
        return self._maybe_commit()

    def _settle(self):
        log = self.random.choice(LOGS)
        if self.random.random() < 0.2:
            keys = {key for key in self.bodies if key[0] == log}
            ranges = [(0, ALL)]
        else:
            held = sorted(key for key in self.bodies.keys() - self.promises.settled if key[0] == log)
            keys = set(self.random.sample(held, len(held) * 3 // 4 or len(held)))
            ranges = [(index, index + 1) for _, index in sorted(keys)]
        self._remove(keys, lambda: self.client.settle(log, *ranges))

    def _drain(self):
        for queue in QUEUES:
            self._delete(queue)

    def _delete(self, queue=None):
        queue = queue or self.random.choice(QUEUES)
        keys = {key for key in self.bodies if key[0] >> 8 == queue}
        self._remove(keys, lambda: self.client.change(ToStore.DELETE, queue))

    def _remove(self, keys, send):
        self.promises.settled |= keys
        self._send(lambda: self.promises.gone_after_kill.update(keys), send)
        self._maybe_commit()

    def _barrier(self):
        self._send(self._promise_settles, lambda: self.client.change(ToStore.BARRIER))
        self._maybe_commit()

    def _promise_settles(self):
        self.promises.gone |= self.promises.gone_after_kill

    def _maybe_commit(self):
        if self.random.random() < 0.7:
            self.client.store.commit()
            self._crash_a_copy()

    def _work(self):
        for _ in range(self.random.choice([1, 3, 12])):
            self.client.step()

    def _step(self):
        self.client.step()

    def _rest(self):
        for _ in range(150):
            if not self.client.step():
                self._collect()
                self._promise_settles()
                self._crash_a_copy()
                return

    def _read(self):
        chance = self.faults.failure_chance
        self.faults.failure_chance = min(chance, 0.02)
        log = self.random.choice(LOGS)
        found = self.client.contents(log, count=self.random.choice([1, 4, ALL]))
        self.faults.failure_chance = chance
        self._collect()
        self._check(
            {(log, index): body for index, body in found.items()}, [log], self.promises.gone_after_kill
        )

    def _change_weather(self):
        if self.fails:
            self.faults.failure_chance = self.random.choice([0, 0, 0.02, 0.15])
            self.faults.capacity = self.random.choice([None, None, self.disk.used() + 10_000])

    def _fill_disk(self):
        self.fails, self.faults.capacity = True, 0

    def _crash_a_copy(self):
        self._collect()
        self.crashes += 1
        self.crashed_in.update(frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None))
        is_kill = not self.durable or self.random.random() < 0.25
        calm = Faults(self.random)
        crashed = self.disk.after_kill(calm) if is_kill else self.disk.after_power_loss(calm)
        try:
            client = Client(crashed.directory, disk=crashed, **self.options)
        except StoreIncomplete as refusal:
            raise BrokenPromise(f"refused to start: {refusal.losses}") from None
        found = {}
        for log in LOGS:
            entries = client.read_all(log)
            found |= {(log, index): body for index, body in bodies_of(entries).items()}
            summary = client.open(log >> 8).get(log, (0, 0, 0, 0))
            assert summary[1:] == (len(entries), entries.size, entries.body_size)
        client.store.close()
        assert not crashed.open_files
        self._check(found, LOGS, self.promises.gone_after_kill if is_kill else self.promises.gone)
        if client.store.losses:
            raise BrokenPromise(f"a false alarm: {client.store.losses}")

    def _crash(self):
        """Picks a step of the coming work, of a merge or a recovery as likely as any, and dies there."""
        candidates = []

        def remember():
            self._crash_a_copy()
            candidates.append((self.disk.after_kill(self.faults), self.promises.copy(), list(self.unsafe)))

        self.faults.on_step = remember
        remember()
        if self.random.random() < 0.6:
            self._work()
        self._raise_bug()
        self.faults.on_step = self._crash_a_copy
        self.disk, self.promises, self.unsafe = self.random.choice(candidates)
        is_power_loss = self.durable and self.random.random() < 0.5
        if is_power_loss:
            self.disk, self.unsafe = self.disk.after_power_loss(self.faults), []
        if is_power_loss or self.disk.has_lost_writes:
            # Settles that were only written may be lost, and then no later barrier covers them.
            self.promises.gone_after_kill = set(self.promises.gone)
        self._start()

    def _stop(self):
        self.client.store.close()
        self._crash_a_copy()
        self._raise_bug()
        self.disk = self.disk.after_kill(self.faults)
        if self.disk.has_lost_writes:
            self.promises.gone_after_kill = set(self.promises.gone)
        self._start()

    def _check(self, found, logs, gone):
        owed = {key for key in self.promises.confirmed - self.promises.settled if key[0] in logs}
        if lost := owed - found.keys():
            raise BrokenPromise(f"confirmed, and lost: {sorted(lost)}")
        if corrupt := [key for key, body in found.items() if self.bodies.get(key) != body]:
            raise BrokenPromise(f"corrupt: {corrupt}")
        if back := gone & found.keys():
            raise BrokenPromise(f"settled, and back: {sorted(back)}")

    def _finish(self):
        """Once the faults stop, the store recovers by itself, and a drain leaves no data file."""
        self.faults.failure_chance, self.faults.capacity = 0, None
        self.client.rest()
        self._collect()
        assert not self.client.failing
        assert not self.unsafe
        for log in LOGS:
            self.promises.settled |= self.bodies.keys()
            self.client.settle(log, (0, ALL))
        self.client.rest()
        self._raise_bug()
        assert not [name for name in self.disk.names if name.endswith((".idx", ".rdq"))]
        self.client.store.close()
        assert not self.disk.open_files

    def _raise_bug(self):
        if self.disk.bug:
            raise self.disk.bug


if __name__ == "__main__":
    crashes = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        print(f"\rseed {seed}, {crashes} crashes so far", end="", flush=True)
        crashes += Simulation(seed).run().crashes
    print(f"\nNo promise was broken in {crashes} crashes.")
