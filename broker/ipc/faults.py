"""What becomes of an exception that nobody expected, where one request can fail without harm to the rest."""

import logging

from broker.amqp.errors import AmqpError, InternalError

log = logging.getLogger("leveret.node")


def as_refusal(error: Exception, what: str) -> AmqpError:
    """An AmqpError stays as it is. Any other is a bug: the log gets its traceback, the caller its name."""
    if isinstance(error, AmqpError):
        return error
    log.error("%s failed", what, exc_info=error)
    return InternalError(f"{what} failed with {type(error).__name__}; the node's log has more")


def log_failed_connection(error: Exception, what: str, expected: tuple[type[Exception], ...]) -> None:
    """What a peer can cause takes one line, so that strangers cannot fill the log with tracebacks."""
    theirs, ours = ExceptionGroup(what, [error]).split(expected)
    if ours:
        log.error("%s failed", what, exc_info=error)
    elif theirs:
        cause = first_leaf(theirs)
        log.info("%s failed: %s", what, str(cause.__cause__ or cause) or type(cause).__name__)


def first_leaf(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
