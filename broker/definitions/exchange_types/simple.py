"""Direct, fanout and random exchanges."""

import random
from collections.abc import Iterable, Sequence

from broker.amqp import tables
from broker.definitions import groups
from broker.definitions.exchange_types.matcher import Matcher, Names, Reads
from broker.definitions.records import Binding
from broker.native.route_names import KEY, Name


class DirectMatcher(Matcher):
    reads = Reads.NAMED_KEY

    @classmethod
    def names(cls, binding: Binding) -> Names:
        key = [Name(KEY, binding.routing_key)]
        return Names(key, [key])

    def __init__(self) -> None:
        self._by_key: groups.Groups[bytes, Binding] = {}

    def add(self, binding: Binding) -> None:
        groups.add(self._by_key, binding.routing_key, binding)

    def remove(self, binding: Binding) -> None:
        groups.discard(self._by_key, binding.routing_key, binding)

    def match(self, key: bytes, headers: tables.Table) -> Iterable[Binding]:
        return self._by_key.get(key, ())


class FanoutMatcher(Matcher):
    reads = Reads.NOTHING

    def __init__(self) -> None:
        self._bindings: dict[Binding, None] = {}

    def add(self, binding: Binding) -> None:
        self._bindings[binding] = None

    def remove(self, binding: Binding) -> None:
        del self._bindings[binding]

    def match(self, key: bytes, headers: tables.Table) -> Iterable[Binding]:
        return self._bindings


class RandomMatcher(Matcher):
    reads = Reads.CHANCE

    def __init__(self) -> None:
        self._bindings: list[Binding] = []

    def choices(self) -> Sequence[Binding]:
        return self._bindings

    def add(self, binding: Binding) -> None:
        self._bindings.append(binding)

    def remove(self, binding: Binding) -> None:
        self._bindings.remove(binding)

    def match(self, key: bytes, headers: tables.Table) -> Iterable[Binding]:
        return [random.choice(self._bindings)] if self._bindings else ()
