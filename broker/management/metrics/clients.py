"""The metrics of this node's connections and channels, and of the exchanges that they publish to.

The port needs no login, so a client is labelled with its `pid`, as in RabbitMQ, and not with its address.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Final

from broker.management.metrics.queues import DELIVERIES
from broker.management.metrics.scrape import Labels, Objects, Scrape, Series
from broker.management.mirror import channel_name
from broker.operations.clients import process_id
from broker.reports import ChannelReport, ChannelUsage, ConnectionReport, ExchangeUsage

# After "exchange_" or "channel_": the meaning, and the field of PublishFigures and that of ExchangeUsage.
_PUBLISHES: Final = {
    "messages_published_total": ("Messages published", "publish", "published"),
    "messages_confirmed_total": ("Messages confirmed", "confirm", "confirmed"),
    "messages_unroutable_returned_total": ("Unroutable messages returned", "return_unroutable", "returned"),
    "messages_unroutable_dropped_total": ("Unroutable messages dropped", "drop_unroutable", "dropped"),
}
_LEVELS: Final[dict[str, tuple[str, Callable[[ChannelReport], int]]]] = {
    "channel_consumers": ("Consumers", lambda c: len(c.consumers)),
    "channel_messages_unacked": ("Messages delivered, not acked", lambda c: c.unacknowledged),
    "channel_messages_unconfirmed": ("Messages not yet confirmed", lambda c: c.unconfirmed),
    "channel_messages_uncommitted": ("Messages in a transaction", lambda c: c.uncommitted),
    "channel_acks_uncommitted": ("Acks in a transaction", lambda c: c.acks_uncommitted),
    "consumer_prefetch": ("The prefetch count for each consumer", lambda c: c.prefetch),
    "channel_prefetch": ("The prefetch count that its consumers share", lambda c: c.global_prefetch),
}


def _connections(scrape: Scrape) -> Objects[ConnectionReport]:
    seen = (one for one in scrape.mirror.connections.values() if scrape.covers(one.report.vhost))
    return Objects(("channel",), [((process_id(node, report.id),), report) for node, report in seen])


def connection_bytes(scrape: Scrape) -> Iterator[Series]:
    series, counted = _connections(scrape).series, scrape.mirror.counted
    yield series("connection_incoming_bytes_total", "Bytes read", lambda c: c.bytes_in, counted["bytes_in"])
    yield series("connection_outgoing_bytes_total", "Bytes sent", lambda c: c.bytes_out, counted["bytes_out"])


def connection_packets(scrape: Scrape) -> Iterator[Series]:
    series, counted = _connections(scrape).series, scrape.mirror.counted
    yield series("connection_incoming_packets_total", "Reads", lambda c: c.reads, counted["reads"])
    yield series("connection_outgoing_packets_total", "Writes", lambda c: c.writes, counted["writes"])
    yield series("connection_pending_packets", "Bytes that wait to be sent", lambda c: c.send_pending)
    yield series("connection_channels", "Channels", lambda c: len(c.channels))


def _channels(scrape: Scrape) -> Iterator[tuple[str, str, ChannelReport]]:
    """With its name and its pid."""
    for (node, connection), channel in scrape.mirror.channels():
        if scrape.covers(connection.vhost):
            yield channel_name(connection, channel), process_id(node, connection.id, channel.number), channel


def _usage(scrape: Scrape) -> list[tuple[str, ChannelUsage]]:
    pids = {name: pid for name, pid, _ in _channels(scrape)} if scrape.usage else {}
    found = {pids[one.name]: one for worker in scrape.usage for one in worker.channels if one.name in pids}
    return list(found.items())  # One that is moving may be told of by two workers.


def by_channel(scrape: Scrape) -> Iterator[Series]:
    channels = Objects(("channel",), [((pid,), channel) for _, pid, channel in _channels(scrape)])
    return (channels.series(name, meaning, read) for name, (meaning, read) in _LEVELS.items())


def _publishes(scrape: Scrape, prefix: str, exchanges: Objects[ExchangeUsage]) -> Iterator[Series]:
    for name, (meaning, figure, field) in _PUBLISHES.items():
        yield exchanges.series(prefix + name, meaning, attrgetter(field), getattr(scrape.publishes, figure))


def by_channel_and_exchange(scrape: Scrape) -> Iterator[Series]:
    members = [((pid, one.vhost, one.name), one) for pid, usage in _usage(scrape) for one in usage.exchanges]
    return _publishes(scrape, "channel_", Objects(("channel", "vhost", "exchange"), list(members)))


def by_channel_and_queue(scrape: Scrape) -> Iterator[Series]:
    queues = Objects(
        ("channel", "vhost", "queue"),
        [
            ((pid, one.vhost, *pair[:1]), pair[1])
            for pid, one in _usage(scrape)
            for pair in one.queues.items()
        ],
    )
    for name, (meaning, figure, field) in DELIVERIES.items():
        yield queues.series(f"channel_{name}", meaning, attrgetter(field), getattr(scrape.all_queues, figure))


def by_channel_queue_and_exchange(scrape: Scrape) -> Iterator[Series]:
    counts = Objects(
        ("channel", "vhost", "queue_vhost", "queue", "exchange_vhost", "exchange"),
        [
            ((pid, one.vhost, one.vhost, queue, one.vhost, one.name), count)
            for pid, usage in _usage(scrape)
            for one in usage.exchanges
            for queue, count in one.routed.items()
        ],
    )
    yield counts.series(
        "queue_messages_published_total", "Messages routed", float, scrape.mirror.counted["routed"]
    )


def _exchanges(scrape: Scrape) -> Iterator[ExchangeUsage]:
    """Each comes once for every worker that has used it."""
    return (one for worker in scrape.usage for one in worker.exchanges if scrape.covers(one.vhost))


def by_exchange(scrape: Scrape) -> Iterator[Series]:
    totals: dict[Labels, ExchangeUsage] = {}
    for one in _exchanges(scrape):
        total = totals.setdefault((one.vhost, one.name), ExchangeUsage(one.vhost, one.name))
        for _, _, field in _PUBLISHES.values():
            setattr(total, field, getattr(total, field) + getattr(one, field))
    return _publishes(scrape, "exchange_", Objects(("vhost", "exchange"), list(totals.items())))


def by_queue_and_exchange(scrape: Scrape) -> Iterator[Series]:
    totals = Counter[Labels]()
    for one in _exchanges(scrape):
        totals.update({(one.vhost, one.name, queue): count for queue, count in one.routed.items()})
    counts = Objects(("vhost", "exchange", "queue"), list(totals.items()))
    name = "queue_exchange_messages_published_total"
    yield counts.series(name, "Messages routed", float, scrape.mirror.counted["routed"])
