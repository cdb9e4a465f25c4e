"""The overview, and what else is said of the broker as a whole."""

import msgspec
from starlette.responses import Response

from broker import RABBITMQ_VERSION
from broker.management import counts, monitor, series
from broker.management.answering import as_json
from broker.management.api import details, facts
from broker.management.api.call import ADMINISTRATOR, MONITORING, Call, Row, User
from broker.management.api.clients import current
from broker.management.api.details import Details
from broker.management.api.routes import endpoint
from broker.management.figures import PublishFigures, QueueFigures, summed
from broker.management.mirror import Mirror
from broker.management.series import Sum


class _ClusterName(msgspec.Struct):
    name: str


def _totals(call: Call, mirror: Mirror) -> Row:
    """Of everything, or of the user's own vhosts."""
    adding = Details(call, with_samples=True)
    if call.user.has(MONITORING):
        scopes: list[str | None] = [None]
        queues, publishes = QueueFigures(*summed(mirror.queues_by_type().values())), mirror.publishes()
    else:
        scopes = list(call.user.vhosts)
        queues = QueueFigures(
            *summed(one for vhost, one in mirror.queues_by_vhost().items() if vhost in scopes)
        )
        publishes = PublishFigures(
            *summed(one for vhost, one in mirror.publishes_by_vhost().items() if vhost in scopes)
        )
    of_queues, of_publishes, of_counts = (
        Sum(tuple((kind, scope) for scope in scopes)) for kind in ("queues", "publishes", "vhost counts")
    )
    stats = adding.add({}, of_queues, details.DELIVERIES, queues)
    counted = counts.VhostCounts(*summed(counts.of_vhost(mirror, scope) for scope in scopes))
    adding.add(stats, of_counts, details.DISK, counted)
    return {
        "queue_totals": adding.add({}, of_queues, details.LENGTHS, queues),
        "message_stats": adding.add(stats, of_publishes, details.PUBLISHES, publishes),
        "churn_rates": Details(call).add({}, monitor.CHURN, details.CHURN, mirror.churn()),
    }


async def _object_totals(call: Call, mirror: Mirror) -> Row:
    user = call.user
    connections = [seen.report for seen in mirror.connections.values() if user.sees_client(seen.report.user)]
    exchanges = await call.perform("count_exchanges")
    vhosts = set(filter(user.watches, exchanges))
    queues = [seen.sample for (vhost, _), seen in mirror.queues.items() if vhost in vhosts]
    return {
        "connections": len(connections),
        "channels": sum(len(one.channels) for one in connections),
        "exchanges": sum(exchanges[vhost] for vhost in vhosts),
        "queues": mirror.own.queue_count if user.has(MONITORING) else len(queues),
        "consumers": sum(queue.report.consumers for queue in queues),
    }


class _Wishes(msgspec.Struct):
    disable_stats: bool = False
    enable_queue_totals: bool = False


def _retention_s(call: Call, depth: int) -> list[int]:
    return [(depth - 1) * call.backend.settings.collect_statistics_interval // 1000]


@endpoint("GET", "overview")
async def overview(call: Call) -> Row:
    sees_nodes, node, settings = call.user.has(MONITORING), call.backend.node_name, call.backend.settings
    known = await call.perform("list_node_facts", own_only=not sees_nodes)
    shown = [known[name] for name in sorted(known)] if sees_nodes else []
    parameters = {one["name"]: one["value"] for one in await call.perform("list_global_parameters")}
    mirror = await call.monitor.refresh()
    return {
        **known[node]["versions"],
        "management_version": RABBITMQ_VERSION,
        "cluster_name": mirror.nodes[node].cluster_name,
        "cluster_tags": tags if isinstance(tags := parameters.get("cluster_tags"), dict) else {},
        "node": node,
        "node_tags": settings.node_tags,
        "rates_mode": facts.RATES_MODE,
        "sample_retention_policies": {
            "global": _retention_s(call, series.LONG_DEPTH),
            "basic": _retention_s(call, series.USUAL_DEPTH),
            "detailed": [],
        },
        **msgspec.structs.asdict(call.query(_Wishes)),
        "statistics_db_event_queue": 0,
        "default_queue_type": settings.default_queue_type,
        "is_op_policy_updating_enabled": not call.backend.management.operator_policy_changes_disabled,
        "exchange_types": facts.EXCHANGES,
        "listeners": [listener for one in shown for listener in facts.listeners(one)],
        "contexts": [context for one in shown for context in facts.contexts(one)],
        **_totals(call, mirror),
        "object_totals": await _object_totals(call, mirror),
    }


@endpoint("GET", "version", tag=None)
async def get_version(call: Call) -> Response:
    return as_json(RABBITMQ_VERSION)


@endpoint("GET", "auth", tag=None)
async def get_ways_to_log_in(call: Call) -> Row:
    return {"oauth_enabled": False}


@endpoint("GET", "config/effective", tag=ADMINISTRATOR)
async def get_settings(call: Call) -> Response:
    return Response(await call.perform("environment") + "\n", media_type="text/plain")


@endpoint("GET", "cluster-name")
async def get_cluster_name(call: Call) -> Row:
    return {"name": await call.perform("get_cluster_name")}


@endpoint("PUT", "cluster-name", tag=ADMINISTRATOR)
async def put_cluster_name(call: Call) -> None:
    await call.perform(
        "set_global_parameter", name="cluster_name", value=(await call.body(_ClusterName)).name
    )


@endpoint("GET", "feature-flags")
async def list_feature_flags(call: Call) -> list[Row]:
    return list(await call.perform("list_feature_flags"))


@endpoint("GET", "deprecated-features")
async def list_deprecated_features(call: Call) -> list[Row]:
    return list(await call.perform("list_deprecated_features"))


@endpoint("GET", "deprecated-features/used")
async def list_deprecated_features_in_use(call: Call) -> list[Row]:
    return list(await call.perform("list_deprecated_features", used_only=True))


@endpoint("PUT", "feature-flags/{name}/enable", tag=ADMINISTRATOR)
async def enable_feature_flag(call: Call, name: str) -> None:
    await call.perform("enable_feature_flag", name=name)


@endpoint(
    "GET",
    "shovels",
    "shovels/{vhost}",
    "federation-links",
    "federation-links/{vhost}",
    may_enter=User.watches,
)
@endpoint("GET", "extensions")
async def list_what_leveret_lacks(call: Call, vhost: str | None = None) -> list[Row]:
    await current(call, vhost)
    return []
