"""Whatever a client sends, only its own channel or connection is closed, with the right code."""

import contextlib
import random
import socket
import struct

import pytest
from pamqp.commands import Basic, Channel, Confirm, Connection, Exchange, Queue, Tx

from tests.support import wire
from tests.support.traffic import declare, depth
from tests.support.waiting import eventually
from tests.support.wire import BODY, CONTENT_HEADER, HEARTBEAT, METHOD, Wire, content_header, frame, method

PUBLISH = method(Basic.Publish(exchange="", routing_key="nowhere"))


def raw_method(kind, arguments, channel=1):
    return frame(METHOD, channel, kind.index.to_bytes(4) + arguments)


def declare_with(table, name=b""):
    return raw_method(Queue.Declare, b"\0\0" + wire.shortstr(name) + b"\x04" + table)


def publish_with(table):
    return PUBLISH + content_header(0, b"\x20\x00" + table)


def nested(depth, letter=b"F"):
    """A table whose innermost table or array lies at this depth."""
    inner = wire.longstr(b"")
    for _ in range(depth - 2):
        inner = wire.longstr((b"\x01k" if letter == b"F" else b"") + letter + inner)
    return wire.table((b"k", letter + inner))


BAD_TABLES = {
    "65 tables deep": nested(65),
    "65 arrays deep": nested(65, b"A"),
    "10,000 deep": nested(10_000),
    "unknown type": wire.table((b"k", b"?")),
    "short value": wire.table((b"k", b"l\0\0")),
    "string past the end": wire.table((b"k", b"S\xff\xff\xff\xff")),
    "table past the end": b"\xff\xff\xff\xff",
}
CONNECTION_ERRORS = {
    "2,049 arguments": (declare_with(wire.table((b"k", b"A" + wire.longstr(b"V" * 2048)))), 501),
    "oversize frame": (struct.pack(">BHI", METHOD, 1, 2**32 - 1), 501),
    "frame just over frame_max": (PUBLISH + content_header(131_073) + frame(BODY, 1, bytes(131_073)), 501),
    "unknown frame type": (frame(9, 1, b""), 501),
    "wrong end of a method": (method(Tx.Select())[:-1] + b"x", 501),
    "wrong end of a body": (wire.publish("", "nowhere", b"body")[:-1] + b"x", 501),
    "second protocol header": (wire.HEADER, 501),
    "empty method": (frame(METHOD, 1, b""), 501),
    "unknown method": (frame(METHOD, 1, b"\0\x3c\x03\xe7"), 501),
    "short method": (raw_method(Queue.Declare, b"\0\0\x09q"), 501),
    "long method": (raw_method(Tx.Select, b"x"), 501),
    "short publish": (raw_method(Basic.Publish, b"\0\0\0\x09q\0"), 501),
    "short ack": (raw_method(Basic.Ack, b"\0"), 501),
    "short content header": (PUBLISH + frame(CONTENT_HEADER, 1, b"\0\x3c"), 501),
    "content of another class": (PUBLISH + frame(CONTENT_HEADER, 1, b"\0\x32" + bytes(12)), 505),
    "missing property": (PUBLISH + content_header(0, b"\x80\x00"), 501),
    "body longer than declared": (PUBLISH + content_header(1) + frame(BODY, 1, b"xx"), 501),
    **{f"arguments: {name}": (declare_with(table), 501) for name, table in BAD_TABLES.items()},
    **{f"headers: {name}": (publish_with(table), 501) for name, table in BAD_TABLES.items()},
    "name that is not UTF-8": (declare_with(wire.table(), b"\xff"), 502),
    "a broker's method": (method(Queue.BindOk()), 503),
    "channel method on channel 0": (method(Tx.Select(), 0), 504),
    "publish on channel 0": (wire.publish("", "nowhere", channel=0), 504),
    "second connection.open": (method(Connection.Open("/"), 0), 504),
    "method on a closed channel": (method(Tx.Select(), 2), 504),
    "publish on a closed channel": (wire.publish("", "nowhere", b"x", channel=2), 504),
    "ack on a closed channel": (method(Basic.Ack(1), 2), 504),
    "second channel.open": (method(Channel.Open()), 504),
    "header without publish": (content_header(0), 505),
    "body without header": (PUBLISH + frame(BODY, 1, b"x"), 505),
    "method inside content": (PUBLISH + content_header(1) + method(Tx.Select()), 505),
    "heartbeat on a channel": (frame(HEARTBEAT, 1, b""), 505),
    "too many unfinished publishes": (b"".join(method(Basic.Publish(), n) for n in range(1, 2050)), 506),
    "immediate": (wire.publish("", "nowhere", immediate=True), 540),
}
CHANNEL_ERRORS = {
    "body over max_message_size": (PUBLISH + content_header(1_000_001), 406),
    "largest body size there is": (PUBLISH + content_header(2**64 - 1), 406),
    "unknown delivery tag": (method(Basic.Ack(2**63 - 1)), 406),
    "expiration that is no number": (PUBLISH + content_header(0, b"\x01\x00\x02-1"), 406),
    "CC that is no array": (publish_with(wire.table((b"CC", b"V"))), 406),
    "exchange name that is not UTF-8": (
        raw_method(Basic.Publish, b"\0\0\x01\xff\0\0") + content_header(0),
        404,
    ),
    "reply text over 255 bytes": (
        raw_method(Basic.Get, b"\0\0" + wire.shortstr("ü".encode() * 127) + b"\0"),
        404,
    ),
}


