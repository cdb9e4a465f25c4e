"""The links from this supervisor to the other members', and what keeps their catalogs in step."""

import contextlib
import itertools
import logging
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, Protocol, TypeVar

import trio

from broker import capabilities
from broker.amqp.errors import AmqpError
from broker.calls.queue_states import Identity
from broker.cluster import deaths, downgrades
from broker.cluster.calls import Caller, dial
from broker.cluster.errors import ClusterError
from broker.cluster.keys import NodeRecord
from broker.cluster.link_port import LinkPort
from broker.cluster.registry import ClusterRegistry
from broker.cluster.signals import Signal
from broker.cluster.view import View
from broker.definitions import topology
from broker.definitions.edit import Edit
from broker.definitions.records import Change
from broker.ipc.control import PeerGone, Request

log = logging.getLogger("leveret.cluster")
R = TypeVar("R")

PING_INTERVAL_S: Final = 1.0
PING_TIMEOUT_S: Final = 5.0
REDIAL_MIN_S: Final = 0.01
REDIAL_MAX_S: Final = 0.2
OBJECTION_S: Final = 0.5  # How long other nodes have to say that one which refuses us is alive.
# A node that keeps its lease, and so follows etcd, but cannot be reached for this long holds nothing up.
UNREACHABLE_S: Final = 10.0


class Ping(Request[bool], frozen=True):
    """Opens a link, and shows that it works. Answered with whether a whole CatchUp is wanted."""

    cluster_id: str
    generation: str
    sender: str
    receiver: str
    capabilities: tuple[str, ...] = ()
    # The receiver's connections whose exclusive queues the sender deleted when it took it for dead.
    dispossessed: tuple[int, ...] = ()


class Reaches(Request[bool], frozen=True):
    """Whether that node answers the receiver right now."""

    node: str


class CatchUp(Request[bool], frozen=True):
    """Answered once etcd's `revision`, and then these changes to the sender's short-lived queues,
    are in force. False: earlier ones are missing, so send them `whole`."""

    sender: str
    boot: int
    sequence: int
    revision: int
    changes: list[Change]
    whole: bool


class LocalNode(Protocol):
    link_port: LinkPort

    @property
    def identity(self) -> Identity: ...

    @property
    def client_context(self) -> ssl.SSLContext: ...


class _Outgoing:
    def __init__(self, member: NodeRecord) -> None:
        self.member = member
        self.scope = trio.CancelScope()
        self.caller: Caller | None = None
        self.has_failed = False  # Having no caller may also mean that it has yet to be dialled.
        self.is_gone = False  # Its exclusive queues have been deleted.
        self.dispossessed: set[int] = set()
        self.expected_since_s = trio.current_time()  # When it last answered, or became live.
        self.unsent: list[Change] | None = None  # None: it needs them whole.
        self.reached = -1  # The last ticket that is in force there.
        # Above those of any earlier link to that node, which may have had another address.
        self.sequences = itertools.count(time.monotonic_ns())


@dataclass
class _Incoming:
    boot: int
    sequence: int
    skipped_revision: int = 0  # Changes were taken without this, so some may have been dropped.


