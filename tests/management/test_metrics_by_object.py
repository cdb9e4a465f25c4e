"""Metrics by channel, exchange and queue, and their likeness to RabbitMQ's."""

import contextlib
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pamqp.commands
import pika
import pytest

from broker.management import metrics
from tests.cluster.conftest import etcd_binary, make_cluster  # noqa: F401
from tests.management.conftest import PLUGINS, QUICK_SAMPLES
from tests.management.test_metrics import samples, totals
from tests.support import wire
from tests.support.bounds import bounds
from tests.support.rabbitmq import RabbitMQ, slow_start
from tests.support.waiting import eventually

DETAILED = "/detailed?" + "&".join(f"family={name}" for name in metrics.FAMILIES | metrics.CLUSTER_FAMILIES)
# What measures Erlang, Ra, streams, or a kind of file operation or alarm that Leveret does not have.
LACKING = re.compile(
    r"^(?!rabbitmq_)|erlang_(?!uptime)|raft_|reductions|stream_|schema_db|queue_index|file_descriptor_limit"
    r"|io_(read|seek|reopen|write_ops|write_time)"
)
# What depends on the machine, the timing or the way in which messages are stored. RabbitMQ also counts
# a transaction's publishes as asking for confirms.
UNLIKE = re.compile(
    r"_(identity|build)_info|process_|disk_|memory_limit|uptime|_io_|msg_store|_ram|paged_out|utilisation"
    r"|capacity|connection_(incoming|outgoing)|connections_closed|received_confirm"
)


def by_label(api, path, name, *labels):
    found = Counter()
    for one in samples(api, path):
        if one.name == name:
            found[tuple(map(one.labels.get, labels)) if len(labels) > 1 else one.labels[labels[0]]] += (
                one.value
            )
    return dict(found)


def stage(node):
    """Something of everything that is counted."""
    with pytest.raises(pika.exceptions.ProbableAuthenticationError):
        node.connect(password="wrong")
    connection = node.connect()
    channel, consuming, committing = (connection.channel() for _ in range(3))
    channel.confirm_delivery()
    channel.exchange_declare("x")
    channel.queue_declare("dead", durable=True)
    channel.basic_get("dead")
    onward = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    for queue, arguments in (("classic", onward), ("quorum", {"x-queue-type": "quorum"})):
        channel.queue_declare(queue, durable=True, arguments=arguments)
        channel.queue_bind(queue, "x", "k")
    for number in range(10):
        properties = pika.BasicProperties(delivery_mode=2, timestamp=1000 + number)
        channel.basic_publish("x", "k", b"m" * 30 * number, properties)
    channel.basic_publish("amq.topic", "nowhere", b"m")
    with pytest.raises(pika.exceptions.UnroutableError):
        channel.basic_publish("x", "nowhere", b"m", mandatory=True)
    consuming.basic_qos(prefetch_count=2)
    for queue in ("classic", "quorum"):
        channel.basic_get(queue, auto_ack=True)
        channel.basic_ack(channel.basic_get(queue)[0].delivery_tag)
        channel.basic_reject(channel.basic_get(queue)[0].delivery_tag, requeue=False)
        channel.basic_nack(channel.basic_get(queue)[0].delivery_tag)
        consuming.basic_consume(queue, lambda *_: None)
    committing.tx_select()
    committing.basic_publish("amq.direct", "nowhere", b"t")
    committing.tx_commit()
    committing.basic_ack(committing.basic_get("classic")[0].delivery_tag)


def values(api, path):
    """A channel's label is each broker's own, so only whether there is one counts."""
    found = Counter()
    for one in samples(api, path):
        labels = {name: "" if name == "channel" else value for name, value in one.labels.items()}
        found[one.name, frozenset(labels.items())] += one.value
    return found


def differences(ours, theirs):
    names = {name for name, _ in ours}
    for (name, labels), value in theirs.items():
        if LACKING.search(name):
            continue
        if name not in names:
            yield name, "is missing"
        elif not UNLIKE.search(name):
            # We may have more labels, and may leave out what is 0.
            found = sum(one for (other, more), one in ours.items() if other == name and labels <= more)
            if found != value:
                yield name, dict(labels), found, value


