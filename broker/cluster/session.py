"""A leader's view of one follower: making it equal, keeping it so, and what it has made safe.

An entry's index holds the epoch that made it, so no two leaders ever use the same one. A replica is
therefore just a set of indexes, and two are made equal by sending one what it lacks and settling what
the leader does not have. That is only ever something acked, or something never confirmed.
"""

import itertools
from collections import deque
from typing import TYPE_CHECKING, Final

from broker.cluster import ranges, wire
from broker.ipc.store_protocol import INDEX_RANGE, RecordSink, ToStore, log_id
from broker.native.batch import ALL, Batch
from broker.queues.storage import READ_SIZE
from broker.scheduling import Future

if TYPE_CHECKING:
    from broker.cluster.leader import Leader

_numbers: Final = itertools.count(1)
_outgoing: Final = Batch()


class Session:
    def __init__(self, leader: "Leader", node: str, sink: RecordSink) -> None:
        self._leader, self._queue_id = leader, leader.queue_id
        self.node, self.sink = node, sink
        self.number = next(_numbers)
        self.replica_id = 0  # Until it answers. From then on it gets every change.
        self.closed = False
        self.lacks = 0  # Entries still to be sent.
        # It has been sent all that the leader had, and every commit waits for it.
        self.is_awaited = False
        # It has safely all of the leader's changes up to this sequence number. None: not even the first.
        self.safe_sequence: int | None = None
        self.unacknowledged_size = 0
        self._heard_at_s = leader.context.scheduler.elapsed_s
        self._sent = 0
        self._unacknowledged: deque[tuple[int, int, int | None]] = deque()  # count, size, sequence
        self._paced: tuple[int, Future[None]] | None = None
        self._settled_while_reading: list[tuple[int, bytes]] | None = None
        sink.send(wire.HELLO, self._queue_id, self.number, leader.epoch)

    @property
    def owes_since_s(self) -> float | None:
        return self._heard_at_s if self._unacknowledged or not self.replica_id else None

    def close(self) -> None:
        self.closed = True
        if self._paced:
            self._paced[1].resolve(None)

    def send(
        self, operation: ToStore, lane: int, content: Batch | bytes, sequence: int | None = None
    ) -> None:
        if isinstance(content, bytes):
            size = len(content)
            self.sink.send(wire.CHANGE, self._queue_id, lane, operation, 0, content)
            if operation == ToStore.SETTLE and self._settled_while_reading is not None:
                self._settled_while_reading.append((lane, content))
        else:
            size = content.copy_to(_outgoing)
            self.sink.send_entries(wire.APPEND, self._queue_id, lane, _outgoing)
        if not self._unacknowledged:
            self._heard_at_s = self._leader.context.scheduler.elapsed_s
        self._sent += 1
        self.unacknowledged_size += size
        self._unacknowledged.append((self._sent, size, sequence if self.is_awaited else None))

    def on_acknowledge(self, count: int) -> None:
        self._heard_at_s = self._leader.context.scheduler.elapsed_s
        while self._unacknowledged and self._unacknowledged[0][0] <= count:
            _, size, sequence = self._unacknowledged.popleft()
            self.unacknowledged_size -= size
            if sequence is not None:
                self.safe_sequence = sequence
        if self._paced and self._paced[0] <= count:
            (_, acknowledged), self._paced = self._paced, None
            acknowledged.resolve(None)

    async def make_equal(self, replica_id: int, inventory: bytes) -> None:
        """New changes flow meanwhile, so this never holds the queue up."""
        self.replica_id = replica_id
        theirs = ranges.by_lane(inventory)
        ours = ranges.by_lane(await self._leader.context.store.inventory(self._queue_id))
        if not self.closed and ranges.reaches_further(theirs, ours) and self._leader.yields_to(self):
            return
        missing = {lane: ranges.subtract(held, theirs[lane]) for lane, held in ours.items()}
        self.lacks = sum(end - first for lacked in missing.values() for first, end in lacked)
        for lane, held in theirs.items():
            if not self.closed and (extra := ranges.subtract(held, ours[lane])):
                self.send(ToStore.SETTLE, lane, b"".join(INDEX_RANGE.pack(*one) for one in extra))
        for lane, lacked in missing.items():
            await self._send_ranges(lane, deque(lacked))
        if not self.closed:
            self.is_awaited = True
            for sender, count in self._leader.senders.items():
                self.sink.send(wire.SENDER, self._queue_id, sender, count)
            self.sink.send(wire.EQUAL, self._queue_id)
            self.send(ToStore.BARRIER, 0, b"", self._leader.sequence)
            self._leader.review()

    async def _send_ranges(self, lane: int, lacked: deque[tuple[int, int]]) -> None:
        """One read at a time, each once the last is safe there, which is what limits the rate."""
        store, log = self._leader.context.store, log_id(self._queue_id, lane)
        while lacked and not self.closed:
            self._settled_while_reading = []
            loaded, next_index = await store.read(log, lacked[0][0], lacked[-1][1], ALL, READ_SIZE)
            settled, self._settled_while_reading = self._settled_while_reading, None
            entries = Batch()
            while lacked and lacked[0][0] < next_index:
                first, end = lacked.popleft()
                loaded.take_indexes(entries, first, end)
                self.lacks -= min(end, next_index) - first
                if end > next_index:
                    lacked.appendleft((next_index, end))
            if self.closed or not entries:
                continue
            self.send(ToStore.APPEND, lane, entries)
            # These went ahead of the entries that they may be about.
            for settled_lane, payload in settled:
                self.send(ToStore.SETTLE, settled_lane, payload)
            self._paced = (self._sent, Future())
            await self._paced[1]
