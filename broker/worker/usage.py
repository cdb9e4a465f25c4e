"""Gives names to what a worker has counted by exchange and queue."""

import functools
from typing import Final

from broker.front.channel import Channel
from broker.front.client import Client
from broker.front.context import FrontContext
from broker.native.route_counts import CONFIRMED, DROPPED, PUBLISHED, RETURNED, Row
from broker.protocols.connection import Connections
from broker.reports import ChannelUsage, ExchangeUsage, UsageReport
from broker.scheduling import Future, spawn
from broker.worker.reporting import in_turns

_FIELDS: Final = {PUBLISHED: "published", CONFIRMED: "confirmed", RETURNED: "returned", DROPPED: "dropped"}


def report_usage(connections: Connections) -> Future[UsageReport]:
    return spawn(_Namer(connections.context).report(connections.clients()))


class _Namer:
    def __init__(self, front: FrontContext) -> None:
        self._front, self._queues = front, front.routes.catalog.queues_by_id
        self._exchanges = front.routes.exchanges_by_id()

    async def report(self, clients: list[Client]) -> UsageReport:
        front, totals = self._front, dict[int, ExchangeUsage]()
        channels = [(one, channel) for one in clients for channel in one.channels.values()]
        rows = front.routes.cache.counts.rows()
        await in_turns(front.scheduler, rows, functools.partial(self._add, totals))
        return UsageReport(list(totals.values()), await in_turns(front.scheduler, channels, self._of_channel))

    def _add(self, found: dict[int, ExchangeUsage], row: Row) -> bool:
        """False if its exchange or its queue is gone."""
        number, what, count = row
        exchange, queue = self._exchanges.get(number), self._queues.get(what)
        if not exchange or not (queue or what in _FIELDS):
            return False
        usage = found.get(number) or found.setdefault(number, ExchangeUsage(exchange.vhost, exchange.name))
        if not queue:
            setattr(usage, _FIELDS[what], count)
        elif not queue.kind.is_hidden:
            usage.routed[queue.name] = count
        return True

    def _of_channel(self, place: tuple[Client, Channel]) -> ChannelUsage | None:
        client, channel = place
        if channel.released:
            return None
        counts, found, queues = channel.publisher.routes, dict[int, ExchangeUsage](), self._queues
        rows = counts.rows()
        if len(living := [row for row in rows if self._add(found, row)]) < len(rows):
            counts.replace(living)  # That makes room for new pairs.
        return ChannelUsage(
            f"{client.name} ({channel.number})",
            client.vhost.name,
            list(found.values()),
            {queues[which].name: one for which, one in channel.consumers.by_queue.items() if which in queues},
        )
