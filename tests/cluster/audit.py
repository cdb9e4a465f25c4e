"""Load on one replicated queue, and the checks that every fault test ends with."""

import contextlib
import itertools
import shutil
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from pamqp.commands import Basic

from broker.queues.storage import MARK_LANE
from tests.cluster.queue_rows import await_in_sync, row
from tests.store.client import Client
from tests.support.traffic import NUMBER_SIZE, Consumer, Publisher, body_for, declare
from tests.support.waiting import eventually

PATIENCE_S = 90
NUMBERS_FOR_EACH = 10_000_000  # Each connection publishes from a range of its own.
BURST = 20
LAST_BURSTS = 5  # What is left in the queue when the replicas are compared.
CHECKPOINT_S = 5  # An ack outlasts its consumer's node after about 1 s, and the machine may be busy.
ROLL_CALL_MISSED = "serves without word from"


class Delivery(NamedTuple):
    number: int
    redelivered: bool
    connection: int  # Counts the consumers' connections.
    at_s: float


def declare_quorum(cluster, node):
    """A quorum queue that `node` leads, with every replica in sync."""
    queue = declare(node, queue_type="quorum")
    await_in_sync(node, queue, *cluster)
    return queue


def leader_of(cluster, queue, asked=None):
    name = row(asked or cluster[0], queue)["leader"]
    return next(node for node in cluster if node.name == name)


def stored(node, queue, with_mark=False):
    """The queue's bodies in a running node's persistent store, by log and index."""
    queue_id = int(row(node, queue)["pid"].rsplit(".", 2)[1])
    with tempfile.TemporaryDirectory() as scratch:
        with node.frozen("msg_store_persistent"):
            copy = shutil.copytree(node.data_dir / "msg_store_persistent", Path(scratch, "copy"))
        client = Client(copy)
        try:
            logs = [log for log in client.open(queue_id) if with_mark or log % 256 != MARK_LANE]
            return {(log, index): body for log in logs for index, body in client.contents(log).items()}
        finally:
            client.store.close()


def await_identical(nodes, queue):
    """Returns what each has."""

    def agreed():
        first, *others = (stored(node, queue) for node in nodes)
        return [first] if all(other == first for other in others) else None

    return eventually(agreed, PATIENCE_S)[0]


def _roll_calls_missed(node):
    return node.log.count(ROLL_CALL_MISSED)


class _Client:
    """A thread that connects again whenever it must."""

    def __init__(self, node):
        self.node, self.connections, self.error = node, 0, None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self):
        try:
            while not self._stopping.wait(0.05):
                with contextlib.suppress(OSError, EOFError):
                    self._work()
        except Exception as error:
            self.error = error

    def wire(self, **options):
        """It stands in for the node, to make a broker's connection.close end the connection."""
        wire = self.node.wire(**options)
        wire.socket.settimeout(PATIENCE_S)
        take_next = wire.next

        def next_unless_closed():
            if (got := take_next()).name == "Connection.Close" and got.reply_code == 320:
                raise EOFError
            return got

        wire.next = next_unless_closed
        self.connections += 1
        return wire

    def stop(self, wait=True):
        self._stopping.set()
        if wait:
            self._thread.join(PATIENCE_S)
            assert not self._thread.is_alive(), "a client was never answered"
            assert not self.error, self.error


class _Sender(_Client):
    def __init__(self, audit, node):
        self._audit, self.acked, self.nacked = audit, [], []
        super().__init__(node)

    def _work(self):
        audit = self._audit
        publisher, numbers = Publisher(self, audit.queue), itertools.count(next(audit.ranges))
        with publisher.client:
            while not self._stopping.wait(audit.pause_s):
                burst = list(itertools.islice(numbers, BURST))
                audit.sent.update(burst)
                acked, nacked = len(publisher.acked), len(publisher.nacked)
                try:
                    publisher.send(burst, **audit.options).wait()
                finally:
                    self.acked += publisher.acked[acked:]
                    self.nacked += publisher.nacked[nacked:]


class _Receiver(_Client):
    def __init__(self, audit, node):
        self._audit = audit
        super().__init__(node)

    def _work(self):
        connection = next(self._audit.connections)
        with Consumer(self, self._audit.queue, prefetch=200).client as client:
            while not self._stopping.is_set():
                if not client.is_quiet(0.05):
                    got = client.expect("Basic.Deliver")
                    number = int(got.body[:NUMBER_SIZE])
                    assert got.body == body_for(number, len(got.body))
                    self._audit.deliveries.append(
                        Delivery(number, got.redelivered, connection, time.monotonic())
                    )
                    client.send(Basic.Ack(got.delivery_tag))
            client.goodbye()
        self._audit.closed_cleanly.add(connection)


