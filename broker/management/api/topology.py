"""Exchanges, queues and bindings."""

import base64
import hashlib
import operator
import time
from collections.abc import Callable
from typing import Any, Final
from urllib.parse import quote, unquote

import msgspec
from starlette.responses import Response

from broker.amqp.errors import NotFound
from broker.definitions.access import Right
from broker.management.answering import Refusal
from broker.management.api import details, listing
from broker.management.api.call import Call, Row, made
from broker.management.api.clients import consumer_rows, current
from broker.management.api.details import Details
from broker.management.api.routes import endpoint
from broker.management.mirror import Mirror, Name

DESTINATIONS: Final = {"q": "queue", "e": "exchange"}
_BETWEEN: Final = "bindings/{vhost}/e/{source}/{kind}/{destination}"
_Arguments = dict[str, Any] | tuple[()]  # PHP and Erlang write an empty map as [].


class _NewQueue(msgspec.Struct):
    durable: bool = True
    auto_delete: bool = False
    arguments: _Arguments = ()
    type: str | None = None


class _NewExchange(msgspec.Struct):
    type: str = "direct"
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False
    arguments: _Arguments = ()


class _NewBinding(msgspec.Struct):
    routing_key: str = ""
    arguments: _Arguments = ()


class _Conditions(msgspec.Struct, rename="kebab"):
    if_empty: bool = False
    if_unused: bool = False


def exchange_named(name: str) -> str:
    return "" if name == "amq.default" else name


def _needs_to_declare(kind: str, name: str, onward_exchange: Any) -> list[tuple[Right, str, str]]:
    """Whoever has messages passed on must be able to read them here and write them there."""
    needs: list[tuple[Right, str, str]] = [("configure", kind, name)]
    if isinstance(onward_exchange, str):
        needs += [("read", kind, name), ("write", "exchange", onward_exchange)]
    return needs


# Exchanges


def _exchange_row(row: Row, totals: dict[Name, tuple[int, int]], adding: Details) -> Row:
    name = (row["vhost"], row["name"])
    return row | {
        "message_stats": adding.add({}, ("exchange", *name), details.EXCHANGE, totals.get(name, (0, 0)))
    }


@endpoint("GET", "exchanges", "exchanges/{vhost}")
async def list_exchanges(call: Call, vhost: str | None = None) -> list[Row]:
    totals, adding = (await call.monitor.refresh()).exchanges(), Details(call)
    return [
        _exchange_row(row, totals, adding)
        for row in call.visible(await call.perform("list_exchanges", vhost=vhost))
    ]


@endpoint("GET", "exchanges/{vhost}/{name}")
async def get_exchange(call: Call, vhost: str, name: str) -> Row:
    (row,) = await call.perform("list_exchanges", vhost=vhost, name=exchange_named(name))
    return _exchange_row(row, (await call.monitor.refresh()).exchanges(), Details(call, with_samples=True))


@endpoint("PUT", "exchanges/{vhost}/{name}")
async def put_exchange(call: Call, vhost: str, name: str) -> Response:
    new, name = await call.body(_NewExchange), exchange_named(name)
    new.arguments = dict(new.arguments)
    await call.require(vhost, *_needs_to_declare("exchange", name, new.arguments.get("alternate-exchange")))
    return made(await call.perform("declare_exchange", vhost=vhost, name=name, **msgspec.structs.asdict(new)))


@endpoint("DELETE", "exchanges/{vhost}/{name}")
async def delete_exchange(call: Call, vhost: str, name: str) -> None:
    await call.require(vhost, ("configure", "exchange", name))
    if_unused = call.query(_Conditions).if_unused
    await call.perform("delete_exchange", vhost=vhost, name=exchange_named(name), if_unused=if_unused)


# Queues


def _queue_row(row: Row, adding: Details) -> Row:
    key, oldest_ms = ("queue", row["vhost"], row["name"]), row.pop("oldest_enqueued_ms")
    row["oldest_message_age"] = (
        None if oldest_ms is None else max(0, round(time.time() - oldest_ms / 1000, 1))
    )
    row["id"] = str(row["id"])  # JavaScript would round it.
    adding.add(row["message_stats"], key, details.QUEUE)
    return adding.add(row, key, details.LENGTHS)


