"""A node's place in its cluster. The supervisor holds it from start to exit, through `stop_app`."""

import contextlib
import itertools
import logging
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Final, Protocol, TypeVar

import msgspec
import trio
from msgspec.structs import replace

from broker import capabilities
from broker.calls.queue_states import Identity
from broker.cluster import cookie, keys, membership_file
from broker.cluster.certificates import Credentials
from broker.cluster.errors import ClusterError, Expelled, NoMajority, Replaced
from broker.cluster.etcd import requests
from broker.cluster.etcd.answers import Status
from broker.cluster.etcd.client import CONNECT_S, Etcd, Guard
from broker.cluster.etcd.errors import EtcdError, Foreign, Refused, Superseded, Unavailable, WentBack
from broker.cluster.history import History
from broker.cluster.keys import NodeRecord, NodeType
from broker.cluster.link_port import LinkPort
from broker.cluster.membership.etcd_member import EtcdMember
from broker.cluster.membership_file import Membership, generation_number
from broker.config.environment import Environment
from broker.config.settings import LOOPBACK, Cluster

log = logging.getLogger("leveret.cluster")
T = TypeVar("T")

PATIENCE_S: Final = 15.0  # For a command: longer than an election, with a frozen member to pass over.
RETRY_S: Final = 0.1
FAILURES_MAX: Final = 3  # Of the etcd member, in a row, before waiting for it is given up.
# etcd says these of a change of members that it will take a little later.
_PASSING_REFUSALS: Final = ("unhealthy cluster", "in sync with leader", "too many learner")


class LocalData(Protocol):
    path: Path
    definitions: Path
    persistent_store: Path
    transient_store: Path
    lock_fd: int

    def erase(self) -> None: ...


