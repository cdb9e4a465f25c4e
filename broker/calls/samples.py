"""What a monitor is told every few seconds. Of queues and connections it hears only what has changed."""

import msgspec

from broker.calls.loss_report import LossReport
from broker.ipc.control import Request
from broker.queues.report import QueueSample as QueueSample
from broker.reports import ConnectionReport, DroppedReport, UsageReport, WorkerReport
from broker.store.service import StoreStatistics


class WorkerSample(msgspec.Struct):
    mark: int
    follows: int | None  # The mark of the sample that this one adds to. None: it is complete.
    report: WorkerReport
    queues: list[QueueSample]
    gone_queues: list[int]
    connections: list[ConnectionReport]
    gone_connections: list[int]
    dropped: list[DroppedReport]
    departed: list[tuple[str, str]]  # The user and host of the connections that closed last.


class SampleWorker(Request[WorkerSample], frozen=True):
    marks: list[int]  # Of the last sample that the monitor has from each worker.


class SampleUsage(Request[UsageReport], frozen=True):
    """Only Prometheus wants so much detail, and only of its own node."""


class ProcessSample(msgspec.Struct):
    name: str
    role: str
    pid: int
    restarts: int
    memory: int
    cpu_s: float
    fd_used: int


class QueueBehind(msgspec.Struct, array_like=True, gc=False):
    vhost: str
    name: str
    leader: str
    lags: dict[str, int | None]  # How many messages each replica that is behind lacks, if that is known.
    paused: bool
    failures_survivable: int
    type: str


class TlsStatus(msgspec.Struct, frozen=True):
    """What a listener serves, in brief."""

    section: str  # Of the settings, such as management.ssl.
    problem: str | None  # Why the files on disk are not served.
    # Of the certificate that ends first among the server's own and its chain.
    file: str
    subject: str
    not_before: int
    not_after: int


class Redundancy(msgspec.Struct):
    has_majority: bool
    spare_voters: int | None
    queues_at_minimum: int
    behind: list[QueueBehind]
    # The type, vhost and name of hidden queues that cannot serve, and why.
    stalled: list[tuple[str, str, str, str]] = []


class NodeSample(msgspec.Struct):
    name: str
    cluster_name: str
    uptime_s: float
    cores: int
    plugins: list[str]
    alarms: tuple[str, ...]
    memory_limit: int
    disk_free: int
    disk_free_limit: int
    fd_limit: int  # Of each process.
    queues_created: int
    queues_deleted: int
    queue_count: int  # Those declared, whether or not a worker serves them now.
    suspensions: list[str]  # Why clients are kept out.
    members: list[str]  # The nodes of its cluster, itself too.
    stalled: list[tuple[str, str, str]]  # The vhost and name of queues that cannot serve, and why.
    processes: list[ProcessSample]
    vhosts: list[str]
    silent: list[str]  # The processes that did not answer in time.
    stores: dict[str, StoreStatistics]
    workers: list[WorkerSample]
    ram_nodes: list[str] = []
    redundancy: Redundancy | None = None  # Of the cluster, in a sample with processes.
    lost: LossReport | None = None  # What its store has lost, until the operator accepts that.
    tls: list[TlsStatus] = []
    unknown_queues: str = ""  # What its store keeps for queues that are not defined.
    strays: list[tuple[str, str, str]] = []  # The name of a node that runs apart, the problem and the remedy.

    @property
    def memory(self) -> int:
        return sum(process.memory for process in self.processes)

    @property
    def fd_used(self) -> int:
        return sum(process.fd_used for process in self.processes)
