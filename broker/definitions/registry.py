"""The only writer of definitions. It runs in the supervisor."""

import abc
import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from broker.amqp.errors import ResourceError
from broker.config.settings import Settings
from broker.definitions.catalog import Catalog
from broker.definitions.edit import Edit, Placement, require_encodable
from broker.definitions.records import Change, Policy
from broker.definitions.storage import DefinitionStorage, StorageError
from broker.ipc.faults import as_refusal
from broker.ipc.trio_control import wait_for
from broker.scheduling import Future, resolved

log = logging.getLogger("leveret.node")
T = TypeVar("T")

# Is told of committed changes, in order, and returns once it has acted on them.
Watcher = Callable[[list[Change]], Awaitable[None]]


class Proposal:
    def __init__(self, rule: Callable[[Edit], Any]) -> None:
        self.rule = rule
        self.result: Any = None
        self.error: Exception | None = None
        self.changes_policies = False
        self.outcome: Future[Any] = Future()

    def finish(self) -> None:
        if self.error:
            self.outcome.fail(self.error)
        else:
            self.outcome.resolve(self.result)


class BaseRegistry(abc.ABC):
    """What a single node's registry and a cluster member's have in common."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self.catalog = Catalog()
        self.settings = Settings()
        self.watchers: list[Watcher] = []
        self.policies_in_force: Future[Any] = resolved(None)
        # Held from a group's first change until the watchers have it: a snapshot needs it.
        self.settled = trio.Lock()
        self._propose, self._proposals = trio.open_memory_channel[Proposal](math.inf)

    @property
    @abc.abstractmethod
    def is_blank(self) -> bool:
        """Nothing was ever stored."""

    @abc.abstractmethod
    async def run(self) -> None: ...

    def propose(self, rule: Callable[[Edit], T]) -> Future[T]:
        """Rules run in the order proposed. One that raises changes nothing. The result comes once
        the changes are stored and in force everywhere. In a cluster a rule is run again if another
        node's change came first, so it must act on nothing but its Edit."""
        proposal = Proposal(rule)
        self.submit(proposal)
        return proposal.outcome

    def submit(self, proposal: Proposal) -> None:
        self._propose.send_nowait(proposal)

    def note_policies(self, in_force: Future[Any]) -> None:
        """A watcher may leave the queues to take up policies after it returns, so that declares go on."""
        self.policies_in_force = in_force

    def use_settings(self, settings: Settings) -> None:
        self.settings = settings

    async def change(self, rule: Callable[[Edit], T]) -> T:
        return await wait_for(self.propose(rule))

    def _waiting(self) -> list[Proposal]:
        count = self._proposals.statistics().current_buffer_used
        return [self._proposals.receive_nowait() for _ in range(count)]

    def _try(self, proposal: Proposal) -> Edit:
        edit = Edit(self.catalog, self._placement, self.settings)
        proposal.error = None
        try:
            proposal.result = proposal.rule(edit)
            require_encodable(edit.changes)
            proposal.changes_policies = any(isinstance(one.record, Policy) for one in edit.changes)
        except Exception as error:
            edit.roll_back()
            proposal.error = as_refusal(error, "a change of definitions")
        return edit


class Registry(BaseRegistry):
    def __init__(self, storage: DefinitionStorage, workers: int) -> None:
        super().__init__(Placement(workers))
        self._storage = storage
        self._group: list[Proposal] = []  # The next.
        self._has_group = trio.Event()
        self._successor: BaseRegistry | None = None
        self._revision, records = storage.snapshot()
        loading = Edit(self.catalog, self._placement)
        for record in records:
            loading.put(record)

    @property
    def is_blank(self) -> bool:
        return self._revision == 0

    def forward_to(self, successor: BaseRegistry) -> None:
        """With `settled` held. Every proposal not yet tried, and every later one, goes there, in order."""
        self._successor = successor
        for proposal in self._take_group():
            successor.submit(proposal)

    def submit(self, proposal: Proposal) -> None:
        if self._successor:
            return self._successor.submit(proposal)
        self._group.append(proposal)
        return self._has_group.set()

    def _take_group(self) -> list[Proposal]:
        group, self._group, self._has_group = self._group, [], trio.Event()
        return group

    async def run(self) -> None:
        while True:
            await self._has_group.wait()
            try:
                self.settled.acquire_nowait()  # A client waits, and `acquire` costs it a pass through trio.
            except trio.WouldBlock:
                await self.settled.acquire()
            try:
                await self._commit_groups()
            finally:
                self.settled.release()

    async def _commit_groups(self) -> None:
        """A group is whatever was proposed during the last sync. It is synced while the watchers are
        told of the one before, unless somebody waits for the catalog to be settled."""
        group = self._take_group()
        changes = await self._store(group)
        while self._group and not self.settled.statistics().tasks_waiting:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._announce, group, changes)
                group = self._take_group()
                changes = await self._store(group)
        await self._announce(group, changes)

    async def _store(self, group: list[Proposal]) -> list[Change]:
        edits = [self._try(proposal) for proposal in group]
        changes = [change for edit in edits for change in edit.changes]
        if stored := [change for change in changes if change.record.stored]:
            try:
                self._revision = await _in_thread(
                    lambda: self._storage.compare_and_swap(self._revision, stored)
                )
            except StorageError as error:
                return await self._after_failure(group, edits, error)
        return changes

    async def _after_failure(
        self, group: list[Proposal], edits: list[Edit], error: StorageError
    ) -> list[Change]:
        for edit in reversed(edits):
            edit.roll_back()
        if len(group) == 1:
            log.error("a definition change was refused: %s", error)
            group[0].error = ResourceError(f"definitions cannot be stored: {error.__cause__ or error}")
            return []
        # Those that need no disk, such as exclusive queues, must not fail with the rest.
        return [change for proposal in group for change in await self._store([proposal])]

    async def _announce(self, group: list[Proposal], changes: list[Change]) -> None:
        for watcher in self.watchers if changes else ():
            await watcher(changes)
        for proposal in group:
            if proposal.changes_policies:
                self.policies_in_force.then(proposal.finish)
            else:
                proposal.finish()


async def _in_thread(work: Callable[[], T]) -> T:
    """A client waits for this, and trio.to_thread would add a tenth to the wait. It cannot be cancelled."""
    token, task = trio.lowlevel.current_trio_token(), trio.lowlevel.current_task()
    trio.lowlevel.start_thread_soon(
        work, lambda ended: token.run_sync_soon(trio.lowlevel.reschedule, task, ended)
    )
    result: T = await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
    return result
