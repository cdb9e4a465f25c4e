"""What a worker does when the supervisor says that memory is short."""

import contextlib
import math
import time
from pathlib import Path
from typing import Final

from broker.native.batch import message_memory, trim_allocator
from broker.queues.host import QueueHost
from broker.scheduling import spawn

PAGING_TIME_SHARE: Final = 0.1
QUEUE_COST_S: Final = 6e-6  # For a look at one queue.


class Pager:
    def __init__(self, host: QueueHost, directory: Path) -> None:
        self._host, self._directory = host, directory
        self._next_at_s = 0.0

    def page_out_messages(self, size: int) -> None:
        """It looks at every queue, and is asked for as long as memory is short, whatever holds that."""
        if message_memory() and time.monotonic() >= self._next_at_s:
            began_s, self._next_at_s = time.process_time(), math.inf
            paging = spawn(self._host.page_out(size))
            cost_s = max(time.process_time() - began_s, QUEUE_COST_S * len(self._host.queues))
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
