"""Messages on their way from a queue to its dead-letter exchange.

They stay in their queue's log until every target has them safely, so a crash can repeat one and
cannot lose one. Those that cannot go yet are parked, so that they hold up neither the rest nor the queue.
"""

import logging
from collections import deque
from collections.abc import Callable
from typing import Final

from broker.bounds import BOUNDS
from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Queue
from broker.native.batch import Batch
from broker.queues import letter_routing
from broker.queues.backlog import Backlog
from broker.queues.context import QueueContext
from broker.queues.forwarding import Answer
from broker.queues.parking import NO_ROUTE, Note, ParkedLane
from broker.queues.storage import LANE_SHIFT, OUTSIDE_ANY_LOG, by_lane
from broker.scheduling import Future, spawn

log = logging.getLogger("leveret.queue")

PROBE_COUNT: Final = 16  # Letters that are offered to a target that took none the last time.
WARNINGS_MAX: Final = 16
SWEEP_TIME_SHARE: Final = 0.2  # For looking through letters that have no route, if bindings keep changing.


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
        self.settings = settings
        self.added = self.finished = 0  # A letter is finished once it is taken, dropped or parked.
        self._due: deque[tuple[str, Batch]] = deque()  # With the reason. Each is sorted, and of one lane.
        self._due_size = 0
        self._shipments = self._offers = 0
        self._unparked: dict[Batch, str] = {}  # Blocked, and kept in memory. With the obstacle.
        self._misjudged = 0  # How often routes changed between a letter's routing and its parking.
        self._running = self._stopped = self._paused = False
        self._warned: set[str] = set()

    @property
    def count(self) -> int:
        return self.added - self.finished + self._parking.count

    @property
    def obstacle(self) -> str | None:
        """What the most letters wait for, if any cannot go."""
        lanes = self._parking.lanes.values()
        if longest := max((one for one in lanes if one.count), key=lambda one: one.count, default=None):
            return longest.obstacle or None
        return next(iter(self._unparked.values()), None)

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
        return bool(self._unparked)

    @property
    def has_shipments(self) -> bool:
        return bool(self._shipments or self._offers)

    def pause(self) -> None:
        """Until `stop`, which leaves the rest to the queue's next leader."""
        self._paused = True

    def batches(self) -> list[Batch]:
        return [entries for _, entries in self._due]

    def page_out(self) -> None:
        for entries in self.batches():
            if entries and entries.entry().log_index < OUTSIDE_ANY_LOG:
                self._storage.page_out(entries)

    def add(self, entries: Batch, reason: str) -> None:
        if deduplication := self._backlog.deduplication:
            deduplication.forget(entries)  # A letter may be back before it is retired.
        self.added += len(entries)
        self._context.jobs.begun += len(entries)
        self._due_size += entries.size
        for _, part in by_lane(entries):
            # The first may be waiting for its bodies.
            if len(self._due) > 1 and self._due[-1][0] == reason and _follows(part, self._due[-1][1]):
                part.move_to(self._due[-1][1])
            else:
                self._due.append((reason, part))
        self._start()

    def stop(self, *, is_deleted: bool) -> Batch:
        """What no successor would find in the log still goes out, if it is in memory. Returns the rest."""
        self._stopped, kept = True, Batch()
        for entries in () if is_deleted else self.batches():
            if entries and entries.entry().log_index < OUTSIDE_ANY_LOG:
                self._finish(len(entries))
                self._due_size -= entries.move_to(kept)
        if is_deleted and self._parking.count:
            log.warning("%s is deleted with %d waiting dead letters", self._record, self._parking.count)
        self._paused = False
        self._start()
        return kept

    def _finish(self, count: int) -> None:
        self.finished += count
        self._context.jobs.done += count
        self._on_progress()

    def _pause(self, share: float = 1.0) -> Future[None]:
        return self._context.scheduler.sleep(share * BOUNDS.retry_ms / 1000)

    # Letters that have just died

    def _start(self) -> None:
        if not self._running:
            self._running = True
            self._context.scheduler.soon(lambda: spawn(self._run()))

    async def _run(self) -> None:
        while self._due and not self._paused and self._shipments < BOUNDS.shipments:
            reason, first = self._due[0]
            if entries := self._gather(reason):
                self._shipments += 1
                spawn(self._ship(entries, reason))
                await self._context.scheduler.next_turn()
            elif first:
                await self._restore(first)
        self._running = False

    async def _restore(self, entries: Batch) -> None:
        count, size = len(entries), entries.size
        if self._stopped:
            entries.drop(1)
        else:
            await self._storage.restore(entries)
            if self._stopped and not entries:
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
        staying = await self._forward(entries, [Note(reason)] * len(entries), None)
        count = len(entries)
        if not self._stopped:
            self._backlog.retire(_without(entries, staying))
        self._shipments -= 1
        self._finish(count)
        self._start()

    # Handing over

    async def _forward(self, entries: Batch, notes: list[Note], source: ParkedLane | None) -> set[int]:
        """Returns the positions of those that must stay where they are. The rest are safe elsewhere."""
        staying, origins = set[int](), list(range(len(notes)))
        while True:
            routing = self._routing()
            blocked = await self._attempt(entries, notes, source)
            self._misjudged += NO_ROUTE in blocked and routing != self._routing()
            if source and source.target in blocked:
                waiting = blocked.pop(source.target)
                staying, source.obstacle = set(waiting.positions), waiting.obstacle
            unparked = [one for one in blocked.values() if not (self._stopped or self._park(entries, one))]
            if len(unparked) < len(blocked):
                await self._written()
            positions = [position for one in unparked for position in one.positions]
            origins = [origins[position] for position in positions]
            if not unparked or not self._is_active:
                return staying.union(origins)
            entries, notes = entries.copy_of(positions), [note for one in unparked for note in one.notes]
            self._unparked[entries], source = unparked[0].obstacle, None
            self._on_progress()
            await self._pause()
            del self._unparked[entries]

    def _routing(self) -> object:
        """While this stays equal, a letter that had no route still has none."""
        return self._context.directory.version, self.settings, self._misjudged

    async def _attempt(
        self, entries: Batch, notes: list[Note], source: ParkedLane | None
    ) -> dict[int, letter_routing.Blocked]:
        waited_for = {} if self._stopped else self._parking.in_use()
        if source:
            waited_for.pop(source.target, None)
        context, record, settings = self._context, self._record, self.settings
        blocked = await letter_routing.attempt(
            context, record, settings, entries, notes, waited_for, self._warn_of_cycle
        )
        if settings.dead_letter_strategy == "at-least-once":
            waiting = {position for one in blocked.values() for position in one.positions}
            context.dead_lettered["confirmed", record.type, "at-least-once"] += len(notes) - len(waiting)
        return blocked

    def _park(self, entries: Batch, waiting: letter_routing.Blocked) -> bool:
        self._warn_once(f"keeps dead letters that wait for {waiting.obstacle}")
        letters = entries.copy_of(waiting.positions)
        if not (lane := self._storage.may_park and self._parking.add(letters, waiting.notes)):
            return False
        lane.obstacle = waiting.obstacle
        self._tend(lane)
        return True

    async def _written(self) -> None:
        """On a failing disk a settle can be saved where the append before it is not."""
        while not self._stopped:
            self._storage.confirm(answer := Answer())
            if (await answer)[0]:
                return
            await self._pause()

    def _warn_of_cycle(self) -> None:
        self._warn_once("drops dead letters that go round a cycle with no rejection in it")

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warned and len(self._warned) < WARNINGS_MAX:
            self._warned.add(problem)
            log.warning("%s %s", self._record, problem)

    # Parked letters

    def resume(self) -> None:
        """For those that a start has found."""
        for lane in self._parking.lanes.values():
            self._tend(lane, at_once=True)

    def _tend(self, lane: ParkedLane, *, at_once: bool = False) -> None:
        if lane.count and not lane.is_tended:
            lane.is_tended = True
            spawn(self._retry(lane, at_once))

    @property
    def _is_active(self) -> bool:
        return not (self._stopped or self._paused or self._context.stopping)

    async def _retry(self, lane: ParkedLane, at_once: bool) -> None:
        count, share, swept_under = PROBE_COUNT, 0.0 if at_once else 1.0, None
        scheduler = self._context.scheduler
        while lane.count:
            await self._pause(share)
            if not self._is_active:
                return
            share, routing = 1.0, self._routing()
            if lane.target != NO_ROUTE:
                # Always from the front, to keep their order.
                _, gone, stayed = await self._offer(lane, lane.first_index, count)
                count = min(PROBE_COUNT + 2 * gone, BOUNDS.shipment_count)
                share = 0.0 if not stayed else 0.05 if gone else 1.0
            elif routing != swept_under:
                swept_under, began_s = routing, scheduler.elapsed_s
                at, end = lane.first_index, lane.next_index
                while at < end and self._is_active:
                    at, _, _ = await self._offer(lane, at, BOUNDS.shipment_count)
                if lane.count:
                    await scheduler.sleep((scheduler.elapsed_s - began_s) / SWEEP_TIME_SHARE)
        lane.is_tended = False

    async def _offer(self, lane: ParkedLane, first: int, count: int) -> tuple[int, int, int]:
        """Returns the index to go on from, how many left the lane, and how many stayed."""
        end, entries, at = lane.next_index, Batch(), first
        while not entries and at < end:
            entries, at = await self._parking.read(at, end, count)
        if not self._is_active:
            return at, 0, 0
        if not entries:
            if first == lane.first_index and end == lane.next_index:
                self._parking.write_off(lane)
            return at, 0, 0
        notes = [Note.of(entries, position) for position in range(len(entries))]
        lane.target = notes[0].target
        self._context.jobs.begun += 1
        self._offers += 1
        staying = await self._forward(entries, notes, lane)
        if not self._stopped:
            self._parking.remove(lane, _without(entries, staying))
        self._offers -= 1
        self._context.jobs.done += 1
        return at, len(notes) - len(staying), len(staying)


def _without(entries: Batch, positions: set[int]) -> Batch:
    return entries.copy_of(at for at in range(len(entries)) if at not in positions) if positions else entries


def _follows(later: Batch, earlier: Batch) -> bool:
    if not earlier:
        return False
    last, first = earlier.entry(len(earlier) - 1).log_index, later.entry().log_index
    return last < first and last >> LANE_SHIFT == first >> LANE_SHIFT
