"""Calls are framed in one way, whose bytes older nodes and commands can read."""

import io
import logging
import socket

import msgspec
import pytest
import trio

from broker.amqp.errors import InternalError, NotFound, ResourceError
from broker.calls.operations import Perform
from broker.cluster.link_port import LinkPort
from broker.ipc.framing import BETWEEN_NODES, ON_HOST, Envelope, FrameTooLarge, Framing
from broker.ipc.trio_control import TrioControl


class FirstReleaseEnvelope(msgspec.Struct, array_like=True):
    number: int
    name: str
    body: msgspec.Raw
    reply_code: int = 0


@pytest.mark.parametrize(
    ("envelope", "fields"),
    [
        (Envelope.of_call(7, Perform("ping")), (7, "Perform", {"operation": "ping", "arguments": {}}, 0)),
        (Envelope.of_answer(7, [1]), (7, "", [1], 0)),
        (Envelope.of_refusal(7, NotFound("gone")), (7, "", "gone", 404)),
    ],
)
def test_the_first_release_reads_what_passes_between_nodes_and_is_read(envelope, fields):
    frame = BETWEEN_NODES.pack(envelope)
    theirs = msgspec.msgpack.decode(frame[4:], type=FirstReleaseEnvelope)

    assert int.from_bytes(frame[:4], "big") == len(frame) - 4
    assert (theirs.number, theirs.name, msgspec.msgpack.decode(theirs.body), theirs.reply_code) == fields
    assert Envelope.from_frame(msgspec.msgpack.encode(theirs)) == envelope


def test_frames_are_found_however_the_bytes_arrive():
    sent = [Envelope.of_answer(number, "x" * 100 * number) for number in range(4)]
    incoming, received = bytearray(), []
    for byte in b"".join(map(ON_HOST.pack, sent)):
        incoming.append(byte)
        received += map(Envelope.from_frame, ON_HOST.take(incoming))

    assert (received, incoming) == (sent, b"")


def test_a_frame_that_is_cut_short_is_no_frame():
    frame = ON_HOST.pack(Perform("ping"))

    assert {ON_HOST.read(io.BytesIO(frame[:end]).read) for end in range(len(frame))} == {None}
    assert ON_HOST.read(io.BytesIO(frame + b"next").read) == frame[4:]


def test_a_frame_over_the_limit_is_refused_at_both_ends_by_its_length_alone():
    small = Framing(">I", 10)
    with pytest.raises(ResourceError, match="the limit is 10"):
        small.pack(Perform("a long name"))
    with pytest.raises(FrameTooLarge):
        next(small.take(bytearray((11).to_bytes(4))))


@pytest.mark.parametrize(("operation", "bug"), [("raise", "KeyError"), ("unsendable", "TypeError")])
async def test_a_bug_in_a_handler_fails_one_call(nursery, caplog, operation, bug):
    async def handle(call):
        return {"ping": "pong", "unsendable": object()}[call.operation]

    caller, server = map(TrioControl, socket.socketpair())
    server.serve(Perform, handle)
    nursery.start_soon(caller.run)
    nursery.start_soon(server.run)

    with pytest.raises(InternalError, match=bug):
        await caller.ask(Perform(operation))

    assert await caller.ask(Perform("ping")) == "pong"
    assert [record.exc_info[0].__name__ for record in caplog.records] == [bug]


@pytest.mark.parametrize(("preamble", "bug"), [(b"GET / HT", None), (b"LVRT\x00\x01\xff\xff", KeyError)])
async def test_the_link_port_logs_a_traceback_for_a_bug_and_none_for_a_stranger(
    nursery, caplog, preamble, bug
):
    async def buggy_context():
        raise KeyError

    caplog.set_level(logging.INFO)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    await nursery.start(LinkPort(buggy_context).run, "127.0.0.1", port)

    async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
        await stream.send_all(preamble)
        assert await stream.receive_some() == b""

    assert [record.exc_info and record.exc_info[0] for record in caplog.records] == [bug]
