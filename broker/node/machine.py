"""How much of this machine a node may use."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import psutil

from broker.config.settings import Settings

DEFAULT_WORKERS_MAX: Final = 16
# An idle worker takes 9 MiB. A small container on a large host would otherwise start in a memory alarm.
MEMORY_FOR_A_WORKER: Final = 128 << 20
OPEN_FILES_WANTED: Final = 1 << 20
_CGROUPS: Final = Path("/sys/fs/cgroup")


def _cgroup_values(controller: str, *names: str) -> Iterator[list[str]]:
    """The words in these files, for our control group and each one above it."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for group in (Path(path), *Path(path).parents):
            files = [_CGROUPS / controllers / group.relative_to("/") / name for name in names]
            if all(file.exists() for file in files):
                yield [word for file in files for word in file.read_text().split()]


def worker_count(settings: Settings) -> int:
    if settings.workers:
        return settings.workers
    quotas = [
        *_cgroup_values("cpu", "cpu.max"),
        *_cgroup_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    cores = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    affordable = max(1, total_memory(settings) // MEMORY_FOR_A_WORKER)
    return min([DEFAULT_WORKERS_MAX, len(os.sched_getaffinity(0)), affordable, *cores])


def total_memory(settings: Settings) -> int:
    if settings.total_memory_available_override_value:
        return settings.total_memory_available_override_value
    limits = [*_cgroup_values("memory", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(int(limit) for (limit,) in limits if limit.isdigit())])


def raise_open_files_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = OPEN_FILES_WANTED if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES_WANTED)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, highest), hard))
