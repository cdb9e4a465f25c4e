"""Field tables, decoded so that each value keeps its type and its bytes.

pamqp's own table codec changes integer widths and key order, and has no nesting limit.
A table here is its fields' bytes, without the length in front; b"" is the empty table.
"""

import struct
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Final, NamedTuple

from broker.amqp.errors import FrameError
from broker.native.tables import TABLE_DEPTH_MAX, count_values

# Python decodes a method's tables, even before a login, and other clients wait meanwhile.
ARGUMENT_VALUES_MAX: Final = 2048
_NUMBERS: Final = {
    letter: struct.Struct(">" + code) for letter, code in zip("tbBsuIilLfdT", "?bBhHiIqqfdQ", strict=True)
}
_LENGTH: Final = struct.Struct(">I")
_DECIMAL: Final = struct.Struct(">Bi")
INTEGER_TYPES: Final = frozenset("bBsuIilL")
# RabbitMQ's words for the types, which its replies and listings use.
TYPE_NAMES: Final = {
    "t": "bool",
    "b": "byte",
    "B": "unsignedbyte",
    "s": "short",
    "u": "unsignedshort",
    "I": "signedint",
    "i": "unsignedint",
    "l": "long",
    "L": "long",
    "f": "float",
    "d": "double",
    "D": "decimal",
    "S": "longstr",
    "x": "binary",
    "T": "timestamp",
    "A": "array",
    "F": "table",
    "V": "void",
}


class Field(NamedTuple):
    type: str
    value: Any  # An array is a list of Fields, and a table is a Table.
    encoded: bytes | memoryview  # With the type letter.

    @property
    def plain(self) -> Any:
        if self.type == "F":
            return plain(self.value)
        return [item.plain for item in self.value] if self.type == "A" else self.value


Table = dict[str, Field]


def to_text(data: bytes | memoryview) -> str:
    """Reversible with `to_bytes`, also for what is not UTF-8."""
    return str(data, errors="surrogateescape", encoding="utf-8")


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def short_string(data: bytes) -> bytes:
    if len(data) > 255:
        raise ValueError(f"{to_text(data[:40])!r}... is longer than 255 bytes")
    return b"%c%b" % (len(data), data)


def long_string(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def timestamp(seconds: int) -> Field:
    return Field("T", seconds, b"T" + _NUMBERS["T"].pack(seconds))


def too_deep() -> FrameError:
    return FrameError(f"a field table is nested more than {TABLE_DEPTH_MAX} deep")


def decode(table: bytes) -> Table:
    """Raises FrameError. Of a repeated key, the first counts."""
    try:
        return _decode_table(memoryview(table), 1)
    except (struct.error, IndexError) as error:
        raise FrameError("a field table is cut short") from error


def decode_arguments(table: bytes) -> Table:
    if (values := count_values(table)) > ARGUMENT_VALUES_MAX:
        raise FrameError(f"a field table has {values} values, and the limit is {ARGUMENT_VALUES_MAX}")
    return decode(table)


def plain(table: Table) -> dict[str, Any]:
    return {name: field.plain for name, field in table.items()}


def _decode_table(data: memoryview, depth: int) -> Table:
    fields: Table = {}
    at = 0
    while at < len(data):
        value_at = at + 1 + data[at]
        field = _decode_field(data, value_at, depth)
        fields.setdefault(to_text(data[at + 1 : value_at]), field)
        at = value_at + len(field.encoded)
    return fields


def _decode_field(data: memoryview, start: int, depth: int) -> Field:
    letter, at = chr(data[start]), start + 1
    value: Any
    if number := _NUMBERS.get(letter):
        (value,), end = number.unpack_from(data, at), at + number.size
    elif letter == "V":
        value, end = None, at
    elif letter == "D":
        places, digits = _DECIMAL.unpack_from(data, at)
        value, end = Decimal(digits).scaleb(-places), at + _DECIMAL.size
    elif letter in "SxAF":
        end = at + _LENGTH.size + _LENGTH.unpack_from(data, at)[0]
        if end > len(data):
            raise IndexError
        value = _decode_sized(letter, data[at + _LENGTH.size : end], depth)
    else:
        raise FrameError(f"a field table has a value of unknown type {letter!r}")
    return Field(letter, value, data[start:end])


def _decode_sized(letter: str, content: memoryview, depth: int) -> Any:
    if letter in "Sx":
        return to_text(content) if letter == "S" else bytes(content)
    if depth == TABLE_DEPTH_MAX:
        raise too_deep()
    if letter == "F":
        return _decode_table(content, depth + 1)
    items, at = [], 0
    while at < len(content):
        items.append(_decode_field(content, at, depth + 1))
        at += len(items[-1].encoded)
    return items


def encode(table: Mapping[str, Any], depth: int = 1) -> bytes:
    """Takes Fields, which keep their bytes, and plain values. Raises ValueError."""
    return b"".join(short_string(to_bytes(name)) + _encode(value, depth) for name, value in table.items())


def _encode(value: Any, depth: int) -> bytes:
    match value:
        case Field():
            return bytes(value.encoded)
        case None:
            return b"V"
        case bool():
            return b"t%c" % value
        case int() if -(2**63) <= value < 2**63:
            return b"l" + _NUMBERS["l"].pack(value)
        case float():
            return b"d" + _NUMBERS["d"].pack(value)
        case str():
            return b"S" + long_string(to_bytes(value))
        case bytes():
            return b"x" + long_string(value)
        case Mapping() | list() | tuple() if depth == TABLE_DEPTH_MAX:
            raise ValueError(too_deep().reason)
        case Mapping():
            return b"F" + long_string(encode(value, depth + 1))
        case list() | tuple():
            return b"A" + long_string(b"".join(_encode(item, depth + 1) for item in value))
    raise ValueError(f"{value!r} cannot go in a field table")
