"""Erlang terms, as classic configuration files hold them and `environment` prints them."""

import math
import re
from collections.abc import Callable
from typing import Any, NoReturn

from broker.config.errors import ConfigError, Origin

DEPTH_MAX = 64
NUMBER_LENGTH_MAX = 100

# int, float, str (a string), Atom, Binary, list, tuple or Map.
Term = Any


class Atom(str):
    __slots__ = ()


class Binary(str):
    """<<"text">>. Bytes that are not UTF-8 stand as lone surrogates."""

    __slots__ = ()


class Map(list[tuple[Term, Term]]):
    """#{key => value}, as its pairs."""


class Tuple(tuple[Term, ...]):
    """A tuple that knows the line on which it opened."""

    line = 0


_BLANKS = re.compile(r"(?:\s+|%[^\n]*)*+")
_BARE_ATOM = re.compile(r"[a-zß-öø-ÿ][\w@]*")
_DIGITS = r"[0-9]+(?:_[0-9]+)*+"
_NUMBER = re.compile(
    rf"(?P<sign>[+-]?)(?:(?P<base>[0-9]+)#(?P<digits>\w+)"
    rf"|{_DIGITS}(?P<fraction>\.{_DIGITS}(?:[eE][+-]?[0-9]+)?)?)",
    re.ASCII,
)
_ESCAPE = re.compile(r"\\([0-7]{1,3}|x[0-9a-fA-F]{2}|x\{[0-9a-fA-F]{1,6}\}|\^.|.)", re.DOTALL)
_CHARACTER = re.compile(rf"\$({_ESCAPE.pattern}|.)", re.DOTALL)
_QUOTED = {mark: re.compile(rf"{mark}((?:[^{mark}\\]|\\.)*+){mark}", re.DOTALL) for mark in "'\""}
_SEGMENT_TYPE = re.compile(r"/(?:utf8|binary)")
_FUNCTION = re.compile(r"fun\s+\w+:\w+/[0-9]+")
_ESCAPED = dict(zip("bdefnrstv", "\b\x7f\x1b\f\n\r \t\v", strict=True))


def parse_file(text: str, path: str) -> Term | None:
    """The one term of a file, or None if the file holds only comments."""
    parser = Parser(text, path)
    if parser.at_end():
        return None
    term = parser.term()
    if not parser.take("."):
        parser.fail_expecting("a full stop after the last bracket")
    if not parser.at_end():
        parser.fail_expecting("nothing after the full stop")
    return term