@pytest.mark.parametrize("case", CONNECTION_ERRORS)
def test_it_closes_the_connection_and_releases_what_that_held(node, case):
    data, code = CONNECTION_ERRORS[case]
    queue, client = declare(node, durable=False), node.wire()
    client.send(wire.publish("", queue))
    client.call(Basic.Get(queue=queue))

    client.send(data)

    assert client.expect("Connection.Close").reply_code == code
    assert depth(node, queue) == 1
    client.send(Connection.CloseOk(), channel=0)
    assert client.rest() == b""


@pytest.mark.parametrize("case", CHANNEL_ERRORS)
def test_it_closes_only_the_channel(node, case):
    data, code = CHANNEL_ERRORS[case]
    client = node.wire()
    client.send(data)
    assert client.expect("Channel.Close").reply_code == code
    client.send(Channel.CloseOk())
    client.call(Channel.Open())


def test_a_refused_body_is_skipped_and_what_came_before_it_is_confirmed(node):
    queue, client = declare(node, durable=False), node.wire()
    client.call(Confirm.Select())
    client.send(*(wire.publish("", queue, bytes(size)) for size in (1_000_000, 1_000_001, 1)))
    assert client.expect("Basic.Ack").delivery_tag == 1
    assert "1000001 is larger than configured max size" in client.expect("Channel.Close").reply_text
    client.call(Channel.Open(), channel=2)
    assert depth(node, queue) == 1


@pytest.mark.parametrize("letter", [b"F", b"A"])
def test_a_table_at_the_depth_limit_is_taken(node, letter):
    client, headers = node.wire(), b"\x20\x00" + nested(64, letter)
    client.send(declare_with(nested(64, letter)))
    queue = client.expect("Queue.DeclareOk").queue
    client.send(wire.publish("", queue, properties=headers))
    assert client.call(Basic.Get(queue=queue)).properties == headers


@pytest.mark.parametrize("header", [b"GET / HTTP/1.1\r\n\r\n", b"AMQP\0\x01\0\0", b"\x16\x03\x01", b"\n"])
def test_another_protocol_is_told_ours(node, header):
    with Wire(node.port) as client:
        client.send(header)
        assert client.rest() == wire.HEADER


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (method(Connection.Open("/"), 0), 503),
        (method(Channel.Open()), 504),
        (wire.publish("", "nowhere"), 504),
        (method(Connection.TuneOk(1, 100, 0), 0), 530),
        (method(Connection.TuneOk(1, 131_073, 0), 0), 530),
        (method(Connection.TuneOk(2048, 4096, 0), 0), 530),
        (method(Connection.TuneOk(1, 4096, 0), 0) + method(Connection.Open("elsewhere"), 0), 530),
    ],
    ids=["no tuning", "channel", "publish", "small frames", "large frames", "channels", "vhost"],
)
def test_a_wrong_handshake_is_refused(node, sent, code):
    with Wire(node.port) as client:
        client.start()
        client.expect("Connection.Tune")
        client.send(sent)
        assert client.expect("Connection.Close").reply_code == code


