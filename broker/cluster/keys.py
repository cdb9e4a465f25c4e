"""Where things lie in etcd, and the records that say who is in the cluster. Values here are JSON."""

from typing import Final, Literal

import msgspec

# The first release has 1, and reads no capabilities. So this is what keeps it out once they are in use.
SCHEMA_VERSION: Final = 2

ROOT: Final = "/leveret/"
CLUSTER: Final = ROOT + "cluster"  # A ClusterRecord.
# These are followed by a node's id.
NODES: Final = ROOT + "node/"  # A NodeRecord. An id that has none is refused.
DEPARTED: Final = ROOT + "departed/"  # The last NodeRecord of a node whose removal is unfinished.
LIVE: Final = ROOT + "live/"  # Under the node's lease, while its application runs.

DEFINITIONS: Final = ROOT + "def/"
STATES: Final = ROOT + "state/"

NodeType = Literal["disc", "ram"]


class ClusterRecord(msgspec.Struct, frozen=True):
    cluster_id: str
    generation: str  # A counter, a dash and a random id. Only forced recovery changes it.
    name: str  # The founder's, for want of a cluster_name.
    schema_version: int = SCHEMA_VERSION
    capabilities: tuple[str, ...] = ()  # All members have had these, so no node may start without them.


class NodeRecord(msgspec.Struct, frozen=True):
    node_id: str
    name: str
    host: str
    link_port: int
    peer_port: int
    client_port: int
    type: NodeType = "disc"
    witness: bool = False  # It only votes: it runs no application, so it is never live.
    voter: bool = False  # It runs a voting etcd member.
    capabilities: tuple[str, ...] = ()  # Of the version that it ran last.
    installation: str = ""  # Chosen anew by each data directory that takes this node's place.

    @property
    def peer_url(self) -> str:
        return https_url(self.host, self.peer_port)

    @property
    def client_url(self) -> str:
        return https_url(self.host, self.client_port)


def https_url(host: str, port: int) -> str:
    return f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"


def encode(record: ClusterRecord | NodeRecord) -> bytes:
    return msgspec.json.encode(record)


def decode_cluster(value: bytes) -> ClusterRecord:
    return msgspec.json.decode(value, type=ClusterRecord)


def decode_node(value: bytes) -> NodeRecord:
    return msgspec.json.decode(value, type=NodeRecord)
