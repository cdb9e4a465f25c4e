"""Connections that keep order, take their time, and break, with each end learning of it separately."""

from collections import deque

from broker.native.batch import Batch
from broker.queues.remote import RemoteFront, RemoteLink
from broker.replication import wire
from broker.scheduling import resolved


class End:
    """Stands in for a NodeLink."""

    def __init__(self, mesh, node_id):
        self.mesh, self.node_id = mesh, node_id
        self.other = self.calls = None
        self.arriving = deque()
        self.received = Batch()
        self.closed = False

    def send(self, operation, a=0, b=0, c=0, d=0, payload=b""):
        if not self.closed:
            self.other.arriving.append((operation, a, b, c, d, payload, Batch()))

    def send_entries(self, operation, a, b, entries):
        taken = entries.take()
        if not self.closed:
            self.other.arriving.append((operation, a, b, 0, 0, b"", taken))

    def deliver_one(self):
        operation, a, b, c, d, payload, entries = self.arriving.popleft()
        count = len(entries)
        entries.move_to(self.received)
        if operation >= wire.HELLO:
            self.mesh.listener.on_replication(self, operation, a, b, c, count, payload)
        else:
            self.calls.on_record(operation, a, b, c, d, count, payload, self.received)

    def close(self):
        self.closed = True
        self.mesh.ends.remove(self)
        if isinstance(self.calls, RemoteLink):
            del self.mesh.outgoing[self.node_id, 0]
            self.calls.abandon()
            self.mesh.listener.on_links_changed()
        else:
            self.calls.disconnect()
            self.mesh.listener.on_incoming_closed(self)


class Mesh:
    def __init__(self, poller, scheduler, identity, host, listener):
        self.node_id, self.host, self.listener = identity.node_id, host, listener
        self.peers, self.outgoing, self.ends = {}, {}, []

    @property
    def incoming(self):
        return {end: end.calls for end in self.ends if isinstance(end.calls, RemoteFront)}

    def reach(self, place):
        return self.outgoing.get(place)

    def first_attempt(self, place):
        return resolved(None)

    def capabilities_by_name(self):
        return {}

    def set_peers(self, peers):
        self.peers = {peer.node_id: peer for peer in peers}

    def dial(self, other):
        near, far = End(self, other.node_id), End(other, self.node_id)
        near.other, far.other = far, near
        near.calls, far.calls = RemoteLink(near), RemoteFront(other.host, far)
        self.ends.append(near)
        other.ends.append(far)
        self.outgoing[other.node_id, 0] = (near, near.calls)
        self.listener.on_links_changed()
