"""How many commits a worker's changes cost when they come through a small ring. The clock is the test's."""

import os

import pytest

from broker.ipc import rings
from broker.ipc.store_protocol import ToStore
from broker.native.batch import Batch
from broker.native.link import RingLink
from broker.native.poller import Poller
from broker.scheduling import Scheduler
from broker.store.group_commit import GROUP_SIZE, WAIT_MAX_S, GroupCommit

RECORD_SIZE = 10_000


class Pair:
    def __init__(self, *, syncs):
        self.worker, self.store, self.scheduler = Poller(), Poller(), Scheduler()
        self.arrived, self.commits = 0, []  # For each commit, how many records had come.
        self.group = GroupCommit(self.scheduler, lambda: self.commits.append(self.arrived), syncs=syncs)
        fds = rings.create_link(1 << 16)
        self.sender = RingLink(self.worker, list(map(os.dup, fds)), True, print)
        self.receiver = RingLink(self.store, fds, False, self.on_record)

    def on_record(self, *_):
        self.arrived += 1
        self.group.note(self.receiver, self.receiver.received.take(1).size)

    def send(self, count):
        for _ in range(count):
            entries = Batch()
            entries.add(b"", b"", b"\0\0", bytes(RECORD_SIZE))
            self.sender.send_entries(ToStore.APPEND, 1, 1, entries)

    def turn(self):
        self.worker.flush()
        self.store.poll(0)
        self.store.handle_events()
        self.scheduler.run_due()

    def carry(self, count):
        self.send(count)
        while self.arrived < count:
            self.turn()
        return self.commits


@pytest.fixture
def pair(request):
    made = Pair(syncs=getattr(request, "param", True))
    yield made
    made.sender.close()
    made.receiver.close()


@pytest.mark.parametrize("count", [1, 100])
def test_what_a_worker_has_on_hand_is_committed_once_and_as_soon_as_it_is_all_there(pair, count):
    assert pair.carry(count) == [count]


def test_a_worker_that_always_has_more_does_not_put_the_commit_off(pair):
    first, *_, last = pair.carry(400)

    assert first * RECORD_SIZE == pytest.approx(GROUP_SIZE, rel=0.05)
    assert last == 400


def test_a_worker_that_stalls_in_a_record_is_not_waited_for(pair):
    pair.send(100)
    pair.turn()
    assert pair.commits == []

    pair.scheduler.elapsed_s += WAIT_MAX_S
    pair.scheduler.run_due()

    assert pair.commits == [3]
    assert not pair.group.is_waiting


@pytest.mark.parametrize("pair", [False], indirect=True)
def test_a_store_that_never_syncs_never_waits(pair):
    assert pair.carry(6) == [3, 6]