def _queue_keys(call: Call, mirror: Mirror) -> dict[str, Callable[[Name], Any]]:
    def field(path: str) -> Callable[[Name], Any]:
        read = operator.attrgetter(path)
        return lambda name: read(seen) if (seen := mirror.queues.get(name)) else None

    def rate(figure: str) -> Callable[[Name], float]:
        of_key = details.rate_of(call.monitor.history, details.QUEUE, figure)
        return lambda name: of_key(("queue", *name))

    oldest_ms = field("sample.report.oldest_enqueued_ms")
    return {
        "vhost": operator.itemgetter(0),
        "name": operator.itemgetter(1),
        "node": field("node"),
        "type": field("sample.type"),
        "consumers": field("sample.report.consumers"),
        "memory": field("sample.report.memory"),
        "oldest_message_age": lambda name: (ms := oldest_ms(name)) and -ms,
        **{figure: field(f"figures.{figure}") for figure in (*details.LENGTHS.positions, "message_bytes")},
        **{f"message_stats.{figure}_details.rate": rate(figure) for figure in details.QUEUE.positions},
    }


@endpoint("GET", "queues", "queues/detailed", "queues/{vhost}")
async def list_queues(call: Call, vhost: str | None = None) -> Response:
    mirror, adding = await current(call, vhost), Details(call)

    async def rows_of(names: list[Name]) -> list[Row]:
        rows = []
        # In pieces, between which the supervisor and the workers get on with their work.
        for start in range(0, len(names), listing.PAGE_SIZE_MAX):
            piece = names[start : start + listing.PAGE_SIZE_MAX]
            found = {
                (row["vhost"], row["name"]): row for row in await call.perform("list_queues", among=piece)
            }
            rows += [_queue_row(found[name], adding) for name in piece if name in found]
        return rows

    names = list(mirror.queues)
    if len(names) != mirror.own.queue_count:  # Some have no worker now.
        names = [
            (one, name) for one, some in (await call.perform("list_queue_names")).items() for name in some
        ]
    vhosts = {one for one in mirror.own.vhosts if vhost in (None, one) and call.user.sees(one)}
    names = [name for name in names if name[0] in vhosts]
    return await listing.of_items(call, names, _queue_keys(call, mirror), rows_of)


@endpoint("GET", "queues/{vhost}/{name}")
async def get_queue(call: Call, vhost: str, name: str) -> Row:
    (row,) = await call.perform("list_queues", vhost=vhost, name=name)
    if row["messages_ready"] and row["oldest_enqueued_ms"] is None:  # They are all on disk.
        first = await call.monitor.first_message((vhost, name))
        row["oldest_enqueued_ms"] = first and first.enqueued_ms
    row["effective_settings"] = await call.perform("explain_queue", vhost=vhost, name=name)
    row["consumer_details"] = (
        consumer_rows(await call.monitor.refresh(), vhost, name) if row["consumers"] else []
    )
    return _queue_row(row, Details(call, with_samples=True))


@endpoint("PUT", "queues/{vhost}/{name}")
async def put_queue(call: Call, vhost: str, name: str) -> Response:
    new = await call.body(_NewQueue)
    arguments = ({"x-queue-type": new.type} if new.type else {}) | dict(new.arguments)
    await call.require(vhost, *_needs_to_declare("queue", name, arguments.get("x-dead-letter-exchange")))
    flags = {"durable": new.durable, "auto_delete": new.auto_delete}
    return made(await call.perform("declare_queue", vhost=vhost, name=name, arguments=arguments, **flags))


@endpoint("DELETE", "queues/{vhost}/{name}")
async def delete_queue(call: Call, vhost: str, name: str) -> None:
    await call.require(vhost, ("configure", "queue", name))
    await call.perform(
        "delete_queue", vhost=vhost, name=name, **msgspec.structs.asdict(call.query(_Conditions))
    )


