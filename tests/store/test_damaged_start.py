"""A worker hears that a start of the store may have lost changes, and only of that start."""

import pytest

from broker.ipc.store_protocol import log_id

QUEUE = 9
LOG = log_id(QUEUE, 0)


@pytest.mark.parametrize("is_damaged", [True, False])
def test_a_lost_settle_is_told_before_the_first_answer_and_not_at_a_later_start(start, is_damaged):
    client = start()
    client.publish(LOG, range(3))
    client.settle(LOG, (0, 1))
    client.publish(LOG, range(3, 4))
    client.store.close()
    (journal,) = client.files(".journal")
    settle = b"".join(number.to_bytes(8, "little") for number in (LOG, 0, 1))
    assert journal.read_bytes().count(settle) == 1
    if is_damaged:
        journal.write_bytes(journal.read_bytes().replace(settle, b"\xff" * len(settle)))

    client = start()
    client.open(QUEUE)
    assert client.started_damaged == is_damaged

    client.store.accept_losses()
    client.rest()
    client.store.close()
    client = start()
    client.open(QUEUE)
    assert not client.started_damaged
    assert bool(client.store.statistics().damaged) == is_damaged
