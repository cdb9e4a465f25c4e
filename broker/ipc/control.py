"""Typed calls, both ways, on the socket between the supervisor and one child.

A call is a Request struct, and may carry descriptors. Calls and answers keep their order.
The channel never blocks: its owner calls `receive` and `flush` when the socket is ready.
"""

import itertools
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Final, Generic, TypeVar

import msgspec

from broker.amqp.errors import AmqpError
from broker.ipc.faults import as_refusal
from broker.ipc.framing import ON_HOST, Envelope
from broker.scheduling import Future

R = TypeVar("R")
Q = TypeVar("Q", bound="Request[Any]")

_READ_SIZE: Final = 1 << 16
_FDS_MAX: Final = 253


class Request(msgspec.Struct, Generic[R], frozen=True):
    """Subclass it with the type of the answer. The class's name is its name on the socket."""


class PeerGone(Exception):
    """The process ended before it answered."""


class ControlChannel:
    def __init__(
        self, connected: socket.socket, on_blocked: Callable[[], None], *, survives_bugs: bool = False
    ) -> None:
        """`on_blocked` is called when there is more to send than the socket takes.

        With `survives_bugs`, a bug in a handler fails its call. Without, it ends the process, as it must
        where a handler may have left a queue or a file half changed.
        """
        connected.setblocking(False)
        self.socket = connected
        self.closed = False
        # The descriptors that came with the call being served, for its handler to take over.
        self.fds: list[int] = []
        self._on_blocked = on_blocked
        self._failures = Exception if survives_bugs else AmqpError
        self._before_handling: Callable[[], None] = lambda: None
        self._numbers = itertools.count()
        self._waiting: dict[int, tuple[type, Future[Any]]] = {}
        self._handlers: dict[str, tuple[type, Callable[[Any], Any]]] = {}
        self._incoming = bytearray()
        self._incoming_fds: list[int] = []
        self._outgoing: deque[tuple[memoryview, list[int]]] = deque()

    def serve(self, request: type[Q], handler: Callable[[Q], Any]) -> None:
        """The handler returns the answer or a Future of it, and refuses with an AmqpError."""
        self._handlers[request.__name__] = (request, handler)

    def before_handling(self, callback: Callable[[], None]) -> None:
        """It runs after each read, and so sees all that the other end did before it sent what was read."""
        self._before_handling = callback

    def call(self, request: Request[R], fds: Sequence[int] = ()) -> Future[R]:
        """Fails with an AmqpError or PeerGone. The caller keeps its `fds`."""
        answer: Future[R] = Future()
        if self.closed:
            answer.fail(PeerGone())
            return answer
        number = next(self._numbers)
        frame = ON_HOST.pack(Envelope.of_call(number, request, len(fds)))
        self._waiting[number] = (type(request), answer)
        self._send(frame, fds)
        return answer

    def _send(self, frame: bytes, fds: Sequence[int] = ()) -> None:
        if self.closed:
            return
        self._outgoing.append((memoryview(frame), [os.dup(fd) for fd in fds]))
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
        self._before_handling()
        for envelope in map(Envelope.from_frame, ON_HOST.take(self._incoming)):
            (self._on_call if envelope.name else self._on_answer)(envelope)

    def _on_answer(self, envelope: Envelope) -> None:
        request, answer = self._waiting.pop(envelope.number)
        try:
            result = envelope.result(request)
        except self._failures as error:
            answer.fail(as_refusal(error, f"reading the answer to {request.__name__}"))
        else:
            answer.resolve(result)

    def _on_call(self, envelope: Envelope) -> None:
        self.fds, self._incoming_fds[: envelope.fd_count] = self._incoming_fds[: envelope.fd_count], []
        answer: Future[Any] = Future()
        try:
            request, handler = self._handlers[envelope.name]
            result = handler(envelope.call(request))
        except self._failures as error:
            answer.fail(error)
        else:
            if isinstance(result, Future):
                answer = result
            else:
                answer.resolve(result)
        answer.then(lambda: self._reply(envelope, answer))

    def _reply(self, call: Envelope, answer: Future[Any]) -> None:
        try:
            frame = ON_HOST.pack(Envelope.of_answer(call.number, answer.result()))
        except self._failures as error:
            frame = ON_HOST.pack(Envelope.of_refusal(call.number, as_refusal(error, f"the call {call.name}")))
        self._send(frame)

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
