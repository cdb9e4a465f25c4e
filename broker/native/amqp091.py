"""A client's socket with AMQP 0-9-1's scanner and encoder. See native/amqp091/."""

import enum
from typing import Final

from broker.native import functions as lib
from broker.native.batch import Batch
from broker.native.client import ScannedSocket
from broker.native.poller import EventTable, Poller

OUTCOME: Final[int] = lib.SETTLE_OUTCOME  # The mask for it, in a settle event.
MULTIPLE: Final[int] = lib.SETTLE_MULTIPLE
BY_REJECT: Final[int] = lib.SETTLE_BY_REJECT
UNFINISHED_COUNT_MAX: Final[int] = lib.UNFINISHED_COUNT_MAX
UNFINISHED_SIZE_MAX: Final[int] = lib.UNFINISHED_SIZE_MAX
_NOT_IN_MEMORY: Final[int] = lib.SEND_NOT_IN_MEMORY


class Fault(enum.IntEnum):
    FRAME_TOO_LARGE = lib.FAULT_FRAME_TOO_LARGE
    FRAME_END = lib.FAULT_FRAME_END
    FRAME_TYPE = lib.FAULT_FRAME_TYPE
    UNEXPECTED_FRAME = lib.FAULT_UNEXPECTED_FRAME
    MALFORMED_METHOD = lib.FAULT_MALFORMED_METHOD
    MALFORMED_HEADER = lib.FAULT_MALFORMED_HEADER
    OTHER_CLASS = lib.FAULT_OTHER_CLASS
    TABLE_TOO_DEEP = lib.FAULT_TABLE_TOO_DEEP
    BODY_OVERRUN = lib.FAULT_BODY_OVERRUN
    TOO_MUCH_UNFINISHED = lib.FAULT_TOO_MUCH_UNFINISHED
    BODY_TOO_LARGE = lib.FAULT_BODY_TOO_LARGE


class AmqpSocket(ScannedSocket):
    __slots__ = ()

    def __init__(self, poller: Poller, fd: int, table: EventTable, owner: object) -> None:
        super().__init__(poller, fd, table, owner, lib.amqp091_scanner_new())

    def set_limits(self, frame_max: int, body_max: int) -> None:
        lib.amqp091_set_limits(lib.client_scanner(self._c), frame_max, body_max)

    def deliver(
        self, channel: int, consumer_tag: bytes, first_tag: int, messages: Batch, as_they_are: bool = False
    ) -> int:
        """Returns how many were redelivered. Unless `as_they_are`, -1 asks that they be presented first."""
        repeats: int = lib.amqp091_deliver(
            self._c, channel, consumer_tag, len(consumer_tag), first_tag, messages._c, as_they_are
        )
        if repeats == _NOT_IN_MEMORY:
            raise ValueError("a message is delivered whose body is not in memory")
        return repeats

    def write_content(self, channel: int, before: bytes, after: bytes, messages: Batch) -> None:
        """Sends the first message under a method whose payload is `before`, its route, and `after`."""
        if lib.amqp091_send_content(self._c, channel, before, len(before), after, len(after), messages._c):
            raise ValueError("a message is sent whose body is not in memory")
