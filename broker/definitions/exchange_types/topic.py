"""Topic exchanges: keys and patterns are words between dots."""

from collections.abc import Collection, Iterable
from typing import Final

from broker.amqp import tables
from broker.definitions.exchange_types.matcher import Matcher, Names, Reads
from broker.definitions.records import Binding
from broker.native.route_names import WORD_ANYWHERE, Name

_STAR: Final = b"*"
_HASH: Final = b"#"
REMEMBERED_MAX: Final = 50_000  # Steps, places and bindings, for one topic exchange.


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


class TopicMatcher(Matcher):
    """A trie of patterns, walked with a set of places so that no pattern causes backtracking.

    The steps between sets are remembered, which makes a key that was never seen cost little more
    than a look-up for each word.
    """

    reads = Reads.NAMED_WORDS

    @classmethod
    def names(cls, binding: Binding) -> Names:
        named, follows_hash = [], False
        for position, word in enumerate(_words(binding.routing_key)):
            if word == _HASH:
                follows_hash = True
            elif word != _STAR:
                named.append(Name(WORD_ANYWHERE if follows_hash else position, word))
        return Names(named, [[name] for name in named])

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
