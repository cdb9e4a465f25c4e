"""For each type of exchange: which of its bindings a message matches."""

import random
from collections.abc import Hashable, Iterable
from typing import Final, Protocol

from broker.amqp import tables
from broker.definitions.records import Binding

_STAR: Final = b"*"
_HASH: Final = b"#"


class Matcher(Protocol):
    def add(self, binding: Binding) -> None: ...

    def remove(self, binding: Binding) -> None: ...

    def match(self, key: bytes, headers: tables.Table) -> Iterable[Binding]: ...


class DirectMatcher:
    def __init__(self) -> None:
        self._by_key: dict[bytes, dict[Binding, None]] = {}

    def add(self, binding: Binding) -> None:
        self._by_key.setdefault(binding.routing_key, {})[binding] = None

    def remove(self, binding: Binding) -> None:
        del self._by_key[binding.routing_key][binding]
        if not self._by_key[binding.routing_key]:
            del self._by_key[binding.routing_key]

    def match(self, key: bytes, headers: tables.Table) -> Iterable[Binding]:
        return self._by_key.get(key, ())


class FanoutMatcher:
    def __init__(self) -> None:
        self._bindings: dict[Binding, None] = {}

    def add(self, binding: Binding) -> None:
        self._bindings[binding] = None

    def remove(self, binding: Binding) -> None:
        del self._bindings[binding]

    def match(self, key: bytes, headers: tables.Table) -> Iterable[Binding]:
        return self._bindings


class RandomMatcher:
    def __init__(self) -> None:
        self._bindings: list[Binding] = []

    def add(self, binding: Binding) -> None:
        self._bindings.append(binding)

    def remove(self, binding: Binding) -> None:
        self._bindings.remove(binding)

    def match(self, key: bytes, headers: tables.Table) -> Iterable[Binding]:
        return [random.choice(self._bindings)] if self._bindings else ()


class _Word:
    __slots__ = ("bindings", "children", "is_hash")

    def __init__(self, is_hash: bool = False) -> None:
        self.children: dict[bytes, _Word] = {}
        self.bindings: dict[Binding, None] = {}
        self.is_hash = is_hash


def _words(key: bytes) -> list[bytes]:
    return key.split(b".") if key else []


class TopicMatcher:
    """A trie of patterns, walked with a set of places so that no pattern causes backtracking."""

    def __init__(self) -> None:
        self._root = _Word()

    def add(self, binding: Binding) -> None:
        place = self._root
        for word in _words(binding.routing_key):
            place = place.children.get(word) or place.children.setdefault(word, _Word(word == _HASH))
        place.bindings[binding] = None

    def remove(self, binding: Binding) -> None:
        words, path = _words(binding.routing_key), [self._root]
        for word in words:
            path.append(path[-1].children[word])
        del path[-1].bindings[binding]
        while words and not path[-1].bindings and not path[-1].children:
            path.pop()
            del path[-1].children[words.pop()]

    def match(self, key: bytes, headers: tables.Table) -> Iterable[Binding]:
        places: dict[_Word, None] = {}
        _enter(places, self._root)
        for word in _words(key):
            before, places = places, {}
            for place in before:
                if place.is_hash:
                    _enter(places, place)
                if children := place.children:
                    _enter(places, children.get(word))
                    _enter(places, children.get(_STAR))
        return [binding for place in places for binding in place.bindings]


def _enter(places: dict[_Word, None], place: _Word | None) -> None:
    """A # may stand for no word at all, so being at a place is also being at its #."""
    while place and place not in places:
        places[place] = None
        place = place.children.get(_HASH)


def _comparable(field: tables.Field) -> Hashable:
    """Integers of any width are alike, but 1 is neither true nor 1.0. Void is None."""
    if field.type == "A":
        return tuple(map(_comparable, field.value))
    if field.type == "F":
        return frozenset((name, _comparable(item)) for name, item in field.value.items())
    if field.type == "V":
        return None
    if field.value != field.value:
        return bytes(field.encoded)  # NaN, which a dictionary could never find again.
    value = tables.to_text(field.value) if field.type == "x" else field.value
    return type(value).__name__, value


# A header's name and value. A binding's void value asks only that the header be there.
_Condition = tuple[str, Hashable]


class HeadersMatcher:
    """Bindings are filed under their conditions, so a message meets only those that it may match."""

    def __init__(self) -> None:
        # With each binding, what else must hold. None files those that match everything.
        self._filed: dict[_Condition | None, dict[Binding, frozenset[_Condition]]] = {}
        self._places: dict[Binding, list[_Condition | None]] = {}

    def add(self, binding: Binding) -> None:
        fields = tables.decode(binding.arguments)
        mode = fields.pop("x-match").value if "x-match" in fields else "all"
        with_x = mode.endswith("-with-x")
        wanted = [(name, _comparable(f)) for name, f in fields.items() if with_x or not name.startswith("x-")]
        if mode.startswith("any"):
            self._places[binding], wanted = [*wanted], []
        else:
            rarest = min(wanted, key=lambda condition: len(self._filed.get(condition, ())), default=None)
            self._places[binding] = [rarest]
        for place in self._places[binding]:
            self._filed.setdefault(place, {})[binding] = frozenset(wanted)

    def remove(self, binding: Binding) -> None:
        for place in self._places.pop(binding):
            del self._filed[place][binding]
            if not self._filed[place]:
                del self._filed[place]

    def match(self, key: bytes, headers: tables.Table) -> Iterable[Binding]:
        met = {(name, value) for name, field in headers.items() for value in (_comparable(field), None)}
        filed = (self._filed[place] for place in (None, *met) if place in self._filed)
        return {binding: None for some in filed for binding, wanted in some.items() if wanted <= met}


MATCHERS: Final[dict[str, type[Matcher]]] = {
    "direct": DirectMatcher,
    "fanout": FanoutMatcher,
    "topic": TopicMatcher,
    "headers": HeadersMatcher,
    "x-local-random": RandomMatcher,
}
