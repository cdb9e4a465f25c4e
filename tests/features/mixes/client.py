"""A client that never waits, so that it can go on under an alarm, and end at any point in any way."""

import contextlib
import socket
import struct
import time
from collections import deque
from dataclasses import dataclass, field

import pamqp.frame
from pamqp import commands
from pamqp.commands import Basic, Connection, Tx
from pamqp.header import ContentHeader

from tests.features.mixes import estate
from tests.features.mixes.ledger import ACK, REQUEUE, Fate
from tests.support import wire

PLAIN, CONFIRMING, TRANSACTIONAL = "plain", "confirming", "transactional"
# The node allows two seconds of silence. Past this, a client can no longer count on being connected.
SILENCE_SAFE_S = 1.2


@dataclass(eq=False)
class Channel:
    number: int
    mode: str
    held: dict = field(default_factory=dict)  # Deliveries by tag.
    consumers: dict = field(default_factory=dict)  # By tag: its queue, and whether it acks.
    unconfirmed: dict = field(default_factory=dict)
    published_count: int = 0
    replies: deque = field(default_factory=deque)  # What to do with each that is due.
    uncommitted_messages: list = field(default_factory=list)
    uncommitted_outcomes: list = field(default_factory=list)

    def __str__(self):
        return f"{self.mode} channel {self.number}"


