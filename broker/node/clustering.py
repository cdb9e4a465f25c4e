"""The supervisor's side of being in a cluster. A single node without a cookie never imports this."""

import contextlib
import logging
import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Final, Protocol

import trio
from msgspec.structs import replace

from broker import PRODUCT, VERSION, capabilities
from broker.amqp.errors import AmqpError
from broker.calls.operations import Perform
from broker.cluster import cookie, downgrades, files
from broker.cluster.errors import ClusterError, Expelled, NoMajority, NotReady, Replaced
from broker.cluster.link_port import LinkPort
from broker.cluster.membership import joining, leaving, recovery, returning, strays, voting
from broker.cluster.membership.joining import Describe, Description, Target, Welcome
from broker.cluster.membership.local_member import LocalMember
from broker.cluster.membership.upkeep import Upkeep
from broker.cluster.membership_file import Membership, Step
from broker.config.environment import Environment
from broker.config.errors import ConfigError
from broker.config.load import Loaded, load_settings
from broker.node import formation, founding
from broker.node.application import Application
from broker.node.data_directory import DataDirectory
from broker.process.errors import StartError

log = logging.getLogger("leveret.cluster")

QUIET_WAIT_S: Final = 2.0  # A start that waits longer for a majority says so.
REJOINING: Final = "the node leaves a second cluster, to return to its own"
_FINISHERS: Final[dict[Step, Callable[[LocalMember], Awaitable[object]]]] = {
    "founding": joining.undo_founding,
    "joining": joining.finish_joining,
    "moving_in": joining.move_in,
    "withdrawing": joining.finish_withdrawing,
    "leaving": leaving.finish_leaving,
    "erasing": leaving.finish_leaving,
    "forcing": recovery.finish_forcing,
    "rejoining": recovery.finish_rejoining,
    "returning": returning.finish_returning,
    "abandoning": leaving.finish_abandoning,
}


class Supervising(Protocol):
    """The supervisor, as this module sees it."""

    environment: Environment
    loaded: Loaded
    directory: DataDirectory
    application: Application | None
    changing: trio.Lock

    @property
    def is_waiting(self) -> bool: ...

    def announce(self, text: str) -> None: ...

    def stopped(self) -> contextlib.AbstractAsyncContextManager[None]: ...

    def while_running(self) -> contextlib.AbstractContextManager[Application]: ...

    async def restart_application(self) -> None: ...

    async def stop_application(self) -> None: ...

    async def perform(self, operation: str, arguments: dict[str, Any]) -> Any: ...


