"""Records as the plain data that listings and exports show, under RabbitMQ's field names."""

import base64
import math
from decimal import Decimal
from typing import Any, Final

from broker.amqp import tables
from broker.amqp.errors import PreconditionFailed
from broker.definitions.kinds import KINDS
from broker.definitions.records import (
    Binding,
    Exchange,
    GlobalParameter,
    Parameter,
    Permission,
    Policy,
    Queue,
    TopicPermission,
    User,
    Vhost,
)

Row = dict[str, Any]
ARGUMENTS_SIZE_MAX: Final = 131_072
_TYPE_FIELDS: Final = {kind: tables.decode(tables.encode({"x-queue-type": kind})) for kind in KINDS}


def text(value: bytes | str) -> str:
    """What is not UTF-8 is spelled out."""
    return (value if isinstance(value, bytes) else tables.to_bytes(value)).decode(errors="backslashreplace")


def table(encoded: bytes, *, typed: bool = False) -> Any:
    """A mapping, or with `typed` a list of [name, type, value]."""
    return _table(tables.decode(encoded), typed)


def _table(fields: tables.Table, typed: bool) -> Any:
    if typed:
        return [[text(name), tables.TYPE_NAMES[one.type], _value(one, typed)] for name, one in fields.items()]
    return {text(name): _value(one, typed) for name, one in fields.items()}


def _value(field: tables.Field, typed: bool) -> Any:
    match field.value:
        case dict():
            return _table(field.value, typed)
        case list() if typed:
            return [[tables.TYPE_NAMES[item.type], _value(item, typed)] for item in field.value]
        case list():
            return [_value(item, typed) for item in field.value]
        case str() | bytes():
            return text(field.value)
        case Decimal():
            return float(field.value)
        case float() if not math.isfinite(field.value):
            return str(field.value)
    return field.value


def _with_timestamps(value: Any) -> Any:
    """No other type of field holds the largest numbers."""
    if isinstance(value, dict):
        return {name: _with_timestamps(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_timestamps, value))
    return tables.timestamp(value) if isinstance(value, int) and 2**63 <= value < 2**64 else value


def encoded_table(values: dict[str, Any] | None) -> bytes:
    try:
        encoded = tables.encode(_with_timestamps(values)) if values else b""
    except RecursionError:
        raise PreconditionFailed(f"invalid arguments: {tables.too_deep().reason}") from None
    except ValueError as error:
        raise PreconditionFailed(f"invalid arguments: {error}") from None
    if len(encoded) > ARGUMENTS_SIZE_MAX:
        raise PreconditionFailed(f"the arguments are larger than {ARGUMENTS_SIZE_MAX} bytes")
    return encoded


def _fields(record: object, *names: str) -> Row:
    return {name: getattr(record, name) for name in names}


def user(record: User) -> Row:
    return _fields(record, "name", "hashing_algorithm", "tags", "limits") | {
        "password_hash": base64.b64encode(record.password_hash).decode()
    }


def vhost(record: Vhost) -> Row:
    metadata = _fields(record, "description", "tags")
    if record.default_queue_type:
        metadata["default_queue_type"] = record.default_queue_type
    if record.protected:
        metadata["protected_from_deletion"] = True
    return {"name": record.name, **metadata, "metadata": metadata}


def permission(record: Permission) -> Row:
    return _fields(record, "user", "vhost", "configure", "write", "read")


def topic_permission(record: TopicPermission) -> Row:
    return _fields(record, "user", "vhost", "exchange", "write", "read")


def policy(record: Policy) -> Row:
    return _fields(record, "vhost", "name", "pattern") | {
        "apply-to": record.apply_to,
        "definition": record.definition,
        "priority": record.full_priority,
    }


def parameter(record: Parameter) -> Row:
    return _fields(record, "vhost", "component", "name", "value")


def global_parameter(record: GlobalParameter) -> Row:
    return _fields(record, "name", "value")


def queue_arguments(record: Queue) -> bytes:
    """They always name its type, as RabbitMQ's do."""
    return tables.encode({**tables.decode(record.arguments), "x-queue-type": record.type})


def queue(record: Queue, *, typed: bool = False) -> Row:
    fields = tables.decode(record.arguments) | _TYPE_FIELDS[record.type]
    return _fields(record, "name", "vhost", "type", "durable", "auto_delete") | {
        "arguments": _table(fields, typed)
    }


def exchange(record: Exchange, *, typed: bool = False) -> Row:
    return _fields(record, "name", "vhost", "type", "durable", "auto_delete", "internal") | {
        "arguments": table(record.arguments, typed=typed)
    }


def binding(record: Binding, *, typed: bool = False) -> Row:
    return _fields(record, "source", "vhost", "destination", "destination_type") | {
        "routing_key": text(record.routing_key),
        "arguments": table(record.arguments, typed=typed),
    }
