"""One seed's run: random steps of clients and of an operator, and then a full drain."""

import itertools
import random
import select
import time

from pamqp import commands
from pamqp.commands import Basic

from tests.features.mixes import estate
from tests.features.mixes.client import CONFIRMING, PLAIN, TRANSACTIONAL, Client
from tests.features.mixes.ledger import ACK, REJECT, REQUEUE, Ledger
from tests.support import wire
from tests.support.bounds import TINY, bounds
from tests.support.operations import perform
from tests.support.waiting import PATIENCE_S

STEPS = 160
CLIENTS = 3
DELAY_MAX_MS = 150
STOPS_MAX = 2
STORES = ["msg_store_persistent", "msg_store_transient"]
# Paging begins at a hundredth of the limit. So these limits leave a node at ease, paging, and alarmed.
CONFIG = "vm_memory_high_watermark.absolute = 100GB\nvm_memory_high_watermark_paging_ratio = 0.01\n"
AT_EASE, PAGING, ALARMED = "100GB", "2GB", "1MB"
MISTAKES = [
    lambda channel: wire.method(Basic.Ack(1 << 40), channel),
    lambda channel: wire.publish("nowhere", "", b"m", channel=channel),
    lambda channel: wire.method(Basic.Get(0, "nowhere"), channel),
]
# By how often each is taken. A seed has only some of the occasional ones: each purge and each stop gives
# messages an excuse for being lost, and a feature that is always on would hide the lack of it.
CLIENT_STEPS = {"publish": 10, "consume": 3, "get": 2, "settle": 6, "relay": 8, "synchronise": 2, "end": 2}
OCCASIONAL_STEPS = {
    "alarm": 2,
    "relay_under_alarm": 0.7,
    "page": 1,
    "change_policy": 1.5,
    "purge": 0.3,
    "cut_route": 1,
    "stall_store": 1,
    "stop_reading": 1,
    "cancel": 1,
    "consume_without_acks": 1,
    "close_all_connections": 0.4,
    "miss_heartbeats": 0.15,
    "stop": 0.4,
}
RARE_STEPS = {"crash": 0.3, "kill_store": 0.3, "kill_worker": 0.3, "replace_queue": 0.3}


