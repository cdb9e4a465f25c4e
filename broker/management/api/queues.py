"""Queues."""

import functools
import operator
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Final, Literal

import msgspec
import trio
from starlette.responses import Response

from broker.definitions import plain
from broker.management.api import details, listing
from broker.management.api.call import ADMINISTRATOR, Call, Row, made
from broker.management.api.clients import consumer_rows, current
from broker.management.api.declaring import Conditions, Table, require_existing
from broker.management.api.details import Details
from broker.management.api.routes import endpoint
from broker.management.mirror import Mirror, Name
from broker.operations.clients import connection_details, process_id
from broker.reports import ConnectionReport, ConsumerReport

SYNC_WAIT_S: Final = 2.0


class _NewQueue(msgspec.Struct):
    durable: bool = False
    auto_delete: bool = False
    arguments: Table = ()
    type: str | None = None
    node: str | None = None


class _Action(msgspec.Struct):
    action: Literal["sync", "cancel_sync"]


class _Rows:
    """Completes the supervisor's rows with what the mirror knows of clients and of the past."""

    def __init__(self, call: Call, mirror: Mirror, *, with_samples: bool = False) -> None:
        self._user, self._mirror = call.user, mirror
        self._adding = Details(call, with_samples=with_samples)

    @functools.cached_property
    def _connections_by_pid(self) -> dict[str, ConnectionReport]:
        everyone = self._mirror.connections.values()
        visible = (seen for seen in everyone if self._user.sees_client(seen.report.user))
        return {process_id(seen.node, seen.report.id): seen.report for seen in visible}

    @functools.cached_property
    def _consumers_by_queue(self) -> dict[int, list[ConsumerReport]]:
        found = defaultdict(list)
        for _, channel in self._mirror.channels():
            for consumer in channel.consumers:
                found[consumer.queue_id].append(consumer)
        return found

    def _add_clients(self, row: Row, active_id: int | None) -> None:
        row["exclusive_consumer_tag"] = row["single_active_consumer_tag"] = None
        for consumer in self._consumers_by_queue[row["id"]] if row["consumers"] else ():
            if consumer.exclusive:
                row["exclusive_consumer_tag"] = plain.text(consumer.tag)
            if consumer.id == active_id:
                row["single_active_consumer_tag"] = plain.text(consumer.tag)
        if row["exclusive"] and (owner := self._connections_by_pid.get(row["owner_pid"])):
            row["owner_pid_details"] = connection_details(owner)

    def complete(self, row: Row) -> Row:
        name, oldest_ms = (row["vhost"], row["name"]), row.pop("oldest_enqueued_ms")
        key, seen = ("queue", *name), self._mirror.queues.get(name)
        row["oldest_message_age"] = (
            None if oldest_ms is None else max(0, round(time.time() - oldest_ms / 1000, 1))
        )
        self._add_clients(row, seen.sample.report.active_consumer if seen else None)
        row["id"] = str(row["id"])  # JavaScript would round it.
        # The mirror may be older than the row.
        if seen and row["message_stats"].items() <= seen.figures._asdict().items():
            self._adding.add_idle_since(row, key, seen.figures)
        self._adding.add(row["message_stats"], key, details.QUEUE)
        return self._adding.add(row, key, details.LENGTHS)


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
    mirror = await current(call, vhost)
    completing = _Rows(call, mirror)

    async def rows_of(names: list[Name]) -> list[Row]:
        rows = []
        # In pieces, between which the supervisor and the workers get on with their work.
        for start in range(0, len(names), listing.PAGE_SIZE_MAX):
            piece = names[start : start + listing.PAGE_SIZE_MAX]
            found = {
                (row["vhost"], row["name"]): row for row in await call.perform("list_queues", among=piece)
            }
            rows += [completing.complete(found[name]) for name in piece if name in found]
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
    row |= dict.fromkeys(("incoming", "deliveries"), details.NO_FLOWS)
    has_clients = row["consumers"] or row["exclusive"]
    mirror = await call.monitor.refresh() if has_clients else call.monitor.mirror
    row["consumer_details"] = [
        one if call.user.sees_client(one["channel_details"]["user"]) else one | {"channel_details": {}}
        for one in (consumer_rows(mirror, vhost, name) if has_clients else ())
    ]
    return _Rows(call, mirror, with_samples=True).complete(row)


@endpoint("PUT", "queues/{vhost}/{name}")
async def put_queue(call: Call, vhost: str, name: str) -> Response:
    new = await call.body(_NewQueue)
    arguments = ({"x-queue-type": new.type} if new.type else {}) | dict(new.arguments)
    flags = {"durable": new.durable, "auto_delete": new.auto_delete, "node": new.node, "arguments": arguments}
    return made(await call.perform_as_user("declare_queue_as", vhost=vhost, name=name, **flags))


@endpoint("DELETE", "queues/{vhost}/{name}")
async def delete_queue(call: Call, vhost: str, name: str) -> None:
    await call.perform_as_user("require_may_delete", vhost=vhost, kind="queue", name=name)
    await call.perform(
        "delete_queue", vhost=vhost, name=name, **msgspec.structs.asdict(call.query(Conditions))
    )


@endpoint("DELETE", "queues/{vhost}/{name}/contents")
async def purge_queue(call: Call, vhost: str, name: str) -> None:
    await call.perform_as_user("require_may_purge", vhost=vhost, name=name)
    await call.perform("purge_queue", vhost=vhost, name=name)


@endpoint("POST", "queues/{vhost}/{name}/actions", tag=ADMINISTRATOR)
async def act_on_queue(call: Call, vhost: str, name: str) -> None:
    await require_existing(call, vhost, "queue", name)
    action = (await call.body(_Action)).action
    with trio.move_on_after(SYNC_WAIT_S):  # The replicas go on catching up.
        await call.perform(f"{action}_queue", vhost=vhost, name=name)
