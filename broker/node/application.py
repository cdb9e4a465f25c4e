"""The running broker, as the supervisor sees it: children, the links between them, and definitions."""

import contextlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Iterable
from typing import TYPE_CHECKING, Final, TypeVar

import trio

from broker.calls import protocol
from broker.config.environment import Environment
from broker.config.settings import Settings, TcpOptions
from broker.definitions import topology
from broker.definitions.edit import Edit
from broker.definitions.registry import BaseRegistry, Watcher
from broker.definitions.steps import in_steps
from broker.definitions.storage import SqliteStorage
from broker.ipc import rings
from broker.ipc.control import Request
from broker.ipc.trio_control import gather, wait_for
from broker.node import listeners, machine
from broker.node.alarms import Alarms
from broker.node.children import Child
from broker.node.data_directory import DataDirectory
from broker.node.mode import Mode
from broker.node.persistent_store import open_persistent_store
from broker.node.processes import Launcher
from broker.node.single_node import SingleNode
from broker.node.tls_watch import TlsWatch
from broker.node.unknown_queues import UnknownQueues
from broker.process.errors import StartError
from broker.process.loads import create_load_table
from broker.scheduling import Future

if TYPE_CHECKING:
    from broker.cluster.membership.local_member import LocalMember
    from broker.node.cluster_service import ClusterService

log = logging.getLogger("leveret.node")
R = TypeVar("R")

STOP_STEP_S: Final = 20.0  # A step of a clean stop that takes longer is given up. That loses nothing.
DRAINED: Final = "Node was put into maintenance mode"
OTHERS_USAGE_S: Final = 2.0  # A node that takes longer to count its connections is left out.
DRAIN_ROUNDS_MAX: Final = 16  # In a cluster, other nodes' clients can go on making work.
STRAGGLERS_S: Final = 0.1  # For sockets that were accepted, but that no worker has taken yet.


def child_count(settings: Settings) -> int:
    workers = machine.worker_count(settings)
    management = bool(settings.management.listeners or settings.prometheus.listeners)
    return workers + rings.STORES + min(settings.num_acceptors, workers) + management


