"""Follows a message through a vhost's exchanges to its queues."""

from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

from broker.amqp import tables
from broker.definitions.catalog import VhostCatalog
from broker.definitions.records import DELAY, Binding, Change, Exchange, Queue
from broker.native.routes import Reading
from broker.routing.delay import delay_ms
from broker.routing.junction import Junction, alternate_exchange
from broker.routing.readings import Readings
from broker.routing.replies import find_reply_queue

CHOICES_MAX: Final = 10_000


class Way(NamedTuple):
    queues: list[Queue]
    read_headers: bool
    matched_headers: bool  # A matcher read them, and not only a delayed exchange.
    is_repeatable: bool  # The same message would go the same way again.


class Router:
    """That of one vhost."""

    def __init__(self, vhost: VhostCatalog, spare_readings: list[Reading]) -> None:
        self._vhost = vhost
        self._junctions: dict[str, Junction] = {}  # Made on first use.
        self.readings = Readings(self._junction, spare_readings)

    def note(self, change: Change, undo: Change) -> None:
        """After each change to the vhost's catalog, with what `Catalog.apply` returned."""
        record, existed, exists = change.record, not undo.removed, not change.removed
        if isinstance(record, Binding):
            if (junction := self._junctions.get(record.source)) and existed != exists:
                was_reached = record.destination in junction.onward
                is_precise = junction.add(record) if exists else junction.remove(record)
                self._forget(record, is_precise and was_reached == (record.destination in junction.onward))
        elif isinstance(record, Exchange) or (isinstance(record, Queue) and record.type == DELAY):
            self._junctions.pop(record.name, None)
            self.readings.forget_through(record.name)
            if not record.name:
                self._junction("")  # At once, while there are few queues to name.
        elif isinstance(record, Queue):
            if default := self._junctions.get(""):
                default.note_queue(record.name, existed, exists)
            for binding in self._vhost.bindings_to.get(("queue", record.name), ()):
                if junction := self._junctions.get(binding.source):
                    self._forget(binding, junction.touch(binding))

    def _forget(self, binding: Binding, is_renewed: bool) -> None:
        (self.readings.note_renewal if is_renewed else self.readings.forget_through)(binding.source)

    def note_policies(self) -> None:
        for name, junction in self._junctions.items():
            alternate = alternate_exchange(self._vhost, self._vhost.exchanges[name])
            if alternate != junction.alternate:
                junction.alternate = alternate
                self.readings.forget_through(name)

    def route(self, exchange: str, keys: Sequence[bytes], headers: Callable[[], tables.Table]) -> Way:
        """Each queue comes once, whatever cycles the bindings have. `headers` is called only if needed."""
        vhost = self._vhost
        found: dict[int, Queue] = {}
        fields: tables.Table = {}
        reached, read_headers, matched_headers, is_repeatable = {exchange}, False, False, True
        pending = [exchange]
        for name in pending:
            if not name:
                named = (tables.to_text(key) for key in keys)
                queues = (vhost.queues.get(key) or find_reply_queue(vhost.record, key) for key in named)
                found.update((queue.id, queue) for queue in queues if queue)
                continue
            if not (junction := self._junction(name)):
                continue
            if not read_headers and (junction.matches_headers or name in vhost.delays):
                fields, read_headers = headers(), True
            if name in vhost.delays and delay_ms(fields):
                found[vhost.delays[name].id] = vhost.delays[name]
                continue
            is_repeatable &= junction.is_repeatable
            matched_headers |= junction.matches_headers
            onward, matched = [], False
            for key in keys:
                for binding in junction.matcher.match(key, fields):
                    matched = True
                    if binding.destination_type == "exchange":
                        onward.append(binding.destination)
                    else:
                        queue = vhost.queues[binding.destination]
                        found[queue.id] = queue
            if not matched and junction.alternate:
                onward.append(junction.alternate)
            for destination in onward:
                if destination not in reached:
                    reached.add(destination)
                    pending.append(destination)
        return Way(list(found.values()), read_headers, matched_headers, is_repeatable)

    def choices(self, exchange: str) -> list[Queue]:
        """Empty unless every message with one key goes to just one of these, by chance."""
        junction = self._junction(exchange)
        if not junction or junction.is_repeatable or junction.onward or exchange in self._vhost.delays:
            return []
        bindings = junction.matcher.choices()
        return (
            [self._vhost.queues[one.destination] for one in bindings] if len(bindings) <= CHOICES_MAX else []
        )

    def _junction(self, name: str) -> Junction | None:
        junction = self._junctions.get(name)
        if not junction and (exchange := self._vhost.exchanges.get(name)):
            junction = self._junctions[name] = Junction(self._vhost, exchange)
        return junction
