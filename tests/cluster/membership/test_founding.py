"""The first join turns a running single node into a cluster, and its clients notice nothing."""

import contextlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pika
import psutil
import pytest
from pamqp.commands import Basic, Channel, Exchange, Queue, Tx

from broker.cluster.errors import ClusterError
from tests.cluster.conftest import Cluster
from tests.cluster.operating import membership
from tests.cluster.outside_etcd import OutsideEtcd
from tests.support import wire
from tests.support.operations import perform
from tests.support.traffic import (
    Consumer,
    Publisher,
    body_for,
    declare,
    depth,
    drain,
    fill,
    numbers_of,
)
from tests.support.waiting import PATIENCE_S, eventually

long = pytest.mark.long
# Otherwise each consumer would end up in its queue's worker, and no link between workers would be tried.
NO_HANDOFF = "connection_handoff = false"
PAGING = "vm_memory_high_watermark_paging_ratio = 0.0001"
_PATH = [str(Path(__file__).parent / "crashing"), *filter(None, [os.environ.get("PYTHONPATH")])]
STEPS = {"PYTHONPATH": os.pathsep.join(_PATH)}
# The founding's steps: its record, the claim of etcd, the definitions, and the record of a member.
COMMIT = 3
DELAYS = "rabbitmq_delayed_message_exchange"


@pytest.fixture
def pair(make_cluster):
    """A running single node with three workers, and a stopped one with two."""

    def make(config="", joiner_config="", **options):
        cluster = make_cluster(0)
        founder = cluster.new_node(f"{NO_HANDOFF}\n{config}", workers=3, **options)
        joiner = cluster.new_node(joiner_config, **options)
        cluster.start(founder, joiner)
        perform(joiner, "stop_app")
        return founder, joiner

    return make


def join(joiner, founder):
    perform(joiner, "join_cluster", target=founder.name, node_type="ram")
    perform(joiner, "start_app")


def row(node, queue):
    return perform(node, "list_queues", vhost="/", name=queue)[0]


def lead_elsewhere(founder, joiner, queue):
    """Without `drain`, which would close the founder's connections."""
    eventually(lambda: len(row(founder, queue)["online"]) == 2)
    founder.ctl("delete_member", queue, founder.name)
    eventually(lambda: row(founder, queue)["node"] == joiner.name)


class Traffic:
    """One publisher and one consumer of a queue, neither of which ever connects again."""

    def __init__(self, node, queue):
        self.publisher, self.consumer = Publisher(node, queue), Consumer(node, queue, prefetch=30)
        self.taken, self.stopping = [], threading.Event()

    def run(self):
        numbers = itertools.count()
        while not self.stopping.wait(0.002):
            self.publisher.send(itertools.islice(numbers, 10), persistent=lambda number: number % 2)
            self.taken += self.consumer.take(len(self.publisher.acked) - len(self.taken), ack=True)
            self.publisher.wait()

    def advance(self, running):
        wanted = len(self.taken) + 50
        eventually(lambda: len(self.taken) >= wanted or (running.done() and running.result()))


def test_what_is_transient_stays_and_both_nodes_serve_it(pair):
    founder, joiner = pair(PAGING)
    processes = founder.children()
    owner = founder.channel()
    owner.exchange_declare("news", "fanout")
    private = [owner.queue_declare(name, exclusive=True).method.queue for name in ("", "named")]
    for queue in private:
        owner.queue_bind(queue, "news")
    owner.basic_publish("news", "", b"before")
    # So many that some are not in the worker that their ids would choose.
    queues = [declare(founder, durable=bool(number % 2)) for number in range(8)]
    for queue in queues:
        fill(founder, queue, range(100), 2000, persistent=False)
    eventually(lambda: not any(row(founder, queue)["messages_ram"] for queue in queues))

    join(joiner, founder)

    assert founder.children() == processes
    for queue, node in zip(queues, itertools.cycle([joiner, joiner, founder])):
        assert numbers_of(drain(node, queue)) == list(range(100))
    joiner.channel().basic_publish("news", "", b"after")
    for queue in private:
        assert [owner.basic_get(queue, auto_ack=True)[2] for _ in range(2)] == [b"before", b"after"]
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="405"):
        joiner.channel().queue_declare("named", exclusive=True)

    owner.connection.close()
    assert {one["name"] for one in perform(joiner, "list_queues", vhost="/")} == set(queues)
    founder.restart()
    assert {one["name"] for one in perform(joiner, "list_queues", vhost="/")} == set(queues[1::2])
    assert [depth(joiner, queue) for queue in queues[1::2]] == [0] * 4


