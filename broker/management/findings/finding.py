"""A finding, and the words that they share."""

from collections.abc import Callable, Iterator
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


class OfNodes(msgspec.Struct, frozen=True):
    """What nodes and their machines do."""


class OfVhost(msgspec.Struct, frozen=True):
    """The names and figures of its queues and exchanges."""

    vhost: str


class OfClient(msgspec.Struct, frozen=True):
    """A user's connections, channels and consumers."""

    user: str


class OfMessages(msgspec.Struct, frozen=True):
    """Anything taken from a message in a queue, or from one that `sender` published to an exchange."""

    source: Subject
    sender: str | None = None
    key: str = ""


Secret = OfNodes | OfVhost | OfClient | OfMessages


class Guarded(msgspec.Struct, frozen=True):
    """Words for those who may see `secret`, and what the rest read in their place."""

    secret: Secret
    text: "Text"
    otherwise: str = ""


Text = str | Guarded | list["Text"]


def _spell(text: Text, may_see: Callable[[Secret], bool]) -> str:
    if isinstance(text, Guarded):
        return _spell(text.text, may_see) if may_see(text.secret) else text.otherwise
    return text if isinstance(text, str) else "".join(_spell(part, may_see) for part in text)


def _secrets(text: Text) -> Iterator[Secret]:
    if isinstance(text, Guarded):
        yield text.secret
        yield from _secrets(text.text)
    elif isinstance(text, list):
        for part in text:
            yield from _secrets(part)


class Finding(msgspec.Struct):
    """Its plain words may tell only what anyone who sees its object may know. The rest are Guarded."""

    kind: str
    severity: str
    summary: Text
    remedy: Text
    object: Subject
    node: str
    weight: float = 0  # Orders those of one kind.
    user: str | None = None  # Whose connection or channel the object is.
    id: str = ""
    since: int = 0

    @property
    def secret(self) -> Secret | None:
        """What it takes to be told at all. An alarm stops everyone's publishers, so it takes nothing."""
        if self.user is not None:
            return OfClient(self.user)
        if self.object.vhost is not None:
            return OfVhost(self.object.vhost)
        return None if self.kind == "alarm" else OfNodes()

    def secrets(self) -> set[Secret]:
        """Those in its words."""
        return set(_secrets([self.summary, self.remedy]))

    def row(self, may_see: Callable[[Secret], bool] = lambda _: True) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "severity": self.severity,
            "summary": _spell(self.summary, may_see),
            "remedy": _spell(self.remedy, may_see),
            "object": msgspec.structs.asdict(self.object),
            "node": self.node,
            "id": self.id,
            "since": self.since,
        }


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
