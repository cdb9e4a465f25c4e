"""Passes dead letters or delayed messages on, so that their queue can let go of them.

What cannot go yet is parked, so that it holds up nothing else, and is offered again until it can.
"""

import logging
from collections.abc import Callable
from typing import Final

from broker.bounds import BOUNDS
from broker.definitions.records import Queue
from broker.native.batch import Batch
from broker.queues.context import QueueContext
from broker.queues.parking import NO_ROUTE, Note, ParkedLane, Parking
from broker.queues.shipment import Answer, Blocked, Routing, ship
from broker.queues.storage import QueueStorage
from broker.scheduling import Future, resolved, spawn

log = logging.getLogger("leveret.queue")

PROBE_COUNT: Final = 16  # What is offered to a target that took none the last time.
WARNINGS_MAX: Final = 16
SWEEP_TIME_SHARE: Final = 0.2  # For looking through messages that have no route, if bindings keep changing.


class Forwarder:
    def __init__(
        self,
        context: QueueContext,
        record: Queue,
        storage: QueueStorage,
        parking: Parking,
        routing: Callable[[], Routing],
        on_stuck: Callable[[], None] = lambda: None,
    ) -> None:
        self._context, self._record, self._storage, self._parking = context, record, storage, parking
        self._routing, self._on_stuck = routing, on_stuck
        self.under_way = 0  # Calls of `forward`.
        self.is_paused = self.is_stopped = False  # Set by `pause` and `stop` alone.
        self._unparked: dict[Batch, str] = {}  # Blocked, and kept in memory. With the obstacle.
        self._placed = resolved(None)  # Once all that was forwarded so far is taken, parked or stuck.
        self._targets_known = resolved(None)  # Of what was parked before, which nothing may overtake.
        self._changes = 0
        self._warned: set[str] = set()

    @property
    def obstacle(self) -> str | None:
        """What the most messages wait for, if any cannot go."""
        lanes = self._parking.lanes.values()
        if longest := max((one for one in lanes if one.count), key=lambda one: one.count, default=None):
            return longest.obstacle or None
        return next(iter(self._unparked.values()), None)

    @property
    def is_stuck(self) -> bool:
        return bool(self._unparked)

    @property
    def is_active(self) -> bool:
        return not (self.is_stopped or self.is_paused or self._context.stopping)

    def pause(self) -> None:
        """What is parked stays so, and what is under way is tried no further."""
        self.is_paused = True

    def stop(self) -> None:
        """Its queue's storage is closed. `forward` still makes one attempt."""
        self.is_paused, self.is_stopped = False, True

    def note_change(self) -> None:
        """What had no route may have one now."""
        self._changes += 1

    def _version(self) -> tuple[int, int]:
        return self._context.directory.version, self._changes

    def _sleep(self, share: float = 1.0) -> Future[None]:
        return self._context.scheduler.sleep(share * BOUNDS.retry_ms / 1000)

    def warn_once(self, problem: str) -> None:
        if problem not in self._warned and len(self._warned) < WARNINGS_MAX:
            self._warned.add(problem)
            log.warning("%s %s", self._record, problem)

    async def forward(self, entries: Batch, notes: list[Note], source: ParkedLane | None = None) -> Batch:
        """Returns those that are now safe elsewhere, or dropped. The rest must stay where they are."""
        self.under_way += 1
        await self._targets_known
        staying = await self._forward(entries, notes, source)
        self.under_way -= 1
        return entries.copy_of(at for at in range(len(notes)) if at not in staying) if staying else entries

    async def _forward(self, entries: Batch, notes: list[Note], source: ParkedLane | None) -> set[int]:
        staying, origins = set[int](), list(range(len(notes)))
        # Answers come in any order, and messages must be parked in theirs.
        earlier, placed = self._placed, Future[None]()
        self._placed = earlier if source else placed
        blocked = await self._attempt(entries, notes, source)
        if blocked and not source:
            await earlier
        while True:
            if source and source.target in blocked:
                waiting = blocked.pop(source.target)
                staying, source.obstacle = set(waiting.positions), waiting.obstacle
            unparked = [one for one in blocked.values() if self.is_stopped or not self._park(entries, one)]
            if not placed.done:
                earlier.then(lambda: self._context.scheduler.soon(lambda: placed.resolve(None)))
            if len(unparked) < len(blocked):
                await self._written()
            positions = [position for one in unparked for position in one.positions]
            origins = [origins[position] for position in positions]
            if not unparked or not self.is_active:
                return staying.union(origins)
            entries, notes = entries.copy_of(positions), [note for one in unparked for note in one.notes]
            self._unparked[entries], source = unparked[0].obstacle, None
            self._on_stuck()
            await self._sleep()
            del self._unparked[entries]
            blocked = await self._attempt(entries, notes, None)

    async def _attempt(
        self, entries: Batch, notes: list[Note], source: ParkedLane | None
    ) -> dict[int, Blocked]:
        waited_for = {} if self.is_stopped else self._parking.in_use()
        if source:
            waited_for.pop(source.target, None)
        routing, version = self._routing(), self._version()
        blocked = await ship(self._context.directory, routing, entries, notes, waited_for)
        if NO_ROUTE in blocked and version != self._version():
            self.note_change()  # A sweep may have passed before these are parked.
        if routing.insists:
            waiting = {position for one in blocked.values() for position in one.positions}
            kind = "confirmed", self._record.type, "at-least-once"
            self._context.dead_lettered[kind] += len(notes) - len(waiting)
        return blocked

    def _park(self, entries: Batch, waiting: Blocked) -> bool:
        if waiting.obstacle:
            self.warn_once(f"keeps messages that wait for {waiting.obstacle}")
        messages = entries.copy_of(waiting.positions)
        if not (lane := self._storage.may_park and self._parking.add(messages, waiting.notes)):
            return False
        lane.obstacle = waiting.obstacle
        self._tend(lane)
        return True

    async def _written(self) -> None:
        """On a failing disk a settle can be saved where the append before it is not."""
        while not self.is_stopped:
            self._storage.confirm(answer := Answer())
            if (await answer)[0]:
                return
            await self._sleep()

    # What is parked

    def resume(self) -> None:
        """For what a start has found."""
        self._targets_known = spawn(self._find_targets())
        for lane in self._parking.lanes.values():
            self._tend(lane, at_once=True)

    async def _find_targets(self) -> None:
        for lane in [lane for lane in self._parking.lanes.values() if lane.count]:
            entries, _ = await self._read(lane, lane.first_index, 1)
            if entries:
                lane.target = Note.of(entries, 0).target

    async def _read(self, lane: ParkedLane, first: int, count: int) -> tuple[Batch, int]:
        """With the index to go on from. Empty only if there are no more."""
        end, entries, at = lane.next_index, Batch(), first
        while not entries and at < end:
            entries, at = await self._parking.read(at, end, count)
        return entries, at

    def _tend(self, lane: ParkedLane, *, at_once: bool = False) -> None:
        if lane.count and not lane.is_tended:
            lane.is_tended = True
            spawn(self._retry(lane, at_once))

    async def _retry(self, lane: ParkedLane, at_once: bool) -> None:
        count, share, swept_under = PROBE_COUNT, 0.0 if at_once else 1.0, None
        scheduler = self._context.scheduler
        while lane.count:
            await self._sleep(share)
            if not self.is_active:
                return
            share = 1.0
            if lane.target != NO_ROUTE:
                # Always from the front, to keep their order.
                _, gone, stayed = await self._offer(lane, lane.first_index, count)
                count = min(PROBE_COUNT + 2 * gone, BOUNDS.shipment_count)
                share = 0.0 if not stayed else 0.05 if gone else 1.0
            elif self._version() != swept_under:
                swept_under, began_s = self._version(), scheduler.elapsed_s
                at, end = lane.first_index, lane.next_index
                while at < end and self.is_active:
                    at, _, _ = await self._offer(lane, at, BOUNDS.shipment_count)
                if lane.count:
                    await scheduler.sleep((scheduler.elapsed_s - began_s) / SWEEP_TIME_SHARE)
        lane.is_tended = False

    async def _offer(self, lane: ParkedLane, first: int, count: int) -> tuple[int, int, int]:
        """Returns the index to go on from, how many left the lane, and how many stayed."""
        end = lane.next_index
        entries, at = await self._read(lane, first, count)
        if not self.is_active:
            return at, 0, 0
        if not entries:
            if first == lane.first_index and end == lane.next_index:
                self._parking.write_off(lane)
            return at, 0, 0
        notes = [Note.of(entries, position) for position in range(len(entries))]
        lane.target = notes[0].target
        self._context.jobs.begin()
        gone = await self.forward(entries, notes, lane)
        count = len(gone)
        if not self.is_stopped:
            self._parking.remove(lane, gone)
        self._context.jobs.finish()
        return at, count, len(notes) - count