class Parser:
    """Errors never quote a word of the text, which may be part of a password."""

    def __init__(self, text: str, source: str, *, has_lines: bool = True) -> None:
        self.position = 0
        self._text = text
        self._source = source
        self._has_lines = has_lines
        self._counted_to = 0
        self._line = 1

    def at_end(self) -> bool:
        return not self._peek()

    def take(self, mark: str) -> bool:
        self._peek()
        found = self._text.startswith(mark, self.position)
        self.position += len(mark) if found else 0
        return found

    def term(self, depth: int = 0) -> Term:
        if depth > DEPTH_MAX:
            self._fail(f"terms are nested more than {DEPTH_MAX} deep")
        if self.take("["):
            return self._items("]", lambda: self.term(depth + 1))
        if self.take("{"):
            line = self._origin().line
            term = Tuple(self._items("}", lambda: self.term(depth + 1)))
            term.line = line
            return term
        if self.take("#{"):
            return Map(self._items("}", lambda: self._pair(depth + 1)))
        if self.take("<<"):
            return Binary(b"".join(self._items(">>", self._segment)).decode(errors="surrogateescape"))
        return self._scalar()

    def fail_expecting(self, expected: str) -> NoReturn:
        found = self._peek()
        if not found:
            self.position = len(self._text.rstrip())
            self._fail(f"syntax error: expected {expected}, but the text ends")
        shown = "a word" if found.isalnum() else "a quote" if found in "'\"" else f"'{found}'"
        self._fail(f"syntax error: expected {expected}, not {shown}")

    def _scalar(self) -> Term:
        if self._peek() == '"':
            return self._string()
        if self._peek() == "'":
            return Atom(self._quoted("'"))
        if match := self._match(_NUMBER):
            return self._number(match)
        if match := self._match(_CHARACTER):
            return ord(self._unescaped(match[1]))
        if match := self._match(_FUNCTION) or self._match(_BARE_ATOM):
            return Atom(match[0])
        if self._peek().isupper():
            self._fail("syntax error: a word that starts with a capital letter needs quotes")
        return self.fail_expecting("a value")

    def _items(self, closing: str, item: Callable[[], Term]) -> list[Term]:
        items: list[Term] = []
        while not self.take(closing):
            if items and not self.take(","):
                self.fail_expecting(f"',' or '{closing}'")
            if items and self.take(closing):
                self._fail(f"syntax error: remove the comma before this '{closing}'")
            items.append(item())
        return items

    def _pair(self, depth: int) -> tuple[Term, Term]:
        key = self.term(depth)
        if not self.take("=>"):
            self.fail_expecting("'=>'")
        return key, self.term(depth)

    def _segment(self) -> bytes:
        value = self._scalar()
        is_text = self._match(_SEGMENT_TYPE) is not None
        if type(value) is int and not is_text:
            return bytes([value % 256])
        if type(value) is int and 0 <= value <= 0x10FFFF:
            value = chr(value)
        if type(value) is not str:
            self._fail('syntax error: a binary is written <<"text">>')
        return value.encode(errors="surrogatepass")

    def _string(self) -> str:
        parts = []
        while self._peek() == '"':
            parts.append(self._quoted('"'))
        return "".join(parts)

    def _quoted(self, mark: str) -> str:
        match = self._match(_QUOTED[mark])
        if not match:
            self._fail(f"syntax error: the {mark} that opens here is never closed")
        return self._unescaped(match[1])

    def _unescaped(self, text: str) -> str:
        try:
            return _ESCAPE.sub(_escaped_character, text)
        except ValueError:
            self._fail("syntax error: a \\x escape names no character")

    def _number(self, match: re.Match[str]) -> int | float:
        if len(match[0]) > NUMBER_LENGTH_MAX:
            self._fail(f"a number is longer than {NUMBER_LENGTH_MAX} characters")
        if match["base"]:
            try:
                return int(match["sign"] + match["digits"], int(match["base"]))
            except ValueError:
                self._fail("syntax error: a number has digits that its base does not")
        number = float(match[0]) if match["fraction"] else int(match[0])
        if math.isinf(number):
            self._fail("a number is too large")
        return number

    def _peek(self) -> str:
        self._match(_BLANKS)
        return self._text[self.position : self.position + 1]

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self.position):
            self.position = match.end()
        return match

    def _origin(self) -> Origin:
        if self.position < self._counted_to:
            self._counted_to, self._line = 0, 1
        self._line += self._text.count("\n", self._counted_to, self.position)
        self._counted_to = self.position
        return Origin(self._source, self._line if self._has_lines else 0)

    def _fail(self, cause: str) -> NoReturn:
        raise ConfigError(cause, self._origin())


def _escaped_character(match: re.Match[str]) -> str:
    code = match[1]
    if code[0] in "01234567":
        return chr(int(code, 8))
    if code[0] == "x":
        return chr(int(code[1:].strip("{}"), 16))
    if code[0] == "^" and len(code) == 2:
        return chr(ord(code[1]) % 32)
    return _ESCAPED.get(code, code)


def format_term(term: Term) -> str:
    """One line with no spaces between terms. True, False and None are true, false and undefined."""
    match term:
        case None:
            return "undefined"
        case bool():
            return str(term).lower()
        case Atom():
            return term if re.fullmatch(r"[a-z][\w@]*", term, re.ASCII) else _in_quotes(term, "'")
        case Binary():
            return "<<" + _in_quotes(term, '"') + ("" if term.isascii() else "/utf8") + ">>"
        case str():
            return _in_quotes(term, '"')
        case Map():
            return "#{" + ",".join(f"{format_term(key)}=>{format_term(value)}" for key, value in term) + "}"
        case list():
            return "[" + ",".join(map(format_term, term)) + "]"
        case tuple():
            return "{" + ",".join(map(format_term, term)) + "}"
        case float() if "." not in repr(term):
            return repr(term).replace("e", ".0e")
    return repr(term)


def _in_quotes(text: str, mark: str) -> str:
    def spelled(char: str) -> str:
        if char in (mark, "\\"):
            return "\\" + char
        return char if char.isprintable() else f"\\x{{{ord(char):X}}}"

    return mark + "".join(map(spelled, text)) + mark
