"""What the answers for each exchange depend on, and so which of them a change makes wrong."""

from collections.abc import Callable, Iterable

from broker.definitions import groups
from broker.definitions.exchange_types.matcher import Reads
from broker.native.route_names import RouteNames
from broker.native.routes import READERS_MAX, Reading, Tally
from broker.routing.junction import Junction


class Readings:
    """Those of one vhost."""

    def __init__(self, junction: Callable[[str], Junction | None], spare: list[Reading]) -> None:
        self._junction = junction
        self._spare = spare
        self._current: dict[str, Reading] = {}
        self._coarse: set[str] = set()  # Those that had no room for some exchange's names.
        # The ways between exchanges that current readings were made over, forwards and backwards.
        self._next: dict[str, list[str]] = {}
        self._previous: groups.Groups[str, str] = {}

    def of(self, exchange: str, tally: Tally) -> Reading:
        if reading := self._current.get(exchange):
            return reading
        reached = self._reached_from(exchange)
        whole_key = any(Reads.KEY in junction.reads for junction in reached)
        names: list[list[RouteNames]] = []
        for part in Reads.NAMED_KEY, Reads.NAMED_WORDS, Reads.NAMED_HEADERS:
            readers = [junction.names for junction in reached if part in junction.reads]
            if len(readers) > READERS_MAX:
                # Asking each for every message would take too long. The whole key stands in for theirs.
                whole_key |= part is not Reads.NAMED_HEADERS
                self._coarse.add(exchange)
                readers = []
            names.append(readers)
        reading = self._current[exchange] = self._spare.pop() if self._spare else Reading()
        reading.begin(tally, whole_key, *names)
        return reading

    def _reached_from(self, exchange: str) -> list[Junction]:
        return [one for name in _closure(exchange, self._follow) if (one := self._junction(name))]

    def _follow(self, name: str) -> list[str]:
        """An alternate exchange is among them even before it exists."""
        if name not in self._next and (junction := self._junction(name)):
            self._next[name] = junction.next_exchanges()
            for destination in self._next[name]:
                groups.add(self._previous, destination, name)
        return self._next.get(name, [])

    def _leading_to(self, exchange: str) -> list[str]:
        return _closure(exchange, lambda name: self._previous.get(name, ()))

    def forget_through(self, exchange: str) -> None:
        """The answers of all that lead to it."""
        for source in self._leading_to(exchange):
            self._forget(source)
            for destination in self._next.pop(source, ()):
                groups.discard(self._previous, destination, source)

    def note_renewal(self, exchange: str) -> None:
        """Some of its names were renewed, which is enough for all that look at them."""
        for source in self._coarse.intersection(self._leading_to(exchange)) if self._coarse else ():
            self._forget(source)

    def forget_all(self) -> None:
        for source in list(self._current):
            self._forget(source)

    def _forget(self, source: str) -> None:
        if reading := self._current.pop(source, None):
            reading.forget()
            self._spare.append(reading)
            self._coarse.discard(source)


def _closure(start: str, neighbours: Callable[[str], Iterable[str]]) -> list[str]:
    found, seen = [start], {start}
    for name in found:
        for other in neighbours(name):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found