class Application:
    def __init__(
        self,
        settings: Settings,
        environment: Environment,
        directory: DataDirectory,
        launcher: Launcher,
        local: "LocalMember | None" = None,
    ) -> None:
        """`local` is given when the node is a member of a cluster."""
        self.settings, self.environment, self.directory = settings, environment, directory
        self._launcher = launcher
        count = machine.worker_count(settings)
        self.workers = [Child(protocol.WORKER, number, self._set_up_worker) for number in range(count)]
        self.stores = [
            Child(role, 0, self._set_up_store)
            for role in (protocol.PERSISTENT_STORE, protocol.TRANSIENT_STORE)
        ]
        acceptors = range(min(settings.num_acceptors, count))
        self.acceptors = [Child(protocol.ACCEPTOR, number, self._set_up_acceptor) for number in acceptors]
        self.children = [*self.stores, *self.workers, *self.acceptors]
        self.listeners: list[listeners.Listening] = []
        self.tls = TlsWatch(settings, lambda call: self.ask(self.children, call))
        self.alarms = Alarms(
            settings,
            directory.path,
            self.pids,
            self._on_own_alarms,
            lambda excess: self.tell(self.workers, protocol.PageOut(excess)),
            lambda size: self.tell(self.workers, protocol.SetMemoryLimit(size)),
        )
        self.mode: Mode
        self.unknown_queues: UnknownQueues
        self.member: ClusterService | None = None  # The same, for operations that only a cluster has.
        self._local = local
        self._watchers: list[Watcher] = []
        self.suspensions: set[str] = set()  # The reasons why clients are kept out.
        self._suspending = trio.Lock()
        self._alarms_told: tuple[str, ...] = ()
        self.nursery: trio.Nursery
        self._scopes: dict[Child, trio.CancelScope] = {}
        self._stop_asked = trio.Event()
        self._has_given_up_draining = False
        self._listening = trio.Event()
        self._delivered_marks: dict[int, int] = {}
        self._load_table = -1
        self._link_sizes = rings.link_sizes(count, rings.node_size(count, machine.total_memory(settings)))
        # Sockets wait in a worker's inbox, also while it is being restarted.
        self._inboxes: list[tuple[socket.socket, socket.socket]] = []

    @property
    def registry(self) -> BaseRegistry:
        return self.mode.registry

    def watch_definitions(self, watcher: Watcher) -> None:
        self._watchers.append(watcher)
        self.registry.watchers.append(watcher)

    @contextlib.asynccontextmanager
    async def _settled(self) -> AsyncIterator[None]:
        """Of the registry that is in use by then."""
        while True:
            async with (registry := self.registry).settled:
                if registry is self.registry:
                    yield
                    return

    def pids(self) -> list[int]:
        return [os.getpid(), *(child.process.pid for child in self.children if child.process)]

    def tell(self, children: Iterable[Child], request: Request[R]) -> list[Future[R]]:
        return [child.control.channel.call(request) for child in children if child.control]

    async def ask(self, children: Iterable[Child], request: Request[R]) -> list[R]:
        return await gather(self.tell(children, request))

    async def ask_workers(self, request: Request[R]) -> list[R]:
        """Those of this node."""
        return await self.ask(self.workers, request)

    # Alarms

    @property
    def alarms_in_force(self) -> tuple[str, ...]:
        """An alarm on any node blocks publishers on all."""
        others = self.mode.others_alarms().values()
        return tuple(sorted({*self.alarms.active, *(name for names in others for name in names)}))

    def spread_alarms(self) -> None:
        if (alarms := self.alarms_in_force) != self._alarms_told:
            self._alarms_told = alarms
            self.tell(self.workers, protocol.SetAlarms(alarms))

    def _on_own_alarms(self, alarms: tuple[str, ...]) -> None:
        self.mode.note_alarms(alarms)
        self.spread_alarms()

    # Starting and stopping

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Has started once it listens, and returns after `stop`. Raises StartError or CrashLoop."""
        with contextlib.ExitStack() as resources:
            self._acquire(resources)
            async with trio.open_nursery() as self.nursery:
                self._choose_mode(resources)
                await self._start()
                task_status.started()
                await self._stop_asked.wait()
                await self._stop_in_order()
                self.nursery.cancel_scope.cancel()

    def stop(self) -> None:
        self._stop_asked.set()

    def _acquire(self, resources: contextlib.ExitStack) -> None:
        resources.callback(self._close_amqp_ports)
        self._bind_amqp_ports()
        self._load_table = create_load_table(len(self.workers))
        resources.callback(os.close, self._load_table)
        for _ in self.workers:
            ends = socket.socketpair(type=socket.SOCK_DGRAM)
            self._inboxes.append((resources.enter_context(ends[0]), resources.enter_context(ends[1])))

    def _choose_mode(self, resources: contextlib.ExitStack) -> None:
        if self._local:
            from broker.node import cluster_service  # A single node has no use for all that this imports.

            self.mode = self.member = cluster_service.ClusterService(self, self._local)
        else:
            storage = SqliteStorage(self.directory.definitions)
            resources.callback(storage.close)
            self.mode = SingleNode(self, storage)

    def become_member(self, member: "ClusterService") -> None:
        """Of a cluster that it has just founded. Both registries are settled."""
        self.mode = self.member = member
        member.registry.watchers.extend(self._watchers)
        member.note_alarms(self.alarms.active)
        self.nursery.start_soon(member.run)

    async def _start(self) -> None:
        self.unknown_queues = UnknownQueues(
            self.directory.unknown_queues,
            self.directory.queue_names,
            self.mode.deleted_queues(),
            self.nursery,
        )
        self.watch_definitions(self.unknown_queues.note)
        await self.mode.prepare()
        self.directory.empty_transient_store()
        self._delivered_marks = self.directory.read_delivered_marks()
        self.alarms.check()
        for child in self.children:
            self.start_child(child)
        for child in (*self.stores, *self.workers):
            await child.ready.wait()
        self.directory.forget_delivered_marks()
        await self.mode.go_live()
        self._listen()
        self._listening.set()
        for child in self.children:
            await child.ready.wait()
        self.nursery.start_soon(self.alarms.run)
        self.nursery.start_soon(self.tls.run)
        self.nursery.start_soon(self.mode.run)

    def add_child(self, child: Child) -> None:
        self.children.append(child)
        self.start_child(child)

    def remove_child(self, child: Child) -> None:
        self.stop_child(child)
        self.children.remove(child)

    def start_child(self, child: Child) -> None:
        async def keep_running(scope: trio.CancelScope) -> None:
            with scope:
                await child.keep_running(self._launcher, self._boot)

        self._scopes[child] = trio.CancelScope()
        self.nursery.start_soon(keep_running, self._scopes[child], name=child.name)

    def stop_child(self, child: Child) -> None:
        if scope := self._scopes.pop(child, None):
            scope.cancel()
        if child.process:  # Now, or it would see its ports shut down under it, and log a failure.
            child.process.kill()

    def _boot(self, child: Child) -> protocol.Boot:
        return protocol.Boot(
            self.settings,
            self.environment,
            child.role,
            child.number,
            self.mode.serial_for(child),
            len(self.workers),
            self.tls.served,
        )

    async def _stop_in_order(self) -> None:
        await self._suspending.acquire()  # For good: nothing opens the ports again.
        for child in self.children:
            if child not in (*self.stores, *self.workers):
                self.stop_child(child)
        for listener in self.listeners:
            listener.socket.close()
        marks: dict[int, int] = {}
        with trio.move_on_after(STOP_STEP_S):
            await self.ask_workers(
                protocol.StopServing("broker forced connection closure with reason 'shutdown'")
            )
        await self.drain()
        await self.mode.retire()
        with trio.move_on_after(STOP_STEP_S):
            for of_worker in await self.ask_workers(protocol.Finish()):
                marks.update(of_worker)
        for worker in self.workers:
            self.stop_child(worker)
        with trio.move_on_after(STOP_STEP_S):
            await gather(self.tell(self.stores, protocol.CloseStore()))
        try:
            self.directory.save_delivered_marks(marks)
        except OSError as error:
            log.warning("every stored message will come back flagged redelivered: %s", error)
        await self.mode.finish()

    async def drain(self) -> None:
        """Sees dead letters and delayed messages into their queues, or the next start would repeat them.

        One worker's letter can make another's, so it takes a round in which nothing moves.
        """
        if self._has_given_up_draining:
            return
        rounds, done_before = 0, None
        with trio.move_on_after(STOP_STEP_S) as patience:
            while rounds < DRAIN_ROUNDS_MAX:
                answers = await self.ask_workers(protocol.Drain())
                done, is_through = sum(count for count, _ in answers), all(one for _, one in answers)
                if done != done_before:
                    patience.relative_deadline = STOP_STEP_S
                elif is_through:
                    return
                rounds, done_before = rounds + is_through, done
        self._has_given_up_draining = patience.cancelled_caught
        log.warning("Some messages were still on their way between queues, and may come twice")

    # Letting clients in, and keeping them out

    def bind(self, protocol_name: str, host: str, port: int, options: TcpOptions) -> listeners.Listening:
        """Raises StartError."""
        self.listeners.append(listeners.bind(protocol_name, host, port, options))
        return self.listeners[-1]

    def unbind(self, listener: listeners.Listening) -> None:
        self.listeners.remove(listener)
        with contextlib.suppress(OSError):  # This stops it in a child too, which may not be dead yet.
            listener.socket.shutdown(socket.SHUT_RDWR)
        listener.socket.close()

    def _amqp_listeners(self) -> list[listeners.Listening]:
        return [one for one in self.listeners if one.protocol.startswith("amqp")]

    def _bind_amqp_ports(self) -> None:
        settings = self.settings
        for name, configured in (("amqp", settings.tcp_listeners), ("amqp/ssl", settings.ssl_listeners)):
            for one in configured:
                self.bind(name, one.host, one.port, settings.tcp_listen_options)

    def _listen(self) -> None:
        for listener in self._amqp_listeners():
            listener.listen(self.settings.tcp_listen_options.backlog)

    def _close_amqp_ports(self) -> None:
        for listener in self._amqp_listeners():
            self.unbind(listener)

    async def suspend(self, reason: str, *, close_connections: bool = True) -> None:
        """Closes the AMQP ports, until each reason has been given to `resume`."""
        async with self._suspending:
            if reason in self.suspensions:
                return
            log.warning("Clients are kept out: %s", reason)
            self.suspensions.add(reason)
            with trio.CancelScope(shield=True), trio.move_on_after(STOP_STEP_S):
                for acceptor in self.acceptors:
                    self.stop_child(acceptor)
                await trio.sleep(STRAGGLERS_S)
                self._close_amqp_ports()
                if close_connections:
                    await self.ask_workers(protocol.CloseConnections(reason))

    async def resume(self, reason: str) -> None:
        """Raises StartError if a port has been taken meanwhile."""
        async with self._suspending:
            if self.suspensions == {reason}:
                try:
                    self._bind_amqp_ports()
                    self._listen()
                except StartError:
                    self._close_amqp_ports()
                    raise
                for acceptor in self.acceptors:
                    self.start_child(acceptor)
                log.warning("Clients are let in again")
            self.suspensions.discard(reason)

    # Setting children up

    async def _set_up_acceptor(self, child: Child) -> None:
        await self._listening.wait()
        amqp = self._amqp_listeners()
        sockets = [sending for sending, _ in self._inboxes] + [one.socket for one in amqp]
        call = protocol.Accept([one.protocol == "amqp/ssl" for one in amqp])
        await child.starting_control.ask(call, [self._load_table, *(one.fileno() for one in sockets)])
        child.open_to_calls()

    async def _set_up_store(self, child: Child) -> None:
        if child.role == protocol.PERSISTENT_STORE:
            await open_persistent_store(
                self.mode, self.directory, self.unknown_queues, child.starting_control
            )
        else:
            await child.starting_control.ask(protocol.OpenStore(str(self.directory.transient_store)))
        child.open_to_calls()
        for worker in self.workers:
            self._link(child, worker)

    async def _set_up_worker(self, child: Child) -> None:
        control = child.starting_control
        control.channel.serve(
            protocol.Amend,
            lambda call: in_steps(self.registry, call.amendment, lambda: self.mode.amend(call.amendment)),
        )
        control.serve(protocol.CountUsage, self._count_usage)
        control.serve(protocol.CountOpen, self._count_open)
        await self.mode.before_loading()
        async with self._settled():
            self.mode.introduce(child)
            marks = {} if child.restarts else self._delivered_marks
            call = protocol.Load(
                list(self.registry.catalog.records()),
                marks,
                self.alarms_in_force,
                child.restarts > 0,
                self.alarms.memory_limit,
            )
            inboxes = [self._inboxes[child.number][1], *(sending for sending, _ in self._inboxes)]
            loaded = control.channel.call(call, [self._load_table, *(one.fileno() for one in inboxes)])
            child.open_to_calls()
        for other in (*self.stores, *self.workers):
            if other is not child:
                self._link(child, other)
        if child.restarts:
            self._delete_orphans(child.number)
        await wait_for(loaded)

    def _link(self, one: Child, other: Child) -> None:
        """If `other` is not up, it makes the link itself when it is."""
        if not (one.control and other.control):
            return
        sizes, to_disk = self._link_sizes, protocol.PERSISTENT_STORE in (one.role, other.role)
        fds = rings.create_link(sizes.persistent if to_disk else sizes.other)
        one.control.channel.call(protocol.Connect(other.role, other.number, True), fds)
        other.control.channel.call(protocol.Connect(one.role, one.number, False), fds)
        for fd in fds:
            os.close(fd)

    def _delete_orphans(self, worker: int) -> None:
        """The exclusive queues of connections that died with their worker."""
        orphans: list[int] | None = None

        def rule(edit: Edit) -> None:
            nonlocal orphans
            if orphans is None:  # When it is run again, the new worker may have queues of its own.
                exclusive = [queue for queues in edit.catalog.exclusive_queues.values() for queue in queues]
                orphans = [
                    queue.id for queue in exclusive if queue.owner == worker and self.mode.leads(queue)
                ]
            for queue_id in orphans:
                topology.delete_queue(edit, queue_id)

        self.mode.change_in_the_end(rule)

    # Serving workers

    async def count_own_usage(self, call: protocol.CountUsage) -> tuple[int, ...]:
        return _sums(await self.ask_workers(call))

    async def _count_open(self, call: protocol.CountOpen) -> tuple[int, ...]:
        return tuple(map(sum, zip((0, 0), *await self.ask_workers(call), strict=True)))

    async def _count_usage(self, call: protocol.CountUsage) -> tuple[int, ...]:
        others = await self.mode.ask_others(call, OTHERS_USAGE_S)
        return _sums([await self.count_own_usage(call), *others.values()])


def _sums(usages: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(map(sum, zip((0, 0, 0), *usages, strict=True)))
