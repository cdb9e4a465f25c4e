"""What the answers for each exchange depend on, and so which of them a change makes wrong."""

from collections.abc import Callable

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
        self._current: dict[str, tuple[Reading, list[str]]] = {}  # With the exchanges that it reaches.
        # For each exchange, those that lead to it; and those of them that have no room for its names.
        self._sources: groups.Groups[str, str] = {}
        self._unnamed_sources: groups.Groups[str, str] = {}

    def of(self, exchange: str, tally: Tally) -> Reading:
        if found := self._current.get(exchange):
            return found[0]
        reached = self._reached_from(exchange)
        reads = {name: junction.reads for name, junction in reached.items() if junction}
        whole_key = any(Reads.KEY in one for one in reads.values())
        names: list[list[RouteNames]] = []
        for part in Reads.NAMED_KEY, Reads.NAMED_WORDS, Reads.NAMED_HEADERS:
            readers = {name: one.names for name, one in reached.items() if one and part in one.reads}
            if len(readers) > READERS_MAX:
                # Asking each for every message would take too long. The whole key stands in for theirs.
                whole_key |= part is not Reads.NAMED_HEADERS
                for name in readers:
                    groups.add(self._unnamed_sources, name, exchange)
                readers = {}
            names.append(list(readers.values()))
        for name in reached:
            groups.add(self._sources, name, exchange)
        reading = self._spare.pop() if self._spare else Reading()
        reading.begin(tally, whole_key, *names)
        self._current[exchange] = reading, list(reached)
        return reading

    def _reached_from(self, exchange: str) -> dict[str, Junction | None]:
        """With None for an alternate exchange that does not exist yet."""
        reached: dict[str, Junction | None] = {}
        pending = [exchange]
        for name in pending:
            if name not in reached:
                junction = reached[name] = self._junction(name)
                pending += junction.next_exchanges() if junction else ()
        return reached

    def forget_through(self, exchange: str) -> None:
        """The answers of all that lead to it."""
        for source in list(self._sources.get(exchange, ())):
            self._forget(source)

    def note_renewal(self, exchange: str) -> None:
        """Some of its names were renewed, which is enough for all that look at them."""
        for source in list(self._unnamed_sources.get(exchange, ())):
            self._forget(source)

    def forget_all(self) -> None:
        for source in list(self._current):
            self._forget(source)

    def _forget(self, source: str) -> None:
        reading, reached = self._current.pop(source)
        reading.forget()
        self._spare.append(reading)
        for name in reached:
            groups.discard(self._sources, name, source)
            groups.discard(self._unnamed_sources, name, source)
