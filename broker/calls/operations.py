"""How an operation is asked for and answered. The command line imports this, so it imports little."""

from collections.abc import Awaitable, Callable
from typing import Any, Final

import msgspec

from broker.amqp.errors import AmqpError
from broker.ipc.control import Request

# On the control socket, one Perform and then one Answer, each in a frame.
REQUEST_SIZE_MAX: Final = 256 * 2**20

Performer = Callable[[str, dict[str, Any]], Awaitable[Any]]  # Given an operation's name and arguments.


class Perform(Request[Any], frozen=True):
    operation: str
    arguments: dict[str, Any] = msgspec.field(default_factory=dict)


class Answer(msgspec.Struct, frozen=True):
    result: Any = None
    reply_code: int = 0
    reason: str = ""


# These codes never reach an AMQP client.


class WrongState(AmqpError):
    """The application is stopped and must run, or the other way round."""

    reply_code, label = 1001, "WRONG_STATE"


class AlreadyExists(AmqpError):
    reply_code, label = 1002, "ALREADY_EXISTS"


class Unparsable(AmqpError):
    reply_code, label = 1003, "UNPARSABLE"


class Failed(AmqpError):
    """It was asked for properly, and could not be done."""

    reply_code, label = 1004, "FAILED"
