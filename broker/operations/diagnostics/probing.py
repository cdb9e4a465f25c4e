"""Looks into queues without changing them: a message, whether they answer, and which policies match."""

import base64
import codecs
from collections import defaultdict
from typing import Annotated, Final, Literal

import msgspec
import trio

from broker.amqp.errors import AmqpError, NotFound
from broker.amqp.properties import Properties
from broker.calls import message_calls, protocol
from broker.calls.operations import Failed
from broker.definitions import plain
from broker.definitions.records import Queue
from broker.ipc.control import PeerGone
from broker.node.application import Application
from broker.operations.across import ask_owner
from broker.operations.cluster.replication import placement_row, worker_of
from broker.operations.table import Row, operation

PEEKED_SIZE: Final = 64


@operation
async def peek_message(
    app: Application, *, vhost: str, name: str, position: Annotated[int, msgspec.Meta(ge=1)]
) -> Row:
    """`position` counts the ready messages, from 1."""
    queue = app.registry.catalog.vhost(vhost).queue(name)
    shown = await ask_owner(app, queue, message_calls.Browse(vhost, None, name, position - 1, 1, PEEKED_SIZE))
    if not shown.messages:
        raise Failed(f"{queue} has no message at position {position}: {shown.ready} are ready")
    message = shown.messages[0]
    properties = Properties(message.properties).values
    headers = plain.table(properties.pop("headers", b""))
    try:
        payload = codecs.getincrementaldecoder("utf-8")().decode(
            message.body, message.body_size <= PEEKED_SIZE
        )
    except UnicodeError:
        payload = base64.b64encode(message.body).decode()
    return {
        **{key: value if isinstance(value, int) else plain.text(value) for key, value in properties.items()},
        **{f"header.{key}": value for key, value in headers.items()},
        "exchange": plain.text(message.exchange),
        "routing_keys": [plain.text(message.key)],
        f"payload (max {PEEKED_SIZE} bytes)": payload,
    }


@operation
async def list_unresponsive_queues(app: Application, *, vhost: str, patience_s: float) -> list[Row]:
    """Those for which their worker, on whichever node, gives no account in time."""
    groups: defaultdict[tuple[str, int | None], list[Queue]] = defaultdict(list)
    for queue in app.registry.catalog.vhost(vhost).queues.values():
        groups[placement_row(app, queue)["node"], worker_of(app, queue)].append(queue)
    answered: set[int] = set()

    async def ask(queues: list[Queue]) -> None:
        call = protocol.ReportQueues([queue.id for queue in queues])
        for queue in queues:  # Any will do to reach the worker, unless it has just been deleted.
            try:
                return answered.update(report.id for report in await ask_owner(app, queue, call))
            except NotFound:
                continue
            except (AmqpError, PeerGone):
                return None

    with trio.move_on_after(patience_s):
        async with trio.open_nursery() as nursery:
            for queues in groups.values():
                nursery.start_soon(ask, queues)
    return [
        plain.queue(queue, typed=True) | placement_row(app, queue)
        for queues in groups.values()
        for queue in queues
        if queue.id not in answered and queue.id in app.registry.catalog.queues_by_id
    ]


@operation
async def list_matching_policies(
    app: Application, *, vhost: str, kind: Literal["queue", "exchange"], name: str
) -> list[Row]:
    found = app.registry.catalog.vhost(vhost)
    return list(
        map(plain.policy, found.policies_for(found.queue(name) if kind == "queue" else found.exchange(name)))
    )
