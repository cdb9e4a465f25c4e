"""A message's property list, for the few features that must look inside it or change it.

Changing one property, or one header, leaves every other byte as the publisher sent it.
"""

import functools
from collections.abc import Container, Mapping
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


@functools.lru_cache(maxsize=256)
def _present(flags: int) -> list[tuple[str, int, bool]]:
    """The name of each, the width of the number in front, and whether that number is a length."""
    return [
        (name, _WIDTHS.get(kind, 4 if kind == "table" else 1), kind not in _WIDTHS)
        for name, flag, kind in _LAYOUT
        if flags & flag
    ]


class Properties:
    """`values` holds those that are present: numbers as ints, and strings and headers as bytes."""

    __slots__ = ("values",)

    def __init__(self, encoded: bytes = b"\0\0") -> None:
        """`encoded` has passed the scanner's check."""
        self.values: dict[str, Any] = {}
        at = 2
        for name, width, is_sized in _present(encoded[0] << 8 | encoded[1]):
            start = at + width
            number = int.from_bytes(encoded[at:start])
            at = start + number if is_sized else start
            self.values[name] = encoded[start:at] if is_sized else number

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


def without_headers(encoded: bytes, names: Container[str]) -> bytes:
    properties = Properties(encoded)
    properties.set_headers({name: one for name, one in properties.headers().items() if name not in names})
    return properties.encode()
