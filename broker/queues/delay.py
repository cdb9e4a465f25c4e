"""Where a delayed exchange keeps messages until they are due.

Messages go straight to a store. Pageable memory holds 16 bytes for each, and there is one timer.
"""

import bisect
import copy
import logging
from collections.abc import Iterator, Mapping
from typing import Final

from broker.bounds import BOUNDS
from broker.capabilities import Capability
from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Queue
from broker.ipc.store_protocol import LANE_BITS
from broker.native import relaying
from broker.native.batch import IN_PERSISTENT, IN_TRANSIENT, Batch
from broker.queues.consumers import Consumer
from broker.queues.context import QueueContext
from broker.queues.counters import QueueCounters
from broker.queues.forwarding import Forwarder
from broker.queues.links import ConsumerSink, Counts, QueueGone, QueueRequest, Receipt
from broker.queues.parking import Note, Parking
from broker.queues.report import QueueReport, QueueSample
from broker.queues.shipment import KEY_HEADERS, Routing, RunRouter
from broker.queues.storage import QueueStorage, Replication
from broker.queues.store_client import LogSummary
from broker.queues.timetable import Timetable
from broker.routing.delay import DELAY_HEADER, delays_ms
from broker.scheduling import Timer, resolved, spawn

log = logging.getLogger("leveret.queue")

WARNING_INTERVAL_S: Final = 60.0
NOTED_IN_A_TURN: Final = 2048
GAP_SIZE_MAX: Final = 64 << 10  # Reading this much in vain costs less than asking twice.
# A message's place is one number: | index | the bit length of its size | the flag of its store |
_SIZE_SHIFT: Final = 3
_INDEX_SHIFT: Final = 9
_STORES: Final = IN_PERSISTENT | IN_TRANSIENT
_BELOW_INDEX: Final = (1 << _INDEX_SHIFT) - 1
_SIZE_BOUNDS: Final = [1 << (low >> _SIZE_SHIFT) for low in range(_BELOW_INDEX + 1)]


