"""A worker's connections to the workers of all other nodes.

It dials each for its own requests and for the queues that it leads, and is dialled for theirs.
"""

import random
import socket
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Final, Protocol

from broker.calls.queue_states import LINK_MAGIC, Identity, Peer
from broker.native.poller import Poller
from broker.queues.host import QueueHost
from broker.queues.remote import RemoteFront, RemoteLink
from broker.replication import wire
from broker.replication.node_link import NodeLink, tls_context
from broker.scheduling import Future, Scheduler, resolved, spawn

REDIAL_MIN_S: Final = 0.05
REDIAL_MAX_S: Final = 1.0
LOOK_UP_CHECK_S: Final = 0.005

Place = tuple[str, int]  # A node's id and a worker's number.


class MeshListener(Protocol):
    def on_links_changed(self) -> None: ...

    def on_incoming_closed(self, link: NodeLink) -> None: ...

    def on_replication(
        self, link: NodeLink, operation: int, a: int, b: int, c: int, count: int, payload: bytes
    ) -> None: ...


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
        self._name_server = ThreadPoolExecutor(2)  # A look-up may block.
        self.peers: dict[str, Peer] = {}
        self.outgoing: dict[Place, tuple[NodeLink, RemoteLink]] = {}
        self._incoming: dict[NodeLink, RemoteFront] = {}
        self._dialled: set[Place] = set()
        self._takes_requests = True  # If not, what other nodes ask of its queues is ignored.
        self._all_hung_up = Future[None]()

    def refuse_requests(self) -> None:
        self._takes_requests = False

    def set_peers(self, peers: Iterable[Peer]) -> None:
        self.peers = {peer.node_id: peer for peer in peers}
        for link in [*self._incoming, *(link for link, _ in self.outgoing.values())]:
            if link.node_id not in self.peers:
                link.close("the node has left the cluster")
        for peer in self.peers.values():
            for place in ((peer.node_id, worker) for worker in range(peer.workers)):
                if place not in self._dialled and peer.node_id != self._identity.node_id:
                    self._dialled.add(place)
                    spawn(self._keep_dialling(place))

    def capabilities_by_name(self) -> dict[str, tuple[str, ...]]:
        """A node's own word counts before its record, which may not be corrected yet."""
        greeted = {link.node_id: link.capabilities for link, _ in self.outgoing.values()}
        return {peer.name: greeted.get(node, peer.capabilities) for node, peer in self.peers.items()}

    async def _keep_dialling(self, place: Place) -> None:
        delay_s = REDIAL_MIN_S
        while (peer := self.peers.get(place[0])) and place[1] < peer.workers:
            was_up = await self._dial(peer, place)
            delay_s = REDIAL_MIN_S if was_up else min(2 * delay_s, REDIAL_MAX_S / (5 if peer.live else 1))
            await self._scheduler.sleep(delay_s)
        self._dialled.discard(place)

    async def _dial(self, peer: Peer, place: Place) -> bool:
        """Returns when the connection has ended, with whether it was ever up."""
        found = self._name_server.submit(socket.getaddrinfo, peer.host, peer.port, type=socket.SOCK_STREAM)
        while not found.done():
            await self._scheduler.sleep(LOOK_UP_CHECK_S)
        try:
            # A name may have several addresses, of which only some answer.
            family, kind, _, _, address = random.choice(found.result())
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

        def on_record(
            link: NodeLink, kind: int, a: int, b: int, c: int, d: int, count: int, payload: bytes
        ) -> None:
            if kind >= wire.HELLO:
                self._listener.on_replication(link, kind, a, b, c, count, payload)
            else:
                requests.on_record(kind, a, b, c, d, count, payload, link.received)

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
        self._incoming[link] = RemoteFront(self._host, link)

    def _on_incoming(
        self, link: NodeLink, kind: int, a: int, b: int, c: int, d: int, count: int, payload: bytes
    ) -> None:
        if kind >= wire.HELLO:
            self._listener.on_replication(link, kind, a, b, c, count, payload)
        elif self._takes_requests:
            self._incoming[link].on_record(kind, a, b, c, d, count, payload, link.received)
        else:
            link.received.drop(count)

    def hang_up(self) -> Future[None]:
        """Resolves once the other nodes have every answer."""
        self._all_hung_up = Future() if self._incoming else resolved(None)
        for link in self._incoming:
            link.hang_up()
        return self._all_hung_up

    def _on_closed(self, link: NodeLink) -> None:
        if front := self._incoming.pop(link, None):
            front.disconnect()
            self._listener.on_incoming_closed(link)
        if not self._incoming:
            self._all_hung_up.resolve(None)
