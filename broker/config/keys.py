"""Finds the setting that a key names, and knows RabbitMQ's other keys from misspelt ones."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Generic, TypeVar

from broker.config.errors import suggestion
from broker.config.inert_keys import INERT_KEYS, PLUGIN_SECTIONS
from broker.config.table import TABLE
from broker.config.table.rows import Setting

Words = tuple[str, ...]
T = TypeVar("T")


def _fitted(pattern: Words, words: Words) -> Words:
    """The pattern with the key's own word for each <placeholder>."""
    return tuple(
        words[place] if part.startswith("<") and place < len(words) and words[place] else part
        for place, part in enumerate(pattern)
    )


class _Patterns(Generic[T]):
    def __init__(self, patterns: Iterable[tuple[str, T]]) -> None:
        self._by_first_word: dict[str, list[tuple[Words, T]]] = {}
        for key, value in patterns:
            pattern = tuple(key.split("."))
            self._by_first_word.setdefault(pattern[0], []).append((pattern, value))

    def find(self, words: Words) -> T | None:
        for pattern, value in self._by_first_word.get(words[0], ()):
            if len(pattern) == len(words) and _fitted(pattern, words) == words:
                return value
        return None

    def spellings(self, words: Words) -> list[str]:
        patterns = (pattern for group in self._by_first_word.values() for pattern, _ in group)
        return [".".join(_fitted(pattern, words)) for pattern in patterns]


_SETTINGS = _Patterns((key, setting) for setting in TABLE for key in setting.keys)
_INERT = _Patterns((key, True) for key in INERT_KEYS)

CLASSIC = {tuple(path.split(".")): setting for setting in TABLE for path in setting.classic}
# The lists of pairs that hold settings: applications, ssl_options and the like.
CLASSIC_SECTIONS = {path[:length] for path in CLASSIC for length in range(1, len(path))}


def find_setting(words: Words) -> Setting | None:
    return _SETTINGS.find(words)


def is_inert(words: Words) -> bool:
    key = ".".join(words)
    return key.startswith(PLUGIN_SECTIONS) or _INERT.find(words) is not None


def suggest_key(words: Words) -> str:
    key = re.sub(r"^rabbit(mq)?\.", "", ".".join(words).lower())
    ours = _SETTINGS.spellings(words)
    # A classic name, such as tcp_listeners, may be nothing like its spelling in rabbitmq.conf.
    if (setting := CLASSIC.get(("rabbit", key))) is not None:
        if not setting.keys:
            return "; it can be set in advanced.config only"
        return suggestion(setting.keys[0], setting.keys)
    return suggestion(key, [*ours, *_INERT.spellings(words)])


@lru_cache(maxsize=64)
def suggest_classic(path: Words) -> str:
    siblings = {known[-1] for known in (*CLASSIC, *CLASSIC_SECTIONS) if known[:-1] == path[:-1]}
    return suggestion(path[-1], sorted(siblings), cutoff=0.88)
