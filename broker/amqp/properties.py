"""A message's property list, for the few features that must look inside it or change it.

Changing one property, or one header, leaves every other byte as the publisher sent it.
"""

from collections.abc import Mapping
from typing import Any, Final

from pamqp.commands import Basic

from broker.amqp import tables

_WIDTHS: Final = {"octet": 1, "timestamp": 8}
_LAYOUT: Final = [
    (
        "type" if name == "message_type" else name,
        Basic.Properties.flags[name],
        Basic.Properties.amqp_type(name),
    )
    for name in Basic.Properties.attributes()
]
NAMES: Final = tuple(name for name, _, _ in _LAYOUT)


class Properties:
    """`values` holds those that are present: numbers as ints, and strings and headers as bytes."""

    __slots__ = ("values",)

    def __init__(self, encoded: bytes = b"\0\0") -> None:
        """`encoded` has passed the scanner's check."""
        self.values: dict[str, Any] = {}
        present, at = int.from_bytes(encoded[:2]), 2
        for name, flag, kind in _LAYOUT:
            if not present & flag:
                continue
            start = at + _WIDTHS.get(kind, 4 if kind == "table" else 1)
            number = int.from_bytes(encoded[at:start])
            at = start if kind in _WIDTHS else start + number
            self.values[name] = number if kind in _WIDTHS else encoded[start:at]

    def headers(self) -> tables.Table:
        return tables.decode(self.values.get("headers", b""))

    def set_headers(self, headers: Mapping[str, Any]) -> None:
        self.values["headers"] = tables.encode(headers)

    def encode(self) -> bytes:
        """Raises ValueError or OverflowError for a value that does not fit its field."""
        present, parts = 0, []
        for name, flag, kind in _LAYOUT:
            if (value := self.values.get(name)) is None:
                continue
            present |= flag
            if kind in _WIDTHS:
                parts.append(value.to_bytes(_WIDTHS[kind]))
            else:
                parts.append(tables.long_string(value) if kind == "table" else tables.short_string(value))
        return present.to_bytes(2) + b"".join(parts)


def header(encoded: bytes, name: str) -> tables.Field | None:
    """Costs next to nothing for a message that does not have it."""
    return Properties(encoded).headers().get(name) if name.encode() in encoded else None


def with_headers(encoded: bytes, added: Mapping[str, Any]) -> bytes:
    properties = Properties(encoded)
    properties.set_headers({**properties.headers(), **added})
    return properties.encode()
