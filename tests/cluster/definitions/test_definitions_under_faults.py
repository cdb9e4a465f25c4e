"""etcd compacts, fills up and loses its leases; and queues come by the ten thousand."""

import base64
import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pika
import pytest
from pamqp.commands import Confirm, Queue

from tests.cluster.outside_etcd import OutsideEtcd
from tests.cluster.queue_rows import await_in_sync, perform, queue_names, set_policy
from tests.support import wire
from tests.support.traffic import Flood, declare, drain, fill, numbers_of
from tests.support.waiting import eventually

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

MANY = 10_000
FAILOVER_S = 60


class Gateway(httpx.Client):
    def ask(self, path, **body):
        return self.post(path, json=body).raise_for_status().json()

    def revision(self):
        return int(self.ask("kv/range", key="AA==")["header"]["revision"])

    def put(self, key, value):
        encoded = (base64.b64encode(one).decode() for one in (key, value))
        return self.post("kv/put", json=dict(zip(("key", "value"), encoded, strict=True))).is_success


@pytest.fixture
def on_outside_etcd(tmp_path, make_cluster):
    with contextlib.ExitStack() as resources:

        def make(size, *flags):
            url = resources.enter_context(OutsideEtcd(tmp_path, flags=flags)).urls[0]
            etcd = resources.enter_context(Gateway(base_url=f"{url}/v3/", trust_env=False, timeout=60))
            return make_cluster(size, config=f"cluster.etcd.endpoints.1 = {url}"), etcd

        yield make


def definitions(node):
    exported = perform(node, "export_definitions")
    return {
        kind: sorted(map(json.dumps, exported[kind]))
        for kind in ("queues", "exchanges", "bindings", "policies")
    }


def revoke_every_lease(etcd):
    for lease in etcd.ask("lease/leases").get("leases", []):
        etcd.post("kv/lease/revoke", json=lease)


def test_a_node_that_slept_through_a_compaction_converges(on_outside_etcd):
    cluster, etcd = on_outside_etcd(3)
    a, b, c = cluster
    kept, gone, remade = (declare(a) for _ in range(3))
    fill(c, kept, range(10))
    with cluster.frozen(c):
        channel = a.channel()
        for queue in (gone, remade):
            channel.queue_delete(queue)
        channel.queue_bind(declare(b, remade), "amq.fanout")
        # More than the sockets between etcd and the sleeper hold, so that its watch falls behind.
        for number in range(300):
            perform(a, "set_global_parameter", name="ballast", value=f"{number:>100000}")
        etcd.ask("kv/compaction", revision=etcd.revision(), physical=True)
    eventually(lambda: definitions(c) == definitions(a))
    fill(c, "", range(5), exchange="amq.fanout")
    assert numbers_of(drain(c, remade)) == list(range(5))
    assert numbers_of(drain(c, kept)) == list(range(10))


def test_revoking_every_lease_loses_no_queue_and_no_message(on_outside_etcd):
    cluster, etcd = on_outside_etcd(3)
    a, b, c = cluster
    queue, _ = declare(a, queue_type="quorum"), declare(b, durable=False)
    channel = c.channel()
    for name in ("", "exclusive"):
        channel.queue_declare(name, exclusive=True)
    before = queue_names(a)
    with Flood(b, queue) as flood:
        for _ in range(5):
            revoke_every_lease(etcd)
            eventually(lambda: len(etcd.ask("lease/leases").get("leases", [])) == 3)
            flood.advance()
    await_in_sync(a, queue, *cluster)
    assert [queue_names(node) for node in cluster] == [before] * 3
    assert set(flood.acked) <= set(numbers_of(drain(c, queue)))


