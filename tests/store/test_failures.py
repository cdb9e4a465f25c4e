import errno
import os
import random

import pytest

from broker.ipc.store_protocol import READ_LIMITS, ToStore, log_id
from broker.native.batch import ALL, Batch
from broker.native.disk import ReadError
from tests.store.client import Client, bodies_of
from tests.store.simulated_disk import SECTOR, Faults, SimulatedDisk

LOG = log_id(1, 0)
MIB = 1 << 20


@pytest.fixture
def disk():
    disk = SimulatedDisk(Faults(random.Random(0)))
    yield disk
    assert disk.bug is None


def start_on(disk, **options):
    return Client(disk.directory, disk=disk, file_size_limit=MIB // 4, **options)


def after_power_loss(disk):
    return start_on(disk.after_power_loss(Faults(random.Random(0))))


def fill_up(client, disk, size):
    """Publishes until the disk is full, and leaves it without a free byte."""
    disk.faults.capacity = 9 * MIB
    bodies = {}
    while not client.failing:
        bodies |= client.publish(LOG, range(len(bodies), len(bodies) + 50), size)
        client.step()
    disk.faults.capacity = disk.used()
    return bodies


def keep_trying(client):
    until = client.now + 20
    client.work_until(lambda: client.now > until)


@pytest.mark.parametrize("size", [100, 5000])
def test_a_failed_write_is_held_served_and_saved_later(disk, size):
    client = start_on(disk)
    bodies = client.publish(LOG, range(3), size)
    disk.faults.failure_chance = 1
    bodies |= client.publish(LOG, range(3, 6), size)
    keep_trying(client)
    assert (client.failing, client.safe) == (True, 1)
    assert client.store.statistics().failing == os.strerror(errno.EIO)
    assert bodies_of(client.read(LOG, 3)[0]) == {index: bodies[index] for index in range(3, 6)}

    disk.faults.failure_chance = 0
    client.work_until(lambda: not client.failing)
    assert (client.safe, client.store.statistics().failing) == (2, None)
    assert after_power_loss(disk).contents(LOG) == bodies


@pytest.mark.parametrize("size", [1000, 5000])
@pytest.mark.parametrize("restart", [False, True])
def test_a_full_disk_can_be_drained_and_then_resumes(disk, size, restart):
    client = start_on(disk)
    fill_up(client, disk, size)
    if restart:
        client.restart()
        client.safe = client.sequence
    held = client.contents(LOG)
    assert len(held) * size > 3 * MIB
    for first in range(0, len(held), 200):
        client.settle(LOG, (first, first + 200))
        client.step()
    client.rest()
    assert not client.failing
    assert disk.used() < 3 * MIB
    bodies = client.publish(LOG, range(90_000, 90_010), size)
    assert client.safe == client.sequence
    assert after_power_loss(disk).contents(LOG) == bodies


def test_settles_are_recorded_while_something_else_takes_all_free_space(disk):
    client = start_on(disk)
    bodies = client.publish(LOG, range(200), 1000)
    client.rest()
    disk.faults.capacity = 0
    client.publish(LOG, range(200, 400), 1000)
    client.settle(LOG, (200, ALL))
    for index in range(100):
        client.settle(LOG, (index, index + 1))
        client.change(ToStore.BARRIER)
        client.step()
        del bodies[index]
    assert (client.failing, client.safe) == (True, client.sequence)
    assert after_power_loss(disk).contents(LOG) == bodies


def test_one_unacked_message_does_not_pin_the_journal_on_a_full_disk(disk):
    client = start_on(disk)
    disk.faults.capacity = 5 * MIB
    first, kept = 1, client.publish(LOG, range(1), 1000)
    while not client.failing:
        client.settle(LOG, (1, ALL))
        client.publish(LOG, range(first, first + 50), 1000)
        first += 50
    client.settle(LOG, (1, ALL))
    client.rest()
    assert not client.failing
    assert after_power_loss(disk).contents(LOG) == kept


def test_a_worker_that_arrives_during_a_failure_is_told(disk):
    disk.faults.capacity = 0
    client = start_on(disk)
    assert client.open(1) == {}
    assert client.failing
    disk.faults.capacity = None
    client.work_until(lambda: not client.failing)


def test_a_disk_that_fails_altogether_delays_the_answer_and_loses_nothing(disk, caplog):
    client = start_on(disk, max_journal_entries=1)
    bodies = client.publish(LOG, range(5), 5000)
    client.rest()
    disk.faults.failure_chance = 1
    client.store.handle(client, ToStore.READ, 77, LOG, 0, ALL, READ_LIMITS.pack(ALL, ALL), Batch())
    keep_trying(client)
    assert not client.replies
    assert "queues wait for it" in caplog.text
    disk.faults.failure_chance = 0
    client.rest()
    assert bodies_of(client.replies[77][0]) == bodies


def test_a_sync_that_failed_in_recovery_is_not_retried_and_trusted(disk, monkeypatch):
    client = start_on(disk)
    client.publish(LOG, range(3))
    client.settle(LOG, (0, 3))
    client.store.commit()
    disk = disk.after_kill(disk.faults)

    def lose_writes(fd):
        monkeypatch.undo()
        disk.open_files[fd][1].unsynced.clear()
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(disk, "sync", lose_writes)
    client = start_on(disk)
    client.change(ToStore.BARRIER)
    client.work_until(lambda: client.safe)
    assert after_power_loss(disk).contents(LOG) == {}


def _spoil(disk, body):
    """Makes the sector in the middle of that body unreadable, in every file that has it."""
    for inode in disk.names.values():
        if (at := inode.content().find(body)) >= 0:
            inode.unreadable.add((at + len(body) // 2) // SECTOR)


@pytest.mark.parametrize(("size", "most_lost"), [(1000, 5), (5000, 2)], ids=["idx", "rdq"])
def test_an_unreadable_sector_costs_only_its_block(disk, caplog, size, most_lost):
    client = start_on(disk, max_journal_entries=1)
    bodies = client.publish(LOG, range(100), size)
    client.rest()
    _spoil(disk, bodies[40])
    found = client.contents(LOG, count=7)
    assert found.items() <= bodies.items()
    assert 40 not in found
    assert len(bodies) - len(found) <= most_lost
    assert client.damaged_logs == {LOG}
    assert "what cannot be read is given up" in caplog.text
    client.rest()
    caplog.clear()
    client.restart()
    assert client.contents(LOG) == found
    assert not caplog.text


def test_a_start_gives_up_an_unreadable_sector_only_when_told_to(disk):
    bodies = start_on(disk).publish(LOG, range(100), 1000)
    _spoil(disk, bodies[40])
    with pytest.raises(ReadError):
        start_on(disk)
    client = start_on(disk, skip_unreadable=True)
    found = client.contents(LOG)
    assert found.items() <= bodies.items()
    assert 1 <= len(bodies) - len(found) <= 5
    assert client.store.statistics().damaged
