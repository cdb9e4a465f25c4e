"""The syntax of rabbitmq.conf: `key = value` lines, comments, quotes, includes and $(NAME)."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from broker.config.errors import ConfigError, Origin, quoted
from broker.config.files import FILE_SIZE_MAX, read_text

FILE_COUNT_MAX = 256
KEY_LENGTH_MAX = 1024
TOTAL_SIZE_MAX = 4 * FILE_SIZE_MAX

_ASSIGNMENT = re.compile(r"([^\s=#]++)\s*+=(.*)")
_INCLUDE = re.compile(r"include\s++([^=#][^#]*+)(?:#.*)?")
_SINGLE_QUOTED = re.compile(r"'([^']*+)'\s*+(.*)")
_SUBSTITUTION = re.compile(r"\$\(([^()]++)\)")
_LONG_QUOTE = "'''"


class Entry(NamedTuple):
    key: str
    text: str
    origin: Origin
    cut_by_comment: bool = False  # A '#' touches the value, and may have been meant as part of it.

    @property
    def in_double_quotes(self) -> bool:
        return len(self.text) > 2 and self.text[0] == self.text[-1] == '"'

    @property
    def words(self) -> tuple[str, ...]:
        """The parts of the key. A dot after a backslash does not divide it."""
        return tuple(word.replace("\\.", ".") for word in re.split(r"(?<!\\)\.", self.key))


class ConfReader:
    """Reads files one after another; `entries` holds the last value of each key."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.entries: dict[str, Entry] = {}
        self.paths: list[str] = []
        self._variables = variables
        self._open_paths: set[str] = set()
        self._size = 0

    def read(self, path: str) -> None:
        text = read_text(path)
        if text is None:
            return
        self.paths.append(path)
        if len(self.paths) > FILE_COUNT_MAX:
            raise ConfigError(f"more than {FILE_COUNT_MAX} configuration files", Origin(path))
        self._charge(text, Origin(path))
        self._open_paths.add(os.path.realpath(path))
        lines = enumerate(text.split("\n"), 1)
        for number, line in lines:
            # Files joined with cat keep their byte order marks.
            self._read_line(line.lstrip("\ufeff").strip(), Origin(path, number), lines)
        self._open_paths.remove(os.path.realpath(path))

    def _read_line(self, line: str, origin: Origin, following: Iterator[tuple[int, str]]) -> None:
        if not line or line.startswith("#"):
            return
        if include := _INCLUDE.fullmatch(line):
            self._include(include[1].strip(), origin)
            return
        assignment = _ASSIGNMENT.fullmatch(line)
        if not assignment or line.startswith((";", "//", "[", "%")):
            raise ConfigError(_syntax_advice(line), origin)
        key, rest = assignment[1], assignment[2].strip()
        if len(key) > KEY_LENGTH_MAX:
            raise ConfigError(f"a key is longer than {KEY_LENGTH_MAX} characters", origin)
        try:
            text, cut = (_long_value(following), False) if rest == _LONG_QUOTE else _value(rest)
        except ValueError as error:
            raise ConfigError(f"{key}: {error}", origin) from error
        text = _SUBSTITUTION.sub(lambda name: self._substitute(name[1].strip(), origin), text)
        self.entries[key] = Entry(key, text, origin, cut)

    def _include(self, pattern: str, origin: Origin) -> None:
        directory = os.path.dirname(origin.source)
        paths = sorted(glob.glob(os.path.join(glob.escape(directory), pattern)))
        if not paths and glob.escape(pattern) == pattern:
            raise ConfigError(f"there is no file {quoted(pattern)} to include", origin)
        for path in paths:
            if os.path.realpath(path) in self._open_paths:
                raise ConfigError(f"{path} includes itself", origin)
            self.read(path)

    def _substitute(self, name: str, origin: Origin) -> str:
        value: str | None
        if name.startswith("<"):
            path = os.path.join(os.path.dirname(origin.source), name[1:].strip())
            if (value := read_text(path)) is None:
                raise ConfigError(f"there is no file {path} to take a value from", origin)
            value = value.strip()
        elif name in self.entries:
            value = self.entries[name].text
        elif (value := self._variables.get(name)) is None:
            raise ConfigError(f"the environment variable {quoted(name)} is not set", origin)
        self._charge(value, origin)
        return value

    def _charge(self, text: str, origin: Origin) -> None:
        self._size += len(text)
        if self._size > TOTAL_SIZE_MAX:
            raise ConfigError("the configuration comes to more than 4 MiB in all", origin)


def _value(rest: str) -> tuple[str, bool]:
    if in_quotes := _SINGLE_QUOTED.fullmatch(rest):
        if in_quotes[2] and not in_quotes[2].startswith("#"):
            raise ValueError("text follows the closing quote")
        return in_quotes[1], False
    text, comment_mark, _ = rest.partition("#")
    if not text:
        raise ValueError("the value is missing (one that is empty or holds a # goes in single quotes)")
    return text.rstrip(), bool(comment_mark) and not text[-1].isspace()


def _long_value(following: Iterator[tuple[int, str]]) -> str:
    lines: list[str] = []
    for _, line in following:
        if line.strip() == _LONG_QUOTE:
            return "\n".join(lines).strip()
        lines.append(line)
    raise ValueError(f"the {_LONG_QUOTE} is never closed")


def _syntax_advice(line: str) -> str:
    # The line is not quoted: it may hold a password.
    if line.startswith(("[", "{", "%")):
        return "expected 'key = value'; there are no sections, and Erlang terms belong in a .config file"
    if line.startswith((";", "//")):
        return "expected 'key = value'; a comment starts with #"
    return "expected 'key = value'"
