"""The rights that each act needs, through any protocol or the HTTP API. Each raises AccessRefused."""

from broker.access.principal import Principal
from broker.amqp import tables
from broker.definitions import topology
from broker.definitions.catalog import VhostCatalog
from broker.definitions.records import Binding, Exchange, Queue


def to_look_up(who: Principal, vhost: VhostCatalog, kind: str, name: str) -> None:
    """That tells that something exists and how full it is, for which any right will do."""
    if not (who.may(vhost, "read", name) or who.may(vhost, "write", name)):
        who.require(vhost, "configure", kind, name)


def to_declare(who: Principal, vhost: VhostCatalog, wanted: Queue | Exchange) -> None:
    if isinstance(wanted, Queue):
        kind, argument, exists = "queue", "x-dead-letter-exchange", wanted.name in vhost.queues
    else:
        kind, argument, exists = "exchange", "alternate-exchange", wanted.name in vhost.exchanges
    who.require(vhost, "configure", kind, wanted.name)
    # Whoever has messages passed on must be able to read them here and write them there.
    if not exists and (onward := tables.decode(wanted.arguments).get(argument)) and onward.type == "S":
        who.require(vhost, "read", kind, wanted.name)
        who.require(vhost, "write", "exchange", onward.value)


def to_delete(who: Principal, vhost: VhostCatalog, kind: str, name: str) -> None:
    who.require(vhost, "configure", kind, name)


def to_bind(who: Principal, vhost: VhostCatalog, binding: Binding) -> None:
    """Or to unbind."""
    who.require(vhost, "write", binding.destination_type, binding.destination)
    topology.refuse_default_exchange(binding.source, binding.destination)
    to_read_exchange(who, vhost, binding.source, tables.to_text(binding.routing_key))


def to_read_exchange(who: Principal, vhost: VhostCatalog, name: str, key: str) -> None:
    who.require(vhost, "read", "exchange", name)
    if exchange := vhost.exchanges.get(name):
        who.require_topic(vhost, "read", exchange, key)


def to_publish(who: Principal, vhost: VhostCatalog, exchange: str) -> None:
    who.require(vhost, "write", "exchange", exchange)


def to_read(who: Principal, vhost: VhostCatalog, queue: str) -> None:
    """To consume, get, browse or purge."""
    who.require(vhost, "read", "queue", queue)
