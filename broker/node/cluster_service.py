"""The mode of a cluster's member: what its application does that a single node's does not."""

import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Final, TypeVar

import trio

from broker.amqp.errors import AmqpError, ResourceError
from broker.bounds import BOUNDS
from broker.calls import cluster_protocol, protocol
from broker.calls.queue_states import IDENTITY_BIT, Peer, QueueState
from broker.cluster import health, keys, partitions, placement
from broker.cluster.controller import Controller, dies_with_its_nodes, holders
from broker.cluster.errors import NoMajority, NotReady
from broker.cluster.etcd.errors import EtcdError
from broker.cluster.layout import Live
from broker.cluster.liveness import Liveness, Probe, claim_boot
from broker.cluster.membership.local_member import LocalMember
from broker.cluster.registry import ClusterRegistry
from broker.cluster.state_writer import StateWriter
from broker.cluster.supervisor_links import UNREACHABLE_S, SupervisorLinks
from broker.cluster.view import PROBE_TIMEOUT_S, Update, View
from broker.definitions import requests, topology
from broker.definitions.edit import Edit
from broker.definitions.records import Change, Queue
from broker.ipc.control import Request
from broker.ipc.trio_control import TrioControl
from broker.node import first_definitions, spreading
from broker.node.children import Child
from broker.node.mode import RunningNode
from broker.node.serials import Serials
from broker.process.errors import StartError
from broker.scheduling import Future, slices

log = logging.getLogger("leveret.cluster")
R = TypeVar("R")

RETRY_S: Final = 0.5
LINKS_PASSING_MAX: Final = 1024
READINESS_S: Final = 60.0
LEAVING_STEP_S: Final = 20.0
PAUSED: Final = "the node is paused, since it reaches no majority of its cluster"
TAKEN_FOR_DEAD: Final = "its node was taken for dead, and its exclusive queues are deleted"


