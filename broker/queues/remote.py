"""The link to queues in another process, and its far end. Together they only carry calls across."""

import enum
import itertools
from array import array
from collections.abc import Sequence
from typing import Final

import msgspec

from broker.amqp.errors import AmqpError, Unimplemented
from broker.ipc.store_protocol import RecordSink
from broker.native.batch import Batch
from broker.queues import links
from broker.queues.host import QueueHost
from broker.queues.links import ConsumerSink, Counts, Notice, QueueGone, QueueRequest, Receipt
from broker.scheduling import Future


class _Op(enum.IntEnum):
    ENQUEUE = 16  # queue id, ticket or 0; messages
    SETTLE = 17  # consumer id, first, end, outcome
    CREDIT = 18  # consumer id, size
    GRANT = 19  # consumer id, count
    REQUEST = 20  # ticket; the request
    RECEIPT = 24  # ticket, safe; refused tags
    DELIVER = 25  # consumer id, size; messages
    NOTICE = 26  # consumer id, notice
    ANSWER = 27  # ticket, messages, consumers, reply code or 0; an error's reason


# Plain ints, since looking up an enum's member takes as long as the rest of a call.
_ENQUEUE, _SETTLE, _CREDIT, _GRANT, _REQUEST, _RECEIPT, _DELIVER, _NOTICE, _ANSWER = map(int, _Op)
FIRST_REPLY: Final = _RECEIPT  # From here on, records go from queues to channels.
JOINABLE: Final = _ENQUEUE  # Without a ticket, several publishers' messages can be one batch.
_QUEUE_GONE: Final = 1
_REQUESTS: Final = msgspec.msgpack.Decoder(QueueRequest)
_arrived: Final = Batch()


class RemoteLink:
    """A QueueLink. It outlives the process at its other end."""

    def __init__(self, wire: RecordSink) -> None:
        self._wire = wire
        self._abandoned = False
        self._tickets = itertools.count(1)
        self._receipts: dict[int, Receipt] = {}
        self._requests: dict[int, tuple[QueueRequest, Future[Counts]]] = {}
        self._sinks: dict[int, ConsumerSink] = {}

    def reconnect(self, wire: RecordSink) -> None:
        """The other end died. Its successor knows nothing of our publishes and consumers."""
        self._wire = wire
        receipts, self._receipts = self._receipts, {}
        endings = [ticket for ticket, (one, _) in self._requests.items() if isinstance(one, links.AwaitEnd)]
        ended, starting = [self._requests.pop(ticket)[1] for ticket in endings], set()
        for ticket, (request, _) in self._requests.items():
            wire.send(_REQUEST, ticket, 0, 0, 0, msgspec.msgpack.encode(request))
            starting.add(links.consumer_started_by(request))
        moved = [
            self._sinks.pop(consumer_id) for consumer_id in list(self._sinks) if consumer_id not in starting
        ]
        for receipt in receipts.values():
            receipt.part_done(False)
        for answer in ended:
            answer.fail(QueueGone())
        for sink in moved:
            sink.notify(Notice.MOVED)

    def abandon(self) -> None:
        """The connection is lost, and nothing takes its place. Later calls fail at once."""
        self._abandoned = True
        requests, self._requests = self._requests, {}
        self.reconnect(self._wire)
        for _, answer in requests.values():
            answer.fail(QueueGone())

    def enqueue(self, queue_id: int, messages: Batch, receipt: Receipt | None) -> None:
        if self._abandoned:
            messages.drop()
            return receipt.part_done(False) if receipt else None
        ticket = 0
        if receipt:
            ticket = next(self._tickets)
            self._receipts[ticket] = receipt
        self._wire.send_entries(_ENQUEUE, queue_id, ticket, messages)

    def request(self, request: QueueRequest, sink: ConsumerSink | None = None) -> Future[Counts]:
        ticket, answer = next(self._tickets), Future[Counts]()
        if self._abandoned:
            answer.fail(QueueGone())
            return answer
        self._requests[ticket] = (request, answer)
        if sink and (consumer_id := links.consumer_started_by(request)) is not None:
            self._sinks[consumer_id] = sink
        self._wire.send(_REQUEST, ticket, 0, 0, 0, msgspec.msgpack.encode(request))
        return answer

    def settle(self, consumer_id: int, first: int, end: int, outcome: int) -> None:
        self._wire.send(_SETTLE, consumer_id, first, end, outcome)

    def redirect(self, consumer_id: int, sink: ConsumerSink) -> None:
        """Its later deliveries and notices go there."""
        if consumer_id in self._sinks:
            self._sinks[consumer_id] = sink

    def credit(self, consumer_id: int, size: int) -> None:
        self._wire.send(_CREDIT, consumer_id, size)

    def grant(self, consumer_id: int, count: int) -> None:
        self._wire.send(_GRANT, consumer_id, count)

    def on_record(
        self, operation: int, a: int, b: int, c: int, d: int, count: int, payload: bytes, received: Batch
    ) -> None:
        if operation == _DELIVER:
            consumer_id, size = a, b
            received.move_to(_arrived, count)
            self._sinks[consumer_id].deliver(_arrived, count, size)
        elif operation == _RECEIPT:
            ticket, safe = a, bool(b)
            self._receipts.pop(ticket).part_done(safe, array("Q", payload) if payload else ())
        elif operation == _ANSWER:
            self._on_answer(ticket=a, counts=Counts(messages=b, consumers=c), code=d, reason=payload)
        else:
            self._on_notice(consumer_id=a, notice=Notice(b))

    def _on_notice(self, consumer_id: int, notice: Notice) -> None:
        is_last = notice in (Notice.CANCELLED, Notice.MOVED)
        if sink := self._sinks.pop(consumer_id, None) if is_last else self._sinks.get(consumer_id):
            sink.notify(notice)

    def _on_answer(self, ticket: int, counts: Counts, code: int, reason: bytes) -> None:
        request, answer = self._requests.pop(ticket)
        if isinstance(request, links.Release):
            for consumer_id in request.consumer_ids:
                self._sinks.pop(consumer_id, None)
        elif isinstance(request, links.Get | links.Cancel | links.Describe) or (
            code and isinstance(request, links.Subscribe)
        ):
            self._sinks.pop(request.consumer_id, None)
        elif isinstance(request, links.Reclaim) and request.is_last and not counts.messages:
            self._sinks.pop(request.consumer.consumer_id, None)
        if not code:
            answer.resolve(counts)
        else:
            answer.fail(QueueGone() if code == _QUEUE_GONE else AmqpError.from_code(code, reason.decode()))


