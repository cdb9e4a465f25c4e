"""The rows of the settings table that concern clusters."""

import re
from collections.abc import Sequence
from typing import Any

from broker.config.compound_kinds import ListOf, Named
from broker.config.conf_file import Entry
from broker.config.kinds import Choice, Host, Integer, Name, Only, Size, Text
from broker.config.settings import MIB
from broker.config.table.rows import FLAG, PATH, row
from broker.config.terms import Atom, Term

_PORT = Integer(1, 65535)
_NODE_TYPE = Choice("disc", "ram", aliases={"disk": "disc"})
_NODES = ListOf(Name(Atom))
_NODES.description = "node name"


class _ClusterNodes(ListOf):
    """The nodes, and the type that the classic form gives with them."""

    def __init__(self) -> None:
        super().__init__(Name(Atom))
        self.description = "node name"

    def from_entries(self, entries: Sequence[Entry]) -> tuple[Any, ...]:
        return super().from_entries(entries), None

    def from_term(self, term: Term) -> tuple[Any, ...]:
        match term:
            case tuple((nodes, node_type)):
                return super().from_term(nodes), _NODE_TYPE.from_term(node_type)
        return super().from_term(term), None


class _PartitionMode(Choice):
    """The mode, and the nodes that the classic form gives with it."""

    def __init__(self) -> None:
        super().__init__("ignore", "autoheal", "pause_minority", "pause_if_all_down")

    def from_entries(self, entries: Sequence[Entry]) -> tuple[str, tuple[str, ...]]:
        return super().from_entries(entries), ()

    def from_term(self, term: Term) -> tuple[str, tuple[str, ...]]:
        match term:
            case tuple(("pause_if_all_down", nodes, "ignore" | "autoheal")):
                return "pause_if_all_down", _NODES.from_term(nodes)
        return super().from_term(term), ()


class _Interface(Host):
    def to_term(self, value: str) -> Term:
        return value or Atom("auto")


class _Url(Text):
    description = "URL"

    def parse(self, text: str) -> str:
        found = re.fullmatch(r"(https?://)?([\w.-]+|\[[0-9a-fA-F:.]+\])(?::([0-9]+))?/?", text, re.ASCII)
        if not found:  # The text is not quoted: it may hold a password.
            raise ValueError("write https://host:port or http://host:port")
        return f"{found[1] or 'http://'}{found[2]}:{_PORT.parse(found[3] or '2379')}"


CLUSTER = [
    row("cluster_name", Name(), "Sent to clients; by default the node's name."),
    row("cluster_tags", Named(Text()), "Become the global parameter ``cluster_tags``.", "cluster_tags.<tag>"),
    row("node_tags", Named(Text()), "Shown in the HTTP API's overview.", "node_tags.<tag>"),
    row("product_name", Text(str), "Shown there and in ``status``, in place of Leveret's.", "product.name"),
    row("product_version", Text(str), "Likewise.", "product.version"),
    row("motd_file", PATH, "Its text is shown and logged at each start."),
    row(
        "~cluster_nodes",
        _ClusterNodes(),
        "A node without data joins these. Only the first founds the cluster.",
        "cluster_formation.classic_config.nodes.<n>",
    ),
    row(
        "cluster.node_type",
        _NODE_TYPE,
        "What a node joins that list as.",
        "cluster_formation.node_type",
        "rabbit.cluster_formation.node_type",
    ),
    row(
        "~cluster_formation.peer_discovery_backend",
        Only(
            "Leveret finds nodes only from a list, so these would run as separate brokers",
            *("classic_config", "classic", "config", "rabbit_peer_discovery_classic_config"),
        ),
        "Nodes are found only from the list.",
    ),
    row(
        "cluster.target_size_hint",
        Integer(1),
        "For the health check ``reached-target-cluster-size``.",
        "cluster_formation.target_cluster_size_hint",
        "rabbit.cluster_formation.target_cluster_size_hint",
    ),
    row(
        "~cluster_partition_handling",
        _PartitionMode(),
        "What a node does without a majority. By default ``pause_minority`` from three voters on.",
    ),
    row(
        "pause_if_all_down_nodes",
        _NODES,
        "The node pauses when it reaches none of these.",
        "cluster_partition_handling.pause_if_all_down.nodes.<n>",
        "",
    ),
    row(
        "queue_master_locator",
        Choice("client-local", "min-masters", "balanced", "random"),
        "Where a new queue's leader goes.",
        "queue_master_locator queue_leader_locator",
        "rabbit.queue_master_locator rabbit.queue_leader_locator",
    ),
    row(
        "cluster.interface",
        _Interface(),
        "The address of the three ports below; by default every interface.",
        "distribution.listener.interface",
        "rabbit.cluster.interface kernel.inet_dist_use_interface",
    ),
    row(
        "cluster.link_port",
        _PORT,
        "For other nodes; also ``RABBITMQ_DIST_PORT``. By default it follows the node's port.",
        "distribution.listener.port_range.min",
        "rabbit.cluster.link_port kernel.inet_dist_listen_min",
    ),
    row(
        "cluster.etcd_peer_port",
        _PORT,
        "Between etcd members. It follows the port for other nodes.",
        "cluster.etcd.peer_port",
    ),
    row(
        "cluster.etcd_client_port",
        _PORT,
        "From nodes to etcd. It follows the port for other nodes.",
        "cluster.etcd.client_port",
    ),
    row("cluster.etcd_binary", Text(str), "A path, or a name on ``PATH``.", "cluster.etcd.binary"),
    row(
        "cluster.etcd_quota",
        Size(MIB, 8192 * MIB),
        "The most that etcd's database may take.",
        "cluster.etcd.quota",
    ),
    row(
        "cluster.etcd_endpoints",
        ListOf(_Url()),
        "An outside etcd, to use in place of the nodes' own.",
        "cluster.etcd.endpoints.<n> cluster.etcd.endpoints",
    ),
    *(
        row(f"cluster.etcd_{name}", PATH, meaning, f"cluster.etcd.ssl_options.{name}")
        for name, meaning in (
            ("cacertfile", "The authorities of an outside etcd; by default the system's."),
            ("certfile", "The certificate to show it."),
            ("keyfile", "That certificate's key, not encrypted."),
        )
    ),
    row("cluster.witness", FLAG, "The node only votes: it holds no queues and takes no clients."),
    row(
        "cluster.force_boot_wait",
        Integer(unit="milliseconds"),
        "How long a start after ``force_boot`` waits for a majority.",
    ),
]
