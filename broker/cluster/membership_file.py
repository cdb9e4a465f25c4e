"""What a member knows of its cluster without asking anyone. A single node has no such file."""

import secrets
from pathlib import Path
from typing import Final, Literal

import msgspec

from broker.cluster import files
from broker.cluster.errors import ClusterError
from broker.cluster.keys import NodeRecord

FILE_NAME: Final = "membership.json"

# A command records its step before it acts. The next start undoes `founding`, and finishes the others.
Step = Literal[
    "founding",
    "joining",
    "moving_in",
    "withdrawing",
    "leaving",
    "erasing",
    "forcing",
    "rejoining",
    "returning",
    "abandoning",
]


class Membership(msgspec.Struct, frozen=True):
    cluster_id: str
    generation: str
    node: NodeRecord  # This node. Its type is what it means to be, and `voter` what it is.
    others: tuple[NodeRecord, ...] = ()  # As last seen. The voters among them are its etcd endpoints.
    outside_etcd: bool = False
    step: Step | None = None
    aside: str = ""  # The directory, under set-aside, that the step moves old data to.

    @property
    def node_id(self) -> str:
        return self.node.node_id

    @property
    def nodes(self) -> tuple[NodeRecord, ...]:
        return (self.node, *self.others)

    def named(self, name: str) -> NodeRecord | None:
        return next((node for node in self.nodes if node.name == name), None)


def new_id() -> str:
    return secrets.token_hex(8)


def generation_number(generation: str) -> int:
    return int(generation.partition("-")[0])


def generation_after(generation: str = "0") -> str:
    return f"{generation_number(generation) + 1}-{new_id()}"


def load(data_dir: Path) -> Membership | None:
    path = data_dir / FILE_NAME
    try:
        return msgspec.json.decode(path.read_bytes(), type=Membership)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.MsgspecError) as error:
        raise ClusterError(f"cannot read {path}, which says what cluster this node is in: {error}") from error


def save(data_dir: Path, membership: Membership | None) -> None:
    path = data_dir / FILE_NAME
    try:
        if membership:
            files.replace(path, msgspec.json.format(msgspec.json.encode(membership)) + b"\n")
        else:
            files.remove(path)
    except OSError as error:
        raise ClusterError(f"cannot write {path}: {error.strerror}") from error
