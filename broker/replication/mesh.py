"""A worker's connections to the workers of other nodes.

It dials one when it first needs it, for its own requests or for a queue of which both have a replica,
and keeps that link up until it has long been idle. The others dial it for theirs.
"""

import socket
from collections.abc import Iterable
from typing import Final, Protocol

from broker.bounds import BOUNDS
from broker.calls.queue_states import LINK_MAGIC, Identity, Peer
from broker.native.poller import Poller
from broker.queues.host import QueueHost
from broker.queues.remote import RemoteFront, RemoteLink
from broker.replication import wire
from broker.replication.node_link import Fields, NodeLink, tls_context
from broker.scheduling import Future, Scheduler, resolved, spawn

REDIAL_MIN_S: Final = 0.05
REDIAL_MAX_S: Final = 1.0
FIRST_ATTEMPT_MAX_S: Final = 30.0  # A live node's supervisor, which accepts links, may be busy for this long.

Place = tuple[str, int]  # A node's id and a worker's number.


class MeshListener(Protocol):
    def on_links_changed(self) -> None:
        """It must `reach` each place that it still needs."""

    def on_incoming_closed(self, link: NodeLink) -> None: ...

    def on_replication(
        self,
        link: NodeLink,
        operation: int,
        queue_id: int,
        subject: int,
        value: int,
        count: int,
        payload: bytes,
    ) -> None:
        """See `wire`."""