def test_clients_that_stall_are_hung_up_on(node):
    with (
        Wire(node.port) as silent,
        Wire(node.port) as half,
        Wire(node.port) as untuned,
        node.wire() as refused,
    ):
        half.send(b"AM")
        untuned.start()
        untuned.expect("Connection.Tune")
        refused.send(Channel.Open())
        refused.expect("Connection.Close")  # It never answers.
        assert [client.rest() for client in (silent, half, untuned, refused)] == [b""] * 4
    assert "handshake_timeout" in node.log


def session(queue):
    """A little of everything, for the tests below to cut up and to damage."""
    properties = wire.with_headers((b"k", b"S" + wire.longstr(b"v")))
    return b"".join(
        [
            method(Confirm.Select()),
            method(Exchange.Declare(exchange=queue, exchange_type="headers", auto_delete=True)),
            method(Queue.Declare(queue=queue, exclusive=True, arguments={"x-max-priority": 3})),
            method(Queue.Bind(queue=queue, exchange=queue, arguments={"k": "v", "x-match": "any"})),
            wire.publish(queue, "", b"0123456789", properties, chunk=3, mandatory=True),
            method(Basic.Get(queue=queue)),
            method(Basic.Nack(1, requeue=True)),
            method(Basic.Qos(prefetch_count=1, global_=True)),
            method(Basic.Consume(queue=queue, consumer_tag="c", arguments={"x-priority": 1})),
        ]
    )


def test_frames_may_come_a_byte_at_a_time(node):
    with node.wire() as client, node.wire() as pacer:
        for byte in session("bytewise"):
            client.send(bytes([byte]))
            pacer.call(Basic.Qos())  # Its worker has had a turn.
        answers = {}  # The confirm has no fixed place among them.
        while not answers.keys() >= {"Basic.Ack", "Basic.GetOk", "Basic.ConsumeOk", "Basic.Deliver"}:
            answer = client.next()
            assert not answer.name.endswith(".Close"), answer
            answers[answer.name] = answer
        del answers["Basic.Ack"]
        assert list(answers)[-4:] == ["Basic.GetOk", "Basic.QosOk", "Basic.ConsumeOk", "Basic.Deliver"]
        assert answers["Basic.GetOk"].body == answers["Basic.Deliver"].body == b"0123456789"


def test_no_damage_to_a_session_harms_the_worker_or_leaves_a_socket_behind(node):
    chance, worker = random.Random(1), node.children()["worker 0"]
    open_before = worker.num_fds()
    for attempt in range(400):
        data = bytearray(session(f"damaged{attempt}"))
        for _ in range(chance.randint(1, 2)):
            data[chance.randrange(len(data))] = chance.choice([0, 1, 255, chance.randrange(256)])
        with node.wire() as client, contextlib.suppress(OSError):
            client.send(bytes(data[: chance.choice([None, None, chance.randrange(len(data))])]))
            client.socket.shutdown(socket.SHUT_WR)
            client.rest()
    eventually(lambda: worker.num_fds() <= open_before)


def test_channel_max_limits_how_many_are_open_and_not_their_numbers(node):
    client = node.wire(channel_max=3)
    for number in (65535, 7):
        client.call(Channel.Open(), number)
    client.call(Channel.Close(200, "", 0, 0), 7)
    client.call(Channel.Open(), 4000)

    client.send(Channel.Open(), channel=2)

    assert client.expect("Connection.Close").reply_text == (
        "NOT_ALLOWED - number of channels opened (3) has reached the negotiated channel_max (3)"
    )
