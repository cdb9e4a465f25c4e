"""The supervisor's side of being in a cluster. A single node without a cookie never imports this."""

import contextlib
import logging
import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Final

import trio
from msgspec.structs import replace

from broker import PRODUCT, VERSION, capabilities
from broker.amqp.errors import AmqpError
from broker.cluster import cookie, downgrades, files, joining, leaving, recovery, voting
from broker.cluster.errors import ClusterError, Expelled, NoMajority, NotReady
from broker.cluster.joining import Describe, Description, Welcome
from broker.cluster.link_port import LinkPort
from broker.cluster.membership import Membership, Step
from broker.cluster.seat import Seat
from broker.cluster.upkeep import Upkeep
from broker.config.errors import ConfigError
from broker.config.load import load_settings
from broker.definitions.storage import StorageError
from broker.node import formation
from broker.node.errors import StartError
from broker.operations import table
from broker.operations.protocol import Perform

if TYPE_CHECKING:
    from broker.node.supervisor import Supervisor

log = logging.getLogger("leveret.cluster")

QUIET_WAIT_S: Final = 2.0  # A start that waits longer for a majority says so.
_FINISHERS: Final[dict[Step, Callable[[Seat], Awaitable[object]]]] = {
    "founding": joining.undo_founding,
    "joining": joining.finish_joining,
    "moving_in": joining.move_in,
    "withdrawing": joining.finish_withdrawing,
    "leaving": leaving.finish_leaving,
    "erasing": leaving.finish_leaving,
    "forcing": recovery.finish_forcing,
    "rejoining": recovery.finish_rejoining,
}


