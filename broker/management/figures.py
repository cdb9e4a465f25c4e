"""The numbers that are followed over time, under the HTTP API's names."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from broker.queues.counters import QueueCounters
from broker.reports import DeliveryCounters, PublishCounters, QueueReport


class QueueFigures(NamedTuple):
    publish: int = 0
    deliver: int = 0
    deliver_no_ack: int = 0
    get: int = 0
    get_no_ack: int = 0
    get_empty: int = 0
    deliver_get: int = 0
    redeliver: int = 0
    ack: int = 0
    discard: int = 0
    # The rest are levels.
    messages: int = 0
    messages_ready: int = 0
    messages_unacknowledged: int = 0
    message_bytes: int = 0

    def without_levels(self) -> "QueueFigures":
        return self._replace(messages=0, messages_ready=0, messages_unacknowledged=0, message_bytes=0)


class PublishFigures(NamedTuple):
    publish: int = 0
    confirm: int = 0
    return_unroutable: int = 0
    drop_unroutable: int = 0
    nack: int = 0
    size: int = 0


class DeliveryFigures(NamedTuple):
    deliver: int = 0
    deliver_no_ack: int = 0
    get: int = 0
    get_no_ack: int = 0
    deliver_get: int = 0
    ack: int = 0
    get_empty: int = 0
    redeliver: int = 0


class ChurnFigures(NamedTuple):
    connection_created: int = 0
    connection_closed: int = 0
    channel_created: int = 0
    channel_closed: int = 0
    queue_declared: int = 0
    queue_created: int = 0
    queue_deleted: int = 0


def of_counters(counters: QueueCounters, ready: int = 0, held: int = 0, size: int = 0) -> QueueFigures:
    handed_out = (counters.delivered, counters.delivered_no_ack, counters.got, counters.got_no_ack)
    return QueueFigures(
        counters.published,
        *handed_out,
        counters.got_nothing,
        sum(handed_out),
        counters.redelivered,
        counters.acknowledged,
        counters.discarded,
        ready + held,
        ready,
        held,
        size,
    )


def of_queue(report: QueueReport) -> QueueFigures:
    size = report.ready_body_size + report.unacknowledged_body_size
    return of_counters(report.counters, report.ready, report.unacknowledged, size)


def of_publishes(counters: PublishCounters) -> PublishFigures:
    return PublishFigures(
        counters.published,
        counters.confirmed,
        counters.returned,
        counters.dropped,
        counters.nacked,
        counters.size,
    )


def of_deliveries(counters: DeliveryCounters) -> DeliveryFigures:
    handed_out = (counters.delivered, counters.delivered_no_ack, counters.got, counters.got_no_ack)
    return DeliveryFigures(
        *handed_out, sum(handed_out), counters.acknowledged, counters.got_nothing, counters.redelivered
    )


def summed(rows: Iterable[Sequence[int]]) -> Iterable[int]:
    """Column by column. Empty if there are no rows."""
    return map(sum, zip(*rows, strict=True))
