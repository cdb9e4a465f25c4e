"""Which plugins run, and the feature flags that tools ask about."""

from typing import TYPE_CHECKING, Final

from broker.amqp.errors import PreconditionFailed
from broker.node.application import Application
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
    return [{"name": name, "desc": text, **fixed} for name, text in FEATURE_FLAGS.items()]


@operation
async def enable_feature_flag(app: Application, *, name: str) -> None:
    if name not in ("all", *FEATURE_FLAGS):
        raise PreconditionFailed(f"the feature flag '{name}' is unsupported")
