"""A blocking AMQP connection with one channel, for everything except the traffic itself."""

import socket
import struct
import time
from contextlib import suppress
from typing import Self, TypeVar

from pamqp import frame
from pamqp.base import Frame
from pamqp.commands import Basic, Channel, Connection
from pamqp.exceptions import PAMQPException

from perf._c import lib
from perf.address import Address
from perf.errors import PerfError

CHANNEL = 1
FRAME_PREFIX = struct.Struct(">BHI")
FRAME_OVERHEAD = FRAME_PREFIX.size + 1
FRAME_METHOD = 1
REPLY_TIMEOUT_S = 60.0
CLOSE_TIMEOUT_S = 5.0
READ_SIZE = 65536
CLOSE = frame.marshal(Connection.Close(200, "done", 0, 0), 0)
CLOSE_OK = frame.marshal(Connection.CloseOk(), 0)
CAPABILITIES = ("authentication_failure_close", "basic.nack", "connection.blocked", "consumer_cancel_notify")

Reply = TypeVar("Reply", bound=Frame)


def decode(method_frame: bytes) -> object:
    try:
        return frame.unmarshal(method_frame)[2]
    except (PAMQPException, ValueError) as error:
        raise PerfError(f"the broker sent a malformed method: {error}") from error


def explain(method: object) -> str:
    """Why a method that nobody asked for ends the run."""
    if isinstance(method, Connection.Close | Channel.Close):
        scope = "connection" if isinstance(method, Connection.Close) else "channel"
        return f"the broker closed the {scope}: {method.reply_code} {method.reply_text}"
    if isinstance(method, Basic.Cancel):
        return "the broker cancelled a consumer: its queue is gone"
    return f"the broker sent an unexpected {type(method).__qualname__}"


class Client:
    def __init__(self, address: Address, timeout_s: float = REPLY_TIMEOUT_S) -> None:
        self._address = address
        self.unread = b""
        self.frame_max: int = lib.PERF_FRAME_MAX
        self.product = "unknown"
        try:
            self.socket = socket.create_connection((address.host, address.port), timeout_s)
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            if address.tls:
                self.socket = address.tls.wrap_socket(self.socket, server_hostname=address.host)
        except (OSError, UnicodeError) as error:
            raise PerfError(f"cannot connect to {address}: {error}") from error
        try:
            self._handshake()
        except BaseException:
            self.socket.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        close_all([self], politely=error_type is None)

    def call(self, method: Frame, reply: type[Reply], channel: int = CHANNEL) -> Reply:
        return self.exchange(frame.marshal(method, channel), reply)

    def exchange(self, frames: bytes, reply: type[Reply]) -> Reply:
        self.send(frames)
        return self._expect(reply)

    def skip_past(self, marker: bytes) -> None:
        while (found := self.unread.find(marker)) < 0:
            self.unread = self.unread[-len(marker) :]
            self._peek(len(self.unread) + 1)
        self.unread = self.unread[found + len(marker) :]

    def _handshake(self) -> None:
        self.send(b"AMQP\x00\x00\x09\x01")
        server = self._expect(Connection.Start).server_properties or {}
        version = server.get("product_version") or server.get("version", "")
        self.product = f"{server.get('product', 'unknown')!s} {version!s}".strip()
        start_ok = Connection.StartOk(
            {"product": "leveret-perf", "capabilities": dict.fromkeys(CAPABILITIES, True)},
            response=f"\0{self._address.user}\0{self._address.password}",
        )
        tune = self.call(start_ok, Connection.Tune, channel=0)
        self.frame_max = min(tune.frame_max or self.frame_max, self.frame_max)
        # No heartbeats: idle connections are then truly idle, and the traffic loop needs no timers for them.
        self.send(frame.marshal(Connection.TuneOk(tune.channel_max, self.frame_max, heartbeat=0), 0))
        self.call(Connection.Open(self._address.vhost), Connection.OpenOk, channel=0)
        self.call(Channel.Open(), Channel.OpenOk)

    def send(self, data: bytes) -> None:
        try:
            self.socket.sendall(data)
        except OSError as error:
            raise PerfError(f"cannot write to {self._address}: {error}") from error

    def _expect(self, reply: type[Reply]) -> Reply:
        while True:
            kind, _, size = FRAME_PREFIX.unpack(self._peek(FRAME_PREFIX.size))
            if size + FRAME_OVERHEAD > self.frame_max:
                raise PerfError(f"{self._address} does not speak AMQP 0-9-1")
            whole = self._peek(size + FRAME_OVERHEAD)
            self.unread = self.unread[len(whole) :]
            if kind != FRAME_METHOD:
                continue
            method = decode(whole)
            if isinstance(method, reply):
                return method
            if not isinstance(method, Connection.Blocked | Connection.Unblocked):
                raise PerfError(explain(method))

    def _peek(self, size: int) -> bytes:
        while len(self.unread) < size:
            try:
                data = self.socket.recv(READ_SIZE)
            except OSError as error:
                raise PerfError(f"no answer from {self._address}: {error}") from error
            if not data:
                raise PerfError(f"{self._address} hung up")
            self.unread += data
        return self.unread[:size]


def close_all(clients: list[Client], *, politely: bool = True) -> None:
    """A polite close returns once the broker has dealt with all that was sent, acks included."""
    try:
        if politely:
            _say_goodbye([client.socket for client in clients])
    finally:
        for client in clients:
            client.socket.close()


def _say_goodbye(sockets: list[socket.socket]) -> None:
    for stream in sockets:
        with suppress(OSError):
            stream.settimeout(CLOSE_TIMEOUT_S)
            stream.sendall(CLOSE)
    # A silent broker is waited for once, not once for each connection.
    with suppress(TimeoutError):
        for stream in sockets:
            _await_close_ok(stream)


def _await_close_ok(stream: socket.socket) -> None:
    # The traffic loop may have stopped within a frame, so only the end of the stream can be recognised.
    last = b""
    deadline = time.monotonic() + REPLY_TIMEOUT_S
    while last != CLOSE_OK and time.monotonic() < deadline:
        try:
            data = stream.recv(READ_SIZE)
        except TimeoutError:
            raise
        except OSError:
            return
        if not data:
            return
        last = (last + data)[-len(CLOSE_OK) :]
