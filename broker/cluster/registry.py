"""A cluster member's registry.

Rules are tried on the catalog and undone at once. What they made goes to etcd, if no other node has
changed anything since, and enters the catalog through the watch, as it does on every other node.
"""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Final

import trio
from msgspec.structs import replace

from broker.amqp.errors import ResourceError
from broker.calls.queue_states import QueueState, worker_on_node
from broker.cluster import layout, placement
from broker.cluster.etcd import requests
from broker.cluster.etcd.errors import Refused, Unavailable
from broker.cluster.layout import Step, Transaction
from broker.cluster.shared_catalog import Made, SharedCatalog, bindings_to, bound_queue, is_short_lived
from broker.cluster.view import Update, View
from broker.definitions.catalog import VhostCatalog
from broker.definitions.edit import Edit, Placement
from broker.definitions.records import Binding, Change, Queue, Record, Vhost
from broker.definitions.registry import BaseRegistry, Proposal
from broker.ipc.faults import as_refusal

log = logging.getLogger("leveret.cluster")

RETRY_S: Final = 0.1
ABANDONED_AFTER_S: Final = 5.0  # A staged change that stands still for this long is taken over.
NO_MAJORITY: Final = "definitions cannot change while this node reaches no majority of the cluster"


class _PlacementById(Placement):
    """Every node can tell which of another node's workers has a queue."""

    def __init__(self, workers: int) -> None:
        self._workers = workers

    def place(self, queue: Queue) -> Queue:
        return replace(queue, owner=worker_on_node(queue, self._workers))

    def count(self, queue: Queue, change: int) -> None:
        pass


@dataclass
class _Batch:
    """The proposals that are committed together. Only a lone one can need several transactions."""

    head: int
    proposals: list[Proposal] = field(default_factory=list)
    writers: list[Proposal] = field(default_factory=list)
    transactions: list[Transaction] = field(default_factory=list)
    unstored: list[Change] = field(default_factory=list)


