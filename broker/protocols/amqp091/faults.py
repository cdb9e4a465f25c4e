"""The reply to each thing that the frame scanner can find wrong."""

from typing import Final

from broker.amqp import tables
from broker.amqp.errors import AmqpError, FrameError, ResourceError, UnexpectedFrame
from broker.front.publishing import too_large
from broker.native.amqp091 import UNFINISHED_COUNT_MAX, UNFINISHED_SIZE_MAX, Fault

METHOD_FRAME: Final = 1
_FRAME_NAMES: Final = {1: "method", 2: "content header", 3: "content body", 8: "heartbeat"}
# After these, no frame boundary is known, so the client's close-ok cannot be waited for.
FRAMING_LOST: Final = (Fault.FRAME_TOO_LARGE, Fault.FRAME_END, Fault.FRAME_TYPE)


def error_for(fault: Fault, channel: int, first: int, second: int) -> AmqpError:
    match fault:
        case Fault.FRAME_TOO_LARGE:
            return FrameError(f"frame_too_large: {first} bytes, and frame_max is {second}")
        case Fault.FRAME_END:
            return FrameError(
                f"invalid_frame_end_marker: a {_FRAME_NAMES[first]} frame ends in {second:#04x}"
            )
        case Fault.FRAME_TYPE:
            return FrameError(f"unknown_frame: type {first}")
        case Fault.UNEXPECTED_FRAME:
            return UnexpectedFrame(
                f"expected {_FRAME_NAMES[first]} frame on channel {channel}, "
                f"got {_FRAME_NAMES[second]} frame instead"
            )
        case Fault.MALFORMED_METHOD:
            return FrameError(f"cannot decode method {first >> 16}.{first & 0xFFFF}")
        case Fault.MALFORMED_HEADER:
            return FrameError("cannot decode the content header or its properties")
        case Fault.OTHER_CLASS:
            return UnexpectedFrame(f"expected content header for class 60, got one for class {first} instead")
        case Fault.TABLE_TOO_DEEP:
            return tables.too_deep()
        case Fault.BODY_OVERRUN:
            return FrameError(
                f"a body frame has {first} bytes, and the content header leaves room for {second}"
            )
        case Fault.TOO_MUCH_UNFINISHED:
            return ResourceError(
                f"{first} publishes of {second} bytes are unfinished on this connection; "
                f"the limits are {UNFINISHED_COUNT_MAX} and {UNFINISHED_SIZE_MAX}"
            )
        case Fault.BODY_TOO_LARGE:
            return too_large(first, second)