class SupervisorLinks:
    def __init__(self, local: LocalNode, view: View, registry: ClusterRegistry) -> None:
        self._local, self._view, self._registry = local, view, registry
        self._identity = local.identity
        self.boot = 0
        self.addresses: dict[str, str] = {}  # By node id: where it last answered, as a number.
        self._on_address: Callable[[], object] = lambda: None
        self._on_dispossessed: Callable[[list[int]], object] = lambda connections: None
        self._outgoing: dict[str, _Outgoing] = {}
        self._incoming: dict[str, _Incoming] = {}
        self._heard_at_s: dict[str, float] = {}
        self._live: set[str] = set()
        self._ticket = 0  # Counts what the others must catch up with.
        self._revision = 0
        self._posted, self._progress = Signal(), Signal()
        self._taking = trio.StrictFIFOLock()

    def begin(
        self, boot: int, on_address: Callable[[], object], on_dispossessed: Callable[[list[int]], object]
    ) -> None:
        """Before `run`. The last is given this node's connections whose queues another node has deleted."""
        self.boot, self._on_address, self._on_dispossessed = boot, on_address, on_dispossessed

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        port = self._local.link_port
        port.serve(Ping, self._on_ping)
        port.serve(CatchUp, self._on_catch_up)
        port.serve(Reaches, self._on_reaches)
        try:
            async with trio.open_nursery() as nursery:
                task_status.started()
                while True:
                    self._follow_members(nursery)
                    await self._drop_queues_of_the_gone()
                    self._progress.send()
                    with trio.move_on_after(PING_INTERVAL_S):
                        await self._view.changed.wait()
        finally:
            port.stop_serving(Ping)
            port.stop_serving(CatchUp)
            port.stop_serving(Reaches)

    def callers(self) -> dict[str, Caller]:
        """By node id, for the members whose applications answer."""
        return {node: link.caller for node, link in self._outgoing.items() if link.caller}

    async def ask_others(
        self, request: Request[R], timeout_s: float, refusals: dict[str, AmqpError] | None = None
    ) -> dict[str, R]:
        """By node id. Nodes that are late are left out. So are those that refuse, which go in `refusals`."""
        answers: dict[str, R] = {}

        async def ask(node: str, caller: Caller) -> None:
            try:
                answers[node] = await caller.ask(request)
            except (PeerGone, AmqpError) as error:
                log.debug("%s did not answer: %s", self._view.name_of(node), error)
                if refusals is not None and isinstance(error, AmqpError):
                    refusals[node] = error

        with trio.move_on_after(timeout_s):
            async with trio.open_nursery() as nursery:
                for node, caller in self.callers().items():
                    nursery.start_soon(ask, node, caller)
        return answers

    # Telling the others

    def post(self, changes: list[Change]) -> None:
        for link in self._outgoing.values():
            if link.unsent is not None:
                link.unsent += changes
        self._ticket += 1
        self._posted.send()

    async def await_peers(self, revision: int = 0) -> None:
        """Returns once every live node has the definitions that this one has, and etcd's `revision`."""
        if (revision := max(revision, self._view.head)) > self._revision:
            self._revision = revision
            self.post([])
        ticket = self._ticket
        await self._progress.until(lambda: all(link.reached >= ticket for link in self._awaited()))

    async def await_their_queues(self) -> None:
        await self._progress.until(
            lambda: all(link.member.node_id in self._incoming for link in self._awaited())
        )

    def _awaited(self) -> list[_Outgoing]:
        overdue_s = trio.current_time() - UNREACHABLE_S
        return [
            link
            for node, link in self._outgoing.items()
            if node in self._view.live and (link.caller or link.expected_since_s > overdue_s)
        ]

    def _follow_members(self, nursery: trio.Nursery) -> None:
        others = {
            node: member
            for node, member in self._view.members.items()
            if node != self._identity.node_id and not member.witness
        }
        for node, link in list(self._outgoing.items()):
            if node not in others or _address(others[node]) != _address(link.member):
                self._outgoing.pop(node).scope.cancel()
        for node in others.keys() - self._outgoing.keys():
            self._outgoing[node] = _Outgoing(others[node])
            nursery.start_soon(self._keep_linked, self._outgoing[node], nursery)
        for node in (self._view.live.keys() - self._live) & others.keys():
            self._outgoing[node].expected_since_s = trio.current_time()
        self._live = set(self._view.live)

    async def _keep_linked(self, link: _Outgoing, nursery: trio.Nursery) -> None:
        member, node, last_cause = link.member, link.member.node_id, ""
        # Once for each time that it answered, lest a firewall that refuses us end one lease after another.
        may_declare_dead, pause_s = True, REDIAL_MIN_S
        with link.scope:
            while True:
                try:
                    address = await deaths.find_address(member)
                    async with dial(address, member.link_port, self._local.client_context) as caller:
                        self._note_address(node, address)
                        await self._ping(link, caller)
                        link.caller, link.has_failed, link.is_gone = caller, False, False
                        may_declare_dead, pause_s, last_cause = True, REDIAL_MIN_S, ""
                        await self._use(link, caller)
                except (PeerGone, AmqpError, trio.TooSlowError) as error:
                    link.has_failed = True
                    if node in self._view.live and (cause := str(error) or "it is silent") != last_cause:
                        log.warning("No link to %s: %s", member.name, last_cause := cause)
                    if isinstance(error, deaths.Refusing) and may_declare_dead:
                        may_declare_dead = False
                        nursery.start_soon(self._declare_dead, node)
                finally:
                    link.caller, link.unsent, link.reached = None, None, -1
                await self._drop_exclusive_queues(link)
                await trio.sleep(pause_s)
                pause_s = min(2 * pause_s, REDIAL_MAX_S)
                with trio.move_on_after(PING_INTERVAL_S):
                    await self._view.changed.until(lambda: node in self._view.live)

    def _note_address(self, node: str, address: str) -> None:
        if self.addresses.get(node) != address:
            self.addresses[node] = address
            self._on_address()

    async def _declare_dead(self, node: str) -> None:
        async def is_reached() -> bool:
            return any((await self.ask_others(Reaches(node), OBJECTION_S)).values())

        if member := self._view.members.get(node):
            await deaths.declare_dead(self._view, member, is_reached)

    async def _ping(self, link: _Outgoing, caller: Caller) -> None:
        ours, dispossessed = self._identity, tuple(link.dispossessed)
        names = (ours.cluster_id, ours.generation, ours.node_id, link.member.node_id)
        with trio.fail_after(PING_TIMEOUT_S):
            if await caller.ask(Ping(*names, capabilities.OWN, dispossessed)):
                link.unsent = None
                self._posted.send()
        link.dispossessed.difference_update(dispossessed)
        link.expected_since_s = trio.current_time()

    async def _use(self, link: _Outgoing, caller: Caller) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_telling, link, caller)
                while True:
                    with trio.move_on_after(PING_INTERVAL_S):
                        await caller.closed.wait()
                    await self._ping(link, caller)
        except* (PeerGone, AmqpError, trio.TooSlowError) as failures:
            raise failures.exceptions[0] from None

    async def _keep_telling(self, link: _Outgoing, caller: Caller) -> None:
        node = self._identity.node_id
        while True:
            await self._posted.until(lambda: link.unsent is None or link.reached < self._ticket)
            changes, whole = link.unsent or [], link.unsent is None
            if whole:
                changes = list(map(Change, self._registry.shared.records_of(node)))
            link.unsent, ticket = [], self._ticket
            revision = max(self._revision, self._view.head)
            if await caller.ask(CatchUp(node, self.boot, next(link.sequences), revision, changes, whole)):
                link.reached = ticket
                self._progress.send()
            else:
                link.unsent = None

    # Being told

    async def _on_ping(self, call: Ping) -> bool:
        ours = self._identity
        if (call.cluster_id, call.generation, call.receiver) != (
            ours.cluster_id,
            ours.generation,
            ours.node_id,
        ):
            raise ClusterError("another node, or one of another cluster or generation, is at its address")
        if call.sender not in self._view.members:
            raise ClusterError("it does not know this node as a member")
        self._heard_at_s[call.sender] = trio.current_time()
        if call.dispossessed:
            self._on_dispossessed(list(call.dispossessed))
        with trio.move_on_after(PING_INTERVAL_S):
            await downgrades.correct_record(self._view, call.sender, call.capabilities)
        known = self._incoming.get(call.sender)
        return not known or 0 < known.skipped_revision <= self._view.revision

    async def _on_reaches(self, call: Reaches) -> bool:
        if (link := self._outgoing.get(call.node)) and link.caller:
            with contextlib.suppress(PeerGone, AmqpError, trio.TooSlowError):
                await self._ping(link, link.caller)
                return True
        return False

    async def _on_catch_up(self, call: CatchUp) -> bool:
        is_reached = await self._view.reach(call.revision)
        async with self._taking:
            known = self._incoming.get(call.sender)
            last = known.sequence if known and known.boot == call.boot else -2
            if not (call.sequence > last if call.whole else call.sequence == last + 1):
                return False
            skipped = known.skipped_revision if known and not call.whole else 0
            self._incoming[call.sender] = _Incoming(
                call.boot, call.sequence, skipped if is_reached else call.revision
            )
            self._heard_at_s[call.sender] = trio.current_time()
            if call.changes or call.whole:
                await self._registry.take_unstored(call.sender, call.changes, whole=call.whole)
        self._progress.send()
        return True

    # Nodes that have gone

    async def _drop_queues_of_the_gone(self) -> None:
        for link in list(self._outgoing.values()):
            await self._drop_exclusive_queues(link)
        for node in list(self._incoming):
            is_silent = trio.current_time() - self._heard_at_s[node] > PING_TIMEOUT_S
            if is_silent and not (node in self._view.live and self._view.has_majority):
                await self._drop_unstored(node)

    async def _drop_exclusive_queues(self, link: _Outgoing) -> None:
        """Of a node that neither holds a lease nor answers. Publishes are confirmed without them from
        now on, so a node that returns closes their connections, which tells the clients."""
        view, registry, node = self._view, self._registry, link.member.node_id
        is_judge = view.has_majority and self._identity.node_id in view.live
        if link.is_gone or not (is_judge and link.has_failed and node not in view.live):
            return
        link.is_gone = True
        owners = [
            connection
            for connection, queues in registry.catalog.exclusive_queues.items()
            if any((state := registry.state_of(queue.id)) and state.leader == node for queue in queues)
        ]
        link.dispossessed.update(owners)

        def delete(edit: Edit) -> None:
            for connection in owners:
                topology.delete_exclusive_queues(edit, connection)

        await self._drop_unstored(node)
        if owners:
            log.info(
                "the exclusive queues of %d connections to %s are deleted", len(owners), link.member.name
            )
            registry.propose(delete)  # If that fails, the controller's sweep is left.

    async def _drop_unstored(self, node: str) -> None:
        async with self._taking:
            self._incoming.pop(node, None)
            await self._registry.take_unstored(node, [], whole=True)


def _address(member: NodeRecord) -> tuple[str, int]:
    return member.host, member.link_port