class LocalMember:
    def __init__(
        self,
        environment: Environment,
        settings: Cluster,
        data: LocalData,
        link_port: LinkPort,
        nursery: trio.Nursery,
    ) -> None:
        self.environment, self.settings, self.data, self.link_port = environment, settings, data, link_port
        self.recorded = membership_file.load(data.path)  # None on a single node.
        if self.recorded:
            self.recorded = replace(self.recorded, node=replace(self.node, capabilities=capabilities.OWN))
        self.member = EtcdMember(data.path / "etcd", data.lock_fd, nursery)
        self.force_boot_marker = data.path / "force_load"
        self.history = History(data.path, lambda: self.recorded)
        self.etcd = Etcd([], guard=Guard(keys.CLUSTER, self._check_cluster), verify=self.history.verify)
        self.etcd.renew_tls = self._renew_outside_tls
        self._outside_file_times: list[int] = []
        self.credentials: Credentials
        self.chore = trio.CancelScope()  # Of the upkeep that is under way.
        self.changing = trio.Lock()
        self._proven: tuple[bytes, set[str]] | None = None
        self._proving = trio.Lock()

    # For the running application

    @property
    def is_member(self) -> bool:
        return self.recorded is not None and self.recorded.step is None

    @property
    def membership(self) -> Membership:
        assert self.recorded
        return self.recorded

    @property
    def node(self) -> NodeRecord:
        return self.membership.node

    @property
    def identity(self) -> Identity:
        ours, files = self.membership, self.credentials
        return Identity(
            ours.cluster_id,
            ours.generation,
            ours.node_id,
            files.ca_file,
            files.certificate_file,
            files.key_file,
        )

    @property
    def client_context(self) -> ssl.SSLContext:
        return self.credentials.client_context

    # Its own record

    def record(self, new: Membership | None) -> None:
        before = self.recorded
        if new != before:
            membership_file.save(self.data.path, new)
        self.recorded = new
        if not (before and new and before.generation == new.generation):
            self.etcd.disconnect()
        if set(endpoints := self._endpoints()) != set(self.etcd.endpoints):
            self.etcd.use(endpoints)

    def amend(self, **fields: Any) -> None:
        self.record(replace(self.membership, **fields))

    def amend_node(self, **fields: Any) -> None:
        self.amend(node=replace(self.node, **fields))

    def learn(self, nodes: Iterable[NodeRecord]) -> None:
        self.amend(others=tuple(node for node in nodes if node.node_id != self.node.node_id))

    async def take_settings(self, settings: Cluster) -> None:
        if settings != self.settings:
            await self.member.stop()
            self.settings = settings

    def new_node(self, node_type: NodeType) -> NodeRecord:
        name = self.environment.node_name
        return NodeRecord(
            membership_file.new_id(),
            name,
            host_of(name),
            **self.ports(),
            type=node_type,
            witness=self.settings.witness,
            capabilities=capabilities.OWN,
        )

    def ports(self) -> dict[str, Any]:
        settings = self.settings
        ports = {
            "link_port": settings.link_port,
            "peer_port": settings.etcd_peer_port,
            "client_port": settings.etcd_client_port,
        }
        if self._keeps_earlier_ports():
            ports["peer_port"], ports["client_port"] = settings.earlier_etcd_ports
        if not all([settings.link_port] if settings.etcd_endpoints else ports.values()):
            raise ClusterError(
                f"the cluster's ports cannot follow from port {self.environment.node_port}; set "
                "RABBITMQ_DIST_PORT, cluster.etcd.peer_port and cluster.etcd.client_port"
            )
        return ports

    def _keeps_earlier_ports(self) -> bool:
        """An upgrade must not move a member from the ports that its peers and firewalls know."""
        if not self.recorded:
            return False
        node, settings = self.node, self.settings
        others = self.recorded.others
        is_shared = any((one.host, one.peer_port) == (node.host, node.peer_port) for one in others)
        return (
            (node.peer_port, node.client_port) == settings.earlier_etcd_ports
            and node.link_port == settings.link_port
            and (node.voter or not is_shared)
        )

    def new_aside(self, purpose: str) -> str:
        names = (f"{time.strftime('%Y%m%d-%H%M%S')}-{purpose}-{number}" for number in itertools.count(1))
        return next(name for name in names if not (self.data.path / "set-aside" / name).exists())

    @property
    def aside(self) -> Path:
        return self.data.path / "set-aside" / self.membership.aside

    @contextlib.asynccontextmanager
    async def undisturbed(self) -> AsyncIterator[None]:
        """For a command. Upkeep can be cut short anywhere, as by a crash."""
        self.chore.cancel()
        async with self.changing:
            yield

    # Reaching etcd

    async def prove(self, *, create_cookie: bool = False) -> Credentials:
        """Makes the certificates, unless those of the present cookie are there."""
        async with self._proving:
            hosts = {host_of(self.environment.node_name), *([self.node.host] if self.recorded else [])}
            wanted = (cookie.read(self.environment, create=create_cookie), hosts)
            if wanted != self._proven:
                await self.member.stop()  # It reads the authority only as it starts.
                try:
                    self.credentials = await trio.to_thread.run_sync(
                        Credentials, *wanted, self.data.path / "tls"
                    )
                except OSError as error:
                    raise ClusterError(f"cannot write this node's certificates: {error}") from error
                self._proven = wanted
            return self.credentials

    async def proven(self) -> Credentials:
        """A member keeps the cookie that it started with."""
        return self.credentials if self._proven and self.recorded else await self.prove()

    async def connect(self) -> None:
        """Starts the member, if this node has one. It does not wait for anything to answer."""
        if self.membership.outside_etcd != bool(self.settings.etcd_endpoints):
            raise ClusterError(
                "this node's cluster lives in an outside etcd, so cluster.etcd.endpoints must stay set"
                if self.membership.outside_etcd
                else "this node's cluster runs its own etcd, so cluster.etcd.endpoints must not be set"
            )
        await self.prove()
        self.etcd.tls = (
            _outside_context(self.settings) if self.membership.outside_etcd else self.client_context
        )
        self.record(self.recorded)
        if self.member.has_data and not self.member.is_running:
            self.start_member()

    def _renew_outside_tls(self) -> None:
        """Files that are missing or half written leave the earlier ones in use."""
        settings = self.settings
        if self.recorded and self.recorded.outside_etcd:
            paths = filter(None, (settings.etcd_cacertfile, settings.etcd_certfile, settings.etcd_keyfile))
            with contextlib.suppress(OSError, ClusterError):
                if (times := [Path(path).stat().st_mtime_ns for path in paths]) != self._outside_file_times:
                    self.etcd.tls, self._outside_file_times = _outside_context(settings), times

    def start_member(self, *flags: str) -> None:
        self.member.start(
            self.settings, self.node, self.credentials.ca_file, self.credentials.key_file, *flags
        )

    def _endpoints(self) -> list[str]:
        if not self.recorded:
            return []
        if self.recorded.outside_etcd:
            return list(self.settings.etcd_endpoints)
        others = [node.client_url for node in self.recorded.others if node.voter]
        return [self.own_endpoint, *others] if self.node.voter else others

    @property
    def own_endpoint(self) -> str:
        is_everywhere = self.settings.interface in ("", "0.0.0.0", "::")
        return keys.https_url(LOOPBACK if is_everywhere else self.settings.interface, self.node.client_port)

    async def answering(self, voters: Sequence[NodeRecord]) -> dict[NodeRecord, bool]:
        """Those whose members are part of a majority now, and whether each leads it."""
        found = {}

        async def probe(node: NodeRecord) -> None:
            url = self.own_endpoint if node.node_id == self.node.node_id else node.client_url
            direct = Etcd([url], self.etcd.tls, Guard(keys.CLUSTER, self._check_cluster))
            with contextlib.suppress(EtcdError):
                status = await direct.call(requests.status(), Status, CONNECT_S)
                found[node] = status.leader == status.header.member_id
            direct.disconnect()

        async with trio.open_nursery() as nursery:
            for node in voters:
                nursery.start_soon(probe, node)
        return {node: found[node] for node in voters if node in found}

    def _check_cluster(self, value: bytes | None) -> None:
        if not (ours := self.recorded):
            raise Foreign("this node has left its cluster")
        try:
            found = keys.decode_cluster(value) if value else None
        except msgspec.MsgspecError:
            found = None
        if not found or found.cluster_id != ours.cluster_id:
            raise Foreign(
                f"etcd {'holds another cluster' if value else 'is empty'}, and not this node's cluster"
            )
        if found.schema_version > keys.SCHEMA_VERSION or not set(found.capabilities) <= set(capabilities.OWN):
            raise Superseded("the cluster's data is in a newer format; upgrade this node")
        if found.generation != ours.generation:
            if generation_number(found.generation) <= generation_number(ours.generation):
                raise Foreign("etcd holds another generation of this node's cluster")
            raise Superseded(
                "the cluster was recovered by force without this node; "
                "'leveretctl update_cluster_nodes NODE' brings it back"
            )

    async def patiently(self, attempt: Callable[[], Awaitable[T]], patience_s: float = PATIENCE_S) -> T:
        """Repeats `attempt` while etcd is unavailable. Raises ClusterError in place of an EtcdError."""
        deadline = trio.current_time() + patience_s
        while True:
            try:
                return await attempt()
            except Foreign as error:
                if isinstance(error, WentBack):
                    await self.history.refuse()
                raise Expelled(str(error)) from None
            except EtcdError as error:
                is_passing = not isinstance(error, Refused) or any(w in str(error) for w in _PASSING_REFUSALS)
                if self.member.failures >= FAILURES_MAX:
                    raise ClusterError(f"the etcd member cannot run: {self.member.failure}") from None
                if not is_passing or trio.current_time() >= deadline:
                    text = str(error) if isinstance(error, Unavailable) else f"etcd refuses: {error}"
                    raise (NoMajority if is_passing else ClusterError)(text) from None
            await trio.sleep(RETRY_S)

    async def read_nodes(self) -> list[NodeRecord]:
        """One attempt. Raises an EtcdError."""
        nodes = [keys.decode_node(entry.value) for entry in (await self.etcd.range(keys.NODES)).entries]
        self.learn(nodes)
        return nodes

    def require_not_replaced(self, nodes: Sequence[NodeRecord]) -> None:
        own = self.node
        if any(
            one.node_id == own.node_id and one.installation not in ("", own.installation) for one in nodes
        ):
            raise Replaced(f"another node has taken the place of {own.name}; this one's data is untouched")

    def require_listed(self, nodes: Sequence[NodeRecord]) -> None:
        self.require_not_replaced(nodes)
        if all(node.node_id != self.node.node_id for node in nodes):
            raise Expelled(
                "this node was removed from its cluster; 'leveretctl reset' makes it a single node"
            )

    async def confirm(self, patience_s: float = PATIENCE_S) -> list[NodeRecord]:
        """Every member, from a majority. Raises Expelled unless this node is among them."""
        nodes = await self.patiently(self.read_nodes, patience_s)
        self.require_listed(nodes)
        return nodes


def host_of(node_name: str) -> str:
    return node_name.partition("@")[2]


def _outside_context(settings: Cluster) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.etcd_cacertfile)
        # Python 3.13 turns this on. It refuses an authority without keyUsage, as `openssl req -x509` makes.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if settings.etcd_certfile:
            context.load_cert_chain(settings.etcd_certfile, settings.etcd_keyfile, password="")
    except OSError as error:
        raise ClusterError(f"cannot use the files in cluster.etcd.ssl_options: {error}") from error
    return context
