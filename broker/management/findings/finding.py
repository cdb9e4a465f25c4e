"""A finding, and the words that they share."""

from typing import Any, Final

import msgspec

CRITICAL: Final = "critical"
WARNING: Final = "warning"
SHORT_WINDOW: Final = 3
WINDOW: Final = 6
LONG_WINDOW: Final = 12


class Subject(msgspec.Struct, frozen=True):
    type: str
    vhost: str | None
    name: str


class Finding(msgspec.Struct):
    kind: str
    severity: str
    summary: str
    remedy: str
    object: Subject
    node: str
    weight: float = 0  # Orders those of one kind.
    id: str = ""
    since: int = 0

    def row(self) -> dict[str, Any]:
        return {name: value for name, value in msgspec.to_builtins(self).items() if name != "weight"}


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def per_second(rate: float) -> str:
    return f"{rate:,.0f} a second" if rate >= 10 else f"{rate:.1f} a second"


def duration(seconds: float) -> str:
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(seconds / length, unit)
    return counted(max(seconds, 1), "second")


def size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"
