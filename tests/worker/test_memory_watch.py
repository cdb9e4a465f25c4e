"""Watching memory and paging out must not use up the processes that they protect."""

from types import SimpleNamespace

import pytest

from broker.config.limits import Limit
from broker.config.settings import Settings
from broker.node import alarms
from broker.worker import memory

MB = 10**6


class Clock:
    def __init__(self):
        self.now_s = 100.0

    def monotonic(self):
        return self.now_s

    process_time = monotonic


class Watched(alarms.Alarms):
    """One process, of whose resident size 30 MB are shared with others."""

    resident, exact_readings = 90 * MB, 0

    def memory_by_pid(self):
        self.exact_readings += 1
        return {1: self.resident - 30 * MB}


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (alarms, memory):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def watched(monkeypatch, tmp_path, clock):
    settings = Settings(vm_memory_high_watermark=Limit(absolute=100 * MB), disk_free_limit=Limit(absolute=0))
    watched = Watched(settings, tmp_path, lambda: [1], lambda _: None, lambda _: None)
    monkeypatch.setattr(alarms, "_resident_size", lambda _: watched.resident)
    return watched


def test_near_the_limit_pages_are_walked_far_less_often_than_memory_is_checked(watched, clock):
    for _ in range(500):
        clock.now_s += watched.check()
    assert watched.exact_readings == 5


def test_growth_between_exact_readings_raises_the_alarm(watched):
    watched.check()
    for watched.resident, active in ((129 * MB, ()), (130 * MB, ("memory",)), (100 * MB, ())):
        watched.check()
        assert watched.active == active
    assert watched.exact_readings == 1


def test_paging_that_frees_nothing_leaves_a_worker_with_many_queues_most_of_its_time(monkeypatch, clock):
    passes = []

    async def look_at_every_queue(_excess):
        passes.append(0.15)  # Longer than the supervisor waits before it asks again.
        clock.now_s += passes[-1]

    monkeypatch.setattr(memory, "message_memory", lambda: MB)
    host = SimpleNamespace(hosted={}, page_out=look_at_every_queue)
    pager = memory.Pager(host, None)
    began_s = clock.now_s
    while clock.now_s < began_s + 60:
        pager.page_out_messages(MB)
        clock.now_s += alarms.INTERVAL_WHILE_PAGING_S
    assert 0.05 < sum(passes) / 60 <= 0.1
