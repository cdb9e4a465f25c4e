"""The shapes of a definitions file, as RabbitMQ 3.5 to 4.x write it and as people do."""

import codecs
import re
from collections.abc import Iterator
from typing import Any, Final, Literal, TypeVar

import msgspec

from broker.amqp.errors import PreconditionFailed
from broker.definitions.accounts import Tags

SIZE_MAX: Final = 128 * 2**20
# Erlang writes an empty mapping as [], and some releases write any mapping as pairs.
Mapping = dict[str, Any] | list[tuple[str, Any]] | None
E = TypeVar("E")


class NotDefinitions(Exception):
    """It is not even a JSON object."""


class UserEntry(msgspec.Struct):
    name: str
    password: str | None = None
    password_hash: str | None = None
    hashing_algorithm: str | None = None
    tags: Tags | None = None
    limits: Mapping = None


class VhostMetadata(msgspec.Struct, kw_only=True):
    description: str | None = None
    tags: Tags | None = None
    default_queue_type: str | None = None


class VhostEntry(VhostMetadata):
    name: str
    metadata: VhostMetadata | tuple[()] | None = None
    limits: Mapping = None
    tracing: bool | None = None


class InVhost(msgspec.Struct, kw_only=True):
    vhost: str


class PermissionEntry(InVhost):
    user: str
    configure: str
    write: str
    read: str


class TopicPermissionEntry(InVhost):
    user: str
    exchange: str
    write: str
    read: str


class GlobalParameterEntry(msgspec.Struct):
    name: str
    value: Any


class ParameterEntry(InVhost):
    component: str
    name: str
    value: Any


class PolicyEntry(InVhost):
    name: str
    pattern: str
    definition: Mapping
    apply_to: str | None = msgspec.field(default=None, name="apply-to")
    priority: int = 0


class QueueEntry(InVhost):
    name: str
    type: str | None = None
    durable: bool = True
    auto_delete: bool = False
    arguments: Mapping = None


class ExchangeEntry(InVhost):
    name: str
    type: str
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False
    arguments: Mapping = None


class BindingEntry(InVhost):
    source: str
    destination: str
    destination_type: Literal["queue", "exchange"]
    routing_key: str = ""
    arguments: Mapping = None


def parse(data: bytes) -> dict[str, Any]:
    if len(data) > SIZE_MAX:
        raise NotDefinitions(f"definitions may be at most {SIZE_MAX >> 20} MiB")
    if not data.strip():
        raise NotDefinitions("the definitions are empty")
    try:
        return msgspec.json.decode(data.decode("utf-8-sig"), type=dict[str, Any])
    except UnicodeError:
        raise NotDefinitions("the definitions are not UTF-8 text; save them as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        cause = re.sub(r"byte (\d+)", lambda at: f"line {_line_at(data, int(at[1]))}", str(error))
        raise NotDefinitions(f"the definitions are not a JSON object: {cause}") from None


def _line_at(data: bytes, offset: int) -> int:
    return data.removeprefix(codecs.BOM_UTF8).count(b"\n", 0, offset) + 1


def entries(
    document: dict[str, Any], section: str, kind: type[E], vhost: str | None
) -> Iterator[tuple[str, E]]:
    """Each with the words that locate it. `vhost` replaces the vhost that an entry names."""
    items = document.get(section) or []
    if not isinstance(items, list):
        raise PreconditionFailed(f"'{section}' must be a list")
    for position, item in enumerate(items):
        name = isinstance(item, dict) and (item.get("name") or item.get("user") or item.get("destination"))
        place = f"{section}[{position}]" + (f" '{str(name)[:255]}'" if name else "")
        try:
            if vhost is not None and isinstance(item, dict):
                item = item | {"vhost": vhost}
            yield place, msgspec.convert(item, kind, strict=False)
        except msgspec.ValidationError as error:
            raise PreconditionFailed(f"{place}: {str(error).replace('`$.', '`')}") from None