class ClusterService:
    """A `Mode`, which says what those of its methods are for."""

    def __init__(self, app: RunningNode, local: LocalMember) -> None:
        self._app, self.local = app, local
        self.node_id = local.identity.node_id
        self.view = View(local.etcd, app.settings.quorum_cluster_size, local.history)
        self.capabilities = self.view.capabilities
        self.registry = ClusterRegistry(
            self.view, self.node_id, len(app.workers), app.settings.queue_master_locator
        )
        self.writer = StateWriter(self.view)
        self.links = SupervisorLinks(local, self.view, self.registry)
        self.liveness: Liveness
        self._controller = Controller(self.view, self.registry, self.writer, self.node_id)
        self.registry.connect(
            lambda states: self._tell_workers(cluster_protocol.SetStates(states)),
            self.links.post,
            self.links.await_peers,
        )
        self._nursery = app.nursery
        self._has_workers = False  # On a node that founds its cluster, they first belong to the other mode.
        self._queues_may_move = trio.Event()
        self._peers: list[Peer] = []
        self._serials: Serials
        self._distrusting: set[int] = set()  # The workers that have yet to hear of damage.
        self._damaged_store: TrioControl
        self._links_passing = 0
        self._has_majority_to_leave = False

    # Starting

    async def prepare(self) -> None:
        """It waits for a majority."""
        self._take_workers()
        await self._follow_cluster()
        is_first = self.view.live.keys() <= {self.node_id}
        await first_definitions.establish(
            self.registry, self._app.settings, self.change_persistently, is_first=is_first
        )
        await self.change_persistently(self._delete_leftovers)

    async def _follow_cluster(self) -> None:
        app = self._app
        self._nursery.start_soon(self.registry.run)
        self._nursery.start_soon(self.view.run, self.registry.settled, self._on_update)
        await self.view.changed.until(lambda: self.view.revision)
        boot = await self._persistently(lambda: claim_boot(self.view, self.node_id))
        self.links.begin(
            boot,
            self._follow_nodes,
            lambda ids: app.tell(app.workers, protocol.CloseConnections(TAKEN_FOR_DEAD, ids)),
        )
        self._serials = Serials(boot)
        live = Live(boot, len(app.workers), began_alone=not self._has_workers)
        self.liveness = Liveness(
            self.view, self.node_id, live, app.directory.path / "probe", self._ask_children
        )
        await self._nursery.start(self.links.run)
        self._nursery.start_soon(self.writer.run)

    async def change_persistently(self, rule: Callable[[Edit], object]) -> None:
        await self._persistently(lambda: self.registry.change(rule))

    async def _persistently(self, attempt: Callable[[], Awaitable[R]]) -> R:
        last_cause = ""
        while True:
            try:
                return await attempt()
            except (EtcdError, ResourceError) as error:
                if (cause := str(error)) != last_cause:
                    log.warning("Waiting for etcd: %s", last_cause := cause)
                await trio.sleep(RETRY_S)

    def _delete_leftovers(self, edit: Edit) -> None:
        """The queues that did not outlive this node's last run."""
        for queue_id, state in self.view.states.items():
            queue = edit.catalog.queues_by_id.get(queue_id)
            if queue and dies_with_its_nodes(queue) and holders(state) == {self.node_id}:
                topology.delete_queue(edit, queue_id)

    async def go_live(self) -> None:
        await self._become_live()
        self._queues_may_move.set()
        self._nursery.start_soon(self._controller.run)

    async def _become_live(self) -> None:
        """Afterwards no change is answered anywhere without this node."""
        await self._nursery.start(self._serve_other_nodes)
        await self._nursery.start(self.liveness.run)
        await self.view.reach(self.liveness.revision)
        with trio.move_on_after(UNREACHABLE_S):
            await self.links.await_peers(self.liveness.revision)
            await self.links.await_their_queues()

    # Starting under a running application, in this order

    @contextlib.asynccontextmanager
    async def on_trial(self) -> AsyncIterator[None]:
        """Follows the cluster and becomes live, unknown to the workers. Raises NoMajority. That, or a
        failure of the body, ends all that was begun."""

        async def hold_tasks(task_status: trio.TaskStatus[trio.Nursery]) -> None:
            async with trio.open_nursery() as nursery:
                task_status.started(nursery)
                await trio.sleep_forever()

        async def give_up_without_etcd(trial: trio.CancelScope) -> None:
            await self.view.changed.until(lambda: not self.view.has_majority)
            trial.cancel()

        self._nursery = await self._app.nursery.start(hold_tasks)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._nursery.cancel_scope.cancel)
            with trio.CancelScope() as trial:
                self._nursery.start_soon(give_up_without_etcd, trial)
                await self._follow_cluster()
                await self._become_live()
            if trial.cancelled_caught:
                raise NoMajority("etcd has stopped answering")
            yield
            on_failure.pop_all()

    def enter_workers(self, *, is_drained: bool) -> None:
        """With the registry settled. Their catalogs are this one's, but for the shifts of queues."""
        self.liveness.amend(draining=is_drained)
        self.registry.use_settings(self._app.settings)
        self._take_workers()
        shifted = (Change(one) for one in self.registry.catalog.queues_by_id.values() if one.worker_shift)
        for piece in slices(shifted, BOUNDS.slice_count):
            self._tell_workers(protocol.Apply(piece))
        for worker in self._app.workers:
            if worker.control:
                self.introduce(worker)
        self._nursery.start_soon(self._adopt_clients)

    async def _adopt_clients(self) -> None:
        await self._app.ask_workers(cluster_protocol.AdoptClients())
        self._queues_may_move.set()
        await self._controller.run()

    async def await_readiness(self) -> None:
        """To take in a node. Earlier, a queue might move from under a client. Raises NotReady."""
        with trio.move_on_after(READINESS_S):
            return await self._queues_may_move.wait()
        raise NotReady(f"a worker of {self.local.node.name} has yet to enter the cluster; try again")

    # Children

    def _take_workers(self) -> None:
        self._has_workers = True
        self.registry.watchers.append(functools.partial(spreading.on_member, self._app, self.registry))

    def _tell_workers(self, request: Request[None]) -> None:
        if self._has_workers:
            self._app.tell(self._app.workers, request)

    def serial_for(self, child: Child) -> int:
        return self._serials.next_for(child)

    async def before_loading(self) -> None:
        await self._app.stores[0].ready.wait()  # It may have found damage, which the worker must know first.

    def stored_ids(self) -> tuple[set[int], set[int]]:
        queues = self.registry.catalog.queues_by_id
        held = [state.queue_id for state in self.registry.states() if state.is_held_by(self.node_id)]
        durable = (one for one in held if one in queues and queues[one].stored)
        sole = {one for one in durable if not self.has_other_replica(one)}
        return {*held, *(queue_id | IDENTITY_BIT for queue_id in held)}, sole

    def has_other_replica(self, queue_id: int) -> bool:
        state = self.registry.state_of(queue_id)
        return bool(state and state.in_sync.keys() - {self.node_id})

    def leads(self, queue: Queue) -> bool:
        state = self.registry.state_of(queue.id)
        return not state or state.leader == self.node_id

    def deleted_queues(self) -> set[int] | None:
        return None if self.local.history.covers_store else set()

    async def check_store(self, control: TrioControl) -> None:
        if damaged := (await control.ask(protocol.ReportStore())).damaged:
            log.warning(
                "The store is damaged or torn in %d places, so its replicas are checked against the others",
                damaged,
            )
            self._damaged_store = control
            self._distrusting = {worker.number for worker in self._app.workers}
            for worker in self._app.workers:
                if worker.control:
                    self._distrust(worker)

    def _distrust(self, worker: Child) -> None:
        store, distrusting = self._damaged_store, self._distrusting
        answer = worker.starting_control.channel.call(cluster_protocol.DistrustReplicas())

        def on_answer() -> None:
            if not answer.error:
                distrusting.discard(worker.number)
            if not distrusting:
                store.channel.call(cluster_protocol.ForgetDamage())

        answer.then(on_answer)

    def introduce(self, worker: Child) -> None:
        channel = worker.starting_control.channel
        channel.serve(cluster_protocol.ProposeStates, lambda call: self.writer.propose(call.states))
        channel.call(cluster_protocol.EnterCluster(self.local.identity, self._peers, self.registry.states()))
        if worker.number in self._distrusting:
            self._distrust(worker)

    def amend(self, amendment: requests.Amendment) -> Future[None]:
        if isinstance(amendment, requests.DeleteExclusiveQueues):
            return self.change_in_the_end(amendment)
        return self.registry.propose(amendment)

    def change_in_the_end(self, rule: Callable[[Edit], None]) -> Future[None]:
        async def repeat() -> None:
            await self.view.changed.until(lambda: self.view.has_majority)
            await self.change_persistently(rule)

        outcome = self.registry.propose(rule)
        outcome.then(lambda: self._nursery.start_soon(repeat) if outcome.error else None)
        return outcome

    def _ask_children(self) -> list[Probe]:
        app = self._app
        questions: list[tuple[list[Child], Request[Any]]] = [
            (app.workers, protocol.ReportQueues([])),
            (app.stores, protocol.ReportStore()),
        ]
        return [
            Probe(child.process.pid, child.control.channel.call(question))
            for children, question in questions
            for child in children
            if child.process and child.control
        ]

    # Following the cluster

    async def _serve_other_nodes(self, task_status: trio.TaskStatus[None]) -> None:
        port = self.local.link_port
        port.pass_links_to(self._pass_link)
        port.serve(protocol.CountUsage, self._app.count_own_usage)
        try:
            task_status.started()
            await trio.sleep_forever()
        finally:
            port.pass_links_to(None)
            port.stop_serving(protocol.CountUsage)

    def _pass_link(self, number: int, fd: int) -> None:
        """One that finds no worker is closed, and dialled again. So is one that would pile up unread."""
        workers = self._app.workers
        if (
            number < len(workers)
            and (control := workers[number].control)
            and self._links_passing < LINKS_PASSING_MAX
        ):
            self._links_passing += 1
            control.channel.call(cluster_protocol.TakeLink(), [fd]).then(self._note_link_taken)

    def _note_link_taken(self) -> None:
        self._links_passing -= 1

    async def _on_update(self, update: Update) -> None:
        view = self.view
        if self.node_id not in view.members:
            raise StartError(
                "this node was removed from its cluster; 'leveretctl reset' makes it a single node"
            )
        if update.nodes_changed:
            self._follow_nodes()
        await self.registry.take_update(update)
        self._controller.note(update)

    def _follow_nodes(self) -> None:
        view, app, before = self.view, self._app, {peer.node_id: peer for peer in self._peers}
        peers = []
        for node, member in sorted(view.members.items()):
            live, known = view.live.get(node), before.get(node)
            workers = live.workers if live else known.workers if known else 0
            workers = len(app.workers) if node == self.node_id else workers
            address = self.links.addresses.get(node, ""), member.link_port
            alone = live.began_alone if live else bool(known and known.began_alone)
            peers.append(Peer(node, *address, workers, bool(live), member.name, member.capabilities, alone))
            if known and known.live != bool(live) and node != self.node_id:
                log.log(
                    logging.INFO if live else logging.WARNING,
                    "node %s %s",
                    member.name,
                    "up" if live else "down",
                )
        if peers != self._peers:
            self._peers = peers
            self.capabilities.update({peer.name: peer.capabilities for peer in peers})
            self._tell_workers(cluster_protocol.SetPeers(peers))
        app.spread_alarms()

    def node_names(self) -> dict[str, str]:
        return self.view.nodes().names

    def ram_nodes(self) -> list[str]:
        return [one.name for one in self.view.members.values() if one.type == "ram"]

    def others_running(self) -> dict[str, bool]:
        others = (one for one in self.view.members.values() if one.node_id != self.node_id)
        return {one.name: one.node_id in self.view.live for one in others if not one.witness}

    async def ask_others(
        self, request: Request[R], timeout_s: float, refusals: dict[str, AmqpError] | None = None
    ) -> dict[str, R]:
        refused: dict[str, AmqpError] = {}
        answers = await self.links.ask_others(request, timeout_s, refused)
        if refusals is not None:
            refusals.update((self.view.name_of(node), error) for node, error in refused.items())
        return {self.view.name_of(node): answer for node, answer in answers.items()}

    def note_alarms(self, alarms: tuple[str, ...]) -> None:
        self.liveness.amend(alarms=alarms)

    async def publish_liveness(self) -> None:
        with trio.move_on_after(UNREACHABLE_S):
            if await self.liveness.published():
                await self.links.await_peers(self.view.live_revision)

    def others_alarms(self) -> dict[str, tuple[str, ...]]:
        """Without a majority nobody's lease can run out, so only nodes that still answer count."""
        view, linked = self.view, self.links.callers()
        return {
            view.name_of(node): live.alarms
            for node, live in view.live.items()
            if node != self.node_id and (view.has_majority or node in linked)
        }

    async def run(self) -> None:
        """Watches for partitions."""
        await self.local.history.cover_store()
        app, view = self._app, self.view
        while True:
            with trio.move_on_after(RETRY_S):
                await view.changed.wait()
            app.spread_alarms()
            is_cut_off = not view.has_majority and view.silent_s > partitions.CUT_OFF_AFTER_S
            answering = map(view.name_of, [self.node_id, *self.links.callers()])
            if is_cut_off and partitions.should_pause(app.settings, view.members.values(), set(answering)):
                await app.suspend(PAUSED)
            elif PAUSED in app.suspensions and (is_cut_off or await self._is_back()):
                try:
                    await app.resume(PAUSED)
                except StartError as error:
                    log.error("The node stays paused: %s", error)
                    await trio.sleep(RETRY_S)

    async def _is_back(self) -> bool:
        """Clients return only to a node that has caught up with the others."""
        with trio.move_on_after(PROBE_TIMEOUT_S), contextlib.suppress(EtcdError):
            own = await self.view.etcd.get(keys.LIVE + self.node_id)
            return own is not None and await self.view.reach(own.revision)
        return False

    # Handing over

    async def spare_voters(self) -> int | None:
        """How many more can fail. None with an outside etcd."""
        voters = [node for node in self.view.members.values() if node.voter]
        idle = [node for node in voters if node.node_id not in self.view.live]
        voting = len(voters) - len(idle) + len(await health.find_voting(idle, self.local.client_context))
        return max(0, voting - len(voters) // 2 - 1) if voters else None

    async def is_needed_for_a_majority(self) -> bool:
        """With fewer than three voters each always is, and waiting would not help, so they do not count."""
        voters = [node for node in self.view.members.values() if node.voter]
        others = [node for node in voters if node.node_id != self.node_id]
        if len(voters) < 3 or voters == others:
            return False
        return len(await health.find_voting(others, self.local.client_context)) <= len(voters) // 2

    async def hand_over(self) -> list[QueueState]:
        """Gives away every leadership that an in-sync replica can take. Raises ClusterError."""

        def rule() -> list[QueueState]:
            nodes, moved = self.view.nodes(), []
            for state in self.view.states.values():
                if state.leader == self.node_id and (heirs := placement.successors(state, nodes.available)):
                    moved.append(placement.handed_over(state, min(heirs, key=nodes.leading.__getitem__)))
                    nodes.leading[moved[-1].leader] += 1
            return moved

        self.liveness.amend(draining=True)
        await self.publish_liveness()
        moved = await self.writer.change(rule)
        await self._app.ask_workers(cluster_protocol.AwaitHandovers())
        return moved

    async def retire(self) -> None:
        with trio.move_on_after(PROBE_TIMEOUT_S), contextlib.suppress(EtcdError):
            await self.view.etcd.get(keys.CLUSTER)
            self._has_majority_to_leave = True
        await self._while_leaving("hand its queues over", self.hand_over)
        await self._while_leaving("give up its lease", self.liveness.end)
        # Until now other nodes have gone on using the queues that stay here.
        with trio.move_on_after(LEAVING_STEP_S):
            await self._app.ask_workers(cluster_protocol.RefuseOtherNodes())
        await self._app.drain()
        with trio.move_on_after(LEAVING_STEP_S):
            await self._app.ask_workers(cluster_protocol.HangUp())

    async def finish(self) -> None:
        """Leaves the in-sync sets. The leaders might have no majority left to do it with."""

        def rule() -> list[QueueState]:
            own = (state for state in self.view.states.values() if self.node_id in state.in_sync)
            return [left for state in own if (left := placement.out_of_sync(state, self.node_id)) != state]

        await self._while_leaving("leave the in-sync sets", lambda: self.writer.change(rule))

    async def _while_leaving(self, what: str, step: Callable[[], Awaitable[object]]) -> None:
        if not self._has_majority_to_leave:
            return
        try:
            with trio.fail_after(LEAVING_STEP_S):
                await step()
        except (AmqpError, EtcdError, trio.TooSlowError) as error:
            log.warning("The node could not %s: %s", what, str(error) or "it took too long")
            self._has_majority_to_leave = False
