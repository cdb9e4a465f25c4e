"""The worker process: owns connections and queues, and wires them to sockets, rings and the supervisor."""

import gc
import itertools
import logging
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Final

from broker.amqp.errors import AmqpError, ConnectionForced, NotFound
from broker.bounds import BOUNDS
from broker.calls import cluster_protocol, protocol, samples
from broker.definitions import requests
from broker.definitions.catalog import Catalog, VhostCatalog
from broker.definitions.queue_settings import QueueSettings, effective_settings
from broker.definitions.records import Change, Permission, Policy, Queue, User, Vhost
from broker.front.context import LOCAL_ID_BITS, FrontContext
from broker.front.routes import Routes
from broker.ipc.store_protocol import ToStore
from broker.native.batch import tune_allocator
from broker.process import startup
from broker.process.turns import TurnLoop
from broker.protocols.connection import Connections
from broker.protocols.relief import Relief
from broker.queues.context import QueueContext
from broker.queues.host import QueueHost
from broker.queues.hosted import HostedQueue
from broker.queues.links import QueueGone
from broker.scheduling import Future, resolved, spawn
from broker.worker import log_exchange, reporting
from broker.worker.inbox import Inbox
from broker.worker.links import WorkerLinks
from broker.worker.memory import Collector, Pager
from broker.worker.messages import serve_message_calls
from broker.worker.sampling import Sampler
from broker.worker.topology_feed import FeedReader
from broker.worker.usage import report_usage

if TYPE_CHECKING:
    from broker.worker.cluster import WorkerCluster

log = logging.getLogger("leveret.node")

DRAIN_CHECKS: Final = 100
GOODBYE_CHECKS: Final = 20
GOODBYE_CHECK_S: Final = 0.01


async def run(boot: protocol.Boot, connected: socket.socket) -> None:
    tune_allocator()
    await Worker(boot, connected).loop.run()


