"""The calls between the supervisor and its children."""

import socket
from typing import Final

import msgspec

from broker.config.environment import Environment
from broker.config.settings import Settings
from broker.config.tls_files import TlsFiles
from broker.definitions.records import Change, Queue, Record
from broker.definitions.requests import Amendment
from broker.ipc.control import Request
from broker.ipc.framing import ON_HOST
from broker.queues.links import Delete, Purge
from broker.reports import ConnectionReport, QueueReport, WorkerReport
from broker.store.service import StoreStatistics

WORKER: Final = "worker"
ACCEPTOR: Final = "acceptor"
PERSISTENT_STORE: Final = "msg_store_persistent"
TRANSIENT_STORE: Final = "msg_store_transient"
MANAGEMENT: Final = "management"


def process_name(role: str, number: int) -> str:
    return f"{role} {number}" if role in (WORKER, ACCEPTOR) else role


# To every child


class Served(msgspec.Struct, frozen=True):
    protocol: str
    files: TlsFiles


class Boot(msgspec.Struct, frozen=True):
    """Comes before any call. A child exits when its control socket closes."""

    settings: Settings
    environment: Environment
    role: str
    number: int
    serial: int  # Of a worker: the high bits of its ids.
    workers: int
    tls: list[Served] = []


def send_boot(connected: socket.socket, boot: Boot) -> None:
    connected.sendall(ON_HOST.pack(boot))


def receive_boot(connected: socket.socket) -> Boot | None:
    data = ON_HOST.read(lambda size: connected.recv(size, socket.MSG_WAITALL))
    return msgspec.msgpack.decode(data, type=Boot) if data else None


class UseTls(Request[None], frozen=True):
    """For connections to come. Those that are open keep what they have."""

    served: list[Served]


class SetLogLevel(Request[None], frozen=True):
    level: str


class Connect(Request[None], frozen=True):
    """Brings the descriptors of a link. An earlier link to that process led to one that has died."""

    role: str
    number: int
    first: bool


# To acceptors


class Accept(Request[None], frozen=True):
    """Brings the load table, each worker's inbox, and the listening sockets."""

    tls: list[bool]  # For each listener.


# To stores


class OpenStore(Request[None], frozen=True):
    directory: str


class CloseStore(Request[None], frozen=True):
    pass


class ReportStore(Request[StoreStatistics], frozen=True):
    pass


# To workers


class Load(Request[None], frozen=True):
    """Brings the load table and the worker's inbox. Answered once its queues are recovered."""

    records: list[Record]
    delivered_marks: dict[int, int]
    alarms: tuple[str, ...]
    replaces_another: bool
    memory_limit: int


class Host(Request[None], frozen=True):
    """Goes ahead of the Apply that declares these, so that they exist before anyone routes to them."""

    queues: list[Queue]


class Apply(Request[None], frozen=True):
    """A large group comes in slices."""

    changes: list[Change]


class ApplyPolicies(Request[None], frozen=True):
    """Follows a group's last slice, since a part of its policies could do harm to queues."""


class SetAlarms(Request[None], frozen=True):
    alarms: tuple[str, ...]


class SetMemoryLimit(Request[None], frozen=True):
    size: int


class PageOut(Request[None], frozen=True):
    """The node is `excess` bytes over the level where paging begins. 0 says that it no longer is."""

    excess: int


class CloseConnections(Request[int], frozen=True):
    """Those that meet every condition given. Answered, with how many, once they hold nothing."""

    reason: str
    ids: list[int] | None = None
    vhost: str | None = None
    user: str | None = None


class StopServing(Request[None], frozen=True):
    """Takes no more sockets, and closes every connection."""

    reason: str


class Drain(Request[tuple[int, bool]], frozen=True):
    """Nothing more dies or falls due. Answered within a second, with how many jobs it has ever done, and
    whether those that it had on hand are among them."""


class Finish(Request[dict[int, int]], frozen=True):
    """Answered once the stores have everything, with the index in each log below which was delivered."""


class ActOnQueue(Request[int], frozen=True):
    """To its owner. The answer is how many messages were ready."""

    request: Purge | Delete


class ReportQueues(Request[list[QueueReport]], frozen=True):
    ids: list[int] | None = None


class ReportConnections(Request[list[ConnectionReport]], frozen=True):
    pass


class ReportWorker(Request[WorkerReport], frozen=True):
    pass


class CountUsage(Request[tuple[int, int, int]], frozen=True):
    """A vhost's connections, and a user's connections and channels. The supervisor sums the workers'."""

    vhost: str
    user: str


class CountOpen(Request[tuple[int, int]], frozen=True):
    """This node's connections and channels. The supervisor sums the workers'."""


# To the supervisor


class Amend(Request[None], frozen=True):
    amendment: Amendment
