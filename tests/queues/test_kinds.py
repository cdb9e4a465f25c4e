"""What holds for every kind of queue, also for one that is added to the table."""

import msgspec
import pytest

from broker.definitions import queue_settings
from broker.definitions.catalog import Catalog
from broker.definitions.kinds import KINDS, QUEUE_TYPES
from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Policy, Queue, Record, Vhost
from broker.native.batch import Batch
from broker.queues.context import QueueContext
from broker.queues.host import QueueHost
from broker.queues.shipment import Answer
from broker.scheduling import Scheduler


@pytest.mark.parametrize("kind", KINDS)
def test_a_host_takes_reports_and_removes_a_queue_of_each_kind(kind):
    host, record = QueueHost(QueueContext(Scheduler(), None, None)), Queue("/", "q", type=kind)
    host.add(record, QueueSettings())
    host.start()
    messages = Batch()
    messages.add(b"", b"q", b"\0\0", b"body")
    host.enqueue(record.id, messages, Answer())

    queue = host.hosted[record.id]
    assert (len(messages), queue.report().id, queue.report().counters.published) == (0, record.id, 1)
    assert (queue.sample(None) is None) == record.kind.is_hidden
    host.remove(record.id)
    assert not host.hosted
    assert set(host.past_counters) == {kind} & set(QUEUE_TYPES)


@pytest.mark.parametrize("kind", [name for name in KINDS if name not in QUEUE_TYPES])
def test_a_hidden_queue_takes_no_name_from_clients_and_follows_no_policy(kind):
    own, hidden = Queue("/", "q"), Queue("/", "q", type=kind)
    vhost = Catalog([Vhost("/"), Policy("/", "all", "", {"max-length": 1}), own, hidden]).vhost("/")

    assert own.key != hidden.key
    assert (vhost.queues, vhost.namespace(hidden.kind)) == ({"q": own}, {"q": hidden})
    assert queue_settings.effective_settings(vhost, hidden) == QueueSettings()


def test_a_stored_queue_of_an_unknown_kind_is_refused():
    stored = msgspec.msgpack.encode(Queue("/", "q", type="quorum2"))
    with pytest.raises(msgspec.ValidationError, match=r"\$\.type"):
        msgspec.msgpack.decode(stored, type=Record)


@pytest.mark.parametrize(
    ("key", "policy", "operator", "winner"),
    [
        ("max-length", 5, 9, 5),
        ("max-length", 9, 5, 5),
        ("delivery-limit", -1, 7, 7),
        ("delivery-limit", 7, -1, 7),
        ("overflow", "drop-head", "reject-publish", "reject-publish"),
    ],
)
def test_the_listed_policy_and_the_settings_in_force_agree(key, policy, operator, winner):
    queue = Queue("/", "q", type="quorum")
    policies = [Policy("/", "p", "", {key: policy}), Policy("/", "o", "", {key: operator}, operator=True)]
    vhost = Catalog([Vhost("/"), *policies, queue]).vhost("/")

    assert queue_settings.policy_definition(vhost, queue) == {key: winner}
    assert queue_settings.explain(vhost, queue)[key].value == winner
