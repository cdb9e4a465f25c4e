"""A new leader's side of reclaiming: it hands ready entries to the consumers that say they hold them.

A claim that comes after the roll call gets only what no other consumer has been given meanwhile.
"""

import msgspec

from broker.amqp.errors import AccessRefused
from broker.bounds import BOUNDS
from broker.native import claims
from broker.native.batch import ALL, Batch
from broker.native.client import ACK, REQUEUE
from broker.queues import links
from broker.queues.consumers import Consumer
from broker.queues.links import ConsumerSink, Counts
from broker.queues.queue import MessageQueue
from broker.queues.storage import LANE_SHIFT


def _take(queue: MessageQueue, to: Batch, packed: bytes) -> int:
    """Returns how many another consumer may have. Before anything is served, a missing one was settled."""
    lanes = {lane.number: lane.returned for lane in queue.backlog.lanes}
    missing = claims.take(to, lanes, LANE_SHIFT, packed) if packed else 0
    return 0 if queue.awaited_claims else missing


def reclaim(queue: MessageQueue, consumer: Consumer, request: links.Reclaim) -> Counts:
    taken = Batch()
    lost = _take(queue, taken, request.claims)
    queue.hold(consumer, taken)
    if not (request.is_last and request.place):
        return Counts(0, lost)
    is_in_time = queue.awaited_claims and request.place != links.NO_PLACE
    try:
        queue.subscribe(consumer, request.place if is_in_time else 0)
    except AccessRefused:
        return Counts(0, lost)
    return Counts(consumer.place, lost)


def describe(consumer: Consumer, sink: ConsumerSink) -> None:
    queue, place = consumer.queue, 0 if consumer.cancelled else consumer.place
    if not (place or consumer.held_count):
        return
    request = links.Subscribe(
        queue.record.id,
        consumer.id,
        consumer.no_ack,
        consumer.prefetch,
        consumer.shared,
        consumer.exclusive,
        consumer.priority,
    )
    uncredited, held = BOUNDS.delivery_window - consumer.window, b"".join(claims.pack(consumer.held, ALL))
    described = links.Reclaim(queue.record.id, 0, request, consumer.delivered, uncredited, place, held)
    message = Batch()
    message.add(b"", b"", bytes(2), msgspec.msgpack.encode(described))
    sink.deliver(message, 1, 0)


def resettle(queue: MessageQueue, request: links.Resettle) -> Counts:
    """The claims of requeued entries have counted that return already, so none counts twice."""
    taken = Batch()
    lost = _take(queue, taken, request.claims)
    if request.outcome == ACK:
        queue.backlog.retire(taken)
    elif request.outcome == REQUEUE:
        queue.requeue(taken, returns=0)
    else:
        queue.dropping.discard(taken, "rejected")
    queue.wake()
    return Counts(0, 0 if request.outcome == REQUEUE else lost)
