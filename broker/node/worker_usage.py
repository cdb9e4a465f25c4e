"""Gives names to what a worker has counted by exchange and queue."""

from broker.definitions.records import DELAY
from broker.front.context import FrontContext
from broker.native.route_counts import CONFIRMED, DROPPED, PUBLISHED, RETURNED, RouteCounts
from broker.reports import ChannelUsage, ExchangeUsage, UsageReport

_FIELDS = {PUBLISHED: "published", CONFIRMED: "confirmed", RETURNED: "returned", DROPPED: "dropped"}


def report_usage(front: FrontContext) -> UsageReport:
    switchboard = front.switchboard
    exchanges, queues = switchboard.exchanges_by_id(), switchboard.catalog.queues_by_id

    def named(counts: RouteCounts) -> list[ExchangeUsage]:
        found: dict[int, ExchangeUsage] = {}
        has_gone = False
        for exchange, what, count in counts.rows():
            if exchange not in exchanges or not (what in _FIELDS or what in queues):
                has_gone = True
                continue
            if exchange not in found:
                found[exchange] = ExchangeUsage(exchanges[exchange].vhost, exchanges[exchange].name)
            if what in _FIELDS:
                setattr(found[exchange], _FIELDS[what], count)
            elif queues[what].type != DELAY:
                found[exchange].routed[queues[what].name] = count
        if has_gone:
            switchboard.prune(counts, exchanges)
        return list(found.values())

    channels = [
        ChannelUsage(
            f"{connection.name} ({channel.number})",
            channel.vhost.name,
            named(channel.publisher.routes),
            {queues[which].name: one for which, one in channel.consumers.by_queue.items() if which in queues},
        )
        for connection in front.connections.values()
        for channel in connection.channels.values()
        if not channel.released
    ]
    return UsageReport(named(switchboard.cache.counts), channels)
