"""Bindings."""

import base64
import hashlib
from typing import Final
from urllib.parse import quote, quote_plus, unquote_plus

import msgspec
from starlette.responses import Response

from broker.amqp.errors import NotFound
from broker.management.answering import not_found
from broker.management.api.call import Call, Row
from broker.management.api.declaring import Table, exchange_named
from broker.management.api.routes import endpoint

DESTINATIONS: Final = {"q": "queue", "e": "exchange"}
_BETWEEN: Final = "bindings/{vhost}/e/{source}/{kind}/{destination}"


class _NewBinding(msgspec.Struct):
    routing_key: str = ""
    arguments: Table = ()


def _properties_key(routing_key: str, arguments: Row) -> str:
    """Names a binding among those between two ends."""
    key = quote_plus(routing_key).replace("~", "%7E")
    if not arguments:
        return key or "~"
    digest = hashlib.sha256(msgspec.json.encode(arguments, order="sorted")).digest()
    return f"{key}~{base64.urlsafe_b64encode(digest[:9]).decode()}"


def _keyed(rows: list[Row]) -> list[Row]:
    return [row | {"properties_key": _properties_key(row["routing_key"], row["arguments"])} for row in rows]


def _destination(kind: str, name: str) -> tuple[str, str]:
    if kind not in DESTINATIONS:
        raise not_found()
    return DESTINATIONS[kind], exchange_named(name) if kind == "e" else name


@endpoint("GET", "bindings", "bindings/{vhost}")
async def list_bindings(call: Call, vhost: str | None = None) -> list[Row]:
    return _keyed(call.visible(await call.perform("list_bindings", vhost=vhost)))


async def _bindings_of(call: Call, vhost: str, end: str, name: str) -> list[Row]:
    return _keyed(await call.perform("list_bindings_of", vhost=vhost, end=end, name=name))


@endpoint("GET", "queues/{vhost}/{name}/bindings")
async def list_bindings_to_queue(call: Call, vhost: str, name: str) -> list[Row]:
    return await _bindings_of(call, vhost, "queue", name)


@endpoint("GET", "exchanges/{vhost}/{exchange}/bindings/source")
async def list_bindings_from_exchange(call: Call, vhost: str, exchange: str) -> list[Row]:
    return await _bindings_of(call, vhost, "source", exchange_named(exchange))


@endpoint("GET", "exchanges/{vhost}/{exchange}/bindings/destination")
async def list_bindings_to_exchange(call: Call, vhost: str, exchange: str) -> list[Row]:
    return await _bindings_of(call, vhost, "exchange", exchange_named(exchange))


@endpoint("GET", _BETWEEN)
async def list_bindings_between(
    call: Call, vhost: str, source: str, kind: str, destination: str
) -> list[Row]:
    rows = await _bindings_of(call, vhost, *_destination(kind, destination))
    return [row for row in rows if row["source"] == exchange_named(source)]


@endpoint("GET", _BETWEEN + "/{key}")
async def get_binding(call: Call, key: str, **ends: str) -> Row:
    """Clients differ in whether they escape the key once more, and in how they spell a space."""
    rows = await list_bindings_between(call, **ends)
    for ours, theirs in ((str, key), (unquote_plus, key), (unquote_plus, unquote_plus(key))):
        for row in rows:
            if ours(row["properties_key"]) == theirs:
                return row
    raise NotFound("no such binding")


async def _change_binding(
    call: Call, new: _NewBinding, *, is_bound: bool, vhost: str, source: str, kind: str, destination: str
) -> None:
    (kind, destination), source = _destination(kind, destination), exchange_named(source)
    ends = {"source": source, "destination_type": kind, "destination": destination}
    rest = {"routing_key": new.routing_key, "arguments": dict(new.arguments), "is_bound": is_bound}
    await call.perform_as_user("bind_as", vhost=vhost, **ends, **rest)


@endpoint("POST", _BETWEEN)
async def bind(call: Call, **ends: str) -> Response:
    new = await call.body(_NewBinding)
    await _change_binding(call, new, is_bound=True, **ends)
    key = _properties_key(new.routing_key, dict(new.arguments))
    return Response(
        status_code=201, headers={"location": f"{quote(ends['destination'], safe='')}/{quote(key, safe='')}"}
    )


@endpoint("DELETE", _BETWEEN + "/{key}")
async def unbind(call: Call, key: str, **ends: str) -> None:
    row = await get_binding(call, key, **ends)
    await _change_binding(call, _NewBinding(row["routing_key"], row["arguments"]), is_bound=False, **ends)
