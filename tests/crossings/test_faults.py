"""A fault in the broker's own code, or a header that it adds, must not put a message in the wrong hands."""

from pathlib import Path

import pytest
from pamqp.commands import Basic

from broker.amqp.properties import Properties
from tests.support import wire
from tests.support.node import Node
from tests.support.traffic import declare, depth, drain, fill, numbers_of
from tests.support.waiting import eventually

MIB = 1 << 20


@pytest.fixture
def faulty_node(tmp_path):
    node = Node(tmp_path, workers=1, env={"PYTHONPATH": str(Path(__file__).parent / "injecting")})
    yield node.start()
    node.close()


def fail_in(node, function):
    (node.directory / "fail").write_text(function)


@pytest.mark.parametrize("function", ["stamp", "lend", "take_tags"])
def test_a_fault_in_a_queue_ends_the_worker_and_no_message_strays(faulty_node, function):
    node = faulty_node
    queue, other, worker = declare(node), declare(node), node.children()["worker 0"]
    fill(node, queue, [1])
    fill(node, other, [2])
    client = node.wire()

    fail_in(node, function)
    client.send(wire.publish("", queue), Basic.Get(queue=queue), Basic.Ack(1))

    client.rest()
    eventually(lambda: node.children().get("worker 0", worker) != worker)
    assert f"RuntimeError: injected into {function}" in node.log
    assert (numbers_of(drain(node, other)), numbers_of(drain(node, queue))) == ([2], [1])


@pytest.mark.parametrize("function", ["scatter", "take_touched", "place"])
def test_a_fault_in_a_publish_ends_its_connection_and_leaves_nothing_for_the_next(faulty_node, function):
    node = faulty_node
    worker, client, bystander = node.children()["worker 0"], node.wire(), node.wire()
    if function != "place":
        client.send(wire.publish("", "nowhere", b"remembers the route", mandatory=True))
        client.expect("Basic.Return")

    fail_in(node, function)
    client.send(wire.publish("", "nowhere", b"secret", mandatory=True))

    while (got := client.next()).name != "Connection.Close":
        assert got.name == "Basic.Return"
    assert got.reply_code == 541
    bystander.send(wire.publish("", "nowhere", b"own", mandatory=True), Basic.Qos())
    assert [one.body for one in bystander.until("Basic.QosOk")] == [b"own"]
    assert node.children()["worker 0"] == worker


def padded(size, *fields):
    """Properties of exactly this size."""
    empty = wire.with_headers(*fields, (b"pad", b"S" + wire.longstr(b"")))
    return wire.with_headers(*fields, (b"pad", b"S" + wire.longstr(bytes(size - len(empty)))))


def test_the_largest_properties_can_be_requeued_and_dead_lettered(make_node):
    node = make_node(workers=2, config="frame_max = 0").start()
    morgue = declare(node, queue_type="quorum")
    queue = declare(node, queue_type="quorum", dead_letter_exchange="", dead_letter_routing_key=morgue)
    client, properties = node.wire(frame_max=0), padded(16 * MIB - 20)
    client.send(wire.publish("", queue, b"body", properties))
    for name, requeue in ((queue, True), (queue, False), (morgue, True), (morgue, True)):
        eventually(lambda name=name: depth(node, name))
        got = client.call(Basic.Get(queue=name))
        assert (got.properties == properties, got.body) == (True, b"body")
        client.send(Basic.Reject(got.delivery_tag, requeue))
    node.restart()
    assert node.wire(frame_max=0).call(Basic.Get(queue=morgue)).properties == properties


@pytest.mark.parametrize("spare", [0, 2, 200, 1000])
@pytest.mark.parametrize("take", [Basic.Get, Basic.Consume])
def test_the_brokers_headers_never_make_a_frame_pass_frame_max(shared_node, spare, take):
    morgue = declare(shared_node)
    queue = declare(shared_node, message_ttl=0, dead_letter_exchange="", dead_letter_routing_key=morgue)
    client, properties = shared_node.wire(frame_max=8192), padded(8192 - 20 - spare)
    client.send(wire.publish("", queue, b"body", properties))
    eventually(lambda: depth(shared_node, morgue))

    client.send(take(queue=morgue))

    while not hasattr(got := client.next(), "properties"):
        pass
    assert len(got.properties) + 20 <= 8192
    headers = Properties(got.properties).headers()
    assert headers["pad"].value == Properties(properties).headers()["pad"].value
    assert ("x-death" in headers, "x-last-death-queue" in headers) == (spare >= 200, spare >= 1000)
    client.goodbye()
    roomy = shared_node.wire().call(Basic.Get(queue=morgue))
    assert "x-last-death-queue" in Properties(roomy.properties).headers()


def test_a_direct_reply_address_that_does_not_fit_the_frame_is_refused(shared_node):
    client = shared_node.wire(frame_max=8192)
    client.call(Basic.Consume(queue="amq.rabbitmq.reply-to", no_ack=True))
    reply_to = wire.shortstr(b"amq.rabbitmq.reply-to")
    client.send(wire.publish("", "q", b"", b"\x22\x00" + padded(8172 - len(reply_to))[2:] + reply_to))
    assert "no room in a frame" in client.expect("Channel.Close").reply_text
