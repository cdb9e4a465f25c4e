"""The loop of a process on the message path: poll, act, flush."""

import math
import time
from collections.abc import Callable
from typing import Final

import trio

from broker.native.batch import trim_allocator
from broker.native.poller import Poller
from broker.scheduling import Scheduler

# A busy process waits in its own poll, since a pass through trio costs more than a turn.
# It visits trio this often, and stays there once a wait of this length has brought nothing.
VISIT_TRIO_MS: Final = 20
# Freed memory goes back to the system after some work, once a whole period has been mostly idle.
TRIM_AFTER_WORK_S: Final = 0.005
TRIM_PERIOD_S: Final = 1.0
TRIM_BUSY_SHARE: Final = 0.25


class TurnLoop:
    def __init__(self) -> None:
        self.poller = Poller()
        self.scheduler = Scheduler()
        self.stopped = False
        self._trimmed_at_work_s = 0.0  # Infinite while a trim is planned.
        self._after_poll: Callable[[], None] | None = None
        self._read_clocks()

    def after_each_poll(self, callback: Callable[[], None]) -> None:
        """It runs once the sockets and rings are read, and before any event or timer is handled."""
        self._after_poll = callback

    def _read_clocks(self) -> None:
        self.scheduler.elapsed_s = time.monotonic()
        self.scheduler.unix_ms = time.time_ns() // 1_000_000

    async def run(self) -> None:
        while not self.stopped:
            busy = self._run_turns()
            if time.process_time() > self._trimmed_at_work_s + TRIM_AFTER_WORK_S:
                self._plan_trim()
            if busy or not self.poller.prepare_to_sleep():
                await trio.lowlevel.checkpoint()
                continue
            with trio.move_on_after(max(0.0, self.scheduler.next_deadline_s - time.monotonic())):
                await trio.lowlevel.wait_readable(self.poller.fileno())

    def _plan_trim(self) -> None:
        planned_at_work_s, self._trimmed_at_work_s = time.process_time(), math.inf

        def trim() -> None:
            if time.process_time() - planned_at_work_s > TRIM_PERIOD_S * TRIM_BUSY_SHARE:
                return self._plan_trim()
            trim_allocator()
            self._trimmed_at_work_s = time.process_time()
            return None

        self.scheduler.later(TRIM_PERIOD_S, trim)

    def _run_turns(self) -> bool:
        """Returns whether it is still busy."""
        poller, scheduler = self.poller, self.scheduler
        monotonic, time_ns = time.monotonic, time.time_ns
        visit_at = monotonic() + VISIT_TRIO_MS / 1000
        timeout_ms = 0
        while True:
            found = poller.poll(timeout_ms)
            now = scheduler.elapsed_s = monotonic()
            scheduler.unix_ms = time_ns() // 1_000_000
            if self._after_poll:
                self._after_poll()
            if found:
                poller.handle_events()
            next_s = scheduler.run_due() - now
            poller.flush()
            if now > visit_at or self.stopped:
                return bool(found) or self.stopped
            timeout_ms = (
                VISIT_TRIO_MS if next_s > 1 else min(VISIT_TRIO_MS, max(0, math.ceil(next_s * 1000 - 0.1)))
            )
