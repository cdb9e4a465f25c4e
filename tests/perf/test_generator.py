"""The generator against a relay that records what it is sent, and can be made to misbehave."""

import signal
import socket
import struct
from itertools import pairwise

import pytest
from pamqp import frame
from pamqp.commands import Basic, Channel, Exchange, Queue

from perf.address import Address
from perf.errors import PerfError
from perf.load import OWN_ID, Load, Shape
from perf.traffic import Traffic

CHECKED = "checked: order, size and count"


def one_pair(**changes):
    return Load(**{"shapes": (Shape(100),), "publishers": (("q",),), "consumers": ("q",)} | changes)


def run_to_the_end(relay, load):
    with Traffic(Address.parse(relay.uri), load) as traffic:
        assert traffic.run(stall_s=20)
        return traffic.finish()


@pytest.mark.parametrize("size", [16, 4088, 4089, 40_000, 3_000_000])
@pytest.mark.parametrize("frame_size", [4000, 131_064])
def test_bodies_of_any_size_are_sent_whole_and_checked(relay, size, frame_size):
    relay.frame_size = frame_size
    totals = run_to_the_end(relay, one_pair(shapes=(Shape(size),), publish_limit=5, ack_every=1))

    assert totals.delivered == 5
    assert [len(body) for body in relay.bodies] == [size] * 5


def test_deliveries_may_be_cut_at_any_byte(relay):
    relay.write = lambda stream, data: [stream.sendall(bytes([byte])) for byte in data]

    assert run_to_the_end(relay, one_pair(publish_limit=50)).delivered == 50


def test_every_message_has_its_own_id_also_in_its_key(relay):
    run_to_the_end(relay, one_pair(publishers=((f"key.{OWN_ID}",),), publish_limit=300))

    ids = [f"{number:012x}" for number in range(300)]
    assert [properties.message_id for properties in relay.properties] == ids
    assert [publish.routing_key for publish in relay.seen(Basic.Publish)] == [f"key.{id}" for id in ids]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({3: [4], 4: [3]}, "1 messages arrived out of order"),
        ({5: [4]}, "some messages were lost, and as many arrived twice"),
        ({5: []}, "9 messages arrived where 10 were expected"),
    ],
)
def test_reordered_repeated_and_lost_messages_fail_the_run(relay, perf, changes, complaint):
    def bodies_for(number):
        numbers = [sent for turn in range(1, 11) for sent in changes.get(turn, [turn])]
        return [relay.bodies[sent - 1] for sent in numbers] if number == 10 else []

    relay.bodies_for = bodies_for
    result = perf("-h", relay.uri, "-C", 10)

    assert result.returncode == 1
    assert complaint in result.stderr
    assert "checked" not in result.stdout


@pytest.mark.parametrize("size", [100, 1_000_000])
def test_a_shortened_body_fails_the_run(relay, size):
    relay.frame_size = 131_064
    relay.bodies_for = lambda number: [relay.bodies[-1][: size - (number == 2)]]

    with pytest.raises(PerfError, match="1 messages arrived of the wrong size"):
        run_to_the_end(relay, one_pair(shapes=(Shape(size),), publish_limit=3))


def test_a_higher_priority_may_overtake(relay):
    relay.bodies_for = lambda number: [] if number % 2 else relay.bodies[:-3:-1]
    shapes = (Shape(100, priority=0), Shape(200, priority=1))

    assert run_to_the_end(relay, one_pair(shapes=shapes, publish_limit=10)).delivered == 10


def test_messages_of_others_are_counted_apart(relay):
    relay.bodies_for = lambda number: [b"", b"short", bytes(100), relay.bodies[-1]]
    totals = run_to_the_end(relay, one_pair(publish_limit=4))

    assert (totals.received, totals.delivered) == (16, 4)


@pytest.mark.parametrize(
    "garbage",
    [
        b"\x01\x00\x01\xff\xff\xff\xff",
        b"\x01\x00\x01\x00\x00\x00\x04\x00\x3c\x00\x3c\xce",
        b"\x01\x00\x01\x00\x00\x00\x04\x00\x0a\x00\x3d\x00",
        b"\x03\x00\x01\x00\x00\x00\x01x\xce",
        b"\x09\x00\x01\x00\x00\x00\x00\xce",
        frame.marshal(Basic.Ack(1), 1),
    ],
    ids=["oversize", "short deliver", "wrong end", "body alone", "unknown type", "confirm unasked"],
)
def test_a_malformed_frame_ends_the_run(relay, garbage):
    relay.write = lambda stream, _: stream.sendall(garbage)

    with pytest.raises(PerfError, match="malformed"):
        run_to_the_end(relay, one_pair(publish_limit=1))


def test_the_reason_for_a_closed_channel_is_shown(relay, perf):
    relay.confirms_for = lambda _: [Channel.Close(404, "NOT_FOUND - no exchange 'x'", 60, 40)]
    result = perf("-h", relay.uri, "-c", 1)

    assert result.returncode == 1
    assert result.stderr == "leveret-perf: the broker closed the channel: 404 NOT_FOUND - no exchange 'x'\n"


def test_a_hang_up_ends_the_run(relay):
    relay.write = lambda stream, _: stream.shutdown(socket.SHUT_RDWR)

    with pytest.raises(PerfError, match="hung up"):
        run_to_the_end(relay, one_pair(publish_limit=1))


