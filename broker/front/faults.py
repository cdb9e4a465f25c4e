"""What follows a fault of our own in serving a client."""

import logging
import traceback
from typing import Final

from broker.amqp.errors import AmqpError, InternalError
from broker.front.context import FrontContext

log = logging.getLogger("leveret.connection")

# What lies behind a QueueLink.
_QUEUE_PACKAGES: Final = ("broker.queues.", "broker.replication.")


class QueueFault(BaseException):
    """Nothing catches it, so it ends the worker."""


def as_refusal(context: FrontContext, error: Exception, client: object) -> AmqpError:
    if isinstance(error, AmqpError):
        return error
    # A queue that was left halfway through a change could lose messages, or give them to anyone.
    frames = traceback.walk_tb(error.__traceback__)
    if any(frame.f_globals["__name__"].startswith(_QUEUE_PACKAGES) for frame, _ in frames):
        raise QueueFault from error
    context.routes.empty_outboxes()
    log.error("%s met a fault in Leveret", client, exc_info=error)
    return InternalError("see the broker's log")