class Clustering:
    def __init__(self, supervisor: "Supervisor", nursery: trio.Nursery) -> None:
        self._supervisor, self._nursery = supervisor, nursery
        link_port = LinkPort(self._server_context)
        link_port.serve(Describe, self._describe)
        link_port.serve(Welcome, self._welcome)
        link_port.serve(Perform, lambda call: table.perform(supervisor, call.operation, call.arguments))
        self.seat = Seat(
            supervisor.environment,
            supervisor.loaded.settings.cluster,
            supervisor.directory,
            link_port,
            nursery,
        )
        self.is_witnessing = False  # What a witness has in place of a running application.
        self._listening: tuple[str, int] | None = None
        self._link_scope = trio.CancelScope()
        self._link_closed = trio.Event()
        self._opening = trio.Lock()
        self._has_upkeep = False
        self._is_joining = False
        self._said = ""

    # The link port

    async def _server_context(self) -> ssl.SSLContext:
        return (await self.seat.proven()).server_context

    async def open_link_port(self) -> int:
        async def listen(task_status: trio.TaskStatus[None]) -> None:
            self._link_scope, self._link_closed = trio.CancelScope(), trio.Event()
            with self._link_scope:
                await self.seat.link_port.run(address[0], address[1], task_status)
            self._link_closed.set()

        async with self._opening:
            address = (self.seat.settings.interface, self.seat.ports()["link_port"])
            if address != self._listening:
                if self._listening:
                    self._link_scope.cancel()
                    await self._link_closed.wait()
                    self._listening = None
                try:
                    await self._nursery.start(listen)
                except OSError as error:
                    cause = os.strerror(error.errno or 0)
                    raise ClusterError(
                        f"cannot listen for other nodes on port {address[1]}: {cause}; "
                        "RABBITMQ_DIST_PORT chooses another"
                    ) from None
                self._listening = address
                log.info("Listening for other nodes on port %d", address[1])
        return int(address[1])

    def _require_name(self, name: str) -> None:
        if name != (own := self.seat.environment.node_name):
            raise ClusterError(f"the node at that address is {own}, not {name}")

    async def _describe(self, call: Describe) -> Description:
        self._require_name(call.name)
        runs_alone = not (self.is_blank or self.seat.recorded or self._is_joining)
        return Description(self.seat.recorded if self.seat.is_member else None, runs_alone)

    async def _welcome(self, call: Welcome) -> Membership:
        seat = self.seat
        self._require_name(call.name)
        if call.outside_etcd != bool(seat.settings.etcd_endpoints):
            raise ClusterError("cluster.etcd.endpoints must be set on both nodes, or on neither")
        in_use = downgrades.shared_by(seat.recorded.nodes) if seat.recorded else set(capabilities.OWN)
        if not in_use <= set(call.capabilities):
            raise ClusterError(
                f"this node runs an older version than {call.name}; upgrade it before it joins"
            )
        if not seat.is_member:
            if self._is_joining:
                raise NotReady(f"{call.name} is itself waiting to join a cluster")
            async with self._supervisor.changing, seat.undisturbed():
                if not seat.recorded:
                    try:
                        await self.found()
                    except* StartError as failures:
                        raise ClusterError(
                            f"{call.name} did not start again: {failures.exceptions[0]}"
                        ) from None
        if not seat.is_member:
            raise NotReady(f"{call.name} is halfway through joining or leaving a cluster")
        try:
            await seat.confirm()
        except ClusterError as error:
            raise NotReady(f"{call.name} cannot take in a node: {error}") from None
        return seat.membership

    # Becoming a member

    @property
    def is_blank(self) -> bool:
        return not (self.seat.recorded or self.seat.data.definitions.exists())

    @contextlib.contextmanager
    def joining(self) -> Iterator[None]:
        """Two nodes that ask each other must not wait for each other."""
        before, self._is_joining = self._is_joining, True
        try:
            yield
        finally:
            self._is_joining = before

    async def found(self) -> None:
        seat = self.seat
        if seat.settings.witness and not self.is_blank:
            raise ClusterError("a witness cannot bring queues into a cluster; reset it first")
        async with contextlib.AsyncExitStack() as afterwards:
            try:
                await joining.begin_founding(seat)
                await afterwards.enter_async_context(self._supervisor.paused())
                await joining.finish_founding(seat)
            except Exception as error:
                await joining.undo_founding(seat)
                if isinstance(error, StorageError | OSError | AmqpError):
                    raise ClusterError(
                        f"{seat.environment.node_name} cannot found a cluster: {error}"
                    ) from None
                raise
        self.keep_up()

    def keep_up(self) -> None:
        if not self._has_upkeep:
            self._has_upkeep = True
            self._nursery.start_soon(Upkeep(self.seat, self._on_expelled).run)

    def _on_expelled(self, error: Expelled) -> None:
        if self._supervisor.application or self.is_witnessing:
            log.critical("The application stops: %s", error)
            self._nursery.start_soon(self._supervisor.stop_application)

    # Commands and starts

    @contextlib.asynccontextmanager
    async def command(self) -> AsyncIterator[Seat]:
        """Needs `stop_app`."""
        async with self._supervisor.stopped(), self.seat.undisturbed():
            try:
                await self.seat.take_settings(load_settings(self.seat.environment).settings.cluster)
                yield self.seat
            except ConfigError as error:
                raise ClusterError(str(error)) from None
            except OSError as error:
                raise ClusterError(f"cannot change the node's files: {error}") from error

    @contextlib.asynccontextmanager
    async def beside_application(self) -> AsyncIterator[None]:
        """For a command that needs no `stop_app`, but cannot queue behind a start that waits."""
        if self._supervisor.is_waiting:
            raise NoMajority(
                f"{self._said or 'this node is still starting'}. If the missing nodes are gone for good, "
                "run 'leveretctl stop_app', and then this command with --offline"
            )
        async with self.seat.undisturbed():
            yield

    async def finish_step(self) -> None:
        """Deals with a command that was cut short."""
        seat = self.seat
        if not (seat.recorded and (step := seat.recorded.step)):
            return
        log.warning("A membership command was cut short while %s", step.replace("_", " "))
        await _FINISHERS[step](seat)

    async def prepare(self) -> bool:
        """Returns once the application may start, with False on a witness. Raises StartError."""
        seat, self._said = self.seat, ""
        try:
            async with seat.undisturbed():
                await self._take_settings()
                await self.finish_step_patiently()
                if self.is_blank:
                    await formation.form(self)
                if seat.recorded:
                    await self._await_majority()
        except (ClusterError, OSError) as error:
            raise StartError(str(error)) from None
        self.is_witnessing = seat.settings.witness
        if self.is_witnessing:
            self._supervisor.announce(
                f"{PRODUCT} {VERSION} is running as {seat.environment.node_name}, a witness"
            )
        return not self.is_witnessing

    async def _take_settings(self) -> None:
        seat = self.seat
        await seat.take_settings(self._supervisor.loaded.settings.cluster)
        if not seat.recorded:
            return await self._open_if_cookie()
        if seat.node.name != seat.environment.node_name:
            raise ClusterError(
                f"{seat.data.path} belongs to {seat.node.name}. Start it under that name, or run "
                f"'leveretctl rename_cluster_node {seat.node.name} {seat.environment.node_name}'"
            )
        if seat.node.witness != seat.settings.witness:
            raise ClusterError("cluster.witness cannot change on a member; reset the node and join again")
        node = replace(seat.node, **seat.ports())
        if node != seat.node:
            await seat.member.stop()
            seat.amend(node=node)
        await seat.prove()
        await self.open_link_port()
        return None

    async def _open_if_cookie(self) -> None:
        if self.seat.environment.has_cookie:
            try:
                cookie.read(self.seat.environment)
                await self.open_link_port()
            except ClusterError as error:
                log.warning("No node on another host can join this one: %s", error)

    async def finish_step_patiently(self) -> None:
        """A step that needs a majority waits for one, as a start does."""
        while True:
            try:
                return await self.finish_step()
            except NoMajority as error:
                self.say_waiting(f"for its cluster, to finish a command: {error}")

    def say_waiting(self, what: str) -> None:
        text = f"{self.seat.environment.node_name} is waiting {what}"
        if text != self._said:
            self._said = text
            log.warning("%s", text)
            self._supervisor.announce(text)

    async def _await_majority(self) -> None:
        seat = self.seat
        await seat.connect()
        if not (
            seat.membership.outside_etcd
            or seat.member.has_data
            or any(one.voter for one in seat.membership.others)
        ):
            raise Expelled(
                f"the cluster's only copy of its definitions, {seat.member.directory}, is empty; "
                "restore it, or run 'leveretctl force_reset'"
            )
        began = trio.current_time()
        while True:
            try:
                await seat.confirm(QUIET_WAIT_S)
                await recovery.resume_history(seat)
                await voting.publish(seat)
                await voting.move_member(seat)
                break
            except Expelled:
                await leaving.step_down(seat)
                raise
            except NoMajority as error:
                if not self._said:
                    log.warning("%s", error)
                hint = ", of which some have another cookie" if "its cookie" in str(error) else ""
                voters = ", ".join(one.name for one in seat.membership.nodes if one.voter)
                self.say_waiting(f"for a majority of {voters or 'the outside etcd'}{hint}")
            is_overdue = trio.current_time() - began > seat.settings.force_boot_wait / 1000
            if is_overdue and seat.force_boot_marker.exists():
                await recovery.force(seat)
        files.remove(seat.force_boot_marker)
        self._said = ""
        self.keep_up()
