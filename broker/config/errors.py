"""The one error of the configuration layer, and where a value came from."""

from collections.abc import Iterable
from typing import NamedTuple

_QUOTE_LENGTH_MAX = 80


class Origin(NamedTuple):
    """A line of a file, or an environment variable (which has no line)."""

    source: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source


class ConfigError(Exception):
    """A mistake that stops the start. Its text is one line, fit to show as it is."""

    def __init__(self, cause: str, origin: Origin | None = None) -> None:
        super().__init__(printable(f"{origin}: {cause}" if origin else cause))


def printable(text: str) -> str:
    """Spell out line breaks, terminal escapes and invisible characters as Python does."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(text: str) -> str:
    """The user's text for a message, cut short if it is long."""
    return f"'{text}'" if len(text) <= _QUOTE_LENGTH_MAX else f"'{text[:_QUOTE_LENGTH_MAX]}...'"


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """The end of a sentence that offers the nearest known word, or nothing if none is near."""
    import difflib

    nearest = difflib.get_close_matches(word[:_QUOTE_LENGTH_MAX].lower(), list(known), 1, cutoff)
    return f"; did you mean {quoted(nearest[0])}?" if nearest else ""