class DelayQueue:
    """A `HostedQueue`. Its messages are in lane 0, and the lanes above are for parking."""

    def __init__(
        self,
        context: QueueContext,
        record: Queue,
        settings: QueueSettings,
        replication: Replication | None,
        consumers: dict[int, Consumer],
    ) -> None:
        self._context = context
        self.record = record
        self.storage = QueueStorage(context, record, replication)
        self.counters = QueueCounters()
        self._parking = Parking(self.storage, lowest_lane=1)
        routing = Routing(self._address, record.name, on_dropped=self._note_dropped)
        self._forwarder = Forwarder(context, record, self.storage, self._parking, lambda: routing)
        self._pending = Timetable(context.pageable)
        self._unseen = 0  # Recovered, and not in the timetable yet.
        self._taken = 0  # Out of the timetable, and not settled yet.
        self._next_index = self.storage.first_index(0)
        self._timer: Timer | None = None
        self._quiet_until_s = 0.0
        self._is_started = self._is_shipping = False

    async def recover(self, delivered_marks: Mapping[int, int]) -> None:
        for summary in await self.storage.open():
            if summary.log % (1 << LANE_BITS):
                self._parking.recover(summary)
                continue
            self._next_index, self._unseen = max(self._next_index, summary.end_index), summary.messages
            spawn(self._rebuild(summary))  # The node need not wait for this.

    async def _rebuild(self, summary: LogSummary) -> None:
        def visit(entries: Batch) -> None:
            if not self._forwarder.is_stopped:
                self._unseen -= len(entries)
                self._note(entries)

        await self.storage.scan(summary, visit, NOTED_IN_A_TURN)
        self._unseen = 0
        self._schedule()

    def enqueue(self, messages: Batch, receipt: Receipt | None, repeated: bool = False) -> None:
        if receipt and (self._context.persistent.failing or self._context.transient.failing):
            if not self.storage.withholds_credit(messages, receipt):
                messages.drop()
                receipt.part_done(False)
            return None
        flags = messages.stamp(self._next_index, self.storage.epoch, self._context.scheduler.unix_ms)
        self._next_index += len(messages)
        self.counters.published += len(messages)
        if self.storage.keeps_any(flags):
            self.storage.keep(0, messages)
        self.storage.spill(messages)
        self._note(messages)
        messages.drop()
        self._schedule()
        return self.storage.confirm(receipt) if receipt else None

    def _note(self, entries: Batch) -> None:
        rows = zip(*relaying.columns(entries), delays_ms(entries, 0, len(entries)), strict=True)
        for index, taken_ms, size, flags, delay_ms in rows:
            place = index << _INDEX_SHIFT | size.bit_length() << _SIZE_SHIFT | flags & _STORES
            self._pending.add(taken_ms + delay_ms, place)

    # Releasing

    def start(self) -> None:
        self._is_started = True
        self._forwarder.resume()
        self._schedule()

    def _schedule(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._pending and self._is_started and not (self._unseen or self._taken):
            scheduler = self._context.scheduler
            wait_ms = max(0, self._pending.first_due_ms + 1 - scheduler.unix_ms)
            self._timer = scheduler.later(wait_ms / 1000, lambda: spawn(self._release()))

    async def _release(self) -> None:
        """Once it is paused or stopped, what it has taken stays in the log for its successor."""
        if not self._forwarder.is_active:
            return None
        if not (places := self._take_due()):
            return self._schedule()  # The clock was put back.
        self._taken = len(places)
        # A leader that commits is still the leader, so no other releases these too. It also commits the
        # messages themselves, which their publisher would otherwise send again, and the last round's settles.
        replication = self.storage.replication
        is_leader = replication.sync() if replication else resolved(True)
        loaded = await self._load(places)
        if await is_leader and self._forwarder.is_active:
            self.storage.report_lost(len(places) - len(loaded))
            await self._ship(places, loaded)
            self._taken = 0
            self._schedule()

    async def _ship(self, places: list[int], loaded: Batch) -> None:
        self._is_shipping = True
        self._context.jobs.begin()
        shipments = []
        for start in range(0, len(places), BOUNDS.shipment_count):
            some = places[start : start + BOUNDS.shipment_count]
            entries = relaying.pick(loaded, [place >> _INDEX_SHIFT for place in some])
            shipments.append(spawn(self._forwarder.forward(entries, [Note("delayed")] * len(entries))))
            await self._context.scheduler.next_turn()
        gone = Batch()
        for shipped in shipments:
            (await shipped).merge_later_into(gone)
        if not self._forwarder.is_stopped:
            self.storage.settle(gone)
        self._context.jobs.finish()
        self._is_shipping = False

    def _take_due(self) -> list[int]:
        pending, now_ms = self._pending, self._context.scheduler.unix_ms
        places: list[int] = []
        size = 0
        for _ in range(min(len(pending), BOUNDS.released_count)):
            if size >= BOUNDS.released_size or pending.first_due_ms >= now_ms:
                break
            places.append(place := pending.pop())
            size += _SIZE_BOUNDS[place & _BELOW_INDEX]
        return places

    async def _load(self, places: list[int]) -> Batch:
        """Sorted by index."""
        found, unread = Batch(), _neighbourhoods(places)

        async def read() -> None:
            for flag, indexes in unread:
                store = self.storage.store_with(flag)
                at = 0
                while at < len(indexes) and not self._forwarder.is_stopped:
                    entries, end = await self.storage.read(store, indexes[at], indexes[-1] + 1)
                    first, at = at, bisect.bisect_left(indexes, end, at)
                    relaying.pick(entries, indexes[first:at]).move_to(found)

        for reading in [spawn(read()) for _ in range(max(1, BOUNDS.reads // 2))]:
            await reading
        loaded = Batch()
        found.merge_into(loaded)
        return loaded

    def _address(
        self, messages: Batch, first: int, end: int, _: Note
    ) -> Iterator[tuple[int, list[Queue] | None]]:
        if self._forwarder.is_stopped:
            yield end - first, []
            return
        # A negative delay tells consumers how long it waited, and keeps it from waiting again.
        negated = [-delay_ms for delay_ms in delays_ms(messages, first, end)]
        relaying.set_header_integers(messages, first, DELAY_HEADER.encode(), negated)
        router = RunRouter(self._context.directory, self.record.vhost, self.record.name)
        for run in relaying.like_runs(messages, first, end, KEY_HEADERS):
            yield from ((count, queues or None) for count, queues in router.route(messages, *run))
        if not self._context.capabilities.all_have(Capability.BLIND_KEYS):
            relaying.splice(messages, first, end - first, relaying.header_names("BCC"), b"")

    def _note_dropped(self, count: int, cause: str) -> None:
        """Their publisher has had its confirm, so the log is the only place to say it."""
        self.counters.discarded += count
        if (now_s := self._context.scheduler.elapsed_s) >= self._quiet_until_s:
            self._quiet_until_s = now_s + WARNING_INTERVAL_S
            total = self.counters.discarded
            log.warning("%s drops messages that are due, since %s (%d so far)", self.record, cause, total)

    # It has no settings or consumers, and holds no message in memory for long.

    def configure(self, settings: QueueSettings) -> None:
        pass

    async def answer(self, request: QueueRequest, sink: ConsumerSink | None) -> Counts:
        raise QueueGone  # No client can name it.

    def note_consumer_gone(self) -> None:
        pass

    def wake(self) -> None:
        pass

    def memory(self) -> int:
        return 0

    def page_out(self) -> None:
        pass

    def delivered_marks(self) -> Mapping[int, int]:
        return {}

    # Reports

    def report(self) -> QueueReport:
        """Those that are not due yet count as ready, and the parked as dead letters."""
        return QueueReport(
            self.record.id,
            ready=len(self._pending) + self._unseen + self._taken,
            counters=copy.copy(self.counters),
            disk_writes=self.storage.written_count,
            dead_letters=self._parking.count,
            obstacle=self._forwarder.obstacle,
        )

    def sample(self, last: QueueSample | None) -> None:
        """Monitors list no hidden queues."""

    # The end

    def pause_forwarding(self) -> None:
        self._forwarder.pause()

    @property
    def is_forwarding(self) -> bool:
        return (self._is_shipping or self._forwarder.under_way > 0) and not self._forwarder.is_stopped

    async def withdraw(self, *, keep_all: bool) -> None:
        self._stop()
        if keep_all:
            parked = {lane.number: lane.next_index for lane in self._parking.lanes.values()}
            await self.storage.keep_all(Batch(), {0: self._next_index, **parked})
        self.storage.close(delete=False)

    def remove(self) -> None:
        if count := len(self._pending) + self._unseen + self._parking.count:
            log.info("%s is removed from this node, with %d messages that were waiting", self.record, count)
        self._stop()
        self.storage.close(delete=True)

    def _stop(self) -> None:
        self._forwarder.stop()
        self._pending.clear()
        self._schedule()


def _neighbourhoods(places: list[int]) -> Iterator[tuple[int, list[int]]]:
    """For each, a store's flag and rising indexes that are cheaper to read as one range."""
    places = sorted(places)
    for flag in sorted({place & _STORES for place in places}):
        indexes: list[int] = []
        for place in places:
            if place & _STORES == flag:
                index = place >> _INDEX_SHIFT
                if indexes and (index - indexes[-1] - 1) * _SIZE_BOUNDS[place & _BELOW_INDEX] > GAP_SIZE_MAX:
                    yield flag, indexes
                    indexes = []
                indexes.append(index)
        yield flag, indexes