@slow_start
def test_metrics_have_the_names_labels_and_values_of_rabbitmqs(own_api, client_of, tmp_path):
    leveret = own_api()
    with RabbitMQ(tmp_path, config=QUICK_SAMPLES, plugins="rabbitmq_prometheus").start() as rabbitmq:
        stage(leveret.node)
        stage(rabbitmq)
        found = []

        def agree():
            both = leveret, client_of(rabbitmq)
            paths = ("", "/per-object", DETAILED)
            found[:] = [one for path in paths for one in differences(*(values(api, path) for api in both))]
            return not found

        with contextlib.suppress(AssertionError):
            eventually(agree)
        assert not found, "\n".join(map(str, found))


def test_one_write_to_several_exchanges_is_counted_for_each_also_after_a_move(own_api):
    api = own_api(workers=3)
    channel = api.node.channel()
    channel.queue_declare("open")
    channel.queue_declare("full", arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
    channel.queue_bind("open", "amq.fanout")
    channel.queue_bind("full", "amq.direct", "k")
    publishers = [api.node.wire() for _ in range(3)]
    for publisher in publishers:
        publisher.call(pamqp.commands.Confirm.Select())
        for tag in range(1, 101):  # Enough for it to follow its queue.
            publisher.send(wire.publish("", "open"))
            assert publisher.expect("Basic.Ack").delivery_tag == tag
        publisher.send(*(wire.publish(name, "k") for name in ("amq.fanout", "amq.direct", "amq.topic") * 5))
        while publisher.expect("Basic.Ack", "Basic.Nack").delivery_tag < 115:
            pass

    def by_exchange(name):
        return by_label(api, DETAILED, f"rabbitmq_detailed_{name}_total", "exchange")

    published = {"": 300, "amq.fanout": 15, "amq.direct": 15, "amq.topic": 15}
    for of in ("channel", "exchange"):
        assert by_exchange(f"{of}_messages_published") == published
        assert by_exchange(f"{of}_messages_confirmed") == published | {"amq.direct": 0}
        assert +Counter(by_exchange(f"{of}_messages_unroutable_dropped")) == {"amq.topic": 15}
    pids = set(api.node.ctl("list_channels", "pid", "-s").split())
    by_channel = by_label(api, "/per-object", "rabbitmq_queue_messages_published_total", "channel")
    assert by_channel.keys() < pids and list(by_channel.values()) == [110] * 3
    for publisher in publishers:
        publisher.goodbye()
    channel.queue_delete("full")
    assert by_exchange("exchange_messages_published") == published
    assert by_exchange("queue_exchange_messages_published") == {"": 300, "amq.fanout": 15}


def test_a_scrape_can_be_narrowed_to_vhosts_and_queues(api, vhost, channel):
    for name in "abc":
        channel.queue_declare(name)
        channel.basic_publish("", name, b"m")
    path = f"{DETAILED}&vhost={vhost}&queue=a&queue=b"
    assert by_label(api, path, "rabbitmq_detailed_queue_messages", "queue") == {"a": 1, "b": 1}
    assert {one.labels.get("vhost", vhost) for one in samples(api, path)} == {vhost}


def test_the_first_timestamp_is_known_while_its_message_is_on_disk_or_unacknowledged(api, vhost, channel):
    channel.queue_declare("q", durable=True, arguments={"x-queue-mode": "lazy"})
    for timestamp in (1000, 2000):
        channel.basic_publish("", "q", b"m", pika.BasicProperties(delivery_mode=2, timestamp=timestamp))

    def head():
        path = f"/detailed?family=queue_metrics&vhost={vhost}"
        return by_label(api, path, "rabbitmq_detailed_queue_head_message_timestamp", "queue").get("q")

    assert head() == 1000
    tag = channel.basic_get("q")[0].delivery_tag
    assert head() == 1000
    channel.basic_ack(tag)
    eventually(lambda: head() == 2000)
    channel.queue_purge("q")
    assert head() is None


def test_utilisation_falls_only_while_messages_wait_for_a_busy_consumer(api, vhost, channel):
    def utilisation():
        return by_label(api, "/per-object", "rabbitmq_queue_consumer_utilisation", "vhost")[vhost]

    channel.queue_declare("q")
    assert utilisation() == 0
    channel.basic_qos(prefetch_count=1)
    channel.basic_consume("q", lambda *_: None)
    channel.basic_publish("", "q", b"held")
    assert utilisation() == 1
    channel.basic_publish("", "q", b"waits")
    eventually(lambda: 0 < utilisation() < 0.9)
    channel.queue_purge("q")
    lowest = utilisation()
    eventually(lambda: utilisation() > lowest)


def test_logins_are_counted_by_protocol(own_api, client_of):
    api = own_api()
    api.read("whoami")
    assert client_of(api.node, auth=("guest", "wrong")).get("whoami").status_code == 401
    api.node.connect()
    assert by_label(api, "", "rabbitmq_auth_attempts_total", "protocol") == {"amqp091": 1, "http": 2}
    assert by_label(api, "", "rabbitmq_auth_attempts_failed_total", "protocol") == {"amqp091": 0, "http": 1}


def test_the_metrics_can_be_kept_for_monitoring_users(own_api, client_of):
    api = own_api("prometheus.authentication.enabled = true")
    for tag in ("management", "monitoring"):
        api.make(f"users/{tag}", password="secret", tags=tag)
    logins = [None, ("monitoring", "wrong"), ("management", "secret"), ("monitoring", "secret")]
    for path in ("", "/per-object", DETAILED):
        url = f"http://127.0.0.1:{api.node.port + 10020}/metrics{path}"
        assert [client_of(api.node, auth).get(url).status_code for auth in logins] == [401, 401, 401, 200]


def test_queues_can_be_left_out_of_the_sums(own_api):
    api = own_api("prometheus.filter_aggregated_queue_metrics_pattern = ^tmp")
    channel = api.node.channel()
    for name in ("tmp.1", "kept"):
        channel.queue_declare(name)
        channel.basic_publish("", name, b"m")
    assert totals(api)["rabbitmq_queue_messages"] == 1
    assert by_label(api, "/per-object", "rabbitmq_queue_messages", "queue") == {"tmp.1": 1, "kept": 1}


def test_a_stopped_member_is_an_unreachable_peer(make_cluster, client_of):  # noqa: F811
    voter, other = make_cluster(2, ram=1, workers=1, plugins=PLUGINS, config=QUICK_SAMPLES)
    api = client_of(voter)
    eventually(lambda: totals(api)["rabbitmq_unreachable_cluster_peers_count"] == 0)
    other.stop()
    eventually(lambda: totals(api)["rabbitmq_unreachable_cluster_peers_count"] == 1)


def test_totals_hold_while_samples_are_taken_in_slices_and_objects_go(make_node, client_of):
    node = make_node(workers=1, plugins=PLUGINS, config=QUICK_SAMPLES, env=bounds(slice_count=1)).start()
    api, clients = client_of(node), [node.wire() for _ in range(40)]
    for number, client in enumerate(clients):
        client.call(pamqp.commands.Queue.Declare(0, f"q{number}", exclusive=True))
        client.send(wire.publish("", f"q{number}"))
        client.call(pamqp.commands.Queue.Declare(0, f"q{number}", passive=True))
    with ThreadPoolExecutor(1) as pool:
        leaving = [pool.submit(client.goodbye) for client in clients]
        while not leaving[-1].done():
            now = totals(api)
            assert now["rabbitmq_queue_messages_published_total"] == 40
            assert now["rabbitmq_channel_messages_published_total"] <= 40
    assert totals(api)["rabbitmq_channel_messages_published_total"] == 40
