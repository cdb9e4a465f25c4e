"""For each type of exchange: which of its bindings a message matches."""

import random
from collections.abc import Collection, Hashable, Iterable
from typing import Final, Protocol

from broker.amqp import tables
from broker.definitions import groups
from broker.definitions.records import Binding

_STAR: Final = b"*"
_HASH: Final = b"#"
REMEMBERED_MAX: Final = 50_000  # Steps, places and bindings, for one topic exchange.


class Matcher(Protocol):
    def add(self, binding: Binding) -> None: ...

    def remove(self, binding: Binding) -> None: ...

    def match(self, key: bytes, headers: tables.Table) -> Iterable[Binding]: ...


class DirectMatcher:
    def __init__(self) -> None:
        self._by_key: groups.Groups[bytes, Binding] = {}

    def add(self, binding: Binding) -> None:
        groups.add(self._by_key, binding.routing_key, binding)

    def remove(self, binding: Binding) -> None:
        groups.discard(self._by_key, binding.routing_key, binding)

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


class _Places:
    """Everywhere in the trie that some words lead to, and what is known of where the next one leads."""

    __slots__ = ("after", "after_any_other", "bindings", "members")

    def __init__(self, members: Collection[_Word]) -> None:
        self.members = members
        self.bindings = [binding for place in members for binding in place.bindings]
        self.after: dict[bytes, _Places] = {}  # Only for words that some pattern has here.
        self.after_any_other: _Places | None = None


class TopicMatcher:
    """A trie of patterns, walked with a set of places so that no pattern causes backtracking.

    The steps between sets are remembered, which makes a key that was never seen cost little more
    than a look-up for each word.
    """

    def __init__(self) -> None:
        self._root = _Word()
        self._start: _Places | None = None
        self._remembered = 0

    def add(self, binding: Binding) -> None:
        self._start, place = None, self._root
        for word in _words(binding.routing_key):
            place = place.children.get(word) or place.children.setdefault(word, _Word(word == _HASH))
        place.bindings[binding] = None

    def remove(self, binding: Binding) -> None:
        self._start, words, path = None, _words(binding.routing_key), [self._root]
        for word in words:
            path.append(path[-1].children[word])
        del path[-1].bindings[binding]
        while words and not path[-1].bindings and not path[-1].children:
            path.pop()
            del path[-1].children[words.pop()]

    def match(self, key: bytes, headers: tables.Table) -> Iterable[Binding]:
        if not self._start or self._remembered > REMEMBERED_MAX:
            members: dict[_Word, None] = {}
            _enter(members, self._root)
            self._start, self._remembered = _Places(members), 0
        places = self._start
        for word in _words(key):
            places = places.after.get(word) or self._step(places, word)
        return places.bindings

    def _step(self, places: _Places, word: bytes) -> _Places:
        is_named = False
        for place in places.members:
            is_named = is_named or word in place.children
        if not is_named and places.after_any_other:
            return places.after_any_other
        members: dict[_Word, None] = {}
        for place in places.members:
            _enter(members, place if place.is_hash else None)
            _enter(members, place.children.get(word))
            _enter(members, place.children.get(_STAR))
        following = _Places(members)
        self._remembered += 1 + len(members) + len(following.bindings)
        if is_named:
            places.after[word] = following
        else:
            places.after_any_other = following
        return following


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
    return "timestamp" if field.type == "T" else type(value).__name__, value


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