class RemoteFront:
    """Stands in for the channels of one other process, for as long as that lives."""

    def __init__(self, host: QueueHost, wire: RecordSink) -> None:
        self._host = host
        self.wire: RecordSink | None = wire

    def silence(self) -> None:
        """Its process is dead, and its wire may be closed."""
        self.wire = None

    def disconnect(self) -> None:
        self.silence()
        theirs = [
            consumer.id
            for consumer in self._host.consumers.values()
            if isinstance(consumer.sink, _RemoteSink) and consumer.sink.front is self
        ]
        self._host.request(links.Release(theirs))

    def on_record(
        self, operation: int, a: int, b: int, c: int, d: int, count: int, payload: bytes, received: Batch
    ) -> None:
        if operation == _ENQUEUE:
            queue_id, ticket = a, b
            received.move_to(_arrived, count)
            self._host.enqueue(queue_id, _arrived, _RemoteReceipt(self, ticket) if ticket else None)
        elif operation == _SETTLE:
            self._host.settle(consumer_id=a, first=b, end=c, outcome=d)
        elif operation == _CREDIT:
            self._host.credit(consumer_id=a, size=b)
        elif operation == _GRANT:
            self._host.grant(consumer_id=a, count=b)
        else:
            self._on_request(ticket=a, encoded=payload)

    def _on_request(self, ticket: int, encoded: bytes) -> None:
        answer = self._request(encoded)
        answer.then(lambda: self._answer(ticket, answer))

    def _request(self, encoded: bytes) -> Future[Counts]:
        try:
            request = _REQUESTS.decode(encoded)
        except msgspec.ValidationError:
            refusal = Future[Counts]()
            refusal.fail(Unimplemented("the queue's node runs an older version, which lacks this request"))
            return refusal
        if (consumer_id := links.consumer_started_by(request)) is not None:
            return self._host.request(request, _RemoteSink(self, consumer_id))
        return self._host.request(request)

    def _answer(self, ticket: int, answer: Future[Counts]) -> None:
        if not self.wire:
            return
        if isinstance(answer.error, AmqpError):
            self.wire.send(_ANSWER, ticket, 0, 0, answer.error.reply_code, answer.error.reason.encode())
        elif answer.error:
            self.wire.send(_ANSWER, ticket, 0, 0, _QUEUE_GONE)
        else:
            self.wire.send(_ANSWER, ticket, *answer.result())


class _RemoteReceipt:
    __slots__ = ("_front", "_ticket")

    def __init__(self, front: RemoteFront, ticket: int) -> None:
        self._front, self._ticket = front, ticket

    def part_done(self, safe: bool, refused_tags: Sequence[int] = ()) -> None:
        if wire := self._front.wire:
            wire.send(
                _RECEIPT,
                self._ticket,
                safe,
                0,
                0,
                array("Q", refused_tags).tobytes() if refused_tags else b"",
            )


class _RemoteSink:
    __slots__ = ("_consumer_id", "front")

    def __init__(self, front: RemoteFront, consumer_id: int) -> None:
        self.front, self._consumer_id = front, consumer_id

    def deliver(self, messages: Batch, count: int, size: int) -> None:
        if wire := self.front.wire:
            wire.send_entries(_DELIVER, self._consumer_id, size, messages)
        else:
            messages.drop()

    def notify(self, notice: Notice) -> None:
        if wire := self.front.wire:
            wire.send(_NOTICE, self._consumer_id, notice)
