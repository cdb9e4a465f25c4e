"""Where a single node and a cluster's member differ. The application runs with one or the other."""

from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

import trio

from broker.amqp.errors import AmqpError
from broker.calls import protocol
from broker.config.environment import Environment
from broker.config.settings import Settings
from broker.definitions.edit import Edit
from broker.definitions.records import Queue
from broker.definitions.registry import BaseRegistry
from broker.definitions.requests import Amendment
from broker.ipc.control import Request
from broker.ipc.trio_control import TrioControl
from broker.node.children import Child
from broker.node.data_directory import DataDirectory
from broker.scheduling import Future

R = TypeVar("R")


class Mode(Protocol):
    """`SingleNode` or `ClusterService`. Other nodes are known here by their names."""

    @property
    def registry(self) -> BaseRegistry: ...

    # Starting and stopping, in this order

    async def prepare(self) -> None:
        """Before any child starts. Returns once the definitions are loaded. Raises StartError."""

    async def go_live(self) -> None:
        """Once the workers are ready, and before clients are let in."""

    async def run(self) -> None:
        """Whatever goes on while clients are served."""

    async def retire(self) -> None:
        """For a clean stop, once the clients have gone."""

    async def finish(self) -> None:
        """For a clean stop, once the workers have gone."""

    # Children

    def serial_for(self, child: Child) -> int:
        """The high bits of the ids that its process gives out."""

    async def before_loading(self) -> None:
        """A worker waits for this before it gets its definitions."""

    def introduce(self, worker: Child) -> None:
        """With the registry settled, just ahead of Load."""

    def stored_ids(self) -> tuple[set[int], set[int] | None]:
        """What the persistent store is to keep, and of which of these it has the only copy. None: of all."""

    def deleted_queues(self) -> set[int] | None:
        """Before this run, as far as that is on record. None: every stored queue that is not defined."""

    async def check_store(self, control: TrioControl) -> None:
        """The persistent store has just opened, and no worker is linked to it yet."""

    # Definitions and queues

    def amend(self, amendment: Amendment) -> Future[None]: ...

    def change_in_the_end(self, rule: Callable[[Edit], None]) -> Future[None]:
        """For clean-up that nobody would ask for again. The result is that of the first attempt."""

    def leads(self, queue: Queue) -> bool: ...

    def has_other_replica(self, queue_id: int) -> bool: ...

    # Other nodes

    def node_names(self) -> dict[str, str]:
        """By id, of those that can hold queues. A single node's id is empty."""

    def ram_nodes(self) -> list[str]: ...

    def others_running(self) -> dict[str, bool]:
        """Witnesses are left out."""

    def others_alarms(self) -> dict[str, tuple[str, ...]]: ...

    def note_alarms(self, alarms: tuple[str, ...]) -> None:
        """This node's own."""

    async def publish_liveness(self) -> None:
        """Returns once the other nodes know of this one's alarms and maintenance, or cannot be told."""

    async def ask_others(
        self, request: Request[R], timeout_s: float, refusals: dict[str, AmqpError] | None = None
    ) -> dict[str, R]:
        """Nodes that are late are left out. So are those that refuse, which go in `refusals`."""


class RunningNode(Protocol):
    """The application, as its mode sees it."""

    settings: Settings
    environment: Environment
    directory: DataDirectory
    workers: list[Child]
    stores: list[Child]
    suspensions: set[str]
    nursery: trio.Nursery

    def tell(self, children: Iterable[Child], request: Request[R]) -> list[Future[R]]: ...

    async def ask_workers(self, request: Request[R]) -> list[R]: ...

    async def count_own_usage(self, call: protocol.CountUsage) -> tuple[int, ...]: ...

    def spread_alarms(self) -> None: ...

    async def drain(self) -> None: ...

    async def suspend(self, reason: str) -> None: ...

    async def resume(self, reason: str) -> None: ...
