"""Acknowledgements and return counts that come in any order, and many to a record."""

import random

import pytest

from broker.ipc.store_protocol import log_id
from broker.store import segments
from broker.store.chunk import SEGMENT_ENTRIES
from tests.store.client import batch_of

LOG = log_id(1, 0)


@pytest.mark.parametrize("seed", range(12))
def test_exactly_the_named_entries_change(start, seed):
    chance = random.Random(seed)
    client = start(max_journal_entries=chance.choice([1, 60]), file_size_limit=4096)
    starts = [base + offset for base in (0, SEGMENT_ENTRIES - 70, 9 << 32) for offset in (0, 45, 90)]
    returns = {}
    for first in chance.sample(starts, len(starts)):
        returns |= dict.fromkeys(client.publish(LOG, range(first, first + 40), 10), 0)
        client.rest()

    def near():
        return chance.choice(starts) + chance.randrange(50)

    for _ in range(8):
        counts = {near(): chance.randrange(9) for _ in range(chance.choice([0, 1, 2, 80]))}
        client.set_returns(LOG, counts)
        returns |= {index: count for index, count in counts.items() if index in returns}
        firsts = [near() for _ in range(chance.choice([0, 1, 2, 15]))]
        spans = [
            (first, first + chance.choice([0, 1, 1, 1, 3, 9, SEGMENT_ENTRIES // 200])) for first in firsts
        ]
        spans += [(120, SEGMENT_ENTRIES + 3)] * (chance.random() < 0.1)
        client.settle(LOG, *spans)
        returns = {at: count for at, count in returns.items() if not any(a <= at < b for a, b in spans)}
        chance.choice([client.step, client.restart, client.rest])()

        found = client.read_all(LOG)
        assert {found.entry(at).log_index: found.entry(at).returns for at in range(len(found))} == returns


def test_each_chunk_looks_only_at_its_own_share_of_a_record(start, monkeypatch):
    client, count = start(), 10 * SEGMENT_ENTRIES
    client.append(LOG, 0, batch_of([b""] * count))
    client.rest()
    looked_at = []

    def counting(function):
        return lambda *arguments: (looked_at.append(len(arguments[-1]) // 16), function(*arguments))[1]

    for name in ("mask_without", "table_with_returns"):
        monkeypatch.setattr(segments, name, counting(getattr(segments, name)))
    indexes = random.Random(0).sample(range(0, count, 2), 5000)

    client.set_returns(LOG, dict.fromkeys(indexes, 1))
    client.settle(LOG, *[(index, index + 1) for index in indexes])
    client.store.commit()

    assert sum(looked_at) == 2 * len(indexes)


def test_a_change_does_not_reach_an_entry_that_is_sent_again_behind_it(start):
    client = start()
    bodies = client.publish(LOG, range(2))
    client.set_returns(LOG, {0: 3})
    client.settle(LOG, (1, 2))
    client.publish(LOG, range(2))
    client.restart()
    assert client.contents(LOG) == bodies
    assert client.read_all(LOG).entry(0).returns == 0


def test_a_steady_trickle_of_acks_does_not_have_the_index_read_again_and_again(start, monkeypatch):
    client = start(max_journal_entries=1000)
    client.publish(LOG, range(2000))
    client.rest()
    reads, read_chunk = [], segments.read_chunk
    monkeypatch.setattr(segments, "read_chunk", lambda *query: (reads.append(1), read_chunk(*query))[1])
    for index in range(0, 200, 2):
        client.settle(LOG, (index, index + 1))
        client.step()
    assert client.now > 10
    assert not reads
    client.rest()
    assert reads == [1]
