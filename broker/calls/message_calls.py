"""Calls that let a user of the HTTP API act as a client, and look at messages. Workers serve them."""

import msgspec

from broker.definitions.records import Binding, Exchange, Queue
from broker.ipc.control import Request


class ShownMessage(msgspec.Struct, frozen=True):
    exchange: bytes
    key: bytes
    properties: bytes
    body: bytes  # Perhaps only its beginning.
    body_size: int
    redelivered: bool
    enqueued_ms: int


class Shown(msgspec.Struct, frozen=True):
    messages: list[ShownMessage]
    ready: int  # In the queue, afterwards.


class Replayed(msgspec.Struct, frozen=True):
    destinations: dict[str, int]
    skipped: dict[str, int]  # By reason.


# To any worker


class Publish(Request[bool], frozen=True):
    """Answered, with whether it was routed, once every queue has it safely."""

    vhost: str
    user: str
    exchange: str
    key: bytes
    properties: bytes
    body: bytes


class Declare(Request[bool], frozen=True):
    """Answered with whether it is new."""

    vhost: str
    user: str
    wanted: Queue | Exchange


class Bind(Request[None], frozen=True):
    vhost: str
    user: str
    binding: Binding
    is_bound: bool


class TryRoute(Request[list[str]], frozen=True):
    vhost: str
    exchange: str
    key: bytes
    properties: bytes


# To the queue's owner


class GetMessages(Request[Shown], frozen=True):
    vhost: str
    user: str
    queue: str
    count: int
    truncate: int
    outcome: int  # How they are settled.


class Browse(Request[Shown], frozen=True):
    vhost: str
    user: str | None  # None: the broker's own look, which needs no permission.
    queue: str
    offset: int
    count: int
    truncate: int


class ReplayDeadLetters(Request[Replayed], frozen=True):
    vhost: str
    user: str
    queue: str
    count: int
