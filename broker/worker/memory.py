"""A worker's care of its memory: paging when that is short, and short pauses for collecting garbage."""

import contextlib
import gc
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Final

from broker.native.batch import message_memory, trim_allocator
from broker.queues.host import QueueHost
from broker.reports import FrontCounters
from broker.scheduling import spawn

PAGING_TIME_SHARE: Final = 0.1
QUEUE_COST_S: Final = 6e-6  # For a look at one queue.
COLLECTION_MAX_S: Final = 0.01
FROZEN_CLIENTS_MAX: Final = 10_000


class Pager:
    def __init__(self, host: QueueHost, directory: Path) -> None:
        self._host, self._directory = host, directory
        self._next_at_s = 0.0

    def page_out_messages(self, size: int) -> None:
        """It looks at every queue, and is asked for as long as memory is short, whatever holds that."""
        if message_memory() and time.monotonic() >= self._next_at_s:
            began_s, self._next_at_s = time.process_time(), math.inf
            paging = spawn(self._host.page_out(size))
            cost_s = max(time.process_time() - began_s, QUEUE_COST_S * len(self._host.hosted))
            paging.then(lambda: self._finish(cost_s))

    def _finish(self, cost_s: float) -> None:
        began_s = time.process_time()
        trim_allocator()
        self._next_at_s = time.monotonic() + (cost_s + time.process_time() - began_s) / PAGING_TIME_SHARE

    def page_out_tables(self, *, may_write: bool) -> None:
        pageable = self._host.context.pageable
        pageable.drop_cached()
        if may_write:
            with contextlib.suppress(OSError):  # The stores meet the same disk, and report it.
                pageable.page_out(self._directory)


class Collector:
    """A full collection visits every queue. After a slow one, what it found alive is left out of the next.

    Deleted queues need no collector, but closed connections do. So once enough of those may be among what
    is left out, one collection looks at everything again.
    """

    def __init__(self, counters: FrontCounters, count_open: Callable[[], tuple[int, int]]) -> None:
        self._counters, self._count_open = counters, count_open
        self._began_s = 0.0
        self._frozen_clients = self._closed_before = 0

    def on_collection(self, phase: str, details: dict[str, int]) -> None:
        if details["generation"] < 2:
            return
        closed = self._counters.connections_closed + self._counters.channels_closed
        if phase == "start":
            self._began_s = time.process_time()
            if min(self._frozen_clients, closed - self._closed_before) > FROZEN_CLIENTS_MAX:
                self._frozen_clients = 0
                gc.unfreeze()
        elif time.process_time() - self._began_s > COLLECTION_MAX_S:
            self._closed_before = self._closed_before if self._frozen_clients else closed
            self._frozen_clients += sum(self._count_open())
            gc.freeze()
