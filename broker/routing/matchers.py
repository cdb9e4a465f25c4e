"""For each type of exchange: which of its bindings a message matches."""

from collections.abc import Iterable
from typing import Any, Final, Protocol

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


def _comparable(field: tables.Field) -> tuple[type, Any]:
    """Integers of any width are alike, but 1 is neither true nor 1.0."""
    value = tables.to_text(field.value) if field.type == "x" else field.plain
    return type(value), value


class HeadersMatcher:
    def __init__(self) -> None:
        self._conditions: dict[Binding, tuple[bool, dict[str, tuple[type, Any]]]] = {}

    def add(self, binding: Binding) -> None:
        fields = tables.decode(binding.arguments)
        mode = fields.pop("x-match").value if "x-match" in fields else "all"
        with_x = mode.endswith("-with-x")
        wanted = {name: _comparable(f) for name, f in fields.items() if with_x or not name.startswith("x-")}
        self._conditions[binding] = (mode.startswith("any"), wanted)

    def remove(self, binding: Binding) -> None:
        del self._conditions[binding]

    def match(self, key: bytes, headers: tables.Table) -> Iterable[Binding]:
        present = {name: _comparable(field) for name, field in headers.items()}
        for binding, (one_is_enough, wanted) in self._conditions.items():
            # A binding's void value asks only that the header be there.
            met = (
                name in present and (value[1] is None or present[name] == value)
                for name, value in wanted.items()
            )
            if any(met) if one_is_enough else all(met):
                yield binding


MATCHERS: Final[dict[str, type[Matcher]]] = {
    "direct": DirectMatcher,
    "fanout": FanoutMatcher,
    "topic": TopicMatcher,
    "headers": HeadersMatcher,
}
