"""The catalog as a definitions file, which RabbitMQ can import too."""

from typing import Any

from broker import PRODUCT, RABBITMQ_VERSION, VERSION
from broker.definitions import plain, policies
from broker.definitions.catalog import Catalog, VhostCatalog
from broker.definitions.records import Binding

_HEAD = {
    "rabbit_version": RABBITMQ_VERSION,
    "rabbitmq_version": RABBITMQ_VERSION,
    "product_name": PRODUCT,
    "product_version": VERSION,
}


def export_all(catalog: Catalog) -> dict[str, Any]:
    vhosts = list(catalog.vhosts.values())
    return {
        **_HEAD,
        "rabbitmq_definition_format": "cluster",
        "users": list(map(plain.user, catalog.users.values())),
        "vhosts": [plain.vhost(vhost.record) for vhost in vhosts],
        "permissions": [plain.permission(one) for vhost in vhosts for one in vhost.permissions.values()],
        "topic_permissions": [
            plain.topic_permission(one) for vhost in vhosts for one in vhost.topic_permissions.values()
        ],
        "global_parameters": list(map(plain.global_parameter, catalog.global_parameters.values())),
        **_contents(vhosts),
    }


def export_vhost(vhost: VhostCatalog) -> dict[str, Any]:
    """No entry names the vhost, so that the file can go into another."""
    contents = _contents([vhost])
    for rows in contents.values():
        for row in rows:
            del row["vhost"]
    origin = {"rabbitmq_definition_format": "single_virtual_host", "original_vhost_name": vhost.name}
    return {**_HEAD, **origin, **contents}


def _contents(vhosts: list[VhostCatalog]) -> dict[str, list[plain.Row]]:
    return {
        "parameters": [plain.parameter(one) for vhost in vhosts for one in policies.parameters(vhost)],
        "policies": [
            plain.policy(one) for vhost in vhosts for one in vhost.policies.values() if not one.operator
        ],
        "queues": [
            plain.queue(one) for vhost in vhosts for one in vhost.queues.values() if not one.exclusive_to
        ],
        "exchanges": [
            plain.exchange(one)
            for vhost in vhosts
            for one in vhost.exchanges.values()
            if one.name and not one.name.startswith("amq.")
        ],
        "bindings": [
            plain.binding(one) for vhost in vhosts for one in vhost.bindings() if _is_shared(vhost, one)
        ],
    }


def _is_shared(vhost: VhostCatalog, binding: Binding) -> bool:
    return binding.destination_type == "exchange" or not vhost.queues[binding.destination].exclusive_to
