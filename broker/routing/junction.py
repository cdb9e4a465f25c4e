"""An exchange as a worker routes by it."""

from collections import Counter

from broker.amqp import tables
from broker.definitions.catalog import VhostCatalog
from broker.definitions.exchange_types import EXCHANGE_TYPES
from broker.definitions.exchange_types.matcher import Names, Reads
from broker.definitions.records import Binding, Exchange
from broker.definitions.topology import routing_type
from broker.native.route_names import HEADER, KEY, SIGN_HEADER, Name, RouteNames
from broker.routing.delay import DELAY_HEADER


def alternate_exchange(vhost: VhostCatalog, exchange: Exchange) -> str | None:
    if argument := tables.decode(exchange.arguments).get("alternate-exchange"):
        return str(argument.value)
    policy = vhost.policy_for(exchange)
    return policy.definition.get("alternate-exchange") if policy else None


class Junction:
    __slots__ = ("alternate", "matcher", "names", "onward", "reads", "matches_headers", "is_repeatable")

    def __init__(self, vhost: VhostCatalog, exchange: Exchange) -> None:
        self.alternate = alternate_exchange(vhost, exchange)
        self.matcher = EXCHANGE_TYPES[routing_type(exchange)].matcher()
        self.reads = self.matcher.reads
        self.names = RouteNames()
        self.onward = Counter[str]()  # Bindings, by the exchange that they lead to.
        if not exchange.name:
            # Its bindings are implied, and any key may be a direct reply-to address.
            self.reads |= Reads.KEY
            self.names.add(map(_implied, vhost.queues))
        if exchange.name in vhost.delays:
            self.reads |= Reads.NAMED_HEADERS
            self.names.add(Name(kind, DELAY_HEADER.encode()) for kind in (HEADER, SIGN_HEADER))
        self.matches_headers = Reads.NAMED_HEADERS in self.matcher.reads
        self.is_repeatable = Reads.CHANCE not in self.reads
        for binding in vhost.bindings_from.get(exchange.name, ()):
            self._add(binding, self.matcher.names(binding))

    def next_exchanges(self) -> list[str]:
        return [*self.onward, self.alternate] if self.alternate else [*self.onward]

    # These three forget the answers that the binding has a part in, or return False if they cannot.

    def add(self, binding: Binding) -> bool:
        self._add(binding, names := self.matcher.names(binding))
        return self._renew(names)

    def remove(self, binding: Binding) -> bool:
        self.matcher.remove(binding)
        is_precise = self._renew(names := self.matcher.names(binding))
        self.names.remove(names.all)
        if binding.destination_type == "exchange":
            self.onward[binding.destination] -= 1
            if not self.onward[binding.destination]:
                del self.onward[binding.destination]
        return is_precise

    def touch(self, binding: Binding) -> bool:
        return self._renew(self.matcher.names(binding))

    def note_queue(self, name: str, existed: bool, exists: bool) -> None:
        """For the default exchange."""
        if existed:
            self.names.renew([_implied(name)])
            self.names.remove([_implied(name)])
        if exists:
            self.names.add([_implied(name)])
            self.names.renew([_implied(name)])

    def _add(self, binding: Binding, names: Names) -> None:
        self.matcher.add(binding)
        self.names.add(names.all)
        if binding.destination_type == "exchange":
            self.onward[binding.destination] += 1

    def _renew(self, names: Names) -> bool:
        if names.needed:
            # Any would do. That of the fewest bindings is probably in the fewest messages.
            self.names.renew(min(names.needed, key=self.names.uses))
        return bool(names.needed)


def _implied(queue: str) -> Name:
    return Name(KEY, tables.to_bytes(queue))
