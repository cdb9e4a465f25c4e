"""What a type of exchange must say: which bindings a message matches, and what that depends on."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple

from broker.amqp import tables
from broker.definitions.records import Binding
from broker.native.route_names import Name


class Reads(enum.Flag):
    """Messages that are alike in all that is read share one remembered answer."""

    NOTHING = 0
    KEY = enum.auto()
    # For these three, all keys, words or headers that no binding names are alike. See `Matcher.names`.
    NAMED_KEY = enum.auto()
    NAMED_WORDS = enum.auto()
    NAMED_HEADERS = enum.auto()
    CHANCE = enum.auto()  # Or anything else: no answer is remembered, but see `Matcher.choices`.


class Names(NamedTuple):
    """What a binding names in messages."""

    all: Sequence[Name] = ()
    # A message that the binding matches has a name from each of these. Only the answers for such
    # messages are forgotten when the binding comes or goes, or all if there is none.
    needed: Sequence[Sequence[Name]] = ()


class Matcher(ABC):
    """Holds the bindings of one exchange."""

    reads: ClassVar[Reads]

    @classmethod  # noqa: B027
    def check(cls, binding: Binding) -> None:
        """Raises an AmqpError for a binding that this type cannot take."""

    @classmethod
    def names(cls, binding: Binding) -> Names:
        return Names()

    def choices(self) -> Sequence[Binding]:
        """If `match` gives one of these whatever the message, each as likely, C can do the choosing."""
        return ()

    @abstractmethod
    def add(self, binding: Binding) -> None: ...

    @abstractmethod
    def remove(self, binding: Binding) -> None: ...

    @abstractmethod
    def match(self, key: bytes, headers: tables.Table) -> Iterable[Binding]: ...