class Mix:
    def __init__(self, seed, make_node):
        self.seed, self.steps = seed, []
        rng = self.rng = random.Random(seed)
        self.queues = estate.random_queues(rng)
        self.ledger, self.entries = Ledger(self.queues), [one for one in self.queues if not one.source]
        self.weights = CLIENT_STEPS | {name: w for name, w in OCCASIONAL_STEPS.items() if rng.random() < 0.6}
        self.weights |= {name: w for name, w in RARE_STEPS.items() if rng.random() < 0.15}
        self.persistent_share = rng.choice([0.5, 0.9, 1])
        self.setup = {"workers": rng.choice([1, 2, 2, 3]), "handoff": rng.choice(["true", "false"])}
        config = f"{CONFIG}connection_handoff = {self.setup['handoff']}"
        self.node = make_node(workers=self.setup["workers"], config=config, env=bounds(**TINY))
        self.clients, self.observer, self._names = [], None, itertools.count()
        self._with_policy, self._without_route, self._keys = set(), set(), set()
        self._alarmed = self.has_killed = False

    def describe(self):
        return "\n".join([f"seed {self.seed}: {self.setup}", *map(repr, self.queues), *self.steps])

    def run(self):
        self.node.start()
        self._declare()
        for number in range(STEPS):
            # Timing decides what a step finds, and so how many numbers it draws. The next is spared that.
            self.rng = random.Random(f"{self.seed}/{number}")
            self._step(self.weights)
            self._pump(self.rng.choice([0, 0, 0.001, 0.005]))
        self._finish()

    def close(self):
        for client in self.clients:
            client.socket.close()

    def _declare(self, deleting=None):
        with self.node.wire() as declarer:
            if deleting:
                declarer.call(commands.Queue.Delete(0, deleting.name))
            estate.declare(declarer, self.queues)
            declarer.goodbye()
        self._without_route.clear()

    def _step(self, weights):
        (name,) = self.rng.choices(list(weights), list(weights.values()))
        self.steps.append(name)
        getattr(self, name)()

    def _note(self, *facts):
        self.steps[-1] += "".join(f" {fact}" for fact in facts)

    # Clients and their sockets

    def _connect(self, modes, **options):
        self.clients.append(
            Client(f"c{next(self._names)}", self.node, self.ledger, self.queues, modes, **options)
        )
        return self.clients[-1]

    def _random_modes(self):
        return self.rng.choices([PLAIN, CONFIRMING, TRANSACTIONAL], [3, 3, 1], k=self.rng.randint(1, 3))

    def _active(self):
        return [one for one in self.clients if one.is_safe and one is not self.observer]

    def _client(self):
        while len(self._active()) < CLIENTS:
            self._connect(self._random_modes())
        client = self.rng.choice(self._active())
        self._note(client)
        return client

    def _observe(self, ask):
        """The observer never publishes, so nothing may keep it waiting."""
        if not self.observer or self.observer.ending:
            self.observer = self._connect([PLAIN])
        ask(self.observer, self.observer.channels[0])
        self._wait("an answer to a client that does not publish", lambda: not self.observer.is_waiting)

    def _pump(self, wait_s):
        for client in self.clients:
            client.is_hindered |= self._alarmed
            if not client.is_gone:
                client.write()
        self.clients = [one for one in self.clients if not one.is_gone]
        listening = {one.socket: one for one in self.clients if not one.is_deaf}
        for ready in select.select(listening, [], [], wait_s)[0]:
            listening[ready].read()

    def _wait(self, what, is_done, meanwhile=lambda: None):
        deadline = time.monotonic() + PATIENCE_S
        while not is_done():
            assert time.monotonic() < deadline, f"stuck, waiting for {what() if callable(what) else what}"
            meanwhile()
            self._pump(0.01)

    # What clients do

    def _publish(self, client, channel, count, generation=0):
        rng = self.rng
        # A refusal would close a transaction's channel at a time that we do not know.
        queue = rng.choice(
            [one for one in self.entries if not (one.refuses and channel.mode == TRANSACTIONAL)]
        )
        way = "direct" if queue.deduplicates else rng.choices(["direct", "fanout", "delayed"], [6, 1, 1])[0]
        queues = estate.fanned_out(self.queues) if way == "fanout" else [queue]
        expires = not queue.deduplicates and all(one.target for one in queues) and rng.random() < 0.2
        first = len(self.ledger.messages)
        for _ in range(count):
            # A key is shared by a few neighbours, also across steps.
            key = f"k{len(self.ledger.messages) // 12}.{rng.randrange(4)}" if queue.deduplicates else None
            message = self.ledger.add(
                size=rng.choices([rng.randint(10, 600), 5000, 70_000, 150_000], [300, 20, 2, 1])[0],
                queues=queues,
                persistent=rng.random() < self.persistent_share,
                priority=rng.choice([None, None, 0, 2, 7, 200]),
                expiration_ms=rng.choice([0, 10, 100]) if expires else None,
                delay_ms=rng.randint(1, DELAY_MAX_MS) if way == "delayed" else None,
                key=key,
                generation=generation,
            )
            self._keys |= {(queue, key)} if key else set()
            client.publish(channel, message)
        self._note(f"[{count} from {first}, {way}, to {queue.name} on {channel}]")

    def _end_transactions(self, client):
        for channel in client.channels:
            if channel.uncommitted_messages or channel.uncommitted_outcomes:
                self.rng.choices([client.commit, client.roll_back, lambda _: None], [6, 1, 2])[0](channel)

    def publish(self, client=None):
        client = client or self._client()
        self._publish(client, self.rng.choice(client.channels), self.rng.choice([1, 1, 3, 10, 40]))
        self._end_transactions(client)

    def consume(self, client=None):
        client, rng = client or self._client(), self.rng
        queue, prefetch = rng.choice(self.queues), rng.choice([0, 1, 5, 20, 50])
        self._note(queue.name, prefetch)
        client.consume(rng.choice(client.channels), queue, prefetch, shared=rng.random() < 0.15)

    def cancel(self):
        client = self._client()
        channel = self.rng.choice(client.channels)
        if channel.consumers:
            client.ask(channel, Basic.Cancel(self.rng.choice(list(channel.consumers))))

    def get(self):
        client = self._client()
        client.get(self.rng.choice(client.channels), self.rng.choice(self.queues))

    def settle(self):
        client, rng = self._client(), self.rng
        for channel in client.channels:
            for tag in rng.sample(list(channel.held), min(len(channel.held), rng.choice([1, 5, 40]))):
                if tag in channel.held:
                    multiple = rng.random() < 0.15
                    covered = [one for t, one in channel.held.items() if t == tag or (multiple and t < tag)]
                    outcomes = [ACK, ACK, REQUEUE] + [REJECT] * all(one.queue.target for one in covered)
                    client.settle(channel, tag, rng.choice(outcomes), multiple)
        self._end_transactions(client)

    def relay(self, client=None):
        """Publishes and then acks, on the same channel or on another."""
        client, rng = client or self._client(), self.rng
        for channel in client.channels:
            onward = rng.choice(client.channels)
            for tag in list(channel.held)[: rng.choice([1, 5, 40])]:
                if (generation := channel.held[tag].copy.message.generation) < 2:
                    self._publish(client, onward, 1, generation + 1)
                client.settle(channel, tag, ACK)
        self._end_transactions(client)

    def synchronise(self):
        self._client().synchronise()

    def stop_reading(self):
        client = self._client()
        client.is_deaf = not client.is_deaf

    def consume_without_acks(self):
        """Such messages are lost with their connection, so it does not end meanwhile."""
        queue = self.rng.choice(self.queues)
        self._note(queue.name)
        self._observe(lambda client, channel: client.get(channel, queue, acks=False))
        self._observe(lambda client, channel: client.consume(channel, queue, 0, acks=False))
        self._pump(0.005)
        self._observe(lambda client, channel: client.ask(channel, Basic.Cancel(list(channel.consumers)[-1])))

    def end(self, client=None):
        client, rng = client or self._client(), self.rng
        rng.choice([self.relay, self.relay, self.publish, lambda _: None])(client)
        client.is_deaf = False
        endings = {
            "close": client.close,
            "close channels": client.close_channels,
            "error": lambda: client.cause_error(rng.choice(client.channels), rng.choice(MISTAKES)),
            "half-close": client.half_close,
            "hang-up": lambda: client.hang_up(reset=False),
            "reset": lambda: client.hang_up(reset=True),
        }
        how = rng.choice(list(endings))
        self._note(how)
        endings[how]()

    def miss_heartbeats(self):
        client = self._connect(self._random_modes(), heartbeat=1)
        self._note(client)
        self.consume(client)
        for _ in range(3):
            self._pump(0.005)
        if not client.ending:
            self.relay(client)
            self.publish(client)
            client.ending = "missed heartbeats"

    # What an operator does, or the machine

    def _limit_memory(self, limit):
        perform(self.node, "set_vm_memory_high_watermark", value=limit, absolute=True)

    def _set_alarm(self, kind):
        self._note(kind or "off")
        self._alarmed = bool(kind)
        self._limit_memory({"memory": ALARMED, "zero": "0"}.get(kind, AT_EASE))
        perform(self.node, "set_disk_free_limit", value="1000000GB" if kind == "disk" else "1MB")

    def alarm(self):
        self._set_alarm(None if self._alarmed else self.rng.choice(["memory", "zero", "disk"]))

    def relay_under_alarm(self):
        """Chance alone seldom brings the three together."""
        if not self._alarmed:
            self.alarm()
        client = max(
            self._active() or [self._client()], key=lambda one: sum(len(c.held) for c in one.channels)
        )
        self._note(client)
        self.relay(client)
        self._pump(0.005)
        self.rng.choice([lambda: self.end(client)] * 4 + [self.close_all_connections, self.stop])()

    def page(self):
        if not self._alarmed:
            self._note(limit := self.rng.choice([PAGING, PAGING, AT_EASE]))
            self._limit_memory(limit)

    def change_policy(self):
        queue = self.rng.choice(self.queues)
        self._note(queue.name, definition := estate.random_policy(self.rng, queue))
        if definition:
            self._with_policy.add(queue)
            pattern = f"^{queue.name}$"
            perform(
                self.node, "set_policy", vhost="/", name=queue.name, pattern=pattern, definition=definition
            )
        elif queue in self._with_policy:
            self._with_policy.remove(queue)
            perform(self.node, "clear_policy", vhost="/", name=queue.name)

    def purge(self):
        queue = self.rng.choice(self.queues)

        def on_purged(reply):
            self._note(queue.name, reply.message_count)
            self.ledger.purged[queue] += reply.message_count
            if not queue.refuses:  # The rest were due to be dead letters.
                assert reply.message_count <= queue.arguments.get("max-length", reply.message_count)

        self._observe(
            lambda client, channel: client.ask(channel, commands.Queue.Purge(0, queue.name), on_purged)
        )

    def cut_route(self):
        """At-least-once letters must wait until it is back."""
        sources = [one.source for one in self.queues]  # Their letters would still have a route.
        if insisting := [one for one in self.queues if one.insists and one not in sources]:
            self._toggle_route(self.rng.choice(insisting))

    def _toggle_route(self, queue):
        self._without_route ^= {queue}
        method = commands.Queue.Unbind if queue in self._without_route else commands.Queue.Bind
        self._note(queue.name, method.name)
        self._observe(lambda client, channel: client.ask(channel, queue.route(method)))

    def stall_store(self):
        store = self.rng.choice(STORES)
        self._note(store)
        with self.node.frozen(store):
            for _ in range(6):
                self._step(CLIENT_STEPS)
                self._pump(0.002)
        self.steps.append("the store goes on")

    def _end_everyone(self, how, act):
        self._pump(0)
        for client in self.clients:
            # A close-ok that is still to come keeps its meaning.
            client.ending, client.is_deaf, client.is_hindered = client.ending or how, False, True
        act()
        self._wait(lambda: f"the end of {', '.join(map(str, self.clients))}", lambda: not self.clients)

    def close_all_connections(self):
        self._note("close_all_connections")
        self._end_everyone("an operator", lambda: perform(self.node, "close_connections", reason="a test"))

    def stop(self):
        if self.ledger.stops < STOPS_MAX:
            self._note("SIGTERM")
            self._restart()

    def crash(self):
        if self.ledger.stops < STOPS_MAX:
            self._end_everyone("kill -9", self.node.kill)
            self.ledger.note_crash()
            self._alarmed = False
            self.node.start()

    def kill_store(self):
        """Workers send again what it had not answered for, so this excuses nothing."""
        if not self.has_killed:
            self.has_killed = True
            self._note(store := self.rng.choice(STORES))
            self.node.kill_children(store)

    def kill_worker(self):
        if not self.has_killed:
            self.has_killed = True
            self._note(worker := f"worker {self.rng.randrange(self.setup['workers'])}")
            self._pump(0)
            self.node.kill_children(worker)
            for client in self.clients:
                client.hang_up(reset=True)
            self.ledger.note_crash()
            self._wait(
                "the new worker", lambda: all(row["state"] == "running" for row in self._rows().values())
            )

    def replace_queue(self):
        """Letters that waited for the old one must find the new."""
        self.close_all_connections()
        self._note((queue := self.rng.choice(self.entries)).name)
        self.ledger.note_deletion(queue)
        self._declare(deleting=queue)

    def _restart(self, counted=True):
        """One that is not `counted` is no excuse for an earlier loss."""
        self.ledger.is_stopping = True
        self._end_everyone("SIGTERM", self.node.process.terminate)
        assert self.node.process.wait(PATIENCE_S) == 0
        self.ledger.stops += counted
        self.ledger.is_stopping = self._alarmed = False
        self.node.start()

    # The end

    def _rows(self):
        return {row["name"]: row for row in perform(self.node, "list_queues", vhost="/")}

    def _is_empty(self):
        return not any(row["messages"] or row["messages_dlx"] for row in self._rows().values())

    def _depths(self):
        fields = ("messages_ready", "messages_unacknowledged", "messages_dlx")
        return {name: [row[field] for field in fields] for name, row in self._rows().items()}

    def _ack_everything(self):
        for client in self._active():
            for channel in client.channels:
                if channel.held:
                    client.settle(channel, max(channel.held), ACK, multiple=True)
                if channel.uncommitted_outcomes:
                    client.commit(channel)

    def _finish(self):
        self.steps.append("finish")
        self._set_alarm(None)
        for client in self.clients:
            client.is_deaf = False
        self._check_letters_leave()
        drainer = self._connect([PLAIN])
        for queue in self.queues:
            # Its targets are still full or out of reach, and live messages must pass the letters that wait.
            drainer.consume(drainer.channels[0], queue, 30)
            self._wait(
                lambda queue=queue: f"the messages of {queue.name}: {self._depths()}",
                lambda queue=queue: (
                    not self._rows()[queue.name]["messages_ready"] or self._is_taken_turns(queue)
                ),
                self._ack_everything,
            )
        for queue in sorted(self._without_route, key=self.queues.index):
            self._toggle_route(queue)
        self._wait(
            lambda: f"answers to {[str(one) for one in self.clients if one.is_waiting or one.ending]}",
            lambda: not any(one.is_waiting or one.ending for one in self.clients),
            self._ack_everything,
        )
        for client in self._active():
            if client is not drainer:
                client.close()
        self._drain(drainer)
        self._check_keys_are_free(drainer)
        drainer.close()
        self._wait("the last close-ok", lambda: drainer.is_gone)
        if self.seed % 4 == 1:  # A start costs as much as a whole mix.
            self._check_nothing_comes_back()
        self.ledger.close()
        errors = [line for line in self.node.log.splitlines() if "[error]" in line or "[critical]" in line]
        assert [line for line in errors if "was killed by signal 9" not in line] == []
        assert len(errors) == self.has_killed, errors

    def _check_nothing_comes_back(self):
        """Anything that the delayed exchange still has is due before the new message."""
        self._restart(counted=False)
        drainer = self._connect([CONFIRMING])
        for queue in self.queues:
            drainer.consume(drainer.channels[0], queue, 30)
        last = self.ledger.add(size=20, queues=self.entries[-1:], persistent=True, delay_ms=1)
        drainer.publish(drainer.channels[0], last)
        self._drain(drainer)

    def _is_taken_turns(self, queue):
        """Its one active consumer may be a client that is held back, and cannot ack."""
        return "single-active-consumer" in queue.arguments

    def _check_letters_leave(self):
        """Those that no full target holds up need nobody's help. Messages over a limit count among them."""
        free = [queue.name for queue in self.queues if not any(one.insists for one in queue.chain)]
        self._wait(
            lambda: f"the dead letters of {free}: {self._depths()}",
            lambda: not any(row["messages_dlx"] for name, row in self._rows().items() if name in free),
        )

    def _drain(self, drainer):
        def complaint():
            missing = self.ledger.missing()
            shown = "".join(f"\n  {copy}" for copy in missing[:10])
            return f"{len(missing)} lost messages, with these depths: {self._depths()}{shown}"

        def is_drained():
            alone = all(one in (drainer, self.observer) for one in self.clients)
            return alone and not drainer.is_waiting and self._is_empty() and not self.ledger.missing()

        self._wait(complaint, is_drained, self._ack_everything)

    def _check_keys_are_free(self, drainer):
        """No message holds any of them now, so no new one may be dropped as a repeat."""
        if not self._keys:
            return
        publisher = self._connect([CONFIRMING])
        for queue, key in self.rng.sample(sorted(self._keys, key=str), min(len(self._keys), 12)):
            message = self.ledger.add(size=20, queues=[queue], persistent=True, key=key)
            publisher.publish(publisher.channels[0], message)
            copy = self.ledger.copies[message.number, queue.name]
            self._wait(f"{copy}, whose key is free", lambda copy=copy: copy.is_consumed, self._ack_everything)
        publisher.close()
        self._drain(drainer)