class Audit:
    """A confirming publisher on each of `publish_to`, and an acking consumer on `consume_from`."""

    def __init__(self, queue, publish_to, consume_from=None, pause_s=0.01, **options):
        """The options are those of `Publisher.send`. Some bodies are too large for the queue index."""
        self.queue, self.pause_s = queue, pause_s
        self.options = {"size": lambda number: 100 if number % 16 else 5000} | options
        self.sent, self.deliveries = set(), []
        self.ranges = itertools.count(NUMBERS_FOR_EACH, NUMBERS_FOR_EACH)
        self.connections, self.closed_cleanly = itertools.count(), set()
        self._filled, self._may_redeliver, self._may_store_twice = [], False, False
        self._missed_before = {node: _roll_calls_missed(node) for node in publish_to if hasattr(node, "log")}
        self.senders = {node: _Sender(self, node) for node in publish_to}
        self.receiver = _Receiver(self, consume_from) if consume_from else None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in self._clients():
            client.stop(wait=False)

    def _clients(self):
        return [*self.senders.values(), *filter(None, [self.receiver])]

    def _until(self, check):
        eventually(lambda: any(client.error for client in self._clients()) or check(), PATIENCE_S)
        for client in self._clients():
            if client.error:
                raise client.error

    @property
    def confirmed(self):
        return {*self._filled, *(number for sender in self.senders.values() for number in sender.acked[:])}

    def expect(self, numbers):
        """Confirmed messages that the test has published itself. They must be under NUMBERS_FOR_EACH."""
        self._filled += numbers
        self.sent.update(numbers)

    def excuse(self, *, stored_twice=False):
        """For a fault after which docs/replication.rst lets any message be delivered again, and that no
        log shows: a consumer's node that loses its link to a leader, damage, or the first release."""
        self._may_redeliver = True
        self._may_store_twice |= stored_twice

    def advance(self, *nodes, bursts=3):
        """Waits for the publishers on these nodes, or all, to get new messages confirmed. Returns seconds."""
        began_s = time.monotonic()
        senders = [self.senders[node] for node in nodes or self.senders]
        goals = [(sender, len(sender.acked) + bursts * BURST) for sender in senders]
        self._until(lambda: all(len(sender.acked) >= goal for sender, goal in goals))
        return time.monotonic() - began_s

    def assert_stalled(self, *nodes, watch_s=8):
        """One burst may have been committed already, with its confirm still on the way."""
        senders = [self.senders[node] for node in nodes or self.senders]
        limits = [(sender, len(sender.acked) + BURST) for sender in senders]
        time.sleep(watch_s)
        assert all(len(sender.acked) <= limit for sender, limit in limits)

    def assert_undisturbed(self, *nodes):
        for client in self._clients():
            assert client.node not in nodes or client.connections == 1
        assert not any(self.senders[node].nacked for node in nodes if node in self.senders)

    def finish(self, cluster):
        """Once every fault is healed."""
        self.advance()
        await_in_sync(cluster[0], self.queue, *cluster)
        stayed = self.receiver is None or self.receiver.connections == 1
        if self.receiver:
            self.receiver.stop()
        self.advance(bursts=LAST_BURSTS)
        for sender in self.senders.values():
            sender.stop()
        held = Counter(body[:NUMBER_SIZE] for body in await_identical(cluster, self.queue).values())
        assert len(held) >= LAST_BURSTS * BURST
        assert self._may_store_twice or held.total() == len(held), f"stored twice: {held.most_common(3)}"
        self.receiver = _Receiver(self, self.receiver.node if self.receiver else cluster[0])
        with contextlib.suppress(AssertionError):  # What is missing says more than a time-out.
            self._until(lambda: not row(cluster[0], self.queue)["messages"])
        self.receiver.stop()
        self._check_deliveries(stayed)
        if not any(_roll_calls_missed(node) > self._missed_before.get(node, 0) for node in cluster):
            self._check_repeats()
        assert not await_identical(cluster, self.queue)

    def _check_deliveries(self, stayed):
        """A consumer that lost its connection may get later messages before those that it had held."""
        arrived = {one.number for one in self.deliveries}
        assert not self.confirmed - arrived, "confirmed messages were lost"
        assert not arrived - self.sent, "messages were invented"
        seen, latest = set(), {}
        priority_of = self.options.get("priority", lambda _: 0)
        for number, redelivered, *_ in self.deliveries:
            assert redelivered or number not in seen, f"the repeat of {number} was not flagged"
            if number not in seen and (stayed or not redelivered):
                stream = (number // NUMBERS_FOR_EACH, priority_of(number))
                assert latest.get(stream, -1) < number, f"{number} came after {latest[stream]}"
                latest[stream] = number
            seen.add(number)

    def _check_repeats(self):
        """Every delivery was acked at once, so one comes again only if its connection broke soon after.

        That also finds a message that was stored twice. Time counts up to the connection's last delivery,
        since a queue that stalls saves no acks.
        """
        last_at_s, earlier, unexplained = {one.connection: one.at_s for one in self.deliveries}, {}, []
        for one in self.deliveries:
            if before := earlier.get(one.number):
                has_broken = before.connection not in {one.connection, *self.closed_cleanly}
                if not (has_broken and last_at_s[before.connection] - before.at_s < CHECKPOINT_S):
                    unexplained.append((before, one))
            earlier[one.number] = one
        assert self._may_redeliver or not unexplained, (
            f"{len(unexplained)} came twice, first {unexplained[0]}"
        )
