import multiprocessing
import os
import signal
from itertools import count

import pytest

from broker.ipc.store_protocol import log_id
from tests.store.client import Client, body_for

LOG = log_id(1, 0)
BATCH = 20


def size_of(index):
    return 5000 if index // BATCH % 2 else 300


def publish_until_killed(directory, durable, start, pipe):
    client = Client(directory, durable=durable, max_journal_entries=100, file_size_limit=200_000)
    for first in count(start, BATCH):
        client.publish(LOG, range(first, first + BATCH), size_of(first))
        assert client.safe == client.sequence
        pipe.send(first + BATCH)
        client.settle(LOG, (first + 1, first + BATCH))
        client.now += 0.1
        client.step()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("durable", [True, False])
def test_what_was_safe_survives_kill_9(tmp_path, durable):
    context, safe = multiprocessing.get_context("fork"), 0
    for batches in (1, 7, 30, 44, 61):
        receiving, sending = context.Pipe(duplex=False)
        child = context.Process(target=publish_until_killed, args=(tmp_path, durable, safe, sending))
        child.start()
        sending.close()
        for _ in range(batches):
            safe = receiving.recv()
        os.kill(child.pid, signal.SIGKILL)
        child.join()

    client = Client(tmp_path, durable=durable)
    found = client.contents(LOG)
    client.store.close()
    assert found.keys() >= set(range(0, safe, BATCH))
    assert all(body == body_for(index, size_of(index)) for index, body in found.items())
