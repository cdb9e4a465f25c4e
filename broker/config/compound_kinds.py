"""The types of values that take several lines of rabbitmq.conf, or a list or tuple in Erlang."""

import re
from collections.abc import Sequence
from typing import Any

from broker.config.conf_file import Entry
from broker.config.errors import ConfigError
from broker.config.kinds import (
    Flag,
    Integer,
    Kind,
    Name,
    Pattern,
    Text,
    located,
    term_list,
    term_text,
)
from broker.config.limits import Limit, parse_disk_free_limit, parse_memory_watermark
from broker.config.settings import Permissions
from broker.config.terms import Atom, Binary, Term

PERMISSIONS = ("configure", "write", "read")


def _by_last_word(entries: Sequence[Entry]) -> dict[str, Entry]:
    return {entry.words[-1]: entry for entry in entries}


def _says_none(entries: Sequence[Entry], bare_key: str, item_hint: str) -> bool:
    """As in RabbitMQ, `key = none` beats every `key.item` line, wherever it stands."""
    bare = next((entry for entry in entries if entry.key == bare_key), None)
    if bare and bare.text.lower() != "none":
        raise ConfigError(f"{bare.key} can only be none; write {bare.key}.{item_hint}", bare.origin)
    return bare is not None


def pairs(term: Term) -> list[tuple[str, Term]]:
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in term_list(term)):
        raise ValueError("expected a list of {name, value} pairs")
    return [(Name().from_term(name), value) for name, value in term]


class ListOf(Kind):
    """`key.<n> = item` lines in the order of <n>. `key = none` is the empty list."""

    def __init__(self, item: Kind, bare_key: str = "") -> None:
        self._item, self._bare_key = item, bare_key
        self.description = item.description

    def from_entries(self, entries: Sequence[Entry]) -> tuple[Any, ...]:
        if _says_none(entries, self._bare_key, "1 = ..."):
            return ()
        ordered = sorted(entries, key=_place)
        return tuple(dict.fromkeys(located(entry, self._item.parse) for entry in ordered))

    def from_term(self, term: Term) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(map(self._item.from_term, term_list(term))))

    def to_term(self, value: Sequence[Any]) -> Term:
        return [self._item.to_term(item) for item in value]


def _place(entry: Entry) -> tuple[int, str]:
    name = entry.words[-1]
    return (int(name), "") if re.fullmatch("[0-9]+", name) else (-1, "" if name == "default" else name)


class NameSet(ListOf):
    """`key.<name> = true` lines."""

    def __init__(self, spelling: type[str], bare_key: str = "") -> None:
        super().__init__(Name(spelling), bare_key)
        self.description = Flag.description

    def from_entries(self, entries: Sequence[Entry]) -> tuple[str, ...]:
        if _says_none(entries, self._bare_key, "<name> = true"):
            return ()
        return tuple(entry.words[-1] for entry in entries if located(entry, Flag().parse))


class MemoryWatermark(Kind):
    """`.absolute` beats `.relative`, as in RabbitMQ."""

    description = "0 to 1; size"

    def from_entries(self, entries: Sequence[Entry]) -> Any:
        given = _by_last_word(entries)
        absolute = "absolute" in given
        return located(
            given["absolute" if absolute else "relative"], lambda text: self._limit(text, absolute)
        )

    def from_term(self, term: Term) -> Limit:
        match term:
            case ("absolute" | "relative" as form, amount):
                return self._limit(term_text(amount), form == "absolute")
        return self._limit(term_text(term), absolute=False)

    def to_term(self, value: Limit) -> Term:
        return value.relative if value.absolute is None else (Atom("absolute"), value.absolute)

    def _limit(self, text: str, absolute: bool) -> Limit:
        return parse_memory_watermark(text, absolute=absolute)


class DiskLimit(MemoryWatermark):
    description = "size; multiple of memory"

    def from_term(self, term: Term) -> Limit:
        match term:
            case ("absolute" | "mem_relative" as form, amount):
                return self._limit(term_text(amount), form == "absolute")
        return self._limit(term_text(term), absolute=True)

    def to_term(self, value: Limit) -> Term:
        return (Atom("mem_relative"), value.relative) if value.absolute is None else value.absolute

    def _limit(self, text: str, absolute: bool) -> Limit:
        return parse_disk_free_limit(text, relative=not absolute)


