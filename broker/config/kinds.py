"""The types of single values: how each is read from rabbitmq.conf, and from and to an Erlang term.

A kind raises ValueError with the cause; its caller adds the key and the place.
"""

import ipaddress
import os
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from broker import pcre
from broker.config.conf_file import Entry
from broker.config.errors import ConfigError, quoted, suggestion
from broker.config.limits import BYTES_MAX, parse_bytes, parse_ratio
from broker.config.schedule import parse_schedule
from broker.config.settings import Listener
from broker.config.terms import Atom, Binary, Term, format_term

INT32_MAX = 2**31 - 1
HIDDEN = "********"
_DAY_MS = 86_400_000
_UNITS_MS = {"": 1, "ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}
_UNITS_MS |= {"d": _DAY_MS, "w": 7 * _DAY_MS, "f": 14 * _DAY_MS}


class Kind:
    description = "text"

    def parse(self, text: str) -> Any:
        raise NotImplementedError

    def from_entries(self, entries: Sequence[Entry]) -> Any:
        """The value of all the rabbitmq.conf lines that belong to one setting."""
        return located(entries[-1], self.parse)

    def from_term(self, term: Term) -> Any:
        return self.parse(term_text(term))

    def to_term(self, value: Any) -> Term:
        return value


def located(entry: Entry, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(entry.text)
    except ValueError as error:
        advice = "; remove the double quotes" if entry.in_double_quotes else ""
        raise ConfigError(f"{entry.key}: {error}{advice}", entry.origin) from error


def term_text(term: Term) -> str:
    if isinstance(term, str | int | float):
        return str(term)
    raise ValueError(f"expected a single value, not a {'tuple' if isinstance(term, tuple) else 'list'}")


def term_list(term: Term) -> list[Term]:
    if not isinstance(term, list):
        raise ValueError("expected a list in [ ]")
    return term


class Integer(Kind):
    """`words` stand for values, as `infinity` does."""

    def __init__(self, low: int = 0, high: int = INT32_MAX, unit: str = "", **words: int | None) -> None:
        self._low, self._high, self._unit, self._words = low, high, unit, words
        self.description = unit or f"{low} to {high}"

    def parse(self, text: str) -> int | None:
        if text in self._words:
            return self._words[text]
        number = self._number(text)
        if not self._low <= number <= self._high:
            raise ValueError(f"{quoted(text)} is not from {self._low} to {self._high} {self._unit}".rstrip())
        return number

    def _number(self, text: str) -> int:
        if not re.fullmatch(r"[+-]?[0-9]{1,20}", text):
            of_unit = f" of {self._unit}" if self._unit else ""
            raise ValueError(f"{quoted(text)} is not a whole number{of_unit}")
        return int(text)


class Size(Integer):
    def __init__(self, low: int = 0, high: int = BYTES_MAX, *, binary: bool = False) -> None:
        super().__init__(low, high, "bytes")
        self._binary = binary
        self.description = "size"

    def _number(self, text: str) -> int:
        return parse_bytes(text, binary=self._binary)


class FrameSize(Size):
    """AMQP allows no frame limit below 4096, other than 0 for none."""

    def __init__(self) -> None:
        super().__init__(4096, INT32_MAX, binary=True)

    def parse(self, text: str) -> int | None:
        return 0 if text == "0" else super().parse(text)


class Duration(Integer):
    """Milliseconds, written as in 1h30m."""

    def __init__(self, low: int, high: int) -> None:
        super().__init__(low, high, "milliseconds")
        self.description = "duration"

    def _number(self, text: str) -> int:
        part = r"([0-9]{1,20}(?:\.[0-9]{1,20})?)(ms|[fwdhms]|$)"
        if not re.fullmatch(f"(?:{part}){{1,7}}", text):
            raise ValueError(f"{quoted(text)} is not a duration, such as 500ms, 30s, 1h30m or 2d")
        return int(sum(Decimal(count) * _UNITS_MS[unit] for count, unit in re.findall(part, text)))


class Ratio(Kind):
    description = "0 to 1"

    def parse(self, text: str) -> float:
        return parse_ratio(text)


class Flag(Kind):
    description = "true or false"

    def parse(self, text: str) -> bool:
        if text.lower() not in ("true", "false"):
            raise ValueError(f"{quoted(text)} is neither true nor false")
        return text.lower() == "true"


class Choice(Kind):
    def __init__(self, *words: str, aliases: Mapping[str, str] | None = None) -> None:
        self._meanings = {word.lower(): word for word in words} | dict(aliases or {})
        self._words = words
        self.description = ", ".join(words)

    def parse(self, text: str) -> str:
        if text.lower() not in self._meanings:
            raise ValueError(f"{quoted(text)} is not one of {', '.join(self._words)}")
        return self._meanings[text.lower()]

    def to_term(self, value: str) -> Term:
        return Atom(value)


class Text(Kind):
    def __init__(self, spelling: type[str] = Binary) -> None:
        self._spelling = spelling

    def parse(self, text: str) -> str:
        if re.search("[\0\ud800-\udfff]", text):
            raise ValueError("the value is not UTF-8 text")
        return text

    def from_term(self, term: Term) -> Any:
        return self.parse("" if term == [] else term_text(term))

    def to_term(self, value: str) -> Term:
        return self._spelling(value)


class Name(Text):
    """Fits an AMQP short string."""

    def parse(self, text: str) -> str:
        if not 0 < len(super().parse(text).encode()) <= 255:
            raise ValueError("a name has from 1 to 255 bytes")
        return text


class Secret(Text):
    _ENCRYPTED = "encrypted values are not supported; give it as $(VARIABLE) or $(<file) in rabbitmq.conf"

    def parse(self, text: str) -> str:
        if text.startswith("encrypted:"):
            raise ValueError(self._ENCRYPTED)
        return super().parse(text)

    def from_term(self, term: Term) -> Any:
        if isinstance(term, tuple) and term[:1] == ("encrypted",):
            raise ValueError(self._ENCRYPTED)
        return super().from_term(term)

    def to_term(self, value: str) -> Term:
        return Binary(HIDDEN)


class Pattern(Text):
    description = "regular expression"

    def parse(self, text: str) -> str:
        if cause := pcre.problem(super().parse(text)):
            raise ValueError(f"{quoted(text)} is not a regular expression: {cause}")
        return text


class Path(Text):
    description = "path"

    def __init__(self) -> None:
        super().__init__(str)

    def parse(self, text: str) -> str:
        if not text:
            raise ValueError("the path is empty")
        if text.startswith('"'):
            raise ValueError("the path starts with a quote")
        return os.path.abspath(super().parse(text))

    def from_term(self, term: Term) -> Any:
        return None if isinstance(term, Atom) and term in ("none", "undefined") else super().from_term(term)


class LogFile(Path):
    """Stays relative until the log directory is known."""

    description = "path, or false"

    def parse(self, text: str) -> Any:
        if text.lower() in ("false", "true"):
            return "" if text.lower() == "true" else None
        super().parse(text)
        return text


class UrlPath(Text):
    description = "URL path"

    def parse(self, text: str) -> str:
        if not re.fullmatch(r"[\w./~%+@:-]*", text, re.ASCII):
            raise ValueError(f"{quoted(text)} is not a URL path, such as /rabbitmq")
        return f"/{text.strip('/')}".rstrip("/")


class HeaderValue(Text):
    def parse(self, text: str) -> str:
        value = " ".join(text.split())
        if not value.isascii() or not value.isprintable():
            raise ValueError("an HTTP header holds printable ASCII only")
        return value


class RotationTime(Text):
    description = "schedule"

    def parse(self, text: str) -> str:
        if text in ("", '""'):
            return ""
        parse_schedule(text)
        return text


class Host(Kind):
    description = "address"

    def parse(self, text: str) -> str:
        host = text.removeprefix("[").removesuffix("]")
        is_name = re.fullmatch(r"[\w.-]{1,253}", host, re.ASCII) and not re.fullmatch(r"[0-9.]+", host)
        if not is_name:
            try:
                ipaddress.ip_address(host)
            except ValueError:
                raise ValueError(f"{quoted(text)} is not an IP address or a host name") from None
        return "" if host == "auto" else host

    def from_term(self, term: Term) -> str:
        if isinstance(term, tuple) and all(isinstance(part, int) for part in term):
            is_ipv6 = len(term) == 8
            term = ":".join(f"{part:x}" for part in term) if is_ipv6 else ".".join(map(str, term))
        return self.parse(term_text(term))


PORT = Integer(0, 65535)


class Endpoint(Kind):
    description = "port, or address:port"

    def parse(self, text: str) -> Listener:
        host, colon, port = text.rpartition(":")
        if not re.fullmatch(r"[0-9]+", port):
            raise ValueError(f"{quoted(text)} is neither a port nor address:port")
        return Listener(Host().parse(host) if colon and host else "", PORT.parse(port) or 0)

    def from_term(self, term: Term) -> Listener:
        match term:
            case (host, int(port)) | (host, int(port), "inet" | "inet6"):
                return Listener(Host().from_term(host), PORT.from_term(port))
            case int() | str():
                return self.parse(str(term))
        raise ValueError(f'{quoted(format_term(term))} is neither a port nor {{"address", port}}')

    def to_term(self, value: Listener) -> Term:
        return (value.host, value.port) if value.host else value.port


class Only(Kind):
    """For a feature that Leveret lacks and must not ignore: any value but these stops the start."""

    def __init__(self, reason: str, *harmless: str) -> None:
        self._reason, self._harmless = reason, harmless
        self.description = f"only {harmless[0]}" if harmless else "refused"

    def parse(self, text: str) -> None:
        if text.lower() not in self._harmless:
            # The text is not quoted: it may be a private key.
            raise ValueError(self._reason + suggestion(text, self._harmless, cutoff=0.85))

    def from_entries(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            located(entry, self.parse)

    def from_term(self, term: Term) -> None:
        if isinstance(term, list | tuple) and self._harmless:
            for item in term:
                self.from_term(item)
        else:
            self.parse(term if isinstance(term, str) else "")
