"""Typed calls, both ways, on the socket between the supervisor and one child.

A call is a Request struct, and may carry descriptors. Calls and answers keep their order.
The channel never blocks: its owner calls `receive` and `flush` when the socket is ready.
"""

import functools
import itertools
import os
import socket
import struct
import typing
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Final, Generic, TypeVar

import msgspec

from broker.amqp.errors import AmqpError
from broker.scheduling import Future

R = TypeVar("R")
Q = TypeVar("Q", bound="Request[Any]")

_LENGTH: Final = struct.Struct("=I")
_READ_SIZE: Final = 1 << 16
_FDS_MAX: Final = 253


class Request(msgspec.Struct, Generic[R], frozen=True):
    """Subclass it with the type of the answer. The class's name is its name on the socket."""


class PeerGone(Exception):
    """The process ended before it answered."""


class _Envelope(msgspec.Struct, array_like=True):
    number: int
    name: str  # Empty for an answer.
    body: msgspec.Raw
    fd_count: int = 0
    reply_code: int = 0  # If set, the body is an AmqpError's reason.


@functools.cache
def _answer_decoder(request: type) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(typing.get_args(request.__orig_bases__[0])[0])  # type: ignore[attr-defined]


class ControlChannel:
    def __init__(self, connected: socket.socket, on_blocked: Callable[[], None]) -> None:
        """`on_blocked` is called when there is more to send than the socket takes."""
        connected.setblocking(False)
        self.socket = connected
        self.closed = False
        # The descriptors that came with the call being served, for its handler to take over.
        self.fds: list[int] = []
        self._on_blocked = on_blocked
        self._numbers = itertools.count()
        self._waiting: dict[int, tuple[type, Future[Any]]] = {}
        self._handlers: dict[str, tuple[type, Callable[[Any], Any]]] = {}
        self._incoming = bytearray()
        self._incoming_fds: list[int] = []
        self._outgoing: deque[tuple[memoryview, list[int]]] = deque()

    def serve(self, request: type[Q], handler: Callable[[Q], Any]) -> None:
        """The handler returns the answer or a Future of it, and refuses with an AmqpError."""
        self._handlers[request.__name__] = (request, handler)

    def call(self, request: Request[R], fds: Sequence[int] = ()) -> Future[R]:
        """Fails with an AmqpError or PeerGone. The caller keeps its `fds`."""
        answer: Future[R] = Future()
        if self.closed:
            answer.fail(PeerGone())
            return answer
        number = next(self._numbers)
        self._waiting[number] = (type(request), answer)
        self._send(number, type(request).__name__, request, fds)
        return answer

    def _send(self, number: int, name: str, body: Any, fds: Sequence[int] = (), reply_code: int = 0) -> None:
        if self.closed:
            return
        envelope = _Envelope(number, name, msgspec.Raw(msgspec.msgpack.encode(body)), len(fds), reply_code)
        data = msgspec.msgpack.encode(envelope)
        self._outgoing.append((memoryview(_LENGTH.pack(len(data)) + data), [os.dup(fd) for fd in fds]))
        if not self.flush():
            self._on_blocked()

    def flush(self) -> bool:
        """Returns whether nothing is left to send."""
        while self._outgoing:
            data, fds = self._outgoing[0]
            try:
                sent = socket.send_fds(self.socket, [data], fds) if fds else self.socket.send(data)
            except BlockingIOError:
                return False
            except ConnectionError:
                sent = len(data)  # Reading finds out that the other end has gone.
            _close_all(fds)
            if sent < len(data):
                self._outgoing[0] = (data[sent:], [])
            else:
                self._outgoing.popleft()
        return True

    def receive(self) -> None:
        try:
            data, fds, _, _ = socket.recv_fds(self.socket, _READ_SIZE, _FDS_MAX)
        except BlockingIOError:
            return
        except ConnectionError:
            data, fds = b"", []
        if not data:
            self.close()
        self._incoming += data
        self._incoming_fds += fds
        incoming = self._incoming
        while len(incoming) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(incoming)[0]
            if len(incoming) < end:
                return
            envelope = msgspec.msgpack.decode(bytes(incoming[_LENGTH.size : end]), type=_Envelope)
            del incoming[:end]
            (self._on_call if envelope.name else self._on_answer)(envelope)

    def _on_answer(self, envelope: _Envelope) -> None:
        request, answer = self._waiting.pop(envelope.number)
        if envelope.reply_code:
            answer.fail(AmqpError.from_code(envelope.reply_code, msgspec.msgpack.decode(envelope.body)))
        else:
            answer.resolve(_answer_decoder(request).decode(envelope.body))

    def _on_call(self, envelope: _Envelope) -> None:
        request, handler = self._handlers[envelope.name]
        self.fds, self._incoming_fds[: envelope.fd_count] = self._incoming_fds[: envelope.fd_count], []
        answer: Future[Any] = Future()
        try:
            result = handler(msgspec.msgpack.decode(envelope.body, type=request))
        except AmqpError as error:
            answer.fail(error)
        else:
            if isinstance(result, Future):
                answer = result
            else:
                answer.resolve(result)
        answer.then(lambda: self._reply(envelope.number, answer))

    def _reply(self, number: int, answer: Future[Any]) -> None:
        if isinstance(answer.error, AmqpError):
            self._send(number, "", answer.error.reason, reply_code=answer.error.reply_code)
        else:
            self._send(number, "", answer.result())

    def close(self) -> None:
        """The socket itself is its owner's to close."""
        self.closed = True
        _close_all(self._incoming_fds)
        self._incoming_fds = []
        while self._outgoing:
            _close_all(self._outgoing.popleft()[1])
        while self._waiting:
            self._waiting.popitem()[1][1].fail(PeerGone())


def _close_all(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)
