"""The frames that one channel sends."""

import contextlib
import logging
import struct
from collections.abc import Iterator
from typing import Any, Final

from pamqp.base import Frame as Method
from pamqp.commands import Basic

from broker.amqp import methods, tables
from broker.amqp.errors import AmqpError, NotFound
from broker.front import presenting
from broker.front.client import Client
from broker.front.confirms import SAFE, Verdict
from broker.front.subscription import Got
from broker.native.amqp091 import AmqpSocket
from broker.native.batch import Batch
from broker.protocols.connection import Terms

log = logging.getLogger("leveret.channel")

COUNT_MAX: Final = 2**32 - 1
# These are too frequent for the general encoder.
_CONFIRM_FRAME: Final = struct.Struct(">BHIIQ?B")
_GET_OK: Final = struct.Struct(">IQ?")
_RETURN: Final = struct.pack(">IH", Basic.Return.index, 312) + tables.short_string(b"NO_ROUTE")


class AmqpChannel:
    __slots__ = (
        *("client", "socket", "terms", "number", "front", "publisher", "consumers", "last_queue"),
        *("_has_cut_headers", "_untold"),
    )

    def __init__(
        self, client: Client, socket: AmqpSocket, terms: Terms, number: int, last_queue: str
    ) -> None:
        self.client, self.socket, self.terms, self.number = client, socket, terms, number
        self.front = client.open_channel(number, self, self.fail)
        self.publisher, self.consumers = self.front.publisher, self.front.consumers
        self.last_queue = last_queue
        self._has_cut_headers = False
        self._untold: list[bytes] | None = None  # The tags of those cancelled while it deletes a queue.

    def write(self, frames: bytes) -> None:
        if not self.consumers.released:
            self.socket.write(frames)
            self.client.flow.note_replies(len(frames))

    def send(self, method: type[Method], **fields: Any) -> None:
        self.write(methods.encode(self.number, method, **fields))

    def fail(self, error: AmqpError, method_index: int = 0) -> None:
        self.client.parking.keep_postponed_settles()
        if not self.front.released:
            log.warning("channel %d of %s is closed: %s", self.number, self.client, error.reply_text)
            self.front.release()
            self.socket.write(methods.encode_close(self.number, error, method_index))

    # Queue names

    def note_declared(self, queue: str) -> None:
        self.last_queue = queue

    def queue_name(self, name: str) -> str:
        """The empty name stands for the queue that the channel declared last."""
        if not (name or self.last_queue):
            raise NotFound("no previously declared queue")
        return name or self.last_queue

    # Messages

    def present(self, messages: Batch) -> None:
        if presenting.present(messages, self.client.properties_size_max) and not self._has_cut_headers:
            self._has_cut_headers = True
            log.warning(
                "channel %d of %s gets messages without the broker's headers, which would pass its frame_max",
                *(self.number, self.client),
            )

    def _write_content(self, before: bytes, after: bytes, messages: Batch) -> None:
        size = messages.size
        self.socket.write_content(self.number, before, after, messages)
        self.client.flow.note_replies(size - messages.size)

    def send_got(self, got: Got) -> None:
        self.present(got.message)
        start = _GET_OK.pack(Basic.GetOk.index, got.tag, got.redelivered)
        self._write_content(start, min(got.ready, COUNT_MAX).to_bytes(4), got.message)

    def confirmed(self, first: int, end: int, verdict: Verdict) -> None:
        method = Basic.Ack if verdict is SAFE else Basic.Nack
        self.write(_CONFIRM_FRAME.pack(1, self.number, 13, method.index, end - 1, end - first > 1, 0xCE))

    def unroutable(self, messages: Batch) -> None:
        self.present(messages)
        for _ in range(len(messages)):
            self._write_content(_RETURN, b"", messages)

    # Cancelled consumers

    def tell_cancelled(self, tag: bytes) -> None:
        if self._untold is not None:
            self._untold.append(tag)
        elif "consumer_cancel_notify" in self.terms.capabilities:
            self.send(Basic.Cancel, consumer_tag=tables.to_text(tag), nowait=True)

    @contextlib.contextmanager
    def cancels_held_back(self) -> Iterator[None]:
        """A client that deletes a queue of its own consumer's expects delete-ok first."""
        untold = self._untold = []
        try:
            yield
        finally:
            self._untold = None
            for tag in untold:
                self.tell_cancelled(tag)


class AmqpOutlet:
    __slots__ = ("_channel", "_tag")

    def __init__(self, channel: AmqpChannel, tag: bytes) -> None:
        self._channel, self._tag = channel, tag

    def deliver(self, first_tag: int, messages: Batch) -> int:
        channel = self._channel
        if (repeats := channel.socket.deliver(channel.number, self._tag, first_tag, messages)) < 0:
            channel.present(messages)
            repeats = channel.socket.deliver(channel.number, self._tag, first_tag, messages, as_they_are=True)
        return repeats

    def cancelled(self) -> None:
        self._channel.tell_cancelled(self._tag)
