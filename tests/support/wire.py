"""A bare-socket AMQP client, for what the libraries hide or refuse to send."""

import contextlib
import select
import socket
import struct
from types import SimpleNamespace

import pamqp.frame
from pamqp.commands import Basic, Channel, Connection

from tests.support.waiting import PATIENCE_S

QUIET_S = 0.2  # How long to watch for something that must not happen.
HEADER = b"AMQP\x00\x00\x09\x01"
METHOD, CONTENT_HEADER, BODY, HEARTBEAT = 1, 2, 3, 8
NO_PROPERTIES = b"\x00\x00"
PERSISTENT = b"\x10\x00\x02"
CAPABILITIES = {
    "authentication_failure_close": True,
    "basic.nack": True,
    "connection.blocked": True,
    "consumer_cancel_notify": True,
}


def frame(kind, channel, payload):
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + b"\xce"


def method(value, channel=1):
    return pamqp.frame.marshal(value, channel)


def content_header(size, properties=NO_PROPERTIES, channel=1):
    return frame(CONTENT_HEADER, channel, struct.pack(">HHQ", 60, 0, size) + properties)


def content(body, properties=NO_PROPERTIES, channel=1, chunk=4088):
    pieces = (frame(BODY, channel, body[at : at + chunk]) for at in range(0, len(body), chunk))
    return content_header(len(body), properties, channel) + b"".join(pieces)


def publish(exchange, key, body=b"", properties=NO_PROPERTIES, channel=1, chunk=4088, **flags):
    """The frames of one publish. `properties` is the flag word and the property list, as bytes."""
    request = Basic.Publish(exchange=exchange, routing_key=key, **flags)
    return method(request, channel) + content(body, properties, channel, chunk)


def shortstr(value):
    return bytes([len(value)]) + value


def longstr(value):
    return struct.pack(">I", len(value)) + value


def table(*fields):
    """Each field is (name, type letter + encoded value)."""
    return longstr(b"".join(shortstr(name) + value for name, value in fields))


def with_headers(*fields):
    return b"\x20\x00" + table(*fields)


class Wire:
    """Shows every frame in the order that the broker sent it. Content is left as bytes."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.buffer = bytearray()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def start(self, mechanism="PLAIN", response="\0guest\0guest", capabilities=CAPABILITIES):
        """Runs the handshake up to connection.start-ok, and returns connection.start."""
        self.send(HEADER)
        start = self.expect("Connection.Start")
        self.send(Connection.StartOk({"capabilities": capabilities}, mechanism, response), channel=0)
        return start

    def open(self, channel_max=2047, frame_max=131072, heartbeat=0, vhost="/", **login):
        """Runs the whole handshake, and opens channel 1."""
        self.start(**login)
        self.expect("Connection.Tune")
        self.send(Connection.TuneOk(channel_max, frame_max, heartbeat), channel=0)
        self.call(Connection.Open(vhost), channel=0)
        self.call(Channel.Open())
        return self

    def send(self, *items, channel=1):
        """Methods and ready-made bytes, in one write."""
        self.socket.sendall(b"".join(i if isinstance(i, bytes) else method(i, channel) for i in items))

    def send_until_stuck(self, pieces, size_max=200 << 20):
        """Writes until the broker stops reading. Returns how many were begun, and the rest of the last."""
        size = 0
        for count, piece in enumerate(pieces, 1):
            size += len(piece)
            assert size < size_max, "the broker never stopped reading"
            while piece:
                if not select.select([], [self.socket], [], 3 * QUIET_S)[1]:
                    return count, piece
                piece = piece[self.socket.send(piece) :]

    def call(self, request, channel=1):
        self.send(request, channel=channel)
        return self.expect(*request.valid_responses)

    def read(self, count):
        while len(self.buffer) < count:
            if not (data := self.socket.recv(1 << 16)):
                raise EOFError("the broker closed the socket")
            self.buffer += data
        data = bytes(self.buffer[:count])
        del self.buffer[:count]
        return data

    def frame(self):
        kind, channel, size = struct.unpack(">BHI", self.read(7))
        payload = self.read(size)
        assert self.read(1) == b"\xce"
        return kind, channel, payload

    def next(self):
        """The next method, with its content if it carries any. Heartbeats are passed over."""
        while (first := self.frame())[0] == HEARTBEAT:
            pass
        assert first[0] == METHOD
        value = pamqp.frame.unmarshal(frame(*first))[2]
        got = SimpleNamespace(name=value.name, channel=first[1], **dict(iter(value)))
        if got.name in ("Basic.Deliver", "Basic.GetOk", "Basic.Return"):
            kind, channel, header = self.frame()
            assert (kind, channel) == (CONTENT_HEADER, got.channel)
            got.properties, got.chunks, left = header[12:], [], int.from_bytes(header[4:12], "big")
            while left > 0:
                kind, channel, chunk = self.frame()
                assert (kind, channel) == (BODY, got.channel)
                got.chunks.append(chunk)
                left -= len(chunk)
            got.body = b"".join(got.chunks)
        return got

    def expect(self, *names):
        got = self.next()
        assert got.name in names, got
        return got

    def until(self, name):
        """Everything that comes before the named method, which is consumed too."""
        before = []
        while (got := self.next()).name != name:
            assert not got.name.endswith(".Close"), got
            before.append(got)
        return before

    def rest(self):
        """The bytes that come before the broker hangs up."""
        with contextlib.suppress(ConnectionResetError):
            while data := self.socket.recv(1 << 16):
                self.buffer += data
        return bytes(self.buffer)

    def is_quiet(self, wait_s=QUIET_S):
        return not self.buffer and not select.select([self.socket], [], [], wait_s)[0]

    def goodbye(self, *last):
        """Writes `last` and connection.close together, then waits for close-ok."""
        self.send(*last, method(Connection.Close(200, "bye", 0, 0), 0))
        self.until("Connection.CloseOk")
        self.socket.close()
