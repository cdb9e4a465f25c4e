"""The mode of a node that is in no cluster: it holds every queue, and its definitions are in SQLite."""

import functools
from collections.abc import Callable
from typing import TypeVar

from broker.amqp.errors import AmqpError
from broker.definitions.edit import Edit
from broker.definitions.records import Queue
from broker.definitions.registry import Registry
from broker.definitions.requests import Amendment
from broker.definitions.storage import SqliteStorage
from broker.ipc.control import Request
from broker.ipc.trio_control import TrioControl
from broker.node import first_definitions, spreading
from broker.node.children import Child
from broker.node.mode import RunningNode
from broker.node.serials import SINGLE_NODE_BOOT, Serials
from broker.node.topology_feed import FeedWriter
from broker.scheduling import Future

R = TypeVar("R")


class SingleNode:
    """A `Mode`."""

    def __init__(self, app: RunningNode, storage: SqliteStorage) -> None:
        self._app, self._serials = app, Serials(SINGLE_NODE_BOOT)
        self._storage = storage
        self.registry = Registry(storage, len(app.workers))
        self._feed = FeedWriter(app)
        self.registry.watchers.append(
            functools.partial(spreading.on_single_node, app, self.registry, self._feed)
        )

    async def prepare(self) -> None:
        self._app.nursery.start_soon(self.registry.run)
        self._app.nursery.start_soon(self._feed.run)
        await first_definitions.establish(self.registry, self._app.settings)

    def serial_for(self, child: Child) -> int:
        return self._serials.next_for(child)

    def stored_ids(self) -> tuple[set[int], None]:
        return set(self.registry.catalog.queues_by_id), None

    def deleted_queues(self) -> set[int]:
        return self._storage.deleted_queues()

    def amend(self, amendment: Amendment) -> Future[None]:
        return self.registry.propose(amendment)

    def change_in_the_end(self, rule: Callable[[Edit], None]) -> Future[None]:
        return self.registry.propose(rule)

    def leads(self, queue: Queue) -> bool:
        return True

    def node_names(self) -> dict[str, str]:
        return {"": self._app.environment.node_name}

    # There is nobody to tell, to ask or to wait for.

    async def go_live(self) -> None: ...

    async def run(self) -> None: ...

    async def retire(self) -> None: ...

    async def finish(self) -> None: ...

    async def before_loading(self) -> None: ...

    def introduce(self, worker: Child) -> None: ...

    async def check_store(self, control: TrioControl) -> None: ...

    def note_alarms(self, alarms: tuple[str, ...]) -> None: ...

    async def publish_liveness(self) -> None: ...

    def has_other_replica(self, queue_id: int) -> bool:
        return False

    def ram_nodes(self) -> list[str]:
        return []

    def others_running(self) -> dict[str, bool]:
        return {}

    def others_alarms(self) -> dict[str, tuple[str, ...]]:
        return {}

    async def ask_others(
        self, request: Request[R], timeout_s: float, refusals: dict[str, AmqpError] | None = None
    ) -> dict[str, R]:
        return {}
