"""Watches memory and disk space, and says when queues must page out and publishers must stop."""

import contextlib
import logging
import math
import mmap
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Final

import psutil
import trio

from broker.config.limits import Limit
from broker.config.settings import Settings
from broker.node import machine

log = logging.getLogger("leveret.node")

# The next look comes before a node that fills memory or disk this fast could reach a limit.
FILL_RATE: Final = 2e9  # Bytes a second.
INTERVAL_MIN_S: Final = 0.02
INTERVAL_MAX_S: Final = 2.0
INTERVAL_WHILE_PAGING_S: Final = 0.1
EXACT_MEMORY_INTERVAL_S: Final = 2.0


class Alarms:
    def __init__(
        self,
        settings: Settings,
        directory: Path,
        pids: Callable[[], Iterable[int]],
        on_alarms: Callable[[tuple[str, ...]], object],
        on_excess: Callable[[int], object],
        on_memory_limit: Callable[[int], object] = lambda size: None,
    ) -> None:
        self._directory, self._pids, self._on_alarms, self._on_excess = directory, pids, on_alarms, on_excess
        self._paging_ratio = settings.vm_memory_high_watermark_paging_ratio
        self.total_memory = machine.total_memory(settings)
        self.active: tuple[str, ...] = ()
        self.memory_watermark = settings.vm_memory_high_watermark
        self.disk_limit = settings.disk_free_limit
        self.watches_disk = True
        self._on_memory_limit = on_memory_limit
        self._excess = 0
        self._counted_twice: dict[int, int] = {}  # By process: its resident size less its share.
        self._exact_until_s = 0.0
        self._changed = trio.Event()
        self._log_limits()

    @property
    def memory_limit(self) -> int:
        return self.memory_watermark.in_bytes(self.total_memory)

    @property
    def disk_free_limit(self) -> int:
        return self.disk_limit.in_bytes(self.total_memory)

    def set_limits(self, memory: Limit | None = None, disk: Limit | None = None) -> None:
        self.memory_watermark, self.disk_limit = memory or self.memory_watermark, disk or self.disk_limit
        self._log_limits()
        self._on_memory_limit(self.memory_limit)
        self.check()
        self._changed.set()

    def watch_disk(self, is_watched: bool) -> None:
        self.watches_disk = is_watched
        self.check()

    def _log_limits(self) -> None:
        log.info(
            "Memory high watermark set to %d MiB (%d bytes) of %d MiB (%d bytes) total",
            *(self.memory_limit >> 20, self.memory_limit, self.total_memory >> 20, self.total_memory),
        )
        log.info("Disk free limit set to %dMB", self.disk_free_limit // 10**6)

    def memory_by_pid(self) -> dict[int, int]:
        """Shared pages count once (PSS)."""
        used = {}
        for pid in self._pids():
            with contextlib.suppress(psutil.Error):
                used[pid] = psutil.Process(pid).memory_full_info().pss
        return used

    def _memory_used(self, exact_above: int) -> int:
        """The exact figure walks every page, so between two of those it follows the resident size."""
        resident = {pid: _resident_size(pid) for pid in self._pids()}
        if (total := sum(resident.values())) <= exact_above:
            return total
        now = time.monotonic()
        if resident.keys() != self._counted_twice.keys() or now > self._exact_until_s:
            exact = self.memory_by_pid()
            self._counted_twice = {pid: size - exact.get(pid, size) for pid, size in resident.items()}
            self._exact_until_s = now + EXACT_MEMORY_INTERVAL_S
        return max(0, total - sum(self._counted_twice.values()))

    def disk_free(self) -> int:
        """A disk that cannot be asked, such as one that was unmounted, has no room."""
        try:
            return shutil.disk_usage(self._directory).free
        except OSError:
            return 0

    async def run(self) -> None:
        while True:
            self._changed = trio.Event()
            with trio.move_on_after(self.check()):
                await self._changed.wait()

    def check(self) -> float:
        """Returns the seconds until the next check."""
        paging_level = int(self.memory_limit * min(self._paging_ratio, 1))
        used = self._memory_used(exact_above=paging_level)
        free = self.disk_free()
        is_low = self.watches_disk and free < self.disk_free_limit
        self._set_alarm("disk", is_low, f"{free} bytes free, limit {self.disk_free_limit}")
        self._set_alarm("memory", used >= self.memory_limit, f"{used} bytes used, limit {self.memory_limit}")
        # A watermark of 0 is how an operator stops publishing, and no reason to page.
        excess = max(0, used - paging_level) if self.memory_limit else 0
        if excess or self._excess:
            self._excess = excess
            self._on_excess(excess)
        longest_s = INTERVAL_WHILE_PAGING_S if self.active or excess else INTERVAL_MAX_S
        rooms = (self.memory_limit - used, free - self.disk_free_limit)
        room = min((room for room in rooms if room >= 0), default=math.inf)
        return min(max(room / FILL_RATE, INTERVAL_MIN_S), longest_s)

    def _set_alarm(self, name: str, raised: bool, figures: str) -> None:
        if raised == (name in self.active):
            return
        self.active = tuple(sorted(set(self.active) ^ {name}))
        if raised:
            log.warning(
                "%s resource limit alarm set: %s. Publishers are blocked until it clears", name, figures
            )
        else:
            log.warning("%s resource limit alarm cleared: %s", name, figures)
        self._on_alarms(self.active)


def _resident_size(pid: int) -> int:
    """Read directly, since it is asked up to fifty times a second."""
    try:
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
            return int(file.read(200).split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0
