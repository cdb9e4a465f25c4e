"""Where a delayed exchange keeps messages until they are due.

Bodies go straight to a store. Memory holds one integer for each message, and there is one timer.
"""

import heapq
import itertools
from typing import Final

from broker.amqp.properties import Properties, with_headers
from broker.definitions.records import Queue
from broker.native.batch import IN_PERSISTENT, IN_TRANSIENT, Batch
from broker.queues.context import QueueContext
from broker.queues.forwarding import Shipment
from broker.queues.links import Receipt
from broker.queues.storage import LANE_SHIFT, QueueStorage
from broker.queues.store_client import LogSummary
from broker.routing.delay import DELAY_HEADER, delay_ms
from broker.scheduling import Timer, spawn

RELEASED_AT_ONCE_MAX: Final = 512
# A pending message is due time, index and store flag in one number, which sorts in that order.
_FLAG_BITS: Final = 3
_DUE_SHIFT: Final = LANE_SHIFT + _FLAG_BITS


class DelayQueue:
    def __init__(self, context: QueueContext, record: Queue) -> None:
        self._context = context
        self.record = record
        self.storage = QueueStorage(context, record)
        self._pending: list[int] = []
        self._next_index = 0
        self._timer: Timer | None = None
        self._busy = False  # Recovering or releasing.
        self._removed = False

    @property
    def count(self) -> int:
        return len(self._pending)

    async def recover(self) -> None:
        for summary in await self.storage.open():
            self._next_index = summary.end_index
            self._busy = True
            spawn(self._rebuild(summary))  # The node need not wait for this.

    async def _rebuild(self, summary: LogSummary) -> None:
        await self.storage.scan(summary, self._note)
        self._busy = False
        self.schedule()

    def enqueue(self, messages: Batch, receipt: Receipt | None) -> None:
        if self._context.persistent.failing or self._context.transient.failing:
            messages.drop()
            return receipt.part_done(False) if receipt else None
        flags = messages.stamp(self._next_index, 0, self._context.scheduler.unix_ms)
        self._next_index += len(messages)
        if self.storage.keeps_any(flags):
            self.storage.keep(0, messages)
        self.storage.spill(messages)
        self._note(messages)
        messages.drop()
        self.schedule()
        return self.storage.confirm(receipt) if receipt else None

    def _note(self, entries: Batch) -> None:
        for position in range(len(entries)):
            entry = entries.entry(position)
            due_ms = entry.enqueued_ms + delay_ms(Properties(entries.envelope(position).properties).headers())
            flag = entry.flags & (IN_PERSISTENT | IN_TRANSIENT)
            heapq.heappush(self._pending, due_ms << _DUE_SHIFT | entry.log_index << _FLAG_BITS | flag)

    def schedule(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._pending and self._context.started and not self._busy:
            wait_ms = (self._pending[0] >> _DUE_SHIFT) + 1 - self._context.scheduler.unix_ms
            self._timer = self._context.scheduler.later(
                max(wait_ms, 0) / 1000, lambda: spawn(self._release())
            )

    async def _release(self) -> None:
        self._busy = True
        due: list[int] = []
        limit = self._context.scheduler.unix_ms << _DUE_SHIFT
        while self._pending and self._pending[0] < limit and len(due) < RELEASED_AT_ONCE_MAX:
            due.append(heapq.heappop(self._pending) % (1 << _DUE_SHIFT))
        entries = Batch()
        # Neighbours in the log that are due together are read together.
        for _, run in itertools.groupby(enumerate(due), lambda item: item[1] - (item[0] << _FLAG_BITS)):
            places = [place for _, place in run]
            store = self.storage.store_with(places[0])
            at, end = places[0] >> _FLAG_BITS, (places[-1] >> _FLAG_BITS) + 1
            while at < end and not self._removed:
                loaded, at = await self.storage.read(store, at, end)
                loaded.move_to(entries)
                if entries.size > 4 << 20:
                    await self._pass_on(entries)
        await self._pass_on(entries)
        self._busy = False
        self.schedule()

    async def _pass_on(self, entries: Batch) -> None:
        shipment = Shipment(self._context, insist=False)
        for position in range(len(entries)):
            exchange, key, properties, _ = entries.envelope(position)
            # A negative delay tells consumers how long it waited, and keeps it from waiting again.
            waited = {DELAY_HEADER: -delay_ms(Properties(properties).headers())}
            entries.rewrite(position, exchange, key, with_headers(properties, waited))
            directory = self._context.directory
            targets = directory.resolve(self.record.vhost, self.record.name, entries.envelope(position))
            shipment.add(entries, position, [] if self._removed else targets or [])
        await shipment.send()
        self.storage.settle(entries)

    def remove(self) -> None:
        self._removed = True
        self._pending.clear()
        self.schedule()
        self.storage.close(delete=True)
