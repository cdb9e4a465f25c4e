"""Exchanges."""

import msgspec
from starlette.responses import Response

from broker.management.api import details
from broker.management.api.call import Call, Row, made
from broker.management.api.declaring import Conditions, Table, exchange_named
from broker.management.api.details import Details
from broker.management.api.routes import endpoint
from broker.management.mirror import Name


class _NewExchange(msgspec.Struct):
    type: str = "direct"
    durable: bool = False
    auto_delete: bool = False
    internal: bool = False
    arguments: Table = ()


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
    row |= dict.fromkeys(("incoming", "outgoing"), details.NO_FLOWS)
    return _exchange_row(row, (await call.monitor.refresh()).exchanges(), Details(call, with_samples=True))


@endpoint("PUT", "exchanges/{vhost}/{name}")
async def put_exchange(call: Call, vhost: str, name: str) -> Response:
    new, name = await call.body(_NewExchange), exchange_named(name)
    new.arguments = dict(new.arguments)
    fields = msgspec.structs.asdict(new)
    return made(await call.perform_as_user("declare_exchange_as", vhost=vhost, name=name, **fields))


@endpoint("DELETE", "exchanges/{vhost}/{name}")
async def delete_exchange(call: Call, vhost: str, name: str) -> None:
    await call.perform("list_exchanges", vhost=vhost, name=exchange_named(name))
    await call.perform_as_user("require_may_delete", vhost=vhost, kind="exchange", name=name)
    if_unused = call.query(Conditions).if_unused
    await call.perform("delete_exchange", vhost=vhost, name=exchange_named(name), if_unused=if_unused)
