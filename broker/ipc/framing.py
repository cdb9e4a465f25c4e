"""How calls travel on any socket: as MessagePack after its length. This does no I/O of its own."""

import functools
import struct
import typing
from collections.abc import Callable, Iterator
from typing import Any, Final

import msgspec

from broker.amqp.errors import AmqpError, ResourceError


class FrameTooLarge(Exception):
    """Nothing more can be read from that socket."""


class Framing:
    def __init__(self, length_format: str, size_max: int) -> None:
        self._length, self.size_max = struct.Struct(length_format), size_max

    def head(self, size: int) -> bytes:
        """Raises ResourceError."""
        if size > self.size_max:
            raise ResourceError(f"{size} bytes cannot pass in one call; the limit is {self.size_max}")
        return self._length.pack(size)

    def pack(self, message: msgspec.Struct) -> bytes:
        """Raises ResourceError."""
        data = msgspec.msgpack.encode(message)
        return self.head(len(data)) + data

    def read(self, read_exactly: Callable[[int], bytes]) -> bytes | None:
        """For a socket that blocks. It reads nothing beyond the frame. None if the socket ends first."""
        if len(head := read_exactly(self._length.size)) < self._length.size:
            return None
        data = read_exactly(size := self._size(head, self.size_max))
        return data if len(data) == size else None

    def take(self, incoming: bytearray, size_max: int | None = None) -> Iterator[bytes]:
        """Removes the whole frames from the front of `incoming`. Raises FrameTooLarge."""
        start = self._length.size
        while len(incoming) >= start:
            if len(incoming) < (end := start + self._size(incoming, size_max or self.size_max)):
                return
            frame = bytes(memoryview(incoming)[start:end])
            del incoming[:end]
            yield frame

    def _size(self, head: bytes | bytearray, size_max: int) -> int:
        size: int = self._length.unpack_from(head)[0]
        if size > size_max:
            raise FrameTooLarge(f"{size} bytes, and the limit is {size_max}")
        return size


# Both are fixed: a command must reach a node of an older version on its host, and so must another node.
ON_HOST: Final = Framing("=I", 2**32 - 1)
BETWEEN_NODES: Final = Framing(">I", 2**30)


@functools.cache
def answer_type(request: type) -> Any:
    return typing.get_args(request.__orig_bases__[0])[0]  # type: ignore[attr-defined]


@functools.cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind)


def _raw(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.msgpack.encode(value))


class Envelope(msgspec.Struct, array_like=True, omit_defaults=True):
    """A call or its answer, on a socket that carries many. Decoding raises msgspec.DecodeError."""

    number: int
    name: str  # The request's class. Empty for an answer.
    body: msgspec.Raw
    reply_code: int = 0  # If set, the body is an AmqpError's reason.
    fd_count: int = 0

    @staticmethod
    def of_call(number: int, request: msgspec.Struct, fd_count: int = 0) -> "Envelope":
        return Envelope(number, type(request).__name__, _raw(request), fd_count=fd_count)

    @staticmethod
    def of_answer(number: int, result: Any) -> "Envelope":
        return Envelope(number, "", _raw(result))

    @staticmethod
    def of_refusal(number: int, error: AmqpError) -> "Envelope":
        return Envelope(number, "", _raw(error.reason), error.reply_code)

    @staticmethod
    def from_frame(frame: bytes) -> "Envelope":
        return msgspec.msgpack.decode(frame, type=Envelope)

    def call(self, request: type) -> Any:
        return _decoder(request).decode(self.body)

    def result(self, request: type) -> Any:
        """Raises the AmqpError with which the call was refused."""
        if self.reply_code:
            raise AmqpError.from_code(self.reply_code, msgspec.msgpack.decode(self.body))
        return _decoder(answer_type(request)).decode(self.body)
