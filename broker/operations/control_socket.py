"""The socket on which a node takes commands. Only its owner can enter the directory that holds it."""

import contextlib
import fcntl
import functools
import os
import socket
from typing import Any, Final

import msgspec
import trio

from broker.amqp.errors import AmqpError, PreconditionFailed
from broker.bounds import BOUNDS
from broker.calls.operations import REQUEST_SIZE_MAX, Answer, Perform, Performer
from broker.config.environment import control_socket_path, log_socket_path
from broker.ipc.faults import as_refusal
from broker.ipc.framing import ON_HOST, FrameTooLarge
from broker.operations.slicing import map_in_slices
from broker.process.errors import StartError
from broker.scheduling import slices

TRANSFER_TIMEOUT_S: Final = 60.0


class ControlSocket:
    def __init__(self, node_name: str) -> None:
        """Claims the name. Raises StartError if a living node has it."""
        self._path, self._log_path = control_socket_path(node_name), log_socket_path(node_name)
        self._listener = socket.socket(socket.AF_UNIX)
        directory = os.open(os.path.dirname(self._path), os.O_RDONLY)
        try:
            # Of two nodes that start together, the second must see the first one listening.
            fcntl.flock(directory, fcntl.LOCK_EX)
            if self._is_answered():
                raise StartError(
                    f"a node named {node_name} is already running; another needs its own RABBITMQ_NODENAME"
                )
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path)
            self._listener.bind(self._path)
            self._listener.listen(socket.SOMAXCONN)
        except OSError as error:
            raise StartError(f"cannot listen for commands on {self._path}: {error.strerror}") from error
        finally:
            os.close(directory)

    def _is_answered(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                probe.connect(self._path)
            except (FileNotFoundError, ConnectionRefusedError):
                return False
            except BlockingIOError:
                pass
            return True

    def close(self) -> None:
        for path in (self._log_path, self._path):
            with contextlib.suppress(OSError):
                os.unlink(path)
        self._listener.close()

    async def serve(self, perform: Performer) -> None:
        # A copy, so that the name stays taken until `close`.
        listener = trio.SocketListener(trio.socket.from_stdlib_socket(self._listener.dup()))
        await trio.serve_listeners(functools.partial(_answer, perform=perform), [listener])


async def _answer(stream: trio.SocketStream, *, perform: Performer) -> None:
    with contextlib.suppress(trio.BrokenResourceError, trio.TooSlowError, EOFError):
        try:
            with trio.fail_after(TRANSFER_TIMEOUT_S):
                request = await _receive(stream)
            reply = await _encoded(await perform(request.operation, request.arguments))
        except AmqpError as error:
            reply = [ON_HOST.pack(Answer(reply_code=error.reply_code, reason=error.reason))]
        with trio.fail_after(TRANSFER_TIMEOUT_S):
            for piece in reply:
                await stream.send_all(piece)


async def _encoded(result: Any) -> list[bytes]:
    try:
        if type(result) is list and len(result) > BOUNDS.slice_count:
            return await _encoded_rows(result)
        return [ON_HOST.pack(Answer(result))]
    except Exception as error:
        raise as_refusal(error, "sending an operation's result") from None


async def _encoded_rows(rows: list[Any]) -> list[bytes]:
    """The same bytes, with the rows encoded and freed a slice at a time."""
    array_head = b"\xdd" + len(rows).to_bytes(4)
    before, after = msgspec.msgpack.encode(Answer(msgspec.Raw(array_head))).split(array_head)
    parts = list(slices(rows, BOUNDS.slice_count))
    rows.clear()

    def encode(part: list[Any]) -> bytes:
        encoded = b"".join(map(msgspec.msgpack.encode, part))
        part.clear()
        return encoded

    pieces = [before + array_head, *await map_in_slices(encode, parts), after]
    return [ON_HOST.head(sum(map(len, pieces))), *pieces]


async def _receive(stream: trio.SocketStream) -> Perform:
    incoming = bytearray()
    try:
        while piece := await stream.receive_some(2**20):
            incoming += piece
            for frame in ON_HOST.take(incoming, REQUEST_SIZE_MAX):
                return msgspec.msgpack.decode(frame, type=Perform)
    except FrameTooLarge:
        raise PreconditionFailed(f"the request is larger than {REQUEST_SIZE_MAX} bytes") from None
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise PreconditionFailed(f"the request is malformed: {error}") from None
    raise EOFError
