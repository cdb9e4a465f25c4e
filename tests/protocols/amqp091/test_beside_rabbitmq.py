"""The same frames get the same answers from Leveret and from RabbitMQ."""

import struct

import pytest
from pamqp.commands import Basic, Channel, Connection, Queue, Tx

from tests.support import wire
from tests.support.rabbitmq import RabbitMQ, slow_start

pytestmark = [slow_start, pytest.mark.xdist_group("frames beside rabbitmq")]
PUBLISH = wire.method(Basic.Publish(routing_key="nowhere"))


@pytest.fixture(scope="module", params=["Leveret", "RabbitMQ"])
def broker(request, tmp_path_factory):
    if request.param == "Leveret":
        yield request.getfixturevalue("shared_node")
    else:
        with RabbitMQ(tmp_path_factory.mktemp("rabbitmq")).start() as rabbit:
            yield rabbit


def own_queue(client):
    return client.call(Queue.Declare(exclusive=True)).queue


@pytest.mark.parametrize(
    ("sent", "closing"),
    [
        (wire.method(Basic.Reject(7)), ("Channel.Close", 406, 60, 90)),
        (wire.method(Basic.Nack(7)), ("Channel.Close", 406, 60, 120)),
        (
            PUBLISH + wire.frame(wire.CONTENT_HEADER, 1, b"\0\x32" + bytes(12)),
            ("Connection.Close", 505, 60, 40),
        ),
        (PUBLISH + wire.content_header(1) + wire.method(Tx.Select()), ("Connection.Close", 505, 60, 40)),
        (wire.method(Tx.Select(), 0), ("Connection.Close", 504)),
        (wire.method(Connection.Open("/"), 0), ("Connection.Close", 504)),
    ],
    ids=["reject", "nack", "other class", "method in a body", "channel 0", "second open"],
)
def test_a_refusal_has_the_same_code_and_names_the_same_method(broker, sent, closing):
    client = broker.wire()
    client.send(sent)
    got = client.next()
    assert (got.name, got.reply_code, got.class_id, got.method_id)[: len(closing)] == closing


def test_access_request_is_granted(broker):
    client = broker.wire()
    client.send(wire.frame(wire.METHOD, 1, struct.pack(">HH", 30, 10) + wire.shortstr(b"/data") + b"\x1e"))
    assert client.frame() == (wire.METHOD, 1, struct.pack(">HHH", 30, 11, 1))


def test_a_stream_offset_on_another_queue_is_refused(broker):
    client = broker.wire()
    client.send(Basic.Consume(queue=own_queue(client), arguments={"x-stream-offset": "first"}))
    assert "invalid arg 'x-stream-offset'" in client.expect("Channel.Close").reply_text


def test_a_timestamp_header_does_not_match_an_integer(broker):
    client = broker.wire()
    queue = own_queue(client)
    client.call(Queue.Bind(queue=queue, exchange="amq.headers", arguments={"stamped": 1}))
    for kind in b"Tl":
        header = b"stamped", b"%c" % kind + (1).to_bytes(8)
        client.send(wire.publish("amq.headers", "", b"%c" % kind, wire.with_headers(header)))
    client.call(Basic.Consume(queue=queue))
    assert client.expect("Basic.Deliver").body == b"l"


def test_any_channel_number_opens(broker):
    assert broker.wire().call(Channel.Open(), 65535).channel == 65535


def test_delete_ok_comes_before_the_cancel(broker):
    client = broker.wire()
    client.call(Basic.Consume(queue=(queue := own_queue(client))))
    client.send(Queue.Delete(queue=queue))
    assert [client.next().name for _ in range(2)] == ["Queue.DeleteOk", "Basic.Cancel"]


def test_the_version_is_one_that_clients_take_for_a_current_rabbitmq(broker):
    with wire.Wire(broker.port) as client:
        assert client.start().server_properties["version"] == "4.2.5"


def test_a_negative_consumer_timeout_is_refused(shared_node):
    client = shared_node.wire()
    client.send(Basic.Consume(queue=own_queue(client), arguments={"x-consumer-timeout": -1}))
    assert "it is negative" in client.expect("Channel.Close").reply_text