class Linger(Kind):
    description = "true or false; seconds"
    _SECONDS = Integer(0, 65535, "seconds")

    def from_entries(self, entries: Sequence[Entry]) -> Any:
        given = _by_last_word(entries)
        seconds = located(given["timeout"], self._SECONDS.parse) if "timeout" in given else 0
        return seconds if "on" in given and located(given["on"], Flag().parse) else None

    def from_term(self, term: Term) -> Any:
        match term:
            case (on, seconds):
                return self._SECONDS.from_term(seconds) if Flag().from_term(on) else None
        raise ValueError("expected {true, Seconds} or {false, 0}")

    def to_term(self, value: int) -> Term:
        return (True, value)


class PermissionSet(Kind):
    description = Pattern.description

    def from_entries(self, entries: Sequence[Entry]) -> Permissions:
        return Permissions(**{entry.words[-1]: located(entry, Pattern().parse) for entry in entries})

    def from_term(self, term: Term) -> Permissions:
        if len(term_list(term)) != len(PERMISSIONS):
            raise ValueError("expected three patterns: [Configure, Write, Read]")
        return Permissions(*map(Pattern().from_term, term))

    def to_term(self, value: Permissions) -> Term:
        return [Binary(getattr(value, name)) for name in PERMISSIONS]


class Named(Kind):
    """`key.<name> = value` lines, as a dictionary."""

    def __init__(self, item: Kind, spelling: type[str] = Binary) -> None:
        self._item, self._spelling = item, spelling
        self.description = item.description

    def from_entries(self, entries: Sequence[Entry]) -> dict[str, Any]:
        return {entry.words[-1]: located(entry, self._item.parse) for entry in entries}

    def from_term(self, term: Term) -> dict[str, Any]:
        return {name: self._item.from_term(value) for name, value in pairs(term)}

    def to_term(self, value: dict[str, Any]) -> Term:
        return [(self._spelling(name), self._item.to_term(item)) for name, item in value.items()]


class Interceptors(Kind):
    """[{Module, #{overwrite => Flag}}], or [{set_header_timestamp, Flag}] before RabbitMQ 4.2."""

    def from_term(self, term: Term) -> dict[str, bool]:
        fields = {}
        for name, value in pairs(term):
            stamp = name.removeprefix("rabbit_msg_interceptor_").removeprefix("set_header_")
            if stamp not in ("timestamp", "routing_node"):
                raise ValueError(f"Leveret does not have the interceptor {name}")
            options = dict(pairs(value)) if isinstance(value, list) else {"overwrite": value}
            if "overwrite" in options:
                fields[f"{stamp}_overwrites"] = Flag().from_term(options["overwrite"])
        return fields


class Prefetch(Kind):
    description = "{global, count}"

    def from_term(self, term: Term) -> tuple[bool, int]:
        match term:
            case tuple((is_global, count)):
                return Flag().from_term(is_global), Integer(0, 65535).from_term(count)
        raise ValueError("expected {false, Count} or {true, Count}")


class Properties(Kind):
    """An AMQP table, from {name, value} pairs or RabbitMQ's own {name, type, value} triples."""

    description = "list of pairs"

    def from_term(self, term: Term) -> dict[str, Any]:
        untyped = [
            item[::2] if isinstance(item, tuple) and len(item) == 3 else item for item in term_list(term)
        ]
        return {name: self._value(value) for name, value in pairs(untyped)}

    def to_term(self, value: dict[str, Any]) -> Term:
        return [
            (Atom(name), self.to_term(item) if isinstance(item, dict) else item)
            for name, item in value.items()
        ]

    def _value(self, term: Term) -> Any:
        if isinstance(term, list):
            return self.from_term(term)
        if isinstance(term, Atom) and term in ("true", "false"):
            return term == "true"
        if isinstance(term, int):
            return Integer(-(2**63), 2**63 - 1).from_term(term)
        return Text().from_term(term)
