"""A load described: what is declared, who publishes what, and who consumes it."""

import secrets
from dataclasses import dataclass, field

from pamqp import commands
from pamqp.common import FieldTable

from perf.client import Client

# In a routing key or a property, this is replaced by each message's own id, which is as long.
OWN_ID = "{message-id}"
# In a routing key, this is replaced by a number as long, which goes round `Load.turn_count` values.
TURN = "{-turn-}"
DIRECT_REPLY_TO = "amq.rabbitmq.reply-to"


@dataclass(frozen=True)
class Shape:
    """One kind of message. A publisher sends its load's shapes in turn."""

    size: int
    persistent: bool = False
    priority: int | None = None
    ttl_ms: int | None = None
    headers: FieldTable | None = None
    user_id: str | None = None


@dataclass(frozen=True)
class Queue:
    name: str
    binding_keys: tuple[str, ...] = ()
    durable: bool = True
    auto_delete: bool = False
    arguments: FieldTable = field(default_factory=dict)
    binding_arguments: FieldTable = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Load:
    """Limits, windows and rates apply to each publisher or consumer. Zero means none."""

    shapes: tuple[Shape, ...]
    publishers: tuple[tuple[str, ...], ...] = ()  # For each, the routing keys it uses in turn.
    consumers: tuple[str, ...] = ()  # For each, its queue.
    rejecters: tuple[str, ...] = ()  # Likewise. They reject all, and what they get is not counted.
    queues: tuple[Queue, ...] = ()
    exchange: str = ""
    exchange_type: str = "direct"
    exchange_arguments: FieldTable = field(default_factory=dict)
    turn_count: int = 1
    copies: int = 1  # Deliveries expected of each message; zero when that is not known.
    request_reply: bool = False  # Consumers answer, and the answer is what counts as delivered.
    mandatory: bool = False
    window: int = 0
    confirm_window: int = 0
    commit_every: int = 0  # Publishes in a transaction.
    prefetch: int = 0
    ack_every: int = 0  # Zero for auto-ack.
    publish_rate: float = 0
    consume_rate: float = 0
    publish_limit: int = 0
    consume_limit: int = 0
    # Tells this load's messages from whatever else is in its queues.
    run_id: int = field(default_factory=lambda: 1 + secrets.randbelow(0xFFFF))


def declare(client: Client, load: Load) -> None:
    if load.exchange and not load.exchange.startswith("amq."):
        exchange = commands.Exchange.Declare(
            0, load.exchange, load.exchange_type, durable=True, arguments=load.exchange_arguments
        )
        client.call(exchange, commands.Exchange.DeclareOk)
    for queue in load.queues:
        declare_queue(client, queue, load.exchange)


def declare_queue(client: Client, queue: Queue, exchange: str) -> None:
    method = commands.Queue.Declare(
        queue=queue.name, durable=queue.durable, auto_delete=queue.auto_delete, arguments=queue.arguments
    )
    client.call(method, commands.Queue.DeclareOk)
    for key in queue.binding_keys:
        binding = commands.Queue.Bind(0, queue.name, exchange, key, arguments=queue.binding_arguments)
        client.call(binding, commands.Queue.BindOk)


def count_queued(client: Client, load: Load) -> int:
    questions = (commands.Queue.Declare(queue=queue.name, passive=True) for queue in load.queues)
    return sum(client.call(question, commands.Queue.DeclareOk).message_count or 0 for question in questions)


def delete_queues(client: Client, load: Load) -> None:
    for queue in load.queues:
        client.call(commands.Queue.Delete(queue=queue.name), commands.Queue.DeleteOk)
