"""What all the clients of one worker share."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Final

from broker.config.settings import Settings
from broker.definitions.requests import Amendment
from broker.front.routes import Routes
from broker.queues.host import QueueHost
from broker.reports import FrontCounters, PublishCounters
from broker.scheduling import Future, Scheduler

# Ids of connections and consumers have the serial number of the process that made them above these
# bits, so they are unique in the node, also across restarts of a worker.
LOCAL_ID_BITS: Final = 40


@dataclass
class FrontContext:
    settings: Settings
    node_name: str
    worker: int
    ids: Iterator[int]
    scheduler: Scheduler
    routes: Routes
    host: QueueHost
    # Resolves once the change is in force in every worker. Fails with an AmqpError.
    amend: Callable[[Amendment], Future[None]]
    # Over all workers: a vhost's connections, and a user's connections and channels.
    count_usage: Callable[[str, str], Future[tuple[int, int, int]]]
    count_open: Callable[[], Future[tuple[int, int]]]  # The node's connections and channels.
    count_sockets: Callable[[], int] = lambda: 0  # The node's, at once.
    alarms: tuple[str, ...] = ()  # "memory", "disk"
    parked_size: int = 0  # Of all its connections.
    counters: FrontCounters = field(default_factory=FrontCounters)
    past_publishes: PublishCounters = field(default_factory=PublishCounters)  # Of closed channels.
    # The user and host of the connections that closed last.
    departed: deque[tuple[str, str]] = field(default_factory=lambda: deque(maxlen=32))

    def set_alarms(self, alarms: tuple[str, ...]) -> None:
        self.alarms = alarms

    def count_parked(self, size: int) -> None:
        self.parked_size += size

    @property
    def cluster_name(self) -> str:
        parameter = self.routes.catalog.global_parameters.get("cluster_name")
        return str(parameter.value) if parameter else self.settings.cluster_name or self.node_name