class Worker:
    def __init__(self, boot: protocol.Boot, connected: socket.socket) -> None:
        self.number = boot.number
        self.loop = TurnLoop()
        self.control = control = startup.blocking_channel(connected)
        self.catalog = Catalog()
        self.routes = Routes(self.catalog)
        self.host = QueueHost(
            QueueContext(
                self.loop.scheduler,
                self.routes,
                lambda queue: control.call(protocol.Amend(requests.DeleteQueue(queue.id))),
            )
        )
        self.routes.links[self.number] = self.host
        self.front = FrontContext(
            settings=boot.settings,
            node_name=boot.environment.node_name,
            worker=self.number,
            ids=itertools.count(boot.serial << LOCAL_ID_BITS),
            scheduler=self.loop.scheduler,
            routes=self.routes,
            host=self.host,
            amend=lambda amendment: control.call(protocol.Amend(amendment)),
            count_usage=lambda vhost, user: control.call(protocol.CountUsage(vhost, user)),
            count_open=lambda: control.call(protocol.CountOpen()),
            count_sockets=lambda: self._inbox.count_sockets() if self._inbox else 0,
        )
        self.connections = Connections(self.front)
        self._feed = FeedReader(self.number, self._host, self._apply)
        self.links = WorkerLinks(self.loop.poller, self.host, self.routes, boot.workers)
        self._inbox: Inbox | None = None
        self._cluster: WorkerCluster | None = None
        self._workers = boot.workers
        self._pager = Pager(self.host, Path(boot.environment.data_dir))
        gc.callbacks.append(Collector(self.front.counters, self.connections.count_open).on_collection)
        self._relief = Relief(self.connections)
        self._policed: set[str] = set()  # Vhosts whose policies the present group has changed.
        self._configured = resolved(None)
        self._serve_calls()
        self.loop.poller.watch(connected.fileno(), self._on_control)

    def _serve_calls(self) -> None:
        serve, front, connections = self.control.serve, self.front, self.connections
        serve(protocol.Load, lambda call: spawn(self._load(call, *self.control.fds)))
        serve(cluster_protocol.EnterCluster, self._enter_cluster)
        serve(protocol.Connect, lambda call: self.links.connect(call, self.control.fds))
        serve(protocol.Host, lambda call: self._host(call.queues))
        serve(protocol.Apply, lambda call: self._apply(call.changes))
        self._feed.serve(self.control, self.loop)
        serve(protocol.ApplyPolicies, lambda _: spawn(self._apply_policies()))
        serve(protocol.SetAlarms, lambda call: self._set_alarms(call.alarms))
        serve(protocol.SetMemoryLimit, lambda call: self.host.context.set_memory_limit(call.size))
        serve(protocol.PageOut, lambda call: self._page_out(call.excess))
        serve(protocol.CloseConnections, lambda call: spawn(self._close_connections(call)))
        serve(protocol.StopServing, lambda call: spawn(self._stop_serving(call.reason)))
        serve(protocol.Drain, lambda _: spawn(self._drain()))
        serve(protocol.Finish, lambda _: spawn(self._finish()))
        serve(protocol.ActOnQueue, lambda call: spawn(self._act_on_queue(call), AmqpError))
        serve(protocol.CountUsage, lambda call: reporting.count_usage(connections, call.vhost, call.user))
        serve(protocol.CountOpen, lambda _: connections.count_open())
        serve(protocol.ReportQueues, lambda call: reporting.report_queues(self.host, call.ids))
        serve_message_calls(self.control, front)
        serve(samples.SampleWorker, Sampler(connections, self.links).take)
        serve(samples.SampleUsage, lambda _: report_usage(connections))
        serve(protocol.ReportWorker, lambda _: reporting.report_worker(front, self.links))
        serve(protocol.ReportConnections, lambda _: reporting.report_connections(connections))

    def _on_control(self) -> None:
        self.control.receive()
        self.loop.stopped = self.control.closed

    # Starting and stopping

    def _enter_cluster(self, call: cluster_protocol.EnterCluster) -> None:
        # A single node never loads these.
        from broker.worker.adoption import adopt_clients
        from broker.worker.cluster import WorkerCluster

        self._cluster = WorkerCluster(
            call, self.control, self.loop.poller, self.front, self._workers, self._settings_of
        )
        clients = self.connections.clients
        self.control.serve(cluster_protocol.AdoptClients, lambda _: spawn(adopt_clients(self.front, clients)))
        if self._inbox:  # It serves already: its node has just founded the cluster.
            self._cluster.start()

    async def _load(self, call: protocol.Load, *fds: int) -> None:
        self.routes.apply([Change(record) for record in call.records])
        self.front.set_alarms(call.alarms)
        self.host.context.set_memory_limit(call.memory_limit)
        is_ours = self._cluster.is_ours if self._cluster else lambda queue: queue.owner == self.number
        own = list(filter(is_ours, self.catalog.queues_by_id.values()))
        self._host(own)
        for queue in own if call.replaces_another else ():
            # What the last worker paged out has lost its place in the queue.
            self.host.context.transient.change(ToStore.DELETE, queue.id)
        await self.host.recover(call.delivered_marks)
        await self.links.open_to_workers()
        self.host.start()
        log_exchange.publish_records(self.front, self.loop.poller, self._feed.catch_up)
        if self._cluster:
            self._cluster.start()
        self._inbox = Inbox(self.loop.poller, self.connections, fds, self._feed.catch_up)

    async def _stop_serving(self, reason: str) -> None:
        if self._inbox:
            self._inbox.close()
        await self._close_connections(protocol.CloseConnections(reason))
        # A client that has yet to answer may not have read why it is closed.
        for _ in range(GOODBYE_CHECKS):
            if any(connection.is_writable for connection in self.connections):
                await self.loop.scheduler.sleep(GOODBYE_CHECK_S)

    async def _drain(self) -> tuple[int, bool]:
        context, cluster = self.host.context, self.routes.cluster
        context.begin_stopping()
        goal = context.jobs.begun
        for _ in range(DRAIN_CHECKS):
            if context.jobs.done >= goal and not (cluster and cluster.pending_publishes()):
                return context.jobs.done, True
            await self.loop.scheduler.sleep(GOODBYE_CHECK_S)
        return context.jobs.done, False

    async def _finish(self) -> dict[int, int]:
        await self.host.context.persistent.sync()
        return self.host.delivered_marks()

    # Clients

    async def _close_connections(self, call: protocol.CloseConnections) -> int:
        ids = None if call.ids is None else set(call.ids)
        chosen = [
            connection
            for connection in self.connections
            if connection.is_writable
            and (ids is None or connection.id in ids)
            and call.user in (None, connection.user)
            and call.vhost in (None, connection.client and connection.client.vhost.name)
        ]
        for connection in chosen:
            connection.close(ConnectionForced(call.reason))
        for connection in chosen:
            await connection.release()
        return len(chosen)

    def _set_alarms(self, alarms: tuple[str, ...]) -> None:
        self.front.set_alarms(alarms)
        for connection in self.connections:
            connection.on_alarms()
        self._relief.watch()

    # Queues

    def _settings_of(self, queue: Queue) -> QueueSettings:
        # Its vhost may be made by the same change, and its policies too: `_apply` sees to those.
        return effective_settings(
            self.catalog.vhosts.get(queue.vhost) or VhostCatalog(Vhost(queue.vhost)), queue
        )

    def _host(self, queues: list[Queue]) -> None:
        for queue in queues:
            self.host.add(queue, self._settings_of(queue))

    async def _act_on_queue(self, call: protocol.ActOnQueue) -> int:
        try:
            return (await self.host.request(call.request)).messages
        except QueueGone:
            raise NotFound("the queue has just been deleted") from None

    # Memory

    def _page_out(self, excess: int) -> None:
        self.host.context.note_shortage(excess > 0)
        self._relief.watch()
        if excess:
            self._pager.page_out_tables(may_write="disk" not in self.front.alarms)
            self._pager.page_out_messages(excess)

    # Definitions

    def _apply(self, changes: list[Change]) -> None:
        self.routes.apply(changes)
        permitted = set[tuple[str, str]]()
        for record, removed in ((change.record, change.removed) for change in changes):
            if isinstance(record, Queue) and removed:
                (self._cluster.forget if self._cluster else self.host.remove)(record.id)
            elif isinstance(record, Queue) and self._cluster and record.id in self.catalog.queues_by_id:
                self._cluster.place([record])
            elif isinstance(record, Policy):
                self._policed.add(record.vhost)
            elif isinstance(record, Permission):
                permitted.add((record.vhost, record.user))
            elif isinstance(record, User) and removed:
                call = protocol.CloseConnections(f"user '{record.name}' is deleted", user=record.name)
                spawn(self._close_connections(call))
            elif isinstance(record, Vhost) and removed:
                call = protocol.CloseConnections(f"vhost '{record.name}' is down", vhost=record.name)
                spawn(self._close_connections(call))
        for client in self.connections.clients() if permitted else ():
            if (client.vhost.name, client.principal.name) in permitted:
                client.recheck_permissions()

    async def _apply_policies(self) -> None:
        policed, self._policed = self._policed, set()
        earlier, self._configured = self._configured, (done := Future[None]())
        await earlier
        queues = [queue for queue in self.host.hosted.values() if queue.record.vhost in policed]
        await self.loop.scheduler.in_turns(queues, BOUNDS.slice_count, self._configure)
        done.resolve(None)

    def _configure(self, queue: HostedQueue) -> None:
        """A vhost whose policies are changing again is left to the next pass."""
        record = queue.record
        is_current = self.host.hosted.get(record.id) is queue and record.id in self.catalog.queues_by_id
        if is_current and record.vhost not in self._policed:
            queue.configure(self._settings_of(record))
