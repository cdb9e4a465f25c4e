"""The things that can be declared. Each is an immutable record with a key.

`arguments` are field tables as the client sent them. These records are also the stored format:
a new field needs a default.
"""

import secrets
from typing import Annotated, Any, Final, Literal

import msgspec

from broker.amqp.errors import resource
from broker.definitions.kinds import CLASSIC as CLASSIC
from broker.definitions.kinds import DELAY as DELAY
from broker.definitions.kinds import KINDS, QueueKind
from broker.definitions.kinds import QUORUM as QUORUM
from broker.ipc.store_protocol import QUEUE_ID_BITS

Key = tuple[str | bytes | bool, ...]
_KindName = Annotated[str, msgspec.Meta(pattern=f"^({'|'.join(KINDS)})$")]

DELAYED_EXCHANGE: Final = "x-delayed-message"


def new_id() -> int:
    return secrets.randbits(QUEUE_ID_BITS)


class _Record(msgspec.Struct, frozen=True, tag=str.lower, tag_field="record", omit_defaults=True, gc=False):
    @property
    def stored(self) -> bool:
        return True


class Vhost(_Record, frozen=True):
    name: str
    id: int = msgspec.field(default_factory=new_id)
    description: str = ""
    tags: tuple[str, ...] = ()
    default_queue_type: str | None = None
    limits: dict[str, int] = {}  # max-connections, max-queues
    tracing: bool = False
    protected: bool = False  # From deletion.

    @property
    def key(self) -> Key:
        return ("vhost", self.name)


class User(_Record, frozen=True):
    name: str
    password_hash: bytes = b""  # Salt and digest. Empty: no login by password.
    hashing_algorithm: str = "rabbit_password_hashing_sha256"
    tags: tuple[str, ...] = ()
    limits: dict[str, int] = {}  # max-connections, max-channels

    @property
    def key(self) -> Key:
        return ("user", self.name)

    def __repr__(self) -> str:
        return f"User({self.name!r})"


class Permission(_Record, frozen=True):
    vhost: str
    user: str
    configure: str
    write: str
    read: str

    @property
    def key(self) -> Key:
        return ("permission", self.vhost, self.user)


class TopicPermission(_Record, frozen=True):
    vhost: str
    user: str
    exchange: str
    write: str
    read: str

    @property
    def key(self) -> Key:
        return ("topic_permission", self.vhost, self.user, self.exchange)


class Exchange(_Record, frozen=True):
    vhost: str
    name: str
    type: str
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False
    arguments: bytes = b""

    @property
    def key(self) -> Key:
        return ("exchange", self.vhost, self.name)

    @property
    def stored(self) -> bool:
        return self.durable

    def __str__(self) -> str:
        return resource("exchange", self.name, self.vhost)


class Queue(_Record, frozen=True):
    vhost: str
    name: str
    id: int = msgspec.field(default_factory=new_id)  # Permanent. A redeclared queue is a new queue.
    type: _KindName = CLASSIC
    durable: bool = True
    auto_delete: bool = False
    exclusive_to: int = 0  # A connection's id.
    arguments: bytes = b""
    owner: int | None = None  # A worker's number. The registry picks one, and never stores it.
    # Added to the id where that chooses the worker, so that it stayed in its own when a cluster was founded.
    worker_shift: int = 0

    @property
    def kind(self) -> QueueKind:
        return KINDS[self.type]

    @property
    def key(self) -> Key:
        return (self.type if self.kind.is_hidden else "queue", self.vhost, self.name)

    @property
    def stored(self) -> bool:
        return self.durable and not self.exclusive_to

    def __str__(self) -> str:
        return resource(self.kind.noun, self.name, self.vhost)


class Binding(_Record, frozen=True):
    vhost: str
    source: str
    destination_type: Literal["queue", "exchange"]
    destination: str
    routing_key: bytes
    arguments: bytes = b""  # In the form that `topology.canonical_arguments` gives.
    durable: bool = True  # Both its ends are stored.

    @property
    def key(self) -> Key:
        ends = (self.source, self.destination_type, self.destination)
        return ("binding", self.vhost, *ends, self.routing_key, self.arguments)

    @property
    def stored(self) -> bool:
        return self.durable


class Policy(_Record, frozen=True):
    vhost: str
    name: str
    pattern: str
    definition: dict[str, Any]
    apply_to: str = "all"  # Or exchanges, queues, classic_queues, quorum_queues, streams.
    priority: int = 0
    operator: bool = False
    fraction: float = 0.0  # Of the priority, which the first release reads only as an integer.
    typed: bool = False  # It is kept off queues whose type lacks one of its keys. See `policy_migration`.

    @property
    def key(self) -> Key:
        return ("policy", self.vhost, self.name, self.operator)

    @property
    def full_priority(self) -> float:
        return self.priority + self.fraction if self.fraction else self.priority

    def __hash__(self) -> int:
        return hash(self.name)


class Parameter(_Record, frozen=True):
    vhost: str
    component: str
    name: str
    value: Any

    @property
    def key(self) -> Key:
        return ("parameter", self.vhost, self.component, self.name)


class GlobalParameter(_Record, frozen=True):
    name: str
    value: Any

    @property
    def key(self) -> Key:
        return ("global_parameter", self.name)


InVhost = Permission | TopicPermission | Exchange | Queue | Binding | Policy | Parameter
Record = Vhost | User | GlobalParameter | InVhost


class Change(msgspec.Struct, frozen=True, array_like=True, gc=False):
    record: Record
    removed: bool = False
