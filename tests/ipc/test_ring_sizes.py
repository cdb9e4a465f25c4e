"""How much of /dev/shm a node takes, and how its links share that."""

import math
from types import SimpleNamespace

import pytest

from broker.ipc import rings

MIB, GIB = 1 << 20, 1 << 30


def taken(monkeypatch, workers, free, memory=64 * GIB):
    monkeypatch.setattr(rings.shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    sizes = rings.link_sizes(workers, rings.node_size(workers, memory))
    return sizes.persistent * workers + sizes.other * (workers + math.comb(workers, 2))


@pytest.mark.parametrize("workers", [1, 2, 3, 8, 16, 32, 60])
def test_three_nodes_fit_a_container_and_leave_room_to_restart_a_process(monkeypatch, workers):
    free = 64 * MIB
    for _ in range(3):
        free -= taken(monkeypatch, workers, free)

    assert free >= 16 * MIB


def test_a_node_grows_with_its_workers_where_there_is_room(monkeypatch):
    sizes = [taken(monkeypatch, workers, 32 * GIB) / MIB for workers in (2, 16, 32)]

    assert sizes == pytest.approx([16, 64, 128], rel=0.01)


def test_a_node_with_little_memory_stays_small(monkeypatch):
    assert taken(monkeypatch, 32, 32 * GIB, memory=GIB) <= 16 * MIB


@pytest.mark.parametrize("workers", [8, 16, 32])
def test_the_persistent_store_keeps_its_share_however_many_pairs_there_are(workers):
    assert rings.link_sizes(workers, 16 * MIB).persistent * workers >= 16 * MIB * 0.3