class ClusterRegistry(BaseRegistry):
    def __init__(self, view: View, node_id: str, workers: int, locator: str) -> None:
        super().__init__(_PlacementById(workers))
        self._view, self._node_id, self._locator = view, node_id, locator
        self.shared = SharedCatalog(self.catalog, node_id)
        self.on_states: Callable[[list[QueueState]], object] = lambda states: None
        self.on_own_changes: Callable[[list[Change]], object] = lambda changes: None
        self.await_peers: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint

    def connect(
        self,
        on_states: Callable[[list[QueueState]], object],
        on_own_changes: Callable[[list[Change]], object],
        await_peers: Callable[[], Awaitable[None]],
    ) -> None:
        """To the workers, and to the links, which need this registry before they can be made."""
        self.on_states, self.on_own_changes, self.await_peers = on_states, on_own_changes, await_peers

    @property
    def is_blank(self) -> bool:
        return not self._view.head

    def state_of(self, queue_id: int) -> QueueState | None:
        return self._view.states.get(queue_id) or self.shared.unstored.get(queue_id)

    def states(self) -> list[QueueState]:
        return [*self._view.states.values(), *self.shared.unstored.values()]

    # What reaches the catalog

    async def take_update(self, update: Update) -> None:
        """With `settled` held."""
        made = Made()
        made.states += update.states
        self.shared.take_stored(map(self._placed, update.changes), made)
        await self._announce(made)

    async def take_unstored(self, node: str, changes: list[Change], *, whole: bool = False) -> None:
        made = Made()
        async with self.settled:
            if whole:
                self.shared.replace_unstored(node, [change.record for change in changes], made)
            else:
                self.shared.take_unstored(node, changes, made)
            await self._announce(made)

    def _placed(self, change: Change) -> Change:
        record = change.record
        return Change(self._placement.place(record), change.removed) if isinstance(record, Queue) else change

    async def _announce(self, made: Made) -> None:
        if made.states:
            self.on_states(made.states)
        if made.own:
            self.on_own_changes(made.own)
        for watcher in self.watchers if made.changes else ():
            await watcher(made.changes)

    # Committing

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._watch_for_staged)
            await self._keep_committing()

    async def _watch_for_staged(self) -> None:
        """Any proposal sees a staged change through first, but there may be none."""
        while True:
            await self._view.changed.until(lambda: self._view.staged)
            await self.change(lambda edit: None)
            await trio.sleep(ABANDONED_AFTER_S / 5)

    async def _keep_committing(self) -> None:
        waiting: list[Proposal] = []
        while True:
            waiting = waiting or [await self._proposals.receive()]
            obstacle = None
            try:
                await self._see_staged_through()
            except ResourceError as error:
                obstacle = error
            waiting += self._waiting()
            async with self.settled:
                if self._view.staged and not obstacle:
                    continue
                batch = self._try_batch(waiting)
            try:
                if obstacle and batch.transactions:
                    raise obstacle
                if not await self._store(batch):
                    continue
                finished = batch.proposals
                if batch.unstored:
                    await self.take_unstored(self._node_id, batch.unstored)
                await self.await_peers()
            except ResourceError as error:
                # The others need no majority, and are tried again without these.
                log.error("a definition change was refused: %s", error)
                finished = batch.writers
                for proposal in finished:
                    proposal.error = error
            for proposal in finished:
                proposal.finish()
            waiting = [proposal for proposal in waiting if not proposal.outcome.done]

    def _try_batch(self, waiting: list[Proposal]) -> _Batch:
        batch, transaction, edits = _Batch(self._view.head), Transaction(), []
        nodes = self._view.nodes()
        for proposal in waiting:
            edits.append(self._try(proposal))
            try:
                stored, unstored = self._divide(edits[-1], transaction)
                steps = [self._step(change, nodes) for change in stored]
            except Exception as error:
                edits[-1].roll_back()
                proposal.error, unstored, steps = as_refusal(error, "placing a change"), [], []
            if not transaction.try_add(steps):
                if batch.proposals:
                    break
                step_of = dict(zip(map(id, stored), steps, strict=True))
                in_order = (step_of[id(change)] for change in layout.unbinding_first(stored))
                batch.transactions = list(layout.transactions(in_order))
            batch.proposals.append(proposal)
            batch.writers += [proposal] if steps else []
            batch.unstored += unstored
            if batch.transactions:
                break
        for edit in reversed(edits):
            edit.roll_back()
        batch.transactions += [transaction] if transaction.writes else []
        return batch

    def _divide(self, edit: Edit, transaction: Transaction) -> tuple[list[Change], list[Change]]:
        """Into the changes for etcd, and those that go straight to the other nodes."""
        stored, unstored, written = list[Change](), list[Change](), set[str]()

        def is_stored(record: Record) -> bool:
            key = layout.record_key(record)
            return key in self._view.records or key in written or key in transaction.writes

        def store(change: Change) -> None:
            key = layout.record_key(change.record)
            # An import that is run again, as at each start, need not write what is there.
            is_fresh = key in written or key in transaction.writes
            if change.removed or is_fresh or self._view.records.get(key) != change.record:
                written.add(key)
                stored.append(change)

        for change in edit.changes:
            record = change.record
            queue = bound_queue(self.catalog, record) if isinstance(record, Binding) else record
            if change.removed:
                store(change) if is_stored(record) else unstored.append(change)
            elif not (isinstance(queue, Queue) and is_short_lived(queue)) or is_stored(queue):
                store(change)
            elif isinstance(record, Binding) and self._is_from_auto_delete(record):
                # Whoever removes the last binding deletes the exchange, so all must be in one order.
                store(Change(queue))
                for binding in bindings_to(self.catalog, queue):
                    store(Change(binding))
            else:
                unstored.append(change)
        return stored, unstored

    def _is_from_auto_delete(self, binding: Binding) -> bool:
        source = self.catalog.vhosts[binding.vhost].exchanges.get(binding.source)
        return bool(source and source.auto_delete)

    def _step(self, change: Change, nodes: placement.Nodes) -> Step:
        queue = change.record
        if change.removed or not isinstance(queue, Queue) or queue.id in self._view.states:
            return layout.step_for(change)
        vhost = self.catalog.vhosts.get(queue.vhost) or VhostCatalog(Vhost(queue.vhost))
        policy = placement.policy_of(vhost, queue)
        state = placement.first_state(queue, policy, nodes, self._node_id, self._locator)
        nodes.count(state, 1)
        return layout.step_for(change, state)

    async def _store(self, batch: _Batch) -> bool:
        """Returns, once the catalog is up to date, whether it was written. Raises ResourceError."""
        committing, applying = batch.transactions, list[Transaction]()
        if len(committing) > 1:
            committing, applying = layout.in_stages(committing)
        head = await self._write_all(committing, batch.head)
        if committing and not head:
            return False
        try:
            if applying and not (head := await self._write_all(applying, head)):
                await self._see_staged_through()  # Another node took this one for dead.
                head = self._view.head
        except ResourceError as error:
            raise ResourceError(f"{error.reason}; this change is committed, and will be in force") from None
        if not await self._view.reach(head):
            raise ResourceError(f"{NO_MAJORITY}; this change will be in force when it does")
        return True

    async def _see_staged_through(self) -> None:
        """Returns once no change is staged. Raises ResourceError."""
        view = self._view
        while view.staged:
            head = view.head
            with trio.move_on_after(ABANDONED_AFTER_S):
                await view.changed.until(lambda: view.head != head or not view.has_majority)  # noqa: B023
            if view.head == head:
                await view.reach(await self._write_all(layout.finishing(view.staged), head))

    async def _write_all(self, transactions: list[Transaction], head: int) -> int:
        for transaction in transactions:
            if not self._view.has_majority:
                raise ResourceError(NO_MAJORITY)
            if not (head := await self._write(transaction, head)):
                break
        return head

    async def _write(self, transaction: Transaction, head: int) -> int:
        """Returns its revision, or 0 if another node's change came first."""
        view, token = self._view, transaction.token
        when, then = [requests.unchanged(layout.HEAD, head)], transaction.operations()
        view.awaited_tokens[token] = 0
        try:
            while view.has_majority:
                try:
                    outcome = await view.etcd.transact(when, then)
                except Refused as error:
                    raise ResourceError(f"definitions cannot be stored: etcd says: {error}") from None
                except Unavailable:
                    await trio.sleep(RETRY_S)  # Sending it again is safe: only one copy can match.
                    continue
                if outcome.succeeded:
                    return outcome.revision
                # The head has moved, perhaps through an earlier copy of this very transaction.
                await view.changed.until(lambda: view.head > head or not view.has_majority)
                if view.head > head:
                    return view.awaited_tokens[token]
            raise ResourceError(f"{NO_MAJORITY}; this change may yet be made when it does")
        finally:
            del view.awaited_tokens[token]