def test_traffic_and_declares_go_on_with_nothing_lost_doubled_or_out_of_order(pair):
    founder, joiner = pair()
    kinds = [{}, {"durable": False}, {"queue_type": "quorum"}, {"queue_type": "quorum"}]
    queues = [declare(founder, **kind) for kind in kinds]
    flows, declarer, declared = [Traffic(founder, queue) for queue in queues], founder.wire(), []

    def keep_declaring():
        while not flows[0].stopping.wait(0.002):
            name = declarer.call(Queue.Declare(exclusive=True)).queue
            declarer.call(Queue.Bind(queue=name, exchange="amq.fanout"))
            declared.append(name)
            if len(declared) > 20:
                declarer.call(Queue.Delete(queue=declared.pop(0)))

    with ThreadPoolExecutor(5) as pool:
        running = [*(pool.submit(flow.run) for flow in flows), pool.submit(keep_declaring)]
        try:
            join(joiner, founder)
            eventually(lambda: all(len(row(founder, queue)["online"]) == 2 for queue in queues[2:]))
            for flow, future in zip(flows, running, strict=False):
                flow.advance(future)
        finally:
            for flow in flows:
                flow.stopping.set()
    for future in running:
        future.result()

    for flow in flows:
        flow.taken += flow.consumer.take(len(flow.publisher.acked) - len(flow.taken), ack=True)
        assert (numbers_of(flow.taken), flow.publisher.nacked) == (flow.publisher.acked, [])
        assert not any(one.redelivered for one in flow.taken)
    bound = perform(joiner, "list_bindings", vhost="/")
    assert {one["destination"] for one in bound if one["source"] == "amq.fanout"} == set(declared)


def test_what_clients_hold_stays_theirs_also_when_the_queue_then_moves(pair):
    founder, joiner = pair()
    held = []
    for _ in range(3):  # One in each worker.
        queue = declare(founder, queue_type="quorum", single_active_consumer=True)
        fill(founder, queue, range(10))
        getter, cancelled = founder.wire(), founder.wire()
        getter.call(Basic.Get(queue=queue))
        cancelled.call(Basic.Qos(prefetch_count=1))
        cancelled.call(Basic.Consume(queue=queue, consumer_tag="early"))
        cancelled.expect("Basic.Deliver")
        cancelled.call(Basic.Cancel("early"))
        active, waiting = Consumer(founder, queue, prefetch=3), Consumer(founder, queue)
        assert numbers_of(active.take(3)) == [2, 3, 4]
        active.client.send(Basic.Ack(2))  # So that what it holds has a hole.
        assert numbers_of(active.take(1)) == [5]
        committer = founder.wire()
        committer.call(Tx.Select())
        committer.send(wire.publish("", queue, body_for(10, 100)))
        committer.call(Queue.Declare(queue=queue, passive=True))
        held.append((queue, getter, cancelled, active, waiting, committer))

    join(joiner, founder)

    for queue, getter, cancelled, active, waiting, committer in held:
        lead_elsewhere(founder, joiner, queue)
        committer.call(Tx.Commit())
        getter.goodbye(Basic.Ack(1))
        cancelled.goodbye(Basic.Ack(1))
        active.client.send(Basic.Ack(4), Basic.Ack(1))
        assert [one[:2] for one in active.take(2)] == [(6, False), (7, False)]
        active.client.goodbye(Basic.Ack(5), Basic.Ack(6))
        assert sorted(one[:2] for one in waiting.take(4)) == [(4, True), (8, False), (9, False), (10, False)]
        waiting.client.goodbye(Basic.Ack(4, multiple=True))
        assert depth(joiner, queue) == 0


@long
def test_a_consumer_follows_a_queue_that_is_mirrored_long_afterwards(pair):
    founder, joiner = pair()
    queues = [declare(founder, durable=False) for _ in range(3)]
    client = founder.wire()
    client.call(Basic.Qos(prefetch_count=2, global_=True))
    for queue in queues:
        client.call(Basic.Consume(queue=queue))
    for number, queue in enumerate(queues):
        fill(founder, queue, range(3 * number, 3 * number + 3), persistent=False)
    got = [client.expect("Basic.Deliver") for _ in range(2)]

    join(joiner, founder)
    founder.ctl("set_policy", "away", "", f'{{"ha-mode": "nodes", "ha-params": ["{joiner.name}"]}}')
    eventually(lambda: all(row(founder, queue)["node"] == joiner.name for queue in queues))

    assert client.is_quiet()
    for tag in range(1, 10):
        client.send(Basic.Ack(tag))
        got += [client.expect("Basic.Deliver")] if tag < 8 else []
    assert sorted(int(one.body[:9]) for one in got) == list(range(9))
    client.goodbye()
    assert [depth(joiner, queue) for queue in queues] == [0, 0, 0]


