"""Messages on their way from a queue to its dead-letter exchange.

They stay in their queue's log until every target has them safely, so a crash can repeat one and
cannot lose one.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import Final

from broker.bounds import BOUNDS
from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Queue
from broker.native import relaying
from broker.native.batch import Batch
from broker.queues.backlog import Backlog
from broker.queues.context import QueueContext
from broker.queues.death_history import DEATH_HEADERS, Rewrite, record_death
from broker.queues.forwarding import Forwarder
from broker.queues.parking import Note
from broker.queues.shipment import Routing, RunRouter
from broker.queues.storage import LANE_SHIFT, OUTSIDE_ANY_LOG
from broker.scheduling import spawn

log = logging.getLogger("leveret.queue")

RESTORED_COUNT_MAX: Final = 16_384


class DeadLetters:
    def __init__(
        self,
        context: QueueContext,
        record: Queue,
        settings: QueueSettings,
        backlog: Backlog,
        on_progress: Callable[[], None],
    ) -> None:
        self._context, self._record, self._backlog, self._on_progress = context, record, backlog, on_progress
        self._storage, self._parking = backlog.storage, backlog.open_parking()
        self._settings = settings
        self._forwarder = Forwarder(context, record, self._storage, self._parking, self._routing, on_progress)
        self.added = self.finished = 0  # A letter is finished once it is taken, dropped or parked.
        self._due: deque[tuple[str, Batch]] = deque()  # With the reason.
        self._due_size = 0
        self._shipments = 0
        self._running = False

    def configure(self, settings: QueueSettings) -> None:
        self._settings = settings
        self._forwarder.note_change()

    @property
    def count(self) -> int:
        return self.added - self.finished + self._parking.count

    @property
    def obstacle(self) -> str | None:
        return self._forwarder.obstacle

    @property
    def is_behind(self) -> bool:
        """Publishers are then slowed."""
        return self._due_size > BOUNDS.dead_letters_size // 8

    @property
    def is_congested(self) -> bool:
        """The queue then stops expiring and dropping, which leaves its messages free to be on disk."""
        return self._due_size > BOUNDS.dead_letters_size

    @property
    def is_stuck(self) -> bool:
        return self._forwarder.is_stuck

    @property
    def has_shipments(self) -> bool:
        return self._forwarder.under_way > 0

    def resume(self) -> None:
        self._forwarder.resume()

    def pause(self) -> None:
        """Until `stop`, which leaves the rest to the queue's next leader."""
        self._forwarder.pause()

    def batches(self) -> list[Batch]:
        return [entries for _, entries in self._due]

    def page_out(self) -> None:
        for entries in self.batches():
            if _is_logged(entries):
                self._storage.page_out(entries)

    def add(self, entries: Batch, reason: str) -> None:
        if deduplication := self._backlog.deduplication:
            deduplication.forget(entries)  # A letter may be back before it is retired.
        self.added += len(entries)
        self._context.jobs.begin(len(entries))
        self._due_size += entries.size
        # The first batch may be waiting for its bodies.
        reason_before, before = self._due[-1] if len(self._due) > 1 else ("", entries)
        if reason_before == reason and _is_logged(before) == _is_logged(entries):
            entries.move_to(before)
        else:
            self._due.append((reason, entries.take()))
        self._start()

    def stop(self, *, is_deleted: bool) -> Batch:
        """What no successor would find in the log still goes out, if it is in memory. Returns the rest."""
        self._forwarder.stop()
        kept = Batch()
        for entries in () if is_deleted else self.batches():
            if _is_logged(entries):
                self._finish(len(entries))
                self._due_size -= entries.move_to(kept)
        if is_deleted and self._parking.count:
            log.warning("%s is deleted with %d waiting dead letters", self._record, self._parking.count)
        self._start()
        return kept

    def _finish(self, count: int) -> None:
        self.finished += count
        self._context.jobs.finish(count)
        self._on_progress()

    def _start(self) -> None:
        if not self._running:
            self._running = True
            self._context.scheduler.soon(lambda: spawn(self._run()))

    async def _run(self) -> None:
        while self._due and not self._forwarder.is_paused and self._shipments < BOUNDS.shipments:
            reason, first = self._due[0]
            if entries := self._gather(reason):
                self._shipments += 1
                spawn(self._ship(entries, reason))
                await self._context.scheduler.next_turn()
            elif first:
                await self._restore(self._split_first())
        self._running = False

    def _split_first(self) -> Batch:
        """Makes the first batch one that can be read back: sorted, and of one lane."""
        reason, first = self._due[0]
        lane_end = ((first.entry().log_index >> LANE_SHIFT) + 1) << LANE_SHIFT
        if (count := first.count_rising(RESTORED_COUNT_MAX, lane_end)) < len(first):
            self._due.appendleft((reason, first.take(count)))
        return self._due[0][1]

    async def _restore(self, entries: Batch) -> None:
        count, size = len(entries), entries.size
        if self._forwarder.is_stopped:
            entries.drop(1)
        else:
            await self._storage.restore(entries)
            if self._forwarder.is_stopped and not entries:
                return  # `stop` has taken them.
        self._due_size -= size - entries.size
        self._finish(count - len(entries))

    def _gather(self, reason: str) -> Batch:
        """Letters that died one by one travel together, or each would cost a sync."""
        entries, due = Batch(), self._due
        while due and due[0][0] == reason:
            source = due[0][1]
            room = BOUNDS.shipment_count - len(entries), max(0, BOUNDS.shipment_size - entries.size)
            source.move_to(entries, source.count_within(*room))
            if source:
                break
            due.popleft()
        self._due_size -= entries.size
        return entries

    async def _ship(self, entries: Batch, reason: str) -> None:
        count = len(entries)
        gone = await self._forwarder.forward(entries, [Note(reason)] * count)
        if not self._forwarder.is_stopped:
            self._backlog.retire(gone)
        self._shipments -= 1
        self._finish(count)
        self._start()

    def _routing(self) -> Routing:
        settings = self._settings
        insists = settings.dead_letter_strategy == "at-least-once"
        return Routing(self._address, settings.dead_letter_exchange or "", insists)

    def _address(
        self, letters: Batch, first: int, end: int, note: Note
    ) -> Iterator[tuple[int, list[Queue] | None]]:
        settings, record, unix_s = self._settings, self._record, self._context.scheduler.unix_ms // 1000
        if settings.dead_letter_exchange is None:
            yield end - first, []
            return
        router = RunRouter(self._context.directory, record.vhost, settings.dead_letter_exchange)
        known: dict[bytes, Rewrite] = {}
        for at, like, abridged in relaying.like_runs(letters, first, end, DEATH_HEADERS):
            if not (rewrite := known.get(abridged)):
                rewrite = known[abridged] = record_death(abridged, record.name, settings, note.reason, unix_s)
            rewrite.write(letters, at, like)
            likeness = rewrite.route if rewrite.is_routed_by_key else abridged
            for count, routed in router.route(letters, at, like, likeness):
                onward = [target for target in routed if target.name not in rewrite.visited]
                if len(onward) < len(routed):
                    self._forwarder.warn_once(
                        "drops dead letters that go round a cycle with no rejection in it"
                    )
                yield count, onward if routed else None


def _is_logged(entries: Batch) -> bool:
    """Refused messages are in no log, and share no batch with others."""
    return bool(entries) and entries.entry().log_index < OUTSIDE_ANY_LOG
