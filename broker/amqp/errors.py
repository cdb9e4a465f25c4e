"""Every refusal that the broker makes. Each knows its reply code and what it closes."""

from typing import ClassVar


class AmqpError(Exception):
    reply_code: ClassVar[int]
    label: ClassVar[str]
    closes_connection: ClassVar[bool] = False
    _by_code: ClassVar[dict[int, type["AmqpError"]]] = {}

    def __init_subclass__(cls) -> None:
        AmqpError._by_code[cls.reply_code] = cls

    def __init__(self, reason: str) -> None:
        # A reason may quote a client's bytes, and travels on as UTF-8.
        self.reason = reason.encode(errors="backslashreplace").decode()
        super().__init__(self.reason)

    @property
    def reply_text(self) -> str:
        return f"{self.label} - {self.reason}"

    @staticmethod
    def from_code(reply_code: int, reason: str) -> "AmqpError":
        return AmqpError._by_code[reply_code](reason)


class ConnectionForced(AmqpError):
    reply_code, label, closes_connection = 320, "CONNECTION_FORCED", True


class AccessRefused(AmqpError):
    reply_code, label = 403, "ACCESS_REFUSED"


class NotFound(AmqpError):
    reply_code, label = 404, "NOT_FOUND"


class ResourceLocked(AmqpError):
    reply_code, label = 405, "RESOURCE_LOCKED"


class PreconditionFailed(AmqpError):
    reply_code, label = 406, "PRECONDITION_FAILED"


class FrameError(AmqpError):
    reply_code, label, closes_connection = 501, "FRAME_ERROR", True


class IllegalSyntax(AmqpError):
    reply_code, label, closes_connection = 502, "SYNTAX_ERROR", True


class CommandInvalid(AmqpError):
    reply_code, label, closes_connection = 503, "COMMAND_INVALID", True


class ChannelError(AmqpError):
    reply_code, label, closes_connection = 504, "CHANNEL_ERROR", True


class UnexpectedFrame(AmqpError):
    reply_code, label, closes_connection = 505, "UNEXPECTED_FRAME", True


class ResourceError(AmqpError):
    reply_code, label, closes_connection = 506, "RESOURCE_ERROR", True


class NotAllowed(AmqpError):
    reply_code, label, closes_connection = 530, "NOT_ALLOWED", True


class Unimplemented(AmqpError):
    reply_code, label, closes_connection = 540, "NOT_IMPLEMENTED", True


class InternalError(AmqpError):
    reply_code, label, closes_connection = 541, "INTERNAL_ERROR", True


def resource(kind: str, name: str, vhost: str) -> str:
    """How replies name a queue or an exchange."""
    return f"{kind} '{name}' in vhost '{vhost}'"


def missing(kind: str, name: str, vhost: str) -> NotFound:
    return NotFound(f"no {resource(kind, name, vhost)}")
