"""Nodes that lose their majority, their lease or their life. Each takes ten seconds to be noticed."""

import pika
import pytest

from tests.cluster.queue_rows import await_in_sync, is_listening, perform, queue_names, row, set_policy
from tests.support.traffic import declare, drain, fill, numbers_of
from tests.support.waiting import eventually

pytestmark = [pytest.mark.long, pytest.mark.timeout(300)]


def test_a_minority_of_three_voters_pauses_and_comes_back(make_cluster):
    a, b, c = cluster = make_cluster(3)
    queue = declare(a, queue_type="quorum")
    fill(a, queue, range(20))
    client = a.wire()
    with cluster.frozen(b), cluster.frozen(c):
        assert "no majority" in client.expect("Connection.Close").reply_text
        with pytest.raises(ConnectionRefusedError):
            a.wire()
    eventually(lambda: is_listening(a))
    assert numbers_of(drain(a, queue)) == list(range(20))


def test_with_ignore_a_node_that_is_cut_off_serves_its_queues_and_refuses_definitions(make_cluster):
    a, b = cluster = make_cluster(2, ram=1)
    queue, owner = declare(b), b.channel()
    owner.queue_declare("owned", exclusive=True)
    with cluster.frozen(a):
        with pytest.raises(pika.exceptions.ConnectionClosedByBroker, match=r"506.*no majority"):
            b.channel().exchange_declare("refused")
        owner.connection.close()
        channel = b.channel()
        channel.queue_declare(queue, durable=True)
        channel.queue_bind(name := channel.queue_declare("", exclusive=True).method.queue, "amq.fanout")
        fill(b, queue, range(5))
        assert is_listening(b)
    eventually(lambda: queue_names(a) == {queue, name})
    assert numbers_of(drain(a, queue)) == list(range(5))


def test_pause_if_all_down_waits_for_the_listed_node_to_go_too(make_cluster):
    a, b = cluster = make_cluster(2, ram=1)
    mode = "cluster_partition_handling"
    config = f"{mode} = pause_if_all_down\n{mode}.pause_if_all_down.nodes.1 = {b.name}"
    c = cluster.join(cluster.new_node(config).start(), "--ram")
    with cluster.frozen(a):
        eventually(lambda: "Definitions cannot change" in c.log)
        assert c.wire().is_quiet(7)
        with cluster.frozen(b):
            eventually(lambda: not is_listening(c))
        eventually(lambda: is_listening(c))


def test_what_lives_only_on_a_dead_node_is_swept_unless_it_is_durable(make_cluster):
    a, b = make_cluster(2, ram=1)
    set_policy(a, "^mirrored", {"ha-mode": "all"})
    channel = b.channel()
    channel.exchange_declare("passing", "fanout", auto_delete=True)
    channel.queue_bind(channel.queue_declare("", exclusive=True).method.queue, "passing")
    channel.queue_bind(channel.queue_declare("", exclusive=True).method.queue, "amq.fanout")
    channel.queue_declare("exclusive", exclusive=True)
    for name, durable in (("transient", False), ("mirrored", False), ("durable", True)):
        declare(b, name, durable)
    await_in_sync(a, "mirrored", a, b)
    b.kill()
    eventually(lambda: queue_names(a) == {"mirrored", "durable"})
    assert "passing" not in {one["name"] for one in perform(a, "list_exchanges")}
    assert (row(a, "mirrored")["leader"], row(a, "durable")["state"]) == (a.name, "down")


def test_a_node_that_is_back_quickly_deletes_its_own_leftovers(make_cluster):
    a, b = make_cluster(2, ram=1)
    channel = b.channel()
    for name in ("", "exclusive"):
        channel.queue_declare(name, exclusive=True)
    declare(b, "transient", durable=False)
    fill(b, declare(b, "durable"), range(3))
    b.restart(cleanly=False)
    assert queue_names(a) == queue_names(b) == {"durable"}
    assert numbers_of(drain(a, "durable")) == [0, 1, 2]


@pytest.mark.parametrize("process", ["worker 1", "msg_store_persistent"])
def test_a_node_with_a_hung_process_loses_its_lease_and_registers_again(make_cluster, process):
    a, b = make_cluster(2, ram=1)
    hung = b.children()[process]
    hung.suspend()
    eventually(lambda: perform(a, "count_online_nodes") == 1)
    hung.resume()
    eventually(lambda: perform(a, "count_online_nodes") == 2)
    assert declare(a) in queue_names(b)