def test_a_direct_reply_reaches_an_earlier_client_from_the_new_node(pair):
    founder, joiner = pair()
    requests, clients = declare(founder), [founder.channel() for _ in range(3)]
    replies = []
    for client in clients:
        client.basic_consume("amq.rabbitmq.reply-to", lambda *got: replies.append(got[-1]), auto_ack=True)

    def ask(body):
        for client in clients:
            client.basic_publish("", requests, body, pika.BasicProperties(reply_to="amq.rabbitmq.reply-to"))

    ask(b"before")
    join(joiner, founder)
    ask(b"after")

    server = joiner.channel()
    for _ in range(6):
        _, properties, body = server.basic_get(requests, auto_ack=True)
        server.basic_publish("", properties.reply_to, body, mandatory=True)
    eventually(lambda: [one.connection.process_data_events() for one in clients] and len(replies) == 6)
    assert sorted(replies) == [b"after"] * 3 + [b"before"] * 3


@long
def test_a_delayed_message_from_before_is_released_on_time_and_once(pair):
    founder, joiner = pair(plugins=DELAYS)
    queue, client = declare(founder), founder.wire()
    client.call(
        Exchange.Declare(
            exchange="later",
            exchange_type="x-delayed-message",
            durable=True,
            arguments={"x-delayed-type": "fanout"},
        )
    )
    client.call(Queue.Bind(queue=queue, exchange="later"))
    channel, consumer = founder.channel(), Consumer(founder, queue, no_ack=True)
    for number in range(100):  # They fall due before, during and after the join.
        properties = pika.BasicProperties(headers={"x-delay": 50 * number + 1}, delivery_mode=1 + number % 2)
        channel.basic_publish("later", "", body_for(number, 0), properties)

    join(joiner, founder)

    assert numbers_of(consumer.take(100)) == list(range(100))
    assert consumer.client.is_quiet()


@long
def test_an_alarm_and_maintenance_are_known_to_the_new_cluster(pair):
    founder, joiner = pair()
    founder.ctl("set_disk_free_limit", "1000000GB")
    perform(founder, "drain")

    join(joiner, founder)

    status = perform(joiner, "cluster_status")
    assert status["maintenance_status"][founder.name] == "marked for maintenance"
    assert [(one["node"], one["resource"]) for one in status["alarms"]] == [(founder.name, "disk")]


def test_a_founding_that_fails_at_any_step_leaves_the_node_and_its_clients_as_they_were(pair):
    founder, joiner = pair(env=STEPS)
    queue, declarer = declare(founder, durable=False), founder.wire()
    fill(founder, queue, range(5), persistent=False)
    consumer = Consumer(founder, queue)
    assert numbers_of(consumer.take(5)) == list(range(5))

    for step in itertools.count():
        (founder.directory / "steps-left").write_text(f"{step} fail")
        with pytest.raises(ClusterError, match=r"cannot found a cluster.*made to fail"):
            perform(joiner, "join_cluster", target=founder.name, node_type="ram")
        assert (membership(founder), membership(joiner), Cluster.etcd_process(founder)) == (None, None, None)
        declarer.call(Queue.Declare(queue=f"after-{step}", durable=True))
        if step == COMMIT:
            break

    join(joiner, founder)
    consumer.client.goodbye(Basic.Ack(3, multiple=True))
    assert numbers_of(drain(joiner, queue)) == [3, 4]
    assert [depth(joiner, f"after-{step}") for step in range(COMMIT + 1)] == [0] * (COMMIT + 1)


@long
def test_publishes_and_acks_that_an_alarm_holds_back_take_effect_after_the_founding(pair):
    founder, joiner = pair()
    source, result = (declare(founder, queue_type="quorum") for _ in range(2))
    fill(founder, source, range(4))
    client = founder.wire()
    client.call(Channel.Open(), channel=2)
    client.call(Basic.Get(queue=source))
    client.call(Basic.Consume(queue=source))
    for _ in range(3):
        client.expect("Basic.Deliver")
    founder.ctl("set_disk_free_limit", "1000000GB")
    client.send(wire.publish("", result, body_for(7, 0), channel=2))
    client.expect("Connection.Blocked")
    client.send(Basic.Ack(4, multiple=True))  # It waits for that publish.

    join(joiner, founder)
    lead_elsewhere(founder, joiner, source)
    founder.ctl("set_disk_free_limit", "1MB")

    client.expect("Connection.Unblocked")
    client.goodbye()
    assert (numbers_of(drain(joiner, result)), drain(joiner, source)) == ([7], [])


@long
def test_a_stop_during_the_founding_is_clean(pair):
    founder, joiner = pair(env=STEPS)
    queue = declare(founder)
    fill(founder, queue, range(5))

    with standing_still(founder, joiner, COMMIT - 1):
        founder.process.terminate()

    assert founder.process.wait(2 * PATIENCE_S) == 0
    founder.launch()
    eventually(lambda: "is running as" in founder.output)
    assert [one[:2] for one in drain(founder, queue)] == [(number, False) for number in range(5)]


