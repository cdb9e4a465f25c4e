"""Which plugins run, and the feature flags and deprecated features that tools ask about."""

from typing import TYPE_CHECKING, Final

from broker.amqp.errors import PreconditionFailed
from broker.node.application import Application
from broker.operations.clients import connection_reports
from broker.operations.table import Row, node_operation, operation

if TYPE_CHECKING:
    from broker.node.supervisor import Supervisor

# No flag gates anything. These are RabbitMQ's names for what Leveret always does.
FEATURE_FLAGS: Final = {
    "detailed_queues_endpoint": "The HTTP API's queues/detailed",
    "drop_unroutable_metric": "A count of unroutable messages",
    "empty_basic_get_metric": "A count of gets that found nothing",
    "feature_flags_v2": "Feature flags",
    "implicit_default_bindings": "Implied bindings of the default exchange",
    "maintenance_mode_status": "Draining and reviving a node",
    "quorum_queue": "Quorum queues",
    "rabbit_exchange_type_local_random": "The exchange type x-local-random",
    **{f"rabbitmq_4.{minor}.0": f"AMQP 0-9-1 as in RabbitMQ 4.{minor}" for minor in range(3)},
    # NServiceBus refuses to start without it, as RabbitMQ's at-least-once dead-lettering needs it.
    "stream_queue": "At-least-once dead-lettering in quorum queues",
    "user_limits": "Connection and channel limits for users",
    "virtual_host_metadata": "Descriptions and tags of vhosts",
}
# RabbitMQ means to remove these. They stay here, unless deprecated_features.permit turns them off.
DEPRECATED_FEATURES: Final = {
    "global_qos": "A prefetch count that a channel's consumers share",
    "queue_master_locator": "The older name of queue-leader-locator",
    "ram_node_type": "Nodes that have no vote",
    "transient_nonexcl_queues": "Queues that are neither durable nor exclusive",
}


@node_operation
async def list_plugins(node: "Supervisor") -> Row:
    running = node.loaded.settings.plugins.running if node.application else ()
    fixed = "RABBITMQ_ENABLED_PLUGINS" in node.environment.variables
    return {"file": node.environment.enabled_plugins_file, "running": sorted(running), "fixed": fixed}


@node_operation
async def reload_plugins(node: "Supervisor") -> None:
    """Starts and stops plugins to match the enabled_plugins file."""
    await node.reload_plugins()


@operation
async def list_feature_flags(app: Application) -> list[Row]:
    fixed = {"state": "enabled", "stability": "required", "provided_by": "rabbit", "doc_url": ""}
    fixed |= {"require_level": "hard", "experiment_level": "supported"}
    return [{"name": name, "desc": text, "callbacks": [], **fixed} for name, text in FEATURE_FLAGS.items()]


@operation
async def enable_feature_flag(app: Application, *, name: str) -> None:
    if name not in ("all", *FEATURE_FLAGS):
        raise PreconditionFailed(f"the feature flag '{name}' is unsupported")


async def _deprecated_features_in_use(app: Application) -> set[str]:
    catalog = app.registry.catalog
    queues = catalog.queues_by_id.values()
    policies = (policy for vhost in catalog.vhosts.values() for policy in vhost.policies.values())
    channels = (channel for _, one in await connection_reports(app) for channel in one.channels)
    uses = {
        "global_qos": any(channel.global_prefetch for channel in channels),
        "queue_master_locator": any("queue-master-locator" in policy.definition for policy in policies)
        or any(b"x-queue-master-locator" in queue.arguments for queue in queues),
        "ram_node_type": bool(app.mode.ram_nodes()),
        "transient_nonexcl_queues": any(
            not (queue.durable or queue.exclusive_to or queue.kind.is_hidden) for queue in queues
        ),
    }
    return {name for name, is_used in uses.items() if is_used}


@operation
async def list_deprecated_features(app: Application, *, used_only: bool = False) -> list[Row]:
    names = await _deprecated_features_in_use(app) if used_only else DEPRECATED_FEATURES
    return [
        {
            "name": name,
            "desc": DEPRECATED_FEATURES[name],
            "state": "permitted" if app.settings.permits(name) else "denied",
            "deprecation_phase": "permitted_by_default",
            "provided_by": "rabbit",
            "doc_url": "",
        }
        for name in sorted(names)
    ]
