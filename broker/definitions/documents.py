"""Reads definitions files, as RabbitMQ 3.5 to 4.x write them and as people do."""

import codecs
import functools
import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any, Final, Literal, NamedTuple

import msgspec

from broker.definitions.accounts import Tags

SIZE_MAX: Final = 128 * 2**20
DIGEST_PARAMETER: Final = "imported_definition_hash"  # Of the last import that is skipped if unchanged.
# Erlang writes an empty mapping as [], and some releases write any mapping as pairs.
Mapping = dict[str, Any] | list[tuple[str, Any]] | None


class NotDefinitions(Exception):
    """It is not even a JSON object."""


class Document(NamedTuple):
    name: str  # For messages, where there are several.
    parts: dict[str, msgspec.Raw]  # Decoded entry by entry, since a large file would take long.


class Entry(msgspec.Struct, kw_only=True, gc=False):
    pass


class UserEntry(Entry):
    name: str
    password: str | None = None
    password_hash: str | None = None
    hashing_algorithm: str | None = None
    tags: Tags | None = None
    limits: Mapping = None


class VhostMetadata(Entry, kw_only=True):
    description: str | None = None
    tags: Tags | None = None
    default_queue_type: str | None = None
    protected_from_deletion: bool | None = None


class VhostEntry(VhostMetadata):
    name: str
    metadata: VhostMetadata | tuple[()] | None = None
    limits: Mapping = None
    tracing: bool | None = None


class InVhost(Entry, kw_only=True):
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


class GlobalParameterEntry(Entry):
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
    priority: int | float = 0


class WithArguments(InVhost, kw_only=True):
    arguments: Mapping = None
    exact_arguments: bytes | None = None  # See `exact`.


class QueueEntry(WithArguments):
    name: str
    type: str | None = None
    durable: bool = True
    auto_delete: bool = False


class ExchangeEntry(WithArguments):
    name: str
    type: str
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False


class BindingEntry(WithArguments):
    source: str
    destination: str
    destination_type: Literal["queue", "exchange"]
    routing_key: str = ""
    exact_routing_key: bytes | None = None


# Each comes after those that it refers to.
SECTIONS: Final[dict[str, type[Entry]]] = {
    "users": UserEntry,
    "vhosts": VhostEntry,
    "permissions": PermissionEntry,
    "topic_permissions": TopicPermissionEntry,
    "global_parameters": GlobalParameterEntry,
    "exchanges": ExchangeEntry,
    "queues": QueueEntry,
    "bindings": BindingEntry,
    "policies": PolicyEntry,
    "parameters": ParameterEntry,
}


def read(data: bytes, name: str = "") -> Document:
    if len(data) > SIZE_MAX:
        raise NotDefinitions(f"definitions may be at most {SIZE_MAX >> 20} MiB")
    if not data or data.isspace():
        raise NotDefinitions("the definitions are empty")
    try:
        return Document(name, msgspec.json.decode(data.decode("utf-8-sig"), type=dict[str, msgspec.Raw]))
    except UnicodeError:
        raise NotDefinitions("the definitions are not UTF-8 text; save them as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        cause = re.sub(r"byte (\d+)", lambda at: f"line {_line_at(data, int(at[1]))}", str(error))
        raise NotDefinitions(f"the definitions are not a JSON object: {cause}") from None


def digest(parsed: Iterable[Document], algorithm: str) -> str:
    content = msgspec.json.encode([document.parts for document in parsed])
    return hashlib.new("sha1" if algorithm == "sha" else algorithm, content).hexdigest()


def _line_at(data: bytes, offset: int) -> int:
    return data.removeprefix(codecs.BOM_UTF8).count(b"\n", 0, offset) + 1


@functools.cache
def fields_of(kind: type[Entry]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.encode_name: field for field in msgspec.structs.fields(kind)}


def faults(given: dict[str, Any], kind: type[Entry]) -> Iterator[str]:
    """All that keeps it from being such an entry. A conversion names only the first."""
    for name, field in fields_of(kind).items():
        if name in given:
            try:
                msgspec.convert(given[name], field.type, strict=False)
            except msgspec.ValidationError as error:
                yield f"`{name}`: {str(error).replace('`$.', '`')}"
        elif field.required:
            yield f"`{name}` is missing"
