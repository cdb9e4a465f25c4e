"""Typed calls from one supervisor to another, over mutual TLS on the link port.

A call is a Request struct. Only the side that dialled calls, and answers come in any order.
"""

import contextlib
import itertools
import math
import ssl
import typing
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Final, TypeVar

import msgspec
import trio

from broker.amqp.errors import InternalError, Unimplemented
from broker.calls.queue_states import LINK_MAGIC, SUPERVISOR
from broker.ipc.control import PeerGone, Request
from broker.ipc.faults import as_refusal, first_leaf
from broker.ipc.framing import BETWEEN_NODES, Envelope, FrameTooLarge
from broker.ipc.trio_control import wait_for
from broker.scheduling import Future

R = TypeVar("R")

OPENING_S: Final = 5.0  # For connecting, the preamble and the TLS handshake together.
_READ_SIZE: Final = 1 << 16
_BROKEN: Final = (trio.BrokenResourceError, trio.ClosedResourceError, msgspec.DecodeError, FrameTooLarge)

Handlers = Mapping[str, tuple[type, Callable[[Any], Awaitable[Any]]]]


class Unreachable(PeerGone):
    """No call was made."""


class _Frames:
    """Sending is a task's own job, so that a caller who gives up cannot cut a frame in two."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream
        self._send, self._unsent = trio.open_memory_channel[bytes](math.inf)

    def send(self, envelope: Envelope) -> None:
        """Raises ResourceError."""
        self._send.send_nowait(BETWEEN_NODES.pack(envelope))

    async def run(self, on_envelope: Callable[[Envelope], None]) -> None:
        """Returns when the link ends."""
        async with trio.open_nursery() as nursery:

            async def until_broken(job: Callable[[], Awaitable[None]]) -> None:
                with contextlib.suppress(*_BROKEN):
                    await job()
                nursery.cancel_scope.cancel()

            nursery.start_soon(until_broken, self._write)
            await until_broken(lambda: self._read(on_envelope))

    async def _write(self) -> None:
        async for data in self._unsent:
            await self._stream.send_all(data)

    async def _read(self, on_envelope: Callable[[Envelope], None]) -> None:
        incoming = bytearray()
        while data := await self._stream.receive_some(_READ_SIZE):
            incoming += data
            for frame in BETWEEN_NODES.take(incoming):
                on_envelope(Envelope.from_frame(frame))


class Caller:
    def __init__(self, stream: trio.abc.Stream, address: str) -> None:
        self.closed = trio.Event()
        self._frames, self._address = _Frames(stream), address
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Envelope]] = {}

    async def ask(self, request: Request[R]) -> R:
        """Raises an AmqpError or PeerGone."""
        if self.closed.is_set():
            raise self._gone()
        number = next(self._numbers)
        self._frames.send(Envelope.of_call(number, request))
        self._waiting[number] = Future()
        try:
            answer = await wait_for(self._waiting[number])
        finally:
            del self._waiting[number]
        try:
            return typing.cast(R, answer.result(type(request)))
        except msgspec.DecodeError as error:
            raise InternalError(f"the node at {self._address} runs another version: {error}") from error

    async def run(self) -> None:
        try:
            await self._frames.run(self._on_answer)
        finally:
            self.closed.set()
            for answer in self._waiting.values():
                if not answer.done:
                    answer.fail(self._gone())

    def _gone(self) -> PeerGone:
        return PeerGone(f"the node at {self._address} closed the link")

    def _on_answer(self, envelope: Envelope) -> None:
        if answer := self._waiting.get(envelope.number):
            answer.resolve(envelope)


async def _connect(host: str, port: int, context: ssl.SSLContext) -> trio.abc.Stream:
    cause = f"no answer within {OPENING_S:.0f} s"
    with trio.move_on_after(OPENING_S), contextlib.ExitStack() as on_failure:
        try:
            plain = await trio.open_tcp_stream(host, port)
            on_failure.callback(plain.socket.close)
            await plain.send_all(LINK_MAGIC + SUPERVISOR.to_bytes(2))
            stream = trio.SSLStream(plain, context)
            await stream.do_handshake()
        except OSError as error:
            reason = first_leaf(error.__cause__ or error)
            cause = getattr(reason, "strerror", None) or str(reason)
        except trio.BrokenResourceError as error:
            wrong_cookie = isinstance(error.__cause__, ssl.SSLCertVerificationError)
            cause = "it has another cookie" if wrong_cookie else "it closed the connection"
        else:
            on_failure.pop_all()
            return stream
    raise Unreachable(f"cannot reach the node at {host}, port {port}: {cause}")


@contextlib.asynccontextmanager
async def dial(host: str, port: int, context: ssl.SSLContext) -> AsyncIterator[Caller]:
    """Raises Unreachable. An error from the body comes out as it is, in no exception group."""
    stream = await _connect(host, port, context)
    caller = Caller(stream, f"{host}, port {port}")
    failure = None
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(caller.run)
            try:
                yield caller
            except Exception as error:
                failure = error
            nursery.cancel_scope.cancel()
    finally:
        await trio.aclose_forcefully(stream)
    if failure:
        raise failure


def _decode_call(call: Envelope, request: type) -> Any:
    try:
        return call.call(request)
    except msgspec.ValidationError as error:
        raise Unimplemented(f"this node does not serve that form of {call.name}: {error}") from None


async def answer_calls(stream: trio.abc.Stream, handlers: Handlers, nursery: trio.Nursery) -> None:
    """Returns when the link ends. Handlers run in `nursery`, so a caller that hangs up cuts none short."""
    frames = _Frames(stream)

    async def answer(call: Envelope) -> None:
        try:
            if call.name not in handlers:
                raise Unimplemented(f"this node does not serve {call.name}")
            request, handler = handlers[call.name]
            frames.send(Envelope.of_answer(call.number, await handler(_decode_call(call, request))))
        except Exception as error:
            refusal = as_refusal(error, f"another node's call {call.name}")
            frames.send(Envelope.of_refusal(call.number, refusal))

    await frames.run(lambda call: nursery.start_soon(answer, call))