class Mesh:
    def __init__(
        self,
        poller: Poller,
        scheduler: Scheduler,
        identity: Identity,
        host: QueueHost,
        listener: MeshListener,
    ) -> None:
        self._poller, self._scheduler, self._identity = poller, scheduler, identity
        self._host, self._listener = host, listener
        self._as_client = tls_context(identity, server=False)
        self._as_server = tls_context(identity, server=True)
        self.peers: dict[str, Peer] = {}
        self.outgoing: dict[Place, tuple[NodeLink, RemoteLink]] = {}
        self.incoming: dict[NodeLink, RemoteFront] = {}
        self._first_attempts: dict[Place, Future[None]] = {}  # Of the places that it keeps dialling.
        self._pauses: dict[Place, Future[None]] = {}
        self._round = 0
        self._needed_in: dict[Place, int] = {}  # The last round in which each was asked for.
        self._takes_requests = True  # If not, what other nodes ask of its queues is ignored.
        self._all_hung_up = Future[None]()
        spawn(self._keep_closing_idle_links())

    def refuse_requests(self) -> None:
        self._takes_requests = False

    def set_peers(self, peers: Iterable[Peer]) -> None:
        self.peers = {peer.node_id: peer for peer in peers}
        for link in [*self.incoming, *(link for link, _ in self.outgoing.values())]:
            if link.node_id not in self.peers:
                link.close("the node has left the cluster")
        for pause in list(self._pauses.values()):
            pause.resolve(None)

    def capabilities_by_name(self) -> dict[str, tuple[str, ...]]:
        """A node's own word counts before its record, which may not be corrected yet."""
        links = [*self.incoming, *(link for link, _ in self.outgoing.values())]
        greeted = {link.node_id: link.capabilities for link in links}
        return {peer.name: greeted.get(node, peer.capabilities) for node, peer in self.peers.items()}

    # Dialling

    def reach(self, place: Place) -> tuple[NodeLink, RemoteLink] | None:
        """If the link is not up, the listener hears when it is."""
        self.first_attempt(place)
        return self.outgoing.get(place)

    def first_attempt(self, place: Place) -> Future[None]:
        """Until it resolves, the lack of a link says nothing of that worker."""
        self._needed_in[place] = self._round
        if not (attempt := self._first_attempts.get(place)):
            attempt = self._first_attempts[place] = Future()
            spawn(self._keep_dialling(place, attempt))
        return attempt

    async def _keep_dialling(self, place: Place, first_attempt: Future[None]) -> None:
        (node, worker), delay_s = place, REDIAL_MIN_S
        patient_until_s = self._scheduler.elapsed_s + FIRST_ATTEMPT_MAX_S
        while (peer := self.peers.get(node)) and worker < peer.workers and self._is_needed(place):
            was_up = await self._dial(peer, place, first_attempt)
            if not peer.live or self._scheduler.elapsed_s > patient_until_s:
                first_attempt.resolve(None)
            delay_s = REDIAL_MIN_S if was_up else min(2 * delay_s, REDIAL_MAX_S / (5 if peer.live else 1))
            if self._is_needed(place):
                await self._pause(place, delay_s)
        del self._first_attempts[place]
        first_attempt.resolve(None)

    def _is_needed(self, place: Place) -> bool:
        return self._needed_in[place] >= self._round - 1

    async def _keep_closing_idle_links(self) -> None:
        """Or clients that come and go would link every worker to every other in the end."""
        while True:
            await self._scheduler.sleep(BOUNDS.idle_link_ms / 1000)
            self._round += 1
            for place, (link, _) in list(self.outgoing.items()):
                if not self._is_needed(place):
                    link.close("it is idle")
            if self._first_attempts:
                self._listener.on_links_changed()

    async def _pause(self, place: Place, delay_s: float) -> None:
        """News of any node ends it early."""
        pause = self._pauses[place] = Future()
        timer = self._scheduler.later(delay_s, lambda: pause.resolve(None))
        await pause
        timer.cancel()
        del self._pauses[place]

    async def _dial(self, peer: Peer, place: Place, first_attempt: Future[None]) -> bool:
        """Returns when the connection has ended, with whether it was ever up."""
        if not peer.host:
            return False
        try:
            family, kind, _, _, address = socket.getaddrinfo(peer.host, peer.port, type=socket.SOCK_STREAM)[0]
            with socket.socket(family, kind | socket.SOCK_NONBLOCK) as dialling:
                dialling.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                dialling.connect_ex(address)
                fd = dialling.detach()
        except OSError:
            return False
        ended: Future[bool] = Future()

        def on_greeted(link: NodeLink) -> None:
            if link.node_id != peer.node_id:
                return link.close("another node answers at that address")
            self.outgoing[place] = (link, requests)
            self._listener.on_links_changed()
            first_attempt.resolve(None)

        def on_record(link: NodeLink, operation: int, *fields: *Fields) -> None:
            if operation >= wire.HELLO:
                self._on_replication(link, operation, *fields)
            else:
                requests.on_record(operation, *fields, link.received)

        def on_closed(_: NodeLink) -> None:
            if was_up := bool(self.outgoing.pop(place, None)):
                requests.abandon()
                self._listener.on_links_changed()
            ended.resolve(was_up)

        preamble = LINK_MAGIC + place[1].to_bytes(2)
        surroundings = (self._poller, self._scheduler, self._identity)
        requests = RemoteLink(
            NodeLink(*surroundings, fd, self._as_client, preamble, on_greeted, on_record, on_closed)
        )
        return await ended

    def _on_replication(self, link: NodeLink, operation: int, *fields: *Fields) -> None:
        queue_id, subject, value, _, count, payload = fields
        self._listener.on_replication(link, operation, queue_id, subject, value, count, payload)

    # Being dialled

    def take(self, fd: int) -> None:
        with socket.socket(fileno=fd) as accepted:
            accepted.setblocking(False)
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            fd = accepted.detach()
        surroundings = (self._poller, self._scheduler, self._identity)
        NodeLink(
            *surroundings, fd, self._as_server, b"", self._on_greeted, self._on_incoming, self._on_closed
        )

    def _on_greeted(self, link: NodeLink) -> None:
        if link.node_id not in self.peers:
            return link.close("the node is not a member")
        if not self._takes_requests:
            return link.close("this node is stopping")
        self.incoming[link] = RemoteFront(self._host, link)
        if link.capabilities != self.peers[link.node_id].capabilities:
            self._listener.on_links_changed()

    def _on_incoming(self, link: NodeLink, operation: int, *fields: *Fields) -> None:
        if operation >= wire.HELLO:
            self._on_replication(link, operation, *fields)
        elif self._takes_requests:
            self.incoming[link].on_record(operation, *fields, link.received)
        else:
            *_, count, _payload = fields
            link.received.drop(count)

    def hang_up(self) -> Future[None]:
        """Resolves once the other nodes have every answer."""
        self._all_hung_up = Future() if self.incoming else resolved(None)
        for link in self.incoming:
            link.hang_up()
        return self._all_hung_up

    def _on_closed(self, link: NodeLink) -> None:
        if front := self.incoming.pop(link, None):
            front.disconnect()
            self._listener.on_incoming_closed(link)
        if not self.incoming:
            self._all_hung_up.resolve(None)
