"""The calling end of the control socket."""

import socket
from typing import Any

import msgspec

from broker.amqp.errors import AmqpError
from broker.calls.operations import Answer, Perform
from broker.ipc.framing import ON_HOST


def perform(path: str, operation: str, arguments: dict[str, Any], timeout_s: float | None = None) -> Any:
    """Raises an AmqpError, TimeoutError, or another OSError if the node is not there."""
    request = ON_HOST.pack(Perform(operation, arguments))
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(timeout_s)
        connection.connect(path)
        connection.sendall(request)
        with connection.makefile("rb") as replies:
            data = ON_HOST.read(replies.read)
    if data is None:
        raise ConnectionResetError("it ended before it answered")
    answer = msgspec.msgpack.decode(data, type=Answer)
    if answer.reply_code:
        raise AmqpError.from_code(answer.reply_code, answer.reason)
    return answer.result
