"""A second cluster is set aside only when it is known to hold no message."""

from types import SimpleNamespace

import pytest
import trio

from broker.definitions.catalog import Catalog
from broker.definitions.records import Queue, Vhost
from broker.node.clustering import Clustering
from broker.operations import queues
from broker.queues.report import QueueReport

QUEUE = Queue("/", "q", 7, owner=0)


@pytest.mark.parametrize(
    ("report", "is_empty"),
    [
        (QueueReport(QUEUE.id), True),
        (QueueReport(QUEUE.id, unacknowledged=1), False),
        (QueueReport(QUEUE.id, dead_letters=1), False),
        (None, False),
    ],
    ids=["empty", "a delivery", "a dead letter that waits", "its worker is restarting"],
)
def test_what_counts_as_empty(monkeypatch, report, is_empty):
    catalog = Catalog([Vhost("/"), QUEUE])
    app = SimpleNamespace(registry=SimpleNamespace(catalog=catalog), member=True)
    monkeypatch.setattr(queues, "placement_row", lambda *_: {"node": "a", "stalled": None})
    monkeypatch.setattr(queues, "worker_of", lambda *_: 0)

    async def perform(operation, arguments):
        return [queues.queue_row(app, catalog.vhosts["/"], QUEUE, report)]

    clustering = Clustering.__new__(Clustering)
    clustering._supervisor = SimpleNamespace(application=app, perform=perform)
    clustering.local = SimpleNamespace(is_member=True, membership=SimpleNamespace(others=()))
    assert trio.run(clustering._has_nothing_to_lose) == is_empty
