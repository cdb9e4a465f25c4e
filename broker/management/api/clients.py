"""Connections, channels and consumers. Their rows are made here, from the mirror, to spare the supervisor."""

from collections.abc import Callable
from typing import Any, Final

from starlette.responses import Response

from broker.amqp.errors import NotFound
from broker.management.answering import Refusal
from broker.management.api import details, listing
from broker.management.api.call import ADMINISTRATOR, Call, Row, only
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
        raise Refusal(401, "that is another user's connection")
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


@endpoint("GET", "connections", "vhosts/{vhost}/connections", "connections/username/{user}")
async def list_connections(call: Call, vhost: str | None = None, user: str | None = None) -> Response:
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


def _reason_to_close(call: Call, owner: str) -> str:
    if owner != call.user.name and not call.user.has(ADMINISTRATOR):
        raise Refusal(401, "only an administrator may close another user's connection")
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
    adding.add(row["message_stats"], ("channel", row["name"]), details.CHANNEL)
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


@endpoint("GET", "channels", "vhosts/{vhost}/channels")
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
            return _channel_row(seen, channel, Details(call, with_samples=True)) | {
                "consumer_details": consumers
            }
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


@endpoint("GET", "consumers", "consumers/{vhost}")
async def list_consumers(call: Call, vhost: str | None = None) -> list[Row]:
    return call.visible(consumer_rows(await current(call, vhost), vhost))
