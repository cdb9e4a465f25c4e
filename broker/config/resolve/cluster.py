"""The node's place in a cluster."""

from typing import Any

from msgspec.structs import replace

from broker.config.errors import ConfigError
from broker.config.resolve.given import Given
from broker.config.settings import Cluster, Settings


def section(given: Given, settings: Settings) -> Cluster:
    cluster = settings.cluster
    nodes, node_type = given.values.get("~cluster_nodes", ((), None))
    cluster = replace(cluster, nodes=nodes, node_type=node_type or cluster.node_type)
    if cluster.witness and (cluster.node_type == "ram" or cluster.etcd_endpoints):
        raise ConfigError(
            "a witness only runs an etcd member, so it cannot be a ram node or use an outside etcd",
            given.origins["cluster.witness"],
        )
    if cluster.node_type == "ram" and not settings.permits("ram_node_type"):
        raise ConfigError(
            "this would be a ram node, and deprecated_features.permit.ram_node_type is false",
            given.origins["permit_deprecated_features"],
        )
    for name in ("link_port", "etcd_peer_port", "etcd_client_port"):
        if f"cluster.{name}" not in given.values:
            port = given.shifted(getattr(cluster, name))
            cluster = replace(cluster, **{name: port if port <= 65535 else 0})
    earlier = (cluster.etcd_peer_port, cluster.etcd_client_port)
    if 0 < cluster.link_port <= 65535 - 2000:
        for name, shift in (("etcd_peer_port", 1000), ("etcd_client_port", 2000)):
            if f"cluster.{name}" not in given.values:
                cluster = replace(cluster, **{name: cluster.link_port + shift})
    return replace(cluster, earlier_etcd_ports=earlier)


def partition_handling(given: Given, settings: Settings) -> dict[str, Any]:
    mode, nodes = given.values.get("~cluster_partition_handling", (None, ()))
    nodes = nodes or settings.pause_if_all_down_nodes
    if mode == "pause_if_all_down" and not nodes:
        raise ConfigError(
            "pause_if_all_down needs cluster_partition_handling.pause_if_all_down.nodes.1",
            given.origins["~cluster_partition_handling"],
        )
    return {"cluster_partition_handling": mode, "pause_if_all_down_nodes": nodes}


def quorum_cluster_size(given: Given, settings: Settings) -> int:
    prefix = "~quorum_membership_reconciliation_"
    target = given.values.get(prefix + "enabled") and given.values.get(prefix + "target_group_size")
    return max(settings.quorum_cluster_size, target or 0)
