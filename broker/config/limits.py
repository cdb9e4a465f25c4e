"""Sizes and resource limits, spelled alike in files and on the command line.

The parsers raise ValueError, with a text that says what was expected.
"""

import re
from decimal import Decimal

import msgspec

from broker.config.errors import quoted

BYTES_MAX = 2**63 - 1
_DECIMAL_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12, "pb": 10**15}
_BINARY_UNITS = {
    prefix + suffix: 1024**power for power, prefix in enumerate("kmgtp", 1) for suffix in ("", "i", "ib")
}
_UNITS = _DECIMAL_UNITS | _BINARY_UNITS


class Limit(msgspec.Struct, frozen=True):
    """A number of bytes if `absolute` is set, else a share of the machine's memory."""

    relative: float | None = None
    absolute: int | None = None

    def in_bytes(self, total_memory: int) -> int:
        if self.absolute is not None:
            return self.absolute
        return int(total_memory * (self.relative or 0))


def parse_bytes(text: str, *, binary: bool = False) -> int:
    """'50MB' is 50 * 10^6, while '50MiB', '50Mi' and '50M' are 50 * 2^20. With `binary`, all are."""
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS or ("." in match[1] and _UNITS[match[2]] == 1):
        raise ValueError(f"{quoted(text)} is not a size, such as 1048576, 500MB or 2GiB")
    unit = match[2].removesuffix("b") if binary else match[2]
    size = int(Decimal(match[1]) * _UNITS[unit])
    if size > BYTES_MAX:
        raise ValueError(f"{quoted(text)} is more than {BYTES_MAX} bytes")
    return size


def parse_ratio(text: str, maximum: float = 1) -> float:
    is_number = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?", text.strip()[:100])
    if not is_number or len(text) > 100 or float(text) > maximum:
        raise ValueError(f"{quoted(text)} is not a number from 0 to {maximum}, such as 0.5")
    return float(text)


def parse_memory_watermark(text: str, *, absolute: bool = False) -> Limit:
    """As `set_vm_memory_high_watermark [absolute] TEXT` takes it."""
    return Limit(absolute=parse_bytes(text)) if absolute else Limit(relative=parse_ratio(text))


def parse_disk_free_limit(text: str, *, relative: bool = False) -> Limit:
    """As `set_disk_free_limit [mem_relative] TEXT` takes it. It may be several times the memory."""
    return Limit(relative=parse_ratio(text, 1000)) if relative else Limit(absolute=parse_bytes(text))