@long
def test_queues_are_found_after_the_founder_starts_again_with_other_workers(pair):
    founder, joiner = pair()
    queues = [declare(founder, queue_type=kind) for kind in ("classic", "quorum") * 4]
    for queue in queues:
        fill(founder, queue, range(3))
    join(joiner, founder)

    founder.config_file.write_text(founder.config_file.read_text().replace("workers = 3", "workers = 4"))
    founder.restart()

    for queue in queues:
        assert numbers_of(drain(joiner, queue)) == [0, 1, 2]


@contextlib.contextmanager
def standing_still(founder, joiner, step):
    """The founder's supervisor, after that step. Gives the future of the join."""
    (founder.directory / "steps-left").write_text(f"{step} stop")
    supervisor = psutil.Process(founder.process.pid)
    with ThreadPoolExecutor(1) as pool:
        joined = pool.submit(join, joiner, founder)
        eventually(lambda: supervisor.status() == psutil.STATUS_STOPPED)
        try:
            yield joined
        finally:
            supervisor.resume()


@long
@pytest.mark.parametrize("step", range(COMMIT + 1))
@pytest.mark.parametrize("victim", ["worker 1", "msg_store_persistent", "msg_store_transient", "etcd"])
def test_a_process_that_is_killed_during_the_founding_costs_no_confirmed_message(pair, victim, step):
    founder, joiner = pair(env=STEPS)
    queues = [declare(founder, queue_type=kind) for kind in ("classic", "quorum") * 3]
    for queue in queues:
        fill(founder, queue, range(20))

    with standing_still(founder, joiner, step) as joined:
        if process := Cluster.etcd_process(founder) if victim == "etcd" else founder.children()[victim]:
            process.kill()

    joined.result()
    for queue in queues:
        assert numbers_of(drain(joiner, queue)) == list(range(20))


@long
def test_messages_flow_and_declares_wait_while_the_founding_stands_still(pair):
    founder, joiner = pair(env=STEPS)
    queue, declarer = declare(founder), founder.wire()
    publisher, consumer = Publisher(founder, queue), Consumer(founder, queue)

    with standing_still(founder, joiner, COMMIT - 1) as joined:
        declarer.send(Queue.Declare(queue="waited", durable=True))
        assert publisher.send(range(10)).wait().acked == numbers_of(consumer.take(10))

    declarer.expect("Queue.DeclareOk")
    joined.result()
    assert depth(joiner, "waited") == 0


@long
def test_no_node_is_taken_in_while_a_worker_has_yet_to_enter_the_cluster(pair):
    founder, joiner = pair()
    queues = [declare(founder, queue_type="quorum") for _ in range(3)]
    consumers = [Consumer(founder, queue) for queue in queues]

    with ThreadPoolExecutor(1) as pool, founder.frozen("worker 2"):
        joined = pool.submit(join, joiner, founder)
        eventually(lambda: "has founded a cluster" in founder.log)
        assert not wait([joined], timeout=1).done
        assert membership(joiner) is None

    joined.result()
    for queue, consumer in zip(queues, consumers, strict=True):
        fill(joiner, queue, range(3))
        assert numbers_of(consumer.take(3)) == [0, 1, 2]


@long
def test_a_founder_stays_single_if_its_outside_etcd_dies_halfway(pair, tmp_path):
    with OutsideEtcd(tmp_path / "etcd") as etcd:
        config = f"cluster.etcd.endpoints.1 = {etcd.urls[0]}"
        founder, joiner = pair(config, config, env=STEPS)
        queue, declarer = declare(founder, durable=False), founder.wire()
        fill(founder, queue, range(5), persistent=False)

        with standing_still(founder, joiner, COMMIT - 1) as joined:
            etcd.kill(0)
            declarer.send(Queue.Declare(queue="waited"))

        with pytest.raises(ClusterError, match="cannot found a cluster"):
            joined.result()
        declarer.expect("Queue.DeclareOk")
        assert (membership(founder), numbers_of(drain(founder, queue))) == (None, list(range(5)))


@long
def test_a_running_node_founds_a_cluster_in_an_outside_etcd(pair, tmp_path):
    with OutsideEtcd(tmp_path / "etcd") as etcd:
        config = f"cluster.etcd.endpoints.1 = {etcd.urls[0]}"
        founder, joiner = pair(config, config)
        queue = declare(founder, durable=False)
        fill(founder, queue, range(5), persistent=False)
        consumer = Consumer(founder, queue, prefetch=2)

        join(joiner, founder)

        consumer.take(2, ack=True)
        consumer.client.goodbye()
        assert numbers_of(drain(joiner, queue)) == [2, 3, 4]
