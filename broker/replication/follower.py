"""A replica while it follows one leader's session: writes what comes, and says what is safe."""

from broker.bounds import BOUNDS
from broker.ipc.store_protocol import INDEX_RANGE, LANE_BITS, RecordSink, ToStore, log_id
from broker.native.batch import ALL, Batch
from broker.replication import wire
from broker.replication.context import ReplicaContext
from broker.replication.sender_table import SenderTable
from broker.scheduling import Future, spawn

_REPLICATED = frozenset({ToStore.SETTLE, ToStore.RETURNS, ToStore.BARRIER})


class Follower:
    def __init__(
        self, context: ReplicaContext, queue_id: int, sink: RecordSink, session: int, epoch: int
    ) -> None:
        self._context, self._queue_id = context, queue_id
        self.sink, self.session, self.epoch = sink, session, epoch
        self.closed = False
        self.ended = Future[None]()
        # An earlier leader's figures would be wrong once this one has settled what it does not have.
        self.senders = SenderTable()
        self._received = self._safe = self._acknowledged = 0

    async def introduce(self, replica_id: int, is_damaged: bool) -> None:
        inventory = await self._context.store.inventory(self._queue_id)
        if not self.closed:
            operation = wire.DAMAGED_INVENTORY if is_damaged else wire.INVENTORY
            self.sink.send(operation, self._queue_id, self.session, replica_id, 0, inventory)

    async def _send_back(self, log: int, first: int, end: int) -> None:
        entries, next_index = await self._context.store.read(log, first, end, ALL, BOUNDS.read_size)
        if not self.closed:
            self.sink.send_entries(wire.FOUND, self._queue_id, self.session, entries)
            self.sink.send(wire.FOUND_UNTIL, self._queue_id, self.session, next_index)

    def on_sender(self, sender: int, count: int) -> None:
        self.senders.note(sender, count)
        self.senders.lacks_a_count = False

    def on_fetch(self, lane: int, wanted: bytes) -> None:
        spawn(self._send_back(self._log(lane), *INDEX_RANGE.unpack(wanted)))

    def on_append(self, lane: int, entries: Batch) -> None:
        self.senders.lacks_a_count = True
        self._store(ToStore.APPEND, lane, entries)

    def on_change(self, lane: int, operation: int, payload: bytes) -> None:
        if operation not in _REPLICATED:
            raise ValueError(f"a leader sent the store operation {operation}")
        self._store(ToStore(operation), lane, payload)

    def _log(self, lane: int) -> int:
        return log_id(self._queue_id, lane % (1 << LANE_BITS))

    def _store(self, operation: ToStore, lane: int, content: Batch | bytes) -> None:
        store = self._context.store
        sequence = store.change(operation, self._log(lane), content)
        self._received += 1
        count = self._received
        store.when_safe(sequence, lambda safe: self._on_stored(count) if safe else self.close())

    def _on_stored(self, count: int) -> None:
        if self._safe == self._acknowledged:
            self._context.scheduler.soon(self._acknowledge)
        self._safe = count

    def _acknowledge(self) -> None:
        self._acknowledged = self._safe
        if not self.closed:
            self.sink.send(wire.ACKNOWLEDGE, self._queue_id, self.session, self._safe)

    def end(self) -> None:
        self.closed = True
        self.ended.resolve(None)

    def close(self) -> None:
        """Tells the leader."""
        if not self.closed:
            self.end()
            self.sink.send(wire.REFUSE, self._queue_id, self.session)