def test_a_full_etcd_refuses_definitions_clearly_and_loses_nothing(on_outside_etcd):
    cluster, etcd = on_outside_etcd(3, "--quota-backend-bytes=4000000")
    a, b, c = cluster
    replicated, transient = declare(a, queue_type="quorum"), declare(b, durable=False)
    await_in_sync(a, replicated, *cluster)
    eventually(lambda: not etcd.put(b"ballast", bytes(200_000)))
    with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match=r"506.*space exceeded"):
        c.channel().queue_declare("refused")
    for queue in (replicated, transient):
        fill(c, queue, range(20))
    revoke_every_lease(etcd)
    assert a.wire().is_quiet(12)  # Long enough for a node without a lease to count as gone.
    etcd.ask("kv/compaction", revision=etcd.revision(), physical=True)
    etcd.ask("maintenance/defragment")
    for alarm in etcd.ask("maintenance/alarm", action="GET").get("alarms", []):
        etcd.ask("maintenance/alarm", action="DEACTIVATE", **alarm)
    eventually(lambda: all(perform(node, "count_online_nodes") == 3 for node in cluster))
    declare(c, "taken")
    assert [queue_names(node) for node in cluster] == [{replicated, transient, "taken"}] * 3
    assert [numbers_of(drain(a, queue)) for queue in (replicated, transient)] == [list(range(20))] * 2


def test_bindings_made_on_all_nodes_at_once_each_hold_on_the_next_node(make_cluster):
    cluster = make_cluster(3)

    def bind_and_publish(at):
        binder, publisher = cluster[at].channel(), cluster[at - 1].channel()
        queue = binder.queue_declare(f"racing{at}").method.queue
        for number in range(150):
            binder.queue_bind(queue, "amq.direct", key := f"{at}.{number}")
            publisher.basic_publish("amq.direct", key, b"", mandatory=True)
        return binder.queue_purge(queue).method.message_count

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(bind_and_publish, range(3))) == [150] * 3


def test_ten_thousand_server_named_exclusive_queues_cause_no_etcd_write(on_outside_etcd, record_property):
    cluster, etcd = on_outside_etcd(3)
    clients = [cluster[number % 3].wire() for number in range(50)]
    before, began = etcd.revision(), time.monotonic()
    for _ in range(MANY // len(clients)):
        for client in clients:
            client.send(Queue.Declare(exclusive=True))
        for client in clients:
            client.send(Queue.Bind(queue=client.expect("Queue.DeclareOk").queue, exchange="amq.fanout"))
        for client in clients:
            client.expect("Queue.BindOk")
    record_property("declare_and_bind_s", time.monotonic() - began)
    for node in cluster:
        assert len(perform(node, "list_bindings_of", vhost="/", end="source", name="amq.fanout")) == MANY
    for client in clients:
        client.goodbye()
    assert [queue_names(node) for node in cluster] == [set()] * 3
    assert etcd.revision() == before


def test_ten_thousand_replicated_queues_fail_over_within_a_minute(make_cluster, record_property):
    a, b, _ = make_cluster(3)
    names = [f"many{number}" for number in range(MANY)]
    set_policy(a, "^many", {"ha-mode": "all"})
    queues = [
        {"vhost": "/", "name": name, "durable": True, "auto_delete": False, "arguments": {}} for name in names
    ]
    began = time.monotonic()
    perform(a, "import_definitions", 300, documents=[json.dumps({"queues": queues}).encode()])
    record_property("import_s", time.monotonic() - began)
    publisher = b.wire()
    publisher.call(Confirm.Select())
    publisher.socket.settimeout(2 * FAILOVER_S)

    def publish_to_each(last_tag):
        publisher.send(*(wire.publish("", name, b"kept", wire.PERSISTENT) for name in names))
        while publisher.expect("Basic.Ack").delivery_tag < last_tag:
            pass

    def rows():
        time.sleep(1)  # Such a listing is itself a load.
        return perform(b, "list_queues")

    eventually(lambda: all(len(one["in_sync"]) == 3 for one in rows()), 300)
    publish_to_each(MANY)
    eventually(lambda: all(len(one["in_sync"]) == 3 for one in rows()), 300)
    record_property("led_by_the_victim", sum(one["leader"] == a.name for one in rows()))
    a.kill()
    began = time.monotonic()
    publish_to_each(2 * MANY)
    record_property("failover_s", took_s := time.monotonic() - began)
    assert {one["messages"] for one in rows()} == {2}
    assert took_s < FAILOVER_S
