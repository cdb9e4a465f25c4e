"""Which links there are between the workers of two nodes."""

import pika
import psutil
import pytest

from tests.cluster.audit import declare_quorum
from tests.cluster.queue_rows import row
from tests.cluster.shared import shared_cluster
from tests.support.bounds import bounds
from tests.support.traffic import declare, drain, fill, numbers_of
from tests.support.waiting import eventually

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("dialling")]
REPLY_TO = "amq.rabbitmq.reply-to"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, etcd_binary):
    with shared_cluster(tmp_path_factory) as cluster:
        a, b = (cluster.new_node(workers=3, env=bounds(idle_link_ms=500)) for _ in range(2))
        cluster.start(a, b)
        cluster.append(a)
        cluster.join(b, "--ram")
        yield cluster


def workers_of(node):
    return [child for name, child in node.children().items() if name.startswith("worker")]


def dialled_by(node):
    """The local ports of its workers' links."""
    sockets = [one for worker in workers_of(node) for one in worker.net_connections("tcp")]
    ports = {one.laddr.port for one in sockets if one.status == psutil.CONN_ESTABLISHED}
    return ports - {node.port, node.port + 20000}


def test_a_link_lasts_while_a_consumer_or_a_replica_needs_it(cluster):
    a, b = cluster
    assert dialled_by(a) == dialled_by(b) == set()
    replicated, consumed = declare_quorum(cluster, a), declare(a)
    eventually(lambda: len(dialled_by(a)) == len(dialled_by(b)) == 1)
    channel = b.channel()
    deliveries = channel.consume(consumed, inactivity_timeout=0.01)
    next(deliveries)
    kept = dialled_by(a) | dialled_by(b)

    passing = [declare(a) for _ in range(6)]
    for number, queue in enumerate(passing):
        fill(b, queue, [number])
    eventually(lambda: dialled_by(a) | dialled_by(b) == kept)
    assert [numbers_of(drain(b, queue)) for queue in passing] == [[number] for number in range(6)]
    eventually(lambda: dialled_by(a) | dialled_by(b) == kept)
    assert row(a, replicated)["in_sync"] == sorted([a.name, b.name])

    channel.queue_delete(replicated)
    channel.connection.close()
    eventually(lambda: dialled_by(a) == dialled_by(b) == set())


def test_replies_wait_in_order_while_their_link_is_dialled(cluster):
    a, b = cluster
    client, server, replies = a.channel(), b.channel(confirms=False), []
    requests = declare(a)
    client.basic_consume(REPLY_TO, lambda *delivery: replies.append(delivery[-1]), auto_ack=True)
    client.basic_publish("", requests, b"", pika.BasicProperties(reply_to=REPLY_TO))
    address = client.basic_get(requests, auto_ack=True)[1].reply_to
    eventually(lambda: not dialled_by(b))
    for number in range(50):
        server.basic_publish("", address, b"%d" % number)
    eventually(lambda: client.connection.process_data_events(0.05) or len(replies) == 50)
    assert replies == [b"%d" % number for number in range(50)]


def test_a_worker_has_no_thread_that_would_need_the_interpreter(cluster):
    a, b = cluster
    fill(b, declare(a), range(3))
    assert {worker.num_threads() for node in cluster for worker in workers_of(node)} == {1}