class Client:
    def __init__(self, name, node, ledger, queues, modes, heartbeat=0):
        self.name, self._ledger, self._queues = name, ledger, {queue.name: queue for queue in queues}
        opened = wire.Wire(node.port).open(heartbeat=heartbeat)
        self.channels = [Channel(number, mode) for number, mode in enumerate(modes, 1)]
        for channel in self.channels:
            if channel.number > 1:
                opened.call(commands.Channel.Open(), channel.number)
            if select := {CONFIRMING: commands.Confirm.Select, TRANSACTIONAL: Tx.Select}.get(channel.mode):
                opened.call(select(), channel.number)
        self.socket, self.heartbeat = opened.socket, heartbeat
        self.socket.setblocking(False)
        self.ending = None  # How, once it has begun.
        self.is_gone = self.is_deaf = False
        self.is_hindered = False  # By an alarm or an operator, so that its last frames may go unread.
        self.unsent = bytearray()
        self._unread = bytearray(opened.buffer)
        self._content = {}  # By channel: the method, the header and the body so far.
        self._published, self._settled = [], []  # But for what a transaction still holds.
        self._latest = {}  # The last first delivery, by queue, sender and priority.
        self._written_at = time.monotonic()
        self._after_writing = None

    def __str__(self):
        return self.name + (f" (ended by {self.ending})" if self.ending else "")

    @property
    def is_safe(self):
        """Whether the node is sure to count it as connected."""
        return not (self.ending or self.heartbeat)

    @property
    def is_waiting(self):
        return bool(self.unsent) or any(one.replies or one.unconfirmed for one in self.channels)

    # Asking

    def _send(self, channel, method):
        self.unsent += wire.method(method, channel.number if channel else 0)

    def ask(self, channel, method, on_reply=lambda reply: None):
        self._send(channel, method)
        channel.replies.append(on_reply)

    def publish(self, channel, message):
        headers = {"x-delay": message.delay_ms, "x-deduplication-header": message.key}
        properties = Basic.Properties(
            delivery_mode=2 if message.persistent else 1,
            priority=message.priority,
            expiration=None if message.expiration_ms is None else str(message.expiration_ms),
            headers={name: value for name, value in headers.items() if value} or None,
        )
        exchange = estate.DELAYED if message.delay_ms else estate.FANOUT if len(message.queues) > 1 else ""
        self._send(channel, Basic.Publish(0, exchange, message.queues[0].name))
        self.unsent += wire.method(ContentHeader(0, message.size, properties), channel.number)
        body = message.body
        for at in range(0, len(body), 100_000):
            self.unsent += wire.frame(wire.BODY, channel.number, body[at : at + 100_000])
        message.sender = f"{self.name}, {channel}"
        if channel.mode == TRANSACTIONAL:
            message.fate = Fate.WITHHELD
            channel.uncommitted_messages.append(message)
            return
        self._published.append(message)
        if channel.mode == CONFIRMING:
            channel.published_count += 1
            channel.unconfirmed[channel.published_count] = message

    def settle(self, channel, tag, outcome, multiple=False):
        self._send(
            channel,
            Basic.Ack(tag, multiple) if outcome == ACK else Basic.Nack(tag, multiple, outcome == REQUEUE),
        )
        for each in [one for one in channel.held if one <= tag] if multiple else [tag]:
            delivery = channel.held.pop(each)
            if channel.mode == TRANSACTIONAL:
                channel.uncommitted_outcomes.append((each, delivery, outcome))
            else:
                self._note_outcome(delivery, outcome)

    def _note_outcome(self, delivery, outcome):
        delivery.outcome, delivery.published = outcome, (self._published, len(self._published))
        self._settled.append(delivery)

    def commit(self, channel):
        messages, outcomes = channel.uncommitted_messages, channel.uncommitted_outcomes
        channel.uncommitted_messages, channel.uncommitted_outcomes = [], []
        for message in messages:
            message.fate = Fate.UNKNOWN
        self._published += messages
        for _, delivery, outcome in outcomes:
            self._note_outcome(delivery, outcome)

        def on_committed(_):
            for message in messages:
                message.fate = Fate.TAKEN
            for _, delivery, _ in outcomes:
                delivery.certain = True

        self.ask(channel, Tx.Commit(), on_committed)

    def roll_back(self, channel):
        channel.held |= {tag: delivery for tag, delivery, _ in channel.uncommitted_outcomes}
        channel.uncommitted_messages, channel.uncommitted_outcomes = [], []
        self.ask(channel, Tx.Rollback())

    def consume(self, channel, queue, prefetch, shared=False, acks=True):
        tag = f"{queue.name}.{len(channel.consumers)}"
        channel.consumers[tag] = queue, acks
        self.ask(channel, Basic.Qos(0, prefetch, shared))
        self.ask(channel, Basic.Consume(0, queue.name, tag, no_ack=not acks))
        return tag

    def get(self, channel, queue, acks=True):
        self.ask(channel, Basic.Get(0, queue.name, not acks), lambda reply: (queue, acks))

    def _all_so_far_is_done(self):
        """Returns what to call once the node has shown that."""
        published, settled = self._published[:], self._settled[:]

        def note():
            for message in published:
                message.fate = Fate.ARRIVED if message.fate == Fate.UNKNOWN else message.fate
            for delivery in settled:
                delivery.certain = True

        return note

    def synchronise(self):
        """A channel answers in order, so a reply on each one covers all that was sent before."""
        note, silent = self._all_so_far_is_done(), set(self.channels)

        def on_reply(channel):
            silent.remove(channel)
            if not silent:
                note()

        for channel in self.channels:
            self.ask(channel, commands.Channel.Flow(True), lambda _, channel=channel: on_reply(channel))

    # Ending

    def close(self):
        self.ending = "close"
        self._send(None, Connection.Close(200, "bye", 0, 0))

    def close_channels(self):
        """One by one, and then the connection, as many libraries do."""
        for channel in self.channels:
            self.ask(channel, commands.Channel.Close(200, "bye", 0, 0))
        self.close()

    def cause_error(self, channel, mistake):
        """It closes the connection once the node has closed the channel."""
        self.ending = "channel error"
        self.unsent += mistake(channel.number)

    def half_close(self):
        self.ending, self._after_writing = "half-close", lambda: self.socket.shutdown(socket.SHUT_WR)
        self.write()

    def hang_up(self, reset):
        self.write()
        self.ending = self.ending or ("reset" if reset else "hang-up")
        if reset:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()
        self.is_gone = True

    # The socket

    def write(self):
        with contextlib.suppress(BlockingIOError, ConnectionError):
            if self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
                self._written_at = time.monotonic()
        if self._after_writing and not self.unsent:
            with contextlib.suppress(OSError):
                self._after_writing()
            self._after_writing = None

    def read(self):
        try:
            data = self.socket.recv(1 << 18)
        except ConnectionError:
            data = b""
        if self.heartbeat and time.monotonic() - self._written_at > SILENCE_SAFE_S:
            self.ending = self.ending or "missed heartbeats"
        if not data:
            assert self.ending or self.heartbeat, f"{self} was cut off"
            if self.ending == "half-close" and not self.is_hindered:
                self._all_so_far_is_done()()
            return self.hang_up(reset=False)
        unread = self._unread
        unread += data
        while (
            len(unread) >= 7 and len(unread) >= (end := 8 + int.from_bytes(unread[3:7])) and not self.is_gone
        ):
            frame = bytes(unread[:end])
            del unread[:end]
            self._on_frame(frame[0], int.from_bytes(frame[1:3]), frame)
        return None

    def _on_frame(self, kind, number, frame):
        if kind == wire.HEARTBEAT:
            return
        if kind == wire.BODY:
            method, header, body = self._content[number]
            body += frame[7:-1]
            if len(body) == header.body_size:
                self._on_message(self.channels[number - 1], method, header.properties, bytes(body))
            return
        value = pamqp.frame.unmarshal(frame)[2]
        if kind == wire.CONTENT_HEADER:
            self._content[number] = self._content[number][0], value, bytearray()
        elif isinstance(value, Basic.Deliver | Basic.GetOk):
            self._content[number] = (value,)
        elif number:
            self._on_channel_method(self.channels[number - 1], value)
        else:
            self._on_connection_method(value)

    def _on_connection_method(self, method):
        if isinstance(method, Connection.Close):
            assert method.reply_code == 320 and self.ending, f"{self} was closed: {method.reply_text}"
            self.ending = "the node"  # If our own close crosses this one, its answer promises nothing.
            self._send(None, Connection.CloseOk())
        elif isinstance(method, Connection.CloseOk):
            if self.ending == "close":
                self._all_so_far_is_done()()
            self.hang_up(reset=False)

    def _on_channel_method(self, channel, method):
        if isinstance(method, Basic.Ack | Basic.Nack):
            tag = method.delivery_tag
            assert tag in channel.unconfirmed, f"{self} got a confirm that was not due: {tag}"
            for each in [one for one in channel.unconfirmed if one <= tag] if method.multiple else [tag]:
                message = channel.unconfirmed.pop(each)
                if isinstance(method, Basic.Ack):
                    message.fate = Fate.TAKEN
                elif not self._ledger.is_stopping:  # Then a nack says only that it is in doubt.
                    assert message.queues[0].refuses and not message.delay_ms, (
                        f"nacked without cause: {message}"
                    )
                    message.fate = Fate.REFUSED
        elif isinstance(method, commands.Channel.Close):
            assert self.ending and method.reply_code in (404, 406), f"{self}: {method.reply_text}"
            self._send(channel, commands.Channel.CloseOk())
            self._send(None, Connection.Close(200, "bye", 0, 0))
        else:
            assert channel.replies and not isinstance(method, Basic.Cancel), f"{self} got {method.name}"
            channel.replies.popleft()(method)

    def _on_message(self, channel, method, properties, body):
        is_got = isinstance(method, Basic.GetOk)
        queue, acks = channel.replies.popleft()(method) if is_got else channel.consumers[method.consumer_tag]
        if self.ending:
            return  # It goes back, and another client may have been seen to get it already.
        first_death = (properties.headers or {}).get("x-first-death-queue")
        delivery = self._ledger.deliver(body, first_death or queue.name, queue, self, method.redelivered)
        if acks:
            channel.held[method.delivery_tag] = delivery
        else:
            delivery.outcome, delivery.certain = ACK, True
        message = delivery.copy.message
        # A repeat that stands in for its lost twin may come late. A get's reply may be overtaken.
        if not (first_death or method.redelivered or message.delay_ms or message.key or is_got):
            line = method.consumer_tag, channel.number, message.sender, message.priority
            assert self._latest.get(line, -1) < message.number, f"out of order: {delivery.copy}"
            self._latest[line] = message.number