class Clustering:
    def __init__(self, supervisor: Supervising, nursery: trio.Nursery) -> None:
        self._supervisor, self._nursery = supervisor, nursery
        link_port = LinkPort(self._server_context)
        link_port.serve(Describe, self._describe)
        link_port.serve(Welcome, self._welcome)
        link_port.serve(Perform, lambda call: supervisor.perform(call.operation, call.arguments))
        self.local = LocalMember(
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
        self._strays: dict[str, strays.Stray] = {}
        self._is_watching = False
        self._is_joining = False
        self._said = ""

    # The link port

    async def _server_context(self) -> ssl.SSLContext:
        return (await self.local.proven()).server_context

    async def open_link_port(self) -> int:
        async def listen(task_status: trio.TaskStatus[None]) -> None:
            self._link_scope, self._link_closed = trio.CancelScope(), trio.Event()
            with self._link_scope:
                await self.local.link_port.run(address[0], address[1], task_status)
            self._link_closed.set()

        async with self._opening:
            address = (self.local.settings.interface, self.local.ports()["link_port"])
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
        if name != (own := self.local.environment.node_name):
            raise ClusterError(f"the node at that address is {own}, not {name}")

    async def _describe(self, call: Describe) -> Description:
        self._require_name(call.name)
        runs_alone = not (self.is_blank or self.local.recorded or self._is_joining)
        return Description(self.local.recorded if self.local.is_member else None, runs_alone)

    async def _welcome(self, call: Welcome) -> Membership:
        local = self.local
        self._require_name(call.name)
        if call.outside_etcd != bool(local.settings.etcd_endpoints):
            raise ClusterError("cluster.etcd.endpoints must be set on both nodes, or on neither")
        in_use = downgrades.shared_by(local.recorded.nodes) if local.recorded else set(capabilities.OWN)
        if not in_use <= set(call.capabilities):
            raise ClusterError(
                f"this node runs an older version than {call.name}; upgrade it before it joins"
            )
        if not local.is_member:
            if self._is_joining:
                raise NotReady(f"{call.name} is itself waiting to join a cluster")
            async with self._supervisor.changing, local.undisturbed():
                if not local.recorded:
                    await self.found()
        if not local.is_member:
            raise NotReady(f"{call.name} is halfway through joining or leaving a cluster")
        if (app := self._supervisor.application) and app.member:
            await app.member.await_readiness()
        try:
            await local.confirm()
        except ClusterError as error:
            raise NotReady(f"{call.name} cannot take in a node: {error}") from None
        return local.membership

    # Becoming a member

    @property
    def is_blank(self) -> bool:
        return not (self.local.recorded or self.local.data.definitions.exists())

    @contextlib.contextmanager
    def joining(self) -> Iterator[None]:
        """Two nodes that ask each other must not wait for each other."""
        before, self._is_joining = self._is_joining, True
        try:
            yield
        finally:
            self._is_joining = before

    async def found(self) -> None:
        local = self.local
        if local.settings.witness and not self.is_blank:
            raise ClusterError("a witness cannot bring queues into a cluster; reset it first")
        await founding.found(local, self._supervisor.application)
        self.keep_up()

    def stop_witnessing(self) -> None:
        self.is_witnessing = False

    def keep_up(self) -> None:
        if not self._has_upkeep:
            self._has_upkeep = True
            self._nursery.start_soon(Upkeep(self.local, self._on_expelled).run)
        self._watch()

    def _on_expelled(self, error: Expelled) -> None:
        if self._supervisor.application or self.is_witnessing:
            log.critical("The application stops: %s", error)
            self._nursery.start_soon(self._supervisor.stop_application)

    # A second cluster

    def describe_strays(self) -> list[tuple[str, str, str]]:
        return [(name, one.problem, one.remedy) for name, one in self._strays.items()]

    def _watch(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            self._nursery.start_soon(self._keep_looking_for_strays)

    async def _keep_looking_for_strays(self) -> None:
        local = self.local
        while True:
            app, before = self._supervisor.application, self._strays
            linked = app.member.links.callers() if app and app.member else ()
            targets = await formation.absentees(local, linked) if local.is_member else []
            self._strays = await strays.find(local, targets) if local.is_member else {}
            strays.report(before, self._strays)
            if home := next((one.target for one in self._strays.values() if one.has_our_place), None):
                try:
                    await self._return_if_empty(home)
                except (AmqpError, StartError) as error:
                    log.error("The node cannot return to its cluster: %s", error)
            await trio.sleep(strays.LOOK_INTERVAL_S)

    async def _return_if_empty(self, home: Target) -> None:
        """Messages that it has confirmed meanwhile must stay within their consumers' reach."""
        supervisor = self._supervisor
        if not (await self._has_nothing_to_lose() and await strays.has_majority(self.local, home)):
            return None
        with supervisor.while_running() as app:
            await app.suspend(REJOINING)
            if not await self._has_nothing_to_lose():
                return await app.resume(REJOINING)
        if supervisor.application is not app:
            return None
        await supervisor.stop_application()
        try:
            async with self.command() as local:
                await leaving.abandon(local)
            log.warning("The second cluster held no message, and is set aside")
            self._strays = {}
        finally:
            await supervisor.restart_application()

    async def _has_nothing_to_lose(self) -> bool:
        app = self._supervisor.application
        if not (app and self.local.is_member) or self.local.membership.others:
            return False
        # A listing leaves out the messages that wait in an exchange.
        if any(queue.kind.is_hidden for queue in app.registry.catalog.queues_by_id.values()):
            return False
        # A queue that is down is listed with no messages.
        rows = await self._supervisor.perform("list_queues", {})
        return all(row["state"] == "running" and not (row["messages"] or row["messages_dlx"]) for row in rows)

    # Commands and starts

    @contextlib.asynccontextmanager
    async def command(self) -> AsyncIterator[LocalMember]:
        """Needs `stop_app`."""
        async with self._supervisor.stopped(), self.local.undisturbed():
            try:
                await self.local.take_settings(load_settings(self.local.environment).settings.cluster)
                yield self.local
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
        async with self.local.undisturbed():
            yield

    async def finish_step(self) -> None:
        """Deals with a command that was cut short."""
        local = self.local
        if not (local.recorded and (step := local.recorded.step)):
            return
        log.warning("A membership command was cut short while %s", step.replace("_", " "))
        await _FINISHERS[step](local)

    async def prepare(self) -> bool:
        """Returns once the application may start, with False on a witness. Raises StartError."""
        local, self._said = self.local, ""
        try:
            async with local.undisturbed():
                await self._take_settings()
                await self.finish_step_patiently()
                if self.is_blank:
                    await formation.form(self)
                if local.recorded:
                    await self._await_majority()
        except (ClusterError, OSError) as error:
            raise StartError(str(error)) from None
        self.is_witnessing = local.settings.witness
        if self.is_witnessing:
            self._supervisor.announce(
                f"{PRODUCT} {VERSION} is running as {local.environment.node_name}, a witness"
            )
        return not self.is_witnessing

    async def _take_settings(self) -> None:
        local = self.local
        await local.take_settings(self._supervisor.loaded.settings.cluster)
        if not local.recorded:
            return await self._open_if_cookie()
        if local.node.name != local.environment.node_name:
            raise ClusterError(
                f"{local.data.path} belongs to {local.node.name}. Start it under that name, or run "
                f"'leveretctl rename_cluster_node {local.node.name} {local.environment.node_name}'"
            )
        if local.node.witness != local.settings.witness:
            raise ClusterError("cluster.witness cannot change on a member; reset the node and join again")
        node = replace(local.node, **local.ports())
        if node != local.node:
            await local.member.stop()
            local.amend(node=node)
        await local.prove()
        await self.open_link_port()
        return None

    async def _open_if_cookie(self) -> None:
        if self.local.environment.has_cookie:
            try:
                cookie.read(self.local.environment)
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
        text = f"{self.local.environment.node_name} is waiting {what}"
        if text != self._said:
            self._said = text
            log.warning("%s", text)
            self._supervisor.announce(text)

    async def _await_majority(self) -> None:
        local = self.local
        await local.connect()
        if not (
            local.membership.outside_etcd
            or local.member.has_data
            or any(one.voter for one in local.membership.others)
        ):
            raise Expelled(
                f"the cluster's only copy of its definitions, {local.member.directory}, is empty; "
                "restore it, or run 'leveretctl force_reset'"
            )
        began = trio.current_time()
        self._watch()  # A stray may be why there is no majority.
        while True:
            try:
                await local.confirm(QUIET_WAIT_S)
                await recovery.resume_history(local)
                await voting.publish(local)
                await voting.move_member(local)
                break
            except Replaced:
                await returning.take_back(local)
            except Expelled as error:
                await leaving.step_down(local, error)
                raise
            except NoMajority as error:
                if not self._said:
                    log.warning("%s", error)
                hint = ", of which some have another cookie" if "its cookie" in str(error) else ""
                voters = ", ".join(one.name for one in local.membership.nodes if one.voter)
                self.say_waiting(f"for a majority of {voters or 'the outside etcd'}{hint}")
            is_overdue = trio.current_time() - began > local.settings.force_boot_wait / 1000
            if is_overdue and local.force_boot_marker.exists():
                await recovery.force(local)
        files.remove(local.force_boot_marker)
        self._said = ""
        self.keep_up()
