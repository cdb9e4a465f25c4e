"""Collects what the files and variables say about each setting. The last to speak wins."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from broker.config import keys
from broker.config.conf_file import Entry
from broker.config.errors import ConfigError, Origin, printable, quoted
from broker.config.inert_keys import HARMLESS_TLS_OPTIONS
from broker.config.table.rows import Setting
from broker.config.terms import Atom, Parser, Term, Tuple

_TLS_SECTIONS = ("ssl_options", "ssl_config", "ssl_opts")
_WORD = re.compile(r"\s*(\S+)")
_INSIDE_WORD = re.compile(r"(?<=\S)\S")
_APPLICATION_FLAG = re.compile(r"-(rabbit|rabbitmq_\w+|ssl)")


class Choice(NamedTuple):
    """Lines of rabbitmq.conf, or else a term."""

    key: str
    origin: Origin
    entries: list[Entry]
    term: Term = None

    def value(self, setting: Setting) -> Any:
        try:
            return (
                setting.kind.from_entries(self.entries) if self.entries else setting.kind.from_term(self.term)
            )
        except ValueError as error:
            raise ConfigError(f"{self.key}: {error}", self.origin) from error


class Choices:
    def __init__(self) -> None:
        self.by_setting: dict[Setting, Choice] = {}
        self.notices: list[str] = []

    def notice(self, text: str, origin: Origin | None = None) -> None:
        self.notices.append(printable(f"{origin}: {text}" if origin else text))

    def add_entries(self, entries: Iterable[Entry]) -> None:
        grouped: dict[Setting, list[Entry]] = {}
        for entry in entries:
            if setting := keys.find_setting(entry.words):
                grouped.setdefault(setting, []).append(entry)
                if entry.in_double_quotes:
                    self.notice(f"the double quotes are part of the value of {entry.key}", entry.origin)
                if entry.cut_by_comment:
                    self.notice(
                        f"the value of {entry.key} ends at the #; single quotes would keep it", entry.origin
                    )
            elif keys.is_inert(entry.words):
                self.notice(f"{entry.key} has no effect in Leveret", entry.origin)
            else:
                raise ConfigError(
                    f"unknown key {quoted(entry.key)}{keys.suggest_key(entry.words)}", entry.origin
                )
        for setting, group in grouped.items():
            self.by_setting[setting] = Choice(group[-1].key, group[-1].origin, group)

    def add_applications(self, term: Term, path: str) -> None:
        """The term of a classic file: [{application, [{key, value}, ...]}, ...]."""
        if not isinstance(term, list) or not all(_is_application(item) for item in term):
            stray = (
                next((item for item in term if not _is_application(item)), None)
                if isinstance(term, list)
                else term
            )
            origin = Origin(path, stray.line if isinstance(stray, Tuple) else 0)
            raise ConfigError("expected a list of applications, as in [{rabbit, [{heartbeat, 30}]}].", origin)
        for application in term:
            self.add_term((application[0],), application[1], Origin(path, application.line))

    def add_term(self, path: keys.Words, term: Term, origin: Origin) -> None:
        name = ".".join(path[1:] if path[0] == "rabbit" and path[1:] else path)
        if setting := keys.CLASSIC.get(path):
            self.by_setting[setting] = Choice(name, origin, [], term)
        elif path in keys.CLASSIC_SECTIONS:
            self._add_section(path, name, term, origin)
        elif path[-2:-1] and path[-2] in _TLS_SECTIONS and path[-1] not in HARMLESS_TLS_OPTIONS:
            cause = f"{name} is not supported, and ignoring a TLS option is not safe"
            raise ConfigError(cause + keys.suggest_classic(path), origin)
        elif term != []:
            self.notice(f"{name} has no effect in Leveret{keys.suggest_classic(path)}", origin)

    def _add_section(self, path: keys.Words, name: str, term: Term, origin: Origin) -> None:
        if not isinstance(term, list):
            raise ConfigError(f"{name}: expected a list of {{key, value}} pairs", origin)
        for item in term:
            place = Origin(origin.source, item.line) if isinstance(item, Tuple) else origin
            match item:
                case Atom():  # A socket option, such as `binary`.
                    self.add_term((*path, item), Atom("true"), place)
                case tuple((Atom() as key, value)):
                    self.add_term((*path, key), value, place)
                case tuple((Atom("raw") as key, *values)):
                    self.add_term((*path, key), values, place)
                case _:
                    raise ConfigError(f"{name}: expected a {{key, value}} pair", place)

    def add_arguments(self, text: str, variable: str) -> None:
        """Erlang's command line, of which only `-application key term ...` matters."""
        origin = Origin(variable)
        parser = Parser(text, variable, has_lines=False)
        application = ""
        ignored = []
        while word := _WORD.match(text, parser.position):
            parser.position = word.end()
            if word[1].startswith(("-", "+")):
                application = word[1][1:] if _APPLICATION_FLAG.fullmatch(word[1]) else ""
                if word[1] == "-config":
                    raise ConfigError(
                        "-config is not supported; name the file in RABBITMQ_CONFIG_FILE", origin
                    )
                if not application:
                    ignored.append(word[1])
            elif application:
                self.add_term((application, word[1]), parser.term(), origin)
                if _INSIDE_WORD.match(text, parser.position):
                    raise ConfigError(f"the value of {quoted(word[1])} is not an Erlang term", origin)
        if ignored:
            self.notice(f"these Erlang flags have no effect in Leveret: {' '.join(ignored)}", origin)


def _is_application(term: Term) -> bool:
    return (
        isinstance(term, Tuple) and len(term) == 2 and isinstance(term[0], Atom) and isinstance(term[1], list)
    )
