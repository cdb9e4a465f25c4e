"""What the endpoints for exchanges, queues and bindings share."""

from typing import Any

import msgspec

from broker.management.answering import Refusal
from broker.management.api.call import Call

Table = dict[str, Any] | tuple[()]  # PHP and Erlang write an empty map as [].


class Conditions(msgspec.Struct, rename="kebab"):
    if_empty: bool = False
    if_unused: bool = False


def exchange_named(name: str) -> str:
    return "" if name == "amq.default" else name


async def require_existing(call: Call, vhost: str, kind: str, name: str) -> None:
    """For requests that act on an object, whose 404 has words of its own."""
    if not await call.perform("has_object", vhost=vhost, kind=kind, name=name):
        raise Refusal(404, f"{kind}_not_found")
