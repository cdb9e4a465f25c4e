"""What replication asks of a store."""

import pytest

from broker.ipc.store_protocol import LOG_RANGE, ToStore, log_id

QUEUE = 1 << 55 | 9
LOG, HIGH_LOG = log_id(QUEUE, 0), log_id(QUEUE, 3)
FAR = 3 << 55 | 7 << 32


@pytest.mark.parametrize("journal_entries", [1, 100_000])
def test_the_inventory_is_exactly_the_live_indexes_in_whatever_order_they_came(start, journal_entries):
    client = start(max_journal_entries=journal_entries)
    client.publish(LOG, range(1 << 32, (1 << 32) + 5))
    client.settle(LOG, (0, 100))
    client.publish(LOG, range(10, 20))
    client.publish(HIGH_LOG, range(FAR, FAR + 2))
    client.rest()
    client.settle(LOG, (12, 15))
    client.restart()

    assert list(LOG_RANGE.iter_unpack(client.ask(ToStore.INVENTORY, QUEUE))) == [
        (LOG, 10, 12),
        (LOG, 15, 20),
        (LOG, 1 << 32, (1 << 32) + 5),
        (HIGH_LOG, FAR, FAR + 2),
    ]
    assert client.store.statistics().damaged == 0


def test_a_flipped_bit_in_the_last_record_counts_as_damage_until_it_is_forgotten(start):
    client = start()
    bodies = client.publish(LOG, range(3))
    [path] = client.files(".journal")
    path.write_bytes(path.read_bytes().replace(bodies[2][:8], bytes(8)))
    for _ in range(2):
        client.restart()
        client.rest()
        assert client.store.statistics().damaged == 1
    assert not path.exists()
    client.store.forget_damage()
    client.rest()
    client.restart()
    assert client.store.statistics().damaged == 0


def test_damage_that_upkeep_meets_is_told_unasked(start):
    client = start(max_journal_entries=1)
    bodies = client.publish(LOG, range(3))
    client.rest()
    [path] = client.files(".idx")
    path.write_bytes(path.read_bytes().replace(bodies[1][:8], bytes(8)))
    client.settle(LOG, (0, 1))
    client.rest()
    assert client.damaged_logs == {LOG}


def test_a_read_that_meets_damage_says_so(start):
    client = start()
    bodies = client.publish(LOG, range(3), size=5000)
    client.rest()
    [path] = client.files(".rdq")
    path.write_bytes(path.read_bytes().replace(bodies[1][:8], bytes(8)))
    client.restart()

    assert list(client.contents(LOG)) == [0, 2]
    assert client.damaged_logs == {LOG}
    assert client.store.statistics().damaged == 1
