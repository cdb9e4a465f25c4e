"""A worker's rings: to each store, and to each other worker."""

import os
from collections.abc import Sequence

from broker.calls import protocol
from broker.front.routes import Routes
from broker.native.link import Fields, LinkBroken, RingLink
from broker.native.poller import LINK_BROKEN, Poller
from broker.queues.host import QueueHost
from broker.queues.remote import FIRST_REPLY, JOINABLE, RemoteFront, RemoteLink
from broker.scheduling import Future


class WorkerLinks:
    def __init__(self, poller: Poller, host: QueueHost, routes: Routes, workers: int) -> None:
        self._peers = workers - 1
        self._all_postponed: Future[None] = Future()
        self._poller, self._host, self._routes = poller, host, routes
        self.rings: dict[str, RingLink] = {}  # By the name of the process at the other end.
        self._links: dict[int, RemoteLink] = {}
        self._fronts: dict[int, RemoteFront] = {}
        # Until our queues are recovered, what other workers send them stays in the rings.
        self._postponed: dict[int, tuple[protocol.Connect, Sequence[int]]] | None = {}

    def connect(self, call: protocol.Connect, fds: Sequence[int]) -> None:
        if call.role == protocol.WORKER and self._postponed is not None:
            for fd in self._postponed.get(call.number, (call, ()))[1]:
                os.close(fd)
            self._postponed[call.number] = (call, fds)
            if len(self._postponed) == self._peers and not self._all_postponed.done:
                self._all_postponed.resolve(None)
            return
        name = protocol.process_name(call.role, call.number)
        if old := self.rings.pop(name, None):
            old.close()
        connect = self._connect_worker if call.role == protocol.WORKER else self._connect_store
        self.rings[name] = connect(call, fds)

    async def open_to_workers(self) -> None:
        if self._peers:
            await self._all_postponed
        postponed, self._postponed = self._postponed or {}, None
        for call, fds in postponed.values():
            self.connect(call, fds)

    def _connect_store(self, call: protocol.Connect, fds: Sequence[int]) -> RingLink:
        context = self._host.context
        store = context.persistent if call.role == protocol.PERSISTENT_STORE else context.transient

        def on_record(
            operation: int, number: int, next_index: int, _: int, __: int, count: int, payload: bytes
        ) -> None:
            if operation == LINK_BROKEN:
                raise LinkBroken(f"from {call.role}")
            store.on_record(operation, number, next_index, payload, ring.received, count)

        ring = RingLink(self._poller, fds, call.first, on_record)
        store.connect(ring)
        return ring

    def _connect_worker(self, call: protocol.Connect, fds: Sequence[int]) -> RingLink:
        def on_record(operation: int, *fields: *Fields) -> None:
            if operation == LINK_BROKEN:
                raise LinkBroken(f"from worker {call.number}")
            (link if operation >= FIRST_REPLY else front).on_record(operation, *fields, received)

        ring = RingLink(self._poller, fds, call.first, on_record)
        ring.join(JOINABLE)
        received, front = ring.received, RemoteFront(self._host, ring)
        dead_front, self._fronts[call.number] = self._fronts.get(call.number), front
        link = self._links.setdefault(call.number, RemoteLink(ring))
        self._routes.links[call.number] = link
        if dead_front:
            dead_front.silence()
            link.reconnect(ring)
            dead_front.disconnect()
        return ring
