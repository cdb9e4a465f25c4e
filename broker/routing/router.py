"""Follows a message through a vhost's exchanges to its queues."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from broker.amqp import tables
from broker.definitions.catalog import VhostCatalog
from broker.definitions.exchange_types import EXCHANGE_TYPES
from broker.definitions.exchange_types.matcher import Reads
from broker.definitions.records import Binding, Change, Exchange, Policy, Queue
from broker.definitions.topology import routing_type
from broker.routing.delay import delay_ms
from broker.routing.replies import find_reply_queue


class Route(NamedTuple):
    queues: list[Queue]
    by_key_alone: bool  # Any message with this exchange and key goes the same way.


def alternate_exchange(vhost: VhostCatalog, exchange: Exchange) -> str | None:
    if argument := tables.decode(exchange.arguments).get("alternate-exchange"):
        return str(argument.value)
    policy = vhost.policy_for(exchange)
    return policy.definition.get("alternate-exchange") if policy else None


class _Junction:
    __slots__ = ("alternate", "matcher")

    def __init__(self, vhost: VhostCatalog, exchange: Exchange) -> None:
        self.alternate = alternate_exchange(vhost, exchange)
        self.matcher = EXCHANGE_TYPES[routing_type(exchange)].matcher()
        for binding in vhost.bindings_from.get(exchange.name, ()):
            self.matcher.add(binding)


class Router:
    def __init__(self) -> None:
        self._junctions: dict[tuple[str, str], _Junction] = {}  # Made on first use.

    def note(self, change: Change, undo: Change) -> None:
        """After each change to the catalog, with what `Catalog.apply` returned."""
        record = change.record
        if isinstance(record, Exchange):
            self._junctions.pop((record.vhost, record.name), None)
        elif isinstance(record, Policy):
            self._junctions = {key: one for key, one in self._junctions.items() if key[0] != record.vhost}
        elif isinstance(record, Binding):
            junction = self._junctions.get((record.vhost, record.source))
            if junction and change.removed != undo.removed:
                (junction.matcher.remove if change.removed else junction.matcher.add)(record)

    def route(
        self, vhost: VhostCatalog, exchange: str, keys: Sequence[bytes], headers: Callable[[], tables.Table]
    ) -> Route:
        """Each queue comes once, whatever cycles the bindings have. `headers` is called only if needed."""
        found: dict[int, Queue] = {}
        reached, by_key_alone = {exchange}, True
        pending = [exchange]
        for name in pending:
            if not name:
                named = (tables.to_text(key) for key in keys)
                queues = (vhost.queues.get(key) or find_reply_queue(vhost.record, key) for key in named)
                found.update((queue.id, queue) for queue in queues if queue)
                continue
            if not (junction := self._junction(vhost, name)):
                continue
            fields: tables.Table = {}
            if name in vhost.delays or Reads.NAMED_HEADERS in junction.matcher.reads:
                fields, by_key_alone = headers(), False
                if name in vhost.delays and delay_ms(fields):
                    found[vhost.delays[name].id] = vhost.delays[name]
                    continue
            if Reads.CHANCE in junction.matcher.reads:
                by_key_alone = False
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
        return Route(list(found.values()), by_key_alone)

    def _junction(self, vhost: VhostCatalog, name: str) -> _Junction | None:
        junction = self._junctions.get((vhost.name, name))
        if not junction and (exchange := vhost.exchanges.get(name)):
            junction = self._junctions[vhost.name, name] = _Junction(vhost, exchange)
        return junction
