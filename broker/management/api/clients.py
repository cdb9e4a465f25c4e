"""Connections, channels and consumers. Their rows are made here, from the mirror, to spare the supervisor."""

from collections.abc import Callable
from typing import Any, Final

from starlette.responses import Response

from broker.amqp.errors import NotFound
from broker.management import figures
from broker.management.answering import Refusal
from broker.management.api import details, listing
from broker.management.api.call import ADMINISTRATOR, Call, Row, User, not_theirs, only
from broker.management.api.details import Details
from broker.management.api.routes import endpoint
from broker.management.mirror import Mirror, SeenConnection, channel_name
from broker.operations.clients import channel_row, connection_row, consumer_row
from broker.operations.host_names import names_of
from broker.reports import ChannelReport, ConsumerReport

REASON_LENGTH_MAX: Final = 200
_Channel = tuple[SeenConnection, ChannelReport]


async def current(call: Call, vhost: str | None) -> Mirror:
    mirror = await call.monitor.refresh()
    if vhost is not None and vhost not in mirror.own.vhosts:
        raise NotFound(f"vhost '{vhost}' not found")
    return mirror


async def _connections(call: Call, vhost: str | None = None, user: str | None = None) -> list[SeenConnection]:
    return [
        seen
        for seen in (await current(call, vhost)).connections.values()
        if vhost in (None, seen.report.vhost)
        and user in (None, seen.report.user)
        and call.user.sees_client(seen.report.user)
    ]


async def _connection(call: Call, name: str) -> SeenConnection:
    if not (seen := (await call.monitor.refresh()).connections.get(name)):
        raise NotFound(f"no connection '{name}'")
    if not call.user.sees_client(seen.report.user):
        raise not_theirs()
    return seen


async def _connection_rows(call: Call, chosen: list[SeenConnection], adding: Details) -> list[Row]:
    rows = [
        adding.add(connection_row(*seen), ("connection", seen.report.name), details.TRAFFIC)
        for seen in chosen
    ]
    if call.backend.settings.reverse_dns_lookups:
        names = await names_of(row[end] for row in rows for end in ("host", "peer_host"))
        rows = [row | {end: names[row[end]] for end in ("host", "peer_host")} for row in rows]
    return rows


@endpoint("GET", "connections", "connections/username/{user}")
@endpoint("GET", "vhosts/{vhost}/connections", may_enter=User.watches)
async def list_connections(call: Call, vhost: str | None = None, user: str | None = None) -> Response:
    if user is not None and not call.user.sees_client(user):
        raise not_theirs()

    def field(name: str) -> Callable[[SeenConnection], Any]:
        return lambda seen: getattr(seen.report, name)

    def rate(name: str) -> Callable[[SeenConnection], float]:
        of_key = details.rate_of(call.monitor.history, details.TRAFFIC, name)
        return lambda seen: of_key(("connection", seen.report.name))

    async def rows_of(chosen: list[SeenConnection]) -> list[Row]:
        return await _connection_rows(call, chosen, Details(call))

    keys = {name: field(name) for name in ("vhost", "name", "user", "state")}
    keys |= {f"{name}_details.rate": rate(name) for name in details.TRAFFIC.positions}
    return await listing.of_items(call, await _connections(call, vhost, user), keys, rows_of)


@endpoint("GET", "connections/{name}")
async def get_connection(call: Call, name: str) -> Row:
    return only(
        await _connection_rows(call, [await _connection(call, name)], Details(call, with_samples=True))
    )


@endpoint("GET", "connections/{name}/sessions")
async def list_sessions(call: Call, name: str) -> None:
    await _connection(call, name)
    raise Refusal(400, "connection does not use AMQP 1.0")


def _reason_to_close(call: Call, owner: str) -> str:
    if owner != call.user.name and not call.user.has(ADMINISTRATOR):
        raise not_theirs()
    given = call.request.headers.get("x-reason", "").encode("latin-1").decode(errors="replace")
    return given[:REASON_LENGTH_MAX] or "Closed via management plugin"


@endpoint("DELETE", "connections/{name}")
async def close_connection(call: Call, name: str) -> None:
    reason = _reason_to_close(call, (await _connection(call, name)).report.user)
    await call.perform("close_connection", name=name, reason=reason)


@endpoint("DELETE", "connections/username/{user}")
async def close_connections(call: Call, user: str) -> None:
    await call.perform("close_connections", user=user, reason=_reason_to_close(call, user))


def _channel_row(seen: SeenConnection, channel: ChannelReport, adding: Details) -> Row:
    row = channel_row(*seen, channel)
    key = ("channel", row["name"])
    adding.add(row["message_stats"], key, details.CHANNEL)
    both = figures.of_publishes(channel.publishes) + figures.of_deliveries(channel.deliveries)
    adding.add_idle_since(row, key, both)
    return row


async def _list_channels(call: Call, connections: list[SeenConnection]) -> Response:
    async def rows_of(chosen: list[_Channel]) -> list[Row]:
        adding = Details(call)
        return [_channel_row(seen, channel, adding) for seen, channel in chosen]

    keys: dict[str, Callable[[_Channel], Any]] = {
        "vhost": lambda one: one[0].report.vhost,
        "name": lambda one: channel_name(one[0].report, one[1]),
    }
    channels = [(seen, channel) for seen in connections for channel in seen.report.channels]
    return await listing.of_items(call, channels, keys, rows_of)


@endpoint("GET", "channels", "vhosts/{vhost}/channels", may_enter=User.watches)
async def list_channels(call: Call, vhost: str | None = None) -> Response:
    return await _list_channels(call, await _connections(call, vhost))


@endpoint("GET", "connections/{name}/channels")
async def list_channels_of_connection(call: Call, name: str) -> Response:
    return await _list_channels(call, [await _connection(call, name)])


@endpoint("GET", "channels/{name}")
async def get_channel(call: Call, name: str) -> Row:
    seen = await _connection(call, name.rpartition(" (")[0])
    for channel in seen.report.channels:
        if channel_name(seen.report, channel) == name:
            consumers = [_consumer_row(call.monitor.mirror, seen, channel, one) for one in channel.consumers]
            row = _channel_row(seen, channel, Details(call, with_samples=True))
            row |= dict.fromkeys(("publishes", "deliveries"), details.NO_FLOWS)
            return row | {"consumer_details": consumers}
    raise NotFound(f"no channel '{name}'")


def _consumer_row(
    mirror: Mirror, seen: SeenConnection, channel: ChannelReport, consumer: ConsumerReport
) -> Row:
    queue = mirror.queues.get((seen.report.vhost, consumer.queue))
    return consumer_row(*seen, channel, consumer, queue.sample.report.active_consumer if queue else None)


def consumer_rows(mirror: Mirror, vhost: str | None, queue: str | None = None) -> list[Row]:
    return [
        _consumer_row(mirror, seen, channel, consumer)
        for seen, channel in mirror.channels()
        for consumer in channel.consumers
        if vhost in (None, seen.report.vhost) and queue in (None, consumer.queue)
    ]


@endpoint("GET", "consumers", "consumers/{vhost}", may_enter=User.watches)
async def list_consumers(call: Call, vhost: str | None = None) -> list[Row]:
    rows = consumer_rows(await current(call, vhost), vhost)
    return [row for row in rows if call.user.sees_client(row["channel_details"]["user"])]
