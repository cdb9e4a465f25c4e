"""Methods to and from bytes, by pamqp's description of each.

pamqp is a client's codec: it refuses names that RabbitMQ takes, and text that is not UTF-8.
So its classes supply the fields and their types, and its checks are not run.
"""

import struct
from typing import Any, Final, cast

from pamqp import commands
from pamqp.base import Frame as Method

from broker.amqp import tables
from broker.amqp.errors import AmqpError, FrameError, IllegalSyntax

PROTOCOL_HEADER: Final = b"AMQP\x00\x00\x09\x01"
HEARTBEAT: Final = b"\x08\x00\x00\x00\x00\x00\x00\xce"
_NUMBERS: Final = {
    "octet": struct.Struct(">B"),
    "short": struct.Struct(">H"),
    "long": struct.Struct(">I"),
    "longlong": struct.Struct(">Q"),
}
_FRAME_START: Final = struct.Struct(">BHII")
# These short strings may be any bytes. The others are names, which must be text.
_BINARY_FIELDS: Final = frozenset({"routing_key", "consumer_tag", "reply_text"})
_METHODS: Final = cast(dict[int, type[Method]], commands.INDEX_MAPPING)
_FIELDS: Final = {
    method: [(name, method.amqp_type(name)) for name in method.attributes()] for method in _METHODS.values()
}


# AMQP 0-8's, which some clients still send first. RabbitMQ grants ticket 1.
ACCESS_REQUEST: Final = struct.pack(">HH", 30, 10)


def encode_access_request_ok(channel: int) -> bytes:
    return _FRAME_START.pack(1, channel, 6, 30 << 16 | 11) + b"\0\1\xce"


def label(method: type[Method] | Method) -> str:
    """As replies and logs spell it, such as queue.declare."""
    return method.name.lower()


def decode(payload: bytes) -> Method:
    """Long strings and tables stay bytes. Tables are checked."""
    index = int.from_bytes(payload[:4])
    kind = _METHODS.get(index)
    if kind is None:
        raise FrameError(f"unknown method {index >> 16}.{index & 0xFFFF}")
    method = kind.__new__(kind)
    try:
        whole = _read_fields(method, payload) == len(payload)
    except (struct.error, IndexError):
        whole = False
    if not whole:
        raise FrameError(f"cannot decode the arguments of '{label(kind)}'")
    return method


def _read_fields(method: Method, payload: bytes) -> int:
    at, bit = 4, 0
    value: Any
    for name, kind in _FIELDS[type(method)]:
        if kind == "bit":
            at += not bit
            value, bit = bool(payload[at - 1] >> bit & 1), bit + 1
        else:
            value, at, bit = *_read_field(payload, at, name, kind), 0
        setattr(method, name, value)
    return at


def _read_field(payload: bytes, at: int, name: str, kind: str) -> tuple[Any, int]:
    if number := _NUMBERS.get(kind):
        return number.unpack_from(payload, at)[0], at + number.size
    length = _NUMBERS["octet" if kind == "shortstr" else "long"]
    end = at + length.size + length.unpack_from(payload, at)[0]
    if end > len(payload):
        raise IndexError
    data = payload[at + length.size : end]
    if kind == "table":
        tables.decode_arguments(data)
    if kind != "shortstr":
        return data, end
    try:
        return (tables.to_text(data) if name in _BINARY_FIELDS else data.decode()), end
    except UnicodeDecodeError as error:
        raise IllegalSyntax(f"the {name} name {data!r} is not UTF-8") from error


def encode(channel: int, method: type[Method], **values: Any) -> bytes:
    """A whole frame. Fields that are left out are zero or empty. A table is a mapping."""
    arguments, bit = bytearray(), 0
    for name, kind in _FIELDS[method]:
        value = values.get(name)
        if kind == "bit":
            arguments += b"" if bit else b"\0"
            arguments[-1] |= bool(value) << bit
        else:
            arguments += _encode_field(kind, value)
        bit = bit + 1 if kind == "bit" else 0
    return b"%b%b\xce" % (_FRAME_START.pack(1, channel, 4 + len(arguments), method.index), bytes(arguments))


def _encode_field(kind: str, value: Any) -> bytes:
    if number := _NUMBERS.get(kind):
        return number.pack(value or 0)
    data = tables.encode(value or {}) if kind == "table" else tables.to_bytes(value or "")
    if kind != "shortstr":
        return tables.long_string(data)
    if len(data) > 255:
        # Only a reply text can be this long. Clients decode it, so no character may be cut in two.
        data = data[:252].decode(errors="ignore").encode() + b"..."
    return tables.short_string(data)


def encode_close(channel: int, error: AmqpError, method_index: int = 0) -> bytes:
    """channel.close, or connection.close for channel 0."""
    return encode(
        channel,
        commands.Channel.Close if channel else commands.Connection.Close,
        reply_code=error.reply_code,
        reply_text=error.reply_text,
        class_id=method_index >> 16,
        method_id=method_index & 0xFFFF,
    )