@endpoint("DELETE", "queues/{vhost}/{name}/contents")
async def purge_queue(call: Call, vhost: str, name: str) -> None:
    await call.require(vhost, ("read", "queue", name))
    await call.perform("purge_queue", vhost=vhost, name=name)


# Bindings


def _properties_key(routing_key: str, arguments: Row) -> str:
    """Names a binding among those between two ends."""
    key = quote(routing_key, safe="").replace("~", "%7E")
    if not arguments:
        return key or "~"
    digest = hashlib.sha256(msgspec.json.encode(arguments, order="sorted")).digest()
    return f"{key}~{base64.urlsafe_b64encode(digest[:9]).decode()}"


def _keyed(rows: list[Row]) -> list[Row]:
    return [row | {"properties_key": _properties_key(row["routing_key"], row["arguments"])} for row in rows]


def _destination(kind: str, name: str) -> tuple[str, str]:
    if kind not in DESTINATIONS:
        raise Refusal(404, "a binding leads to /q/ or /e/")
    return DESTINATIONS[kind], exchange_named(name) if kind == "e" else name


@endpoint("GET", "bindings", "bindings/{vhost}")
async def list_bindings(call: Call, vhost: str | None = None) -> list[Row]:
    return _keyed(call.visible(await call.perform("list_bindings", vhost=vhost)))


async def _bindings_of(call: Call, vhost: str, end: str, name: str) -> list[Row]:
    return _keyed(await call.perform("list_bindings_of", vhost=vhost, end=end, name=name))


@endpoint("GET", "queues/{vhost}/{name}/bindings")
async def list_bindings_to_queue(call: Call, vhost: str, name: str) -> list[Row]:
    return await _bindings_of(call, vhost, "queue", name)


@endpoint("GET", "exchanges/{vhost}/{name}/bindings/source")
async def list_bindings_from_exchange(call: Call, vhost: str, name: str) -> list[Row]:
    return await _bindings_of(call, vhost, "source", exchange_named(name))


@endpoint("GET", "exchanges/{vhost}/{name}/bindings/destination")
async def list_bindings_to_exchange(call: Call, vhost: str, name: str) -> list[Row]:
    return await _bindings_of(call, vhost, "exchange", exchange_named(name))


@endpoint("GET", _BETWEEN)
async def list_bindings_between(
    call: Call, vhost: str, source: str, kind: str, destination: str
) -> list[Row]:
    rows = await _bindings_of(call, vhost, *_destination(kind, destination))
    return [row for row in rows if row["source"] == exchange_named(source)]


@endpoint("GET", _BETWEEN + "/{key}")
async def get_binding(call: Call, key: str, **ends: str) -> Row:
    """Clients differ in whether they escape the key once more, so both ways are understood."""
    rows = await list_bindings_between(call, **ends)
    for spelling in (str, unquote):
        for row in rows:
            if spelling(row["properties_key"]) == key:
                return row
    raise NotFound("no such binding")


async def _change_binding(
    call: Call, operation: str, new: _NewBinding, vhost: str, source: str, kind: str, destination: str
) -> None:
    (kind, destination), source = _destination(kind, destination), exchange_named(source)
    await call.require(
        vhost, ("write", kind, destination), ("read", "exchange", source), topic=(source, new.routing_key)
    )
    ends = {"source": source, "destination_type": kind, "destination": destination}
    await call.perform(
        operation, vhost=vhost, routing_key=new.routing_key, arguments=dict(new.arguments), **ends
    )


@endpoint("POST", _BETWEEN)
async def bind(call: Call, **ends: str) -> Response:
    new = await call.body(_NewBinding)
    await _change_binding(call, "bind", new, **ends)
    key = _properties_key(new.routing_key, dict(new.arguments))
    return Response(
        status_code=201, headers={"location": f"{quote(ends['destination'], safe='')}/{quote(key, safe='')}"}
    )


@endpoint("DELETE", _BETWEEN + "/{key}")
async def unbind(call: Call, key: str, **ends: str) -> None:
    row = await get_binding(call, key, **ends)
    await _change_binding(call, "unbind", _NewBinding(row["routing_key"], row["arguments"]), **ends)