@pytest.mark.parametrize("window", [{"window": 7}, {"confirm_window": 7}])
def test_a_publisher_stops_at_its_window(relay, window):
    relay.bodies_for = relay.confirms_for = lambda _: []
    with Traffic(Address.parse(relay.uri), one_pair(**window)) as traffic:
        while len(relay.bodies) < 7:
            traffic.run(0.05)
        traffic.run(stall_s=0.1)

    assert len(relay.bodies) == 7


def test_the_window_waits_for_every_copy(relay):
    relay.bodies_for = lambda number: [relay.bodies[-1]] * (2 if number == 1 else 1)
    with Traffic(Address.parse(relay.uri), one_pair(window=4, copies=2)) as traffic:
        while traffic.totals().delivered < 6:
            traffic.run(0.05)

    assert len(relay.bodies) == 5


def test_confirms_may_come_out_of_order_and_together(relay, perf):
    def confirms_for(last):
        return [] if last % 4 else [Basic.Ack(last), Basic.Nack(last - 2), Basic.Ack(last - 1, multiple=True)]

    relay.confirms_for = confirms_for
    result = perf("-h", relay.uri, "-y", 0, "-c", 4, "-C", 100)

    assert "sent: 100, received: 0, confirmed: 75, nacked: 25" in result.stdout


@pytest.mark.parametrize(
    ("flags", "acks"),
    [
        ([], [(tag, False) for tag in range(1, 11)]),
        (["-A", 4], [(4, True), (8, True), (10, True)]),
        (["-a"], []),
    ],
)
def test_deliveries_are_acked_as_asked(relay, perf, flags, acks):
    assert CHECKED in perf("-h", relay.uri, "-C", 10, *flags).stdout
    assert [(ack.delivery_tag, ack.multiple) for ack in relay.seen(Basic.Ack)] == acks


def test_a_consumer_takes_no_more_than_its_limit(relay, perf):
    assert "sent: 50, received: 20" in perf("-h", relay.uri, "-C", 50, "-D", 20).stdout
    assert len(relay.seen(Basic.Ack)) == 20


def test_a_paced_consumer_still_gets_everything(relay):
    assert run_to_the_end(relay, one_pair(publish_limit=200, consume_rate=2000)).delivered == 200


def test_paced_messages_carry_the_time_they_were_due_even_when_held_up(relay):
    run_to_the_end(relay, one_pair(publish_limit=50, publish_rate=1_000_000, window=1))

    due_ns = [struct.unpack_from("=Q", body, 8)[0] for body in relay.bodies]
    assert {later - earlier for earlier, later in pairwise(due_ns)} == {1000}


def test_perftest_flags_shape_what_is_declared_and_sent(relay, perf):
    flags = "-y 0 -C 1 -e logs -t topic -qp q-%02d -F 9 -T 10 -f persistent -f mandatory --quorum-queue"
    assert perf("-h", relay.uri, *flags.split(), "-qa", "x-max-length=5,x-overflow=drop-head").returncode == 0

    arguments = {"x-max-length": 5, "x-overflow": "drop-head", "x-queue-type": "quorum"}
    assert [(each.exchange, each.exchange_type) for each in relay.seen(Exchange.Declare)] == [
        ("logs", "topic")
    ]
    assert [
        (each.queue, each.durable, each.auto_delete, each.arguments) for each in relay.seen(Queue.Declare)
    ] == [
        ("q-09", True, False, arguments),
        ("q-10", True, False, arguments),
    ]
    assert [(each.routing_key, each.mandatory) for each in relay.seen(Basic.Publish)] == [("q-09", True)]
    assert relay.properties[0].delivery_mode == 2


def test_predeclared_declares_nothing(relay, perf):
    assert CHECKED in perf("-h", relay.uri, "-p", "-u", "jobs", "-C", 3).stdout
    assert not relay.seen(Exchange.Declare | Queue.Declare | Queue.Bind)


@pytest.mark.parametrize("size", [100, 300_000])
def test_amqps_works_with_a_trusted_certificate(relay, perf, tmp_path, size):
    certificate = relay.use_tls(tmp_path)

    assert CHECKED in perf("-h", f"{relay.uri}?cacertfile={certificate}", "-a", "-C", 40, "-s", size).stdout


def test_amqps_refuses_an_unknown_certificate(relay, perf, tmp_path):
    relay.use_tls(tmp_path)

    assert "certificate verify failed" in perf("-h", relay.uri, "-C", 1).stderr


def test_ctrl_c_ends_with_a_summary(relay, start_perf):
    process = start_perf("-h", relay.uri, "-r", 100, "-i", 0.1)
    assert "sent: " in process.stdout.readline()
    process.send_signal(signal.SIGINT)

    assert CHECKED in process.stdout.read()
    assert process.wait() == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-h http://127.0.0.1", "must start with amqp://"),
        ("-h amqp://127.0.0.1:port", "URI is not valid"),
        ("-x 0 -y 0", "nothing to do"),
        ("-q 5 -A 10", "no ack would ever be sent"),
        ("-qp q-%d", "needs -F and -T"),
        ("-qp q -F 1 -T 2", "one number field"),
        ("-qa x-max-length", "expected name=value"),
        ("-u a,,b", "empty name"),
        ("-u a*b", "names may hold"),
        (f"-k {'k' * 256}", "255 bytes"),
        ("-r nan", "not a number"),
        ("-y 0 --window 5", "--window needs"),
        ("--quorum-queue", "name the queue"),
        ("compare", "must come first"),
    ],
)
def test_bad_options_are_refused_with_their_cause(relay, perf, flags, cause):
    result = perf("-h", relay.uri, *flags.split())

    assert result.returncode != 0
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
    assert not relay.methods
