"""How many workers a node has unless it is told."""

import pytest

from broker.config.settings import Settings
from broker.node import machine


@pytest.mark.parametrize(
    ("cores", "memory_mib", "told", "workers"),
    [(8, 4096, 0, 8), (64, 65536, 0, 16), (64, 512, 0, 4), (64, 100, 0, 1), (2, 100, 32, 32)],
)
def test_it_is_what_the_cores_and_the_memory_allow(monkeypatch, cores, memory_mib, told, workers):
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr(machine, "_cgroup_values", lambda *_: [])
    settings = Settings(workers=told, total_memory_available_override_value=memory_mib << 20)

    assert machine.worker_count(settings) == workers
