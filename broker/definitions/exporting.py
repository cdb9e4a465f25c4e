"""The catalog as a definitions file, which RabbitMQ can import too."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from broker import PRODUCT, RABBITMQ_VERSION, VERSION
from broker.definitions import exact, patterns, plain, policies, topology
from broker.definitions.catalog import Catalog, VhostCatalog
from broker.definitions.plain import Row
from broker.definitions.records import Binding, Exchange, Queue

_HEAD = {
    "rabbit_version": RABBITMQ_VERSION,
    "rabbitmq_version": RABBITMQ_VERSION,
    "product_name": PRODUCT,
    "product_version": VERSION,
}


class Export(NamedTuple):
    """Of the catalog as it was at the call, however late the rows are taken."""

    head: dict[str, Any]
    sections: dict[str, Iterator[Row]]


def export_all(catalog: Catalog, cluster_name: str) -> Export:
    vhosts = list(catalog.vhosts.values())
    head = _HEAD | {
        "rabbitmq_definition_format": "cluster",
        "original_cluster_name": cluster_name,
        "explanation": f"Definitions of cluster '{cluster_name}'",
    }
    permissions = _all(vhost.permissions.values() for vhost in vhosts)
    topic_permissions = _all(vhost.topic_permissions.values() for vhost in vhosts)
    sections: dict[str, Iterator[Row]] = {
        "users": map(plain.user, list(catalog.users.values())),
        "vhosts": map(plain.vhost, [vhost.record for vhost in vhosts]),
        "permissions": map(plain.permission, map(patterns.usable, permissions)),
        "topic_permissions": map(plain.topic_permission, map(patterns.usable, topic_permissions)),
        "global_parameters": map(plain.global_parameter, list(catalog.global_parameters.values())),
    }
    return Export(head, sections | _contents(vhosts))


def export_vhost(vhost: VhostCatalog) -> Export:
    """No entry names the vhost, so that the file can go into another."""
    head = _HEAD | {
        "rabbitmq_definition_format": "single_virtual_host",
        "original_vhost_name": vhost.name,
        "explanation": f"Definitions of virtual host '{vhost.name}'",
        "metadata": plain.vhost(vhost.record)["metadata"],
        "description": vhost.record.description,
        "limits": vhost.record.limits,
    }
    return Export(head, {name: map(_without_vhost, rows) for name, rows in _contents([vhost]).items()})


def _without_vhost(row: Row) -> Row:
    del row["vhost"]
    return row


def _all(groups: Iterable[Iterable[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(groups))


def _contents(vhosts: list[VhostCatalog]) -> dict[str, Iterator[Row]]:
    parameters = _all(policies.parameters(vhost, patterns.usable) for vhost in vhosts)
    every_policy = _all(vhost.policies.values() for vhost in vhosts)
    queues = _all(vhost.queues.values() for vhost in vhosts)
    exchanges = _all(vhost.exchanges.values() for vhost in vhosts)
    bindings = _all(_all(vhost.bindings_from.values()) for vhost in vhosts)
    exclusive = {(queue.vhost, "queue", queue.name) for queue in queues if queue.exclusive_to}
    return {
        "parameters": map(plain.parameter, parameters),
        "policies": (plain.policy(patterns.usable(one)) for one in every_policy if not one.operator),
        "queues": (_queue(one) for one in queues if not one.exclusive_to),
        "exchanges": (_exchange(one) for one in exchanges if not topology.is_standard(one.name)),
        "bindings": (
            _binding(one)
            for one in bindings
            if (one.vhost, one.destination_type, one.destination) not in exclusive
        ),
    }


def _queue(record: Queue) -> Row:
    return plain.queue(record) | exact.argument_fields(plain.queue_arguments(record))


def _exchange(record: Exchange) -> Row:
    return plain.exchange(record) | exact.argument_fields(record.arguments)


def _binding(record: Binding) -> Row:
    exactly = exact.routing_key_fields(record.routing_key) | exact.argument_fields(record.arguments)
    return plain.binding(record) | exactly
