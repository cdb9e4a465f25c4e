"""The supervisor process, from start to exit. It outlives the application, which `stop_app` ends."""

import contextlib
import errno
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import msgspec
import trio

from broker import PRODUCT, VERSION, logs
from broker.calls.operations import Failed, Performer, WrongState
from broker.config.environment import Environment
from broker.config.errors import ConfigError
from broker.config.files import read_text
from broker.config.load import Loaded, load_settings
from broker.config.settings import Settings
from broker.definitions.storage import StorageError
from broker.ipc.faults import first_leaf
from broker.node import first_definitions
from broker.node.application import Application
from broker.node.data_directory import DataDirectory
from broker.node.processes import Launcher
from broker.node.services import SERVICES, Service
from broker.process.errors import CrashLoop, StartError
from broker.process.startup import SUPERVISOR_SIGNALS

if TYPE_CHECKING:
    from broker.cluster.membership.local_member import LocalMember
    from broker.node.clustering import Clustering

log = logging.getLogger("leveret.node")

MEMBERSHIP_FILE: Final = "membership.json"
LAST_ANSWER_S: Final = 0.05
START_GRACE_S: Final = 20.0


class Supervisor:
    def __init__(
        self,
        environment: Environment,
        loaded: Loaded,
        directory: DataDirectory,
        launcher: Launcher,
        announce: Callable[[str], None],
        perform: Callable[["Supervisor", str, dict[str, Any]], Awaitable[Any]],
    ) -> None:
        self.environment, self.loaded, self.directory = environment, loaded, directory
        self._launcher, self._announce, self._perform = launcher, announce, perform
        self.application: Application | None = None  # While it is running.
        self.services: list[Service] = []
        self.is_starting = True
        self.started_at_s = 0.0
        self._operations: set[trio.CancelScope] = set()
        self._nursery: trio.Nursery
        self.changing = trio.Lock()
        self._application_ended = trio.Event()
        self._exit_asked = trio.Event()
        self._clustering: Clustering | None = None
        self._waiting: trio.CancelScope | None = None  # Of a start that waits for its cluster.
        self._starting = trio.CancelScope()

    async def run(self, serve_commands: Callable[[Performer], Awaitable[None]]) -> None:
        self.started_at_s = trio.current_time()
        log.info("Starting %s %s as %s", PRODUCT, VERSION, self.environment.node_name)
        pid_file = Path(self.environment.pid_file)
        try:
            async with trio.open_nursery() as self._nursery:
                await self._nursery.start(self._watch_signals)
                _write_pid_file(pid_file)
                self._nursery.start_soon(serve_commands, self.perform)
                await self.start_application()
                _notify_systemd(b"READY=1")
                await self._exit_asked.wait()
                _notify_systemd(b"STOPPING=1")
                await self.stop_application()
                if self._clustering:
                    await trio.sleep(LAST_ANSWER_S)  # For the command that asked, which may be on a link.
                self._nursery.cancel_scope.cancel()
        finally:
            with contextlib.suppress(OSError):
                pid_file.unlink()
        log.info("%s has stopped", PRODUCT)

    async def perform(self, operation: str, arguments: dict[str, Any]) -> Any:
        """Raises only AmqpErrors."""
        return await self._perform(self, operation, arguments)

    async def perform_alone(self, operation: str, arguments: dict[str, Any]) -> Any:
        """In place of `run`."""
        self.is_starting = False
        async with trio.open_nursery() as self._nursery:
            result = await self.perform(operation, arguments)
            self._nursery.cancel_scope.cancel()
        return result

    def ask_to_exit(self) -> None:
        self._exit_asked.set()
        self._stop_waiting()

    def announce(self, text: str) -> None:
        with contextlib.suppress(OSError):  # Whoever started the node may have gone.
            self._announce(text)

    @property
    def clustering(self) -> "Clustering":
        """Made on first use."""
        if not self._clustering:
            from broker.node.clustering import Clustering

            self._clustering = Clustering(self, self._nursery)
        return self._clustering

    @property
    def has_membership(self) -> bool:
        return (self.directory.path / MEMBERSHIP_FILE).exists()

    @property
    def local(self) -> "LocalMember | None":
        """None unless the node is a member of a cluster."""
        return self._clustering.local if self._clustering and self._clustering.local.is_member else None

    @property
    def is_running(self) -> bool:
        return bool(self.application or (self._clustering and self._clustering.is_witnessing))

    @property
    def is_waiting(self) -> bool:
        return self._waiting is not None

    def _stop_waiting(self) -> None:
        if self._waiting:
            self._waiting.cancel()
        elif self.local:  # Its application waits too, if the majority goes just as it starts.
            self._starting.deadline = min(self._starting.deadline, trio.current_time() + START_GRACE_S)

    async def _watch_signals(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(*SUPERVISOR_SIGNALS) as signals:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SUPERVISOR_SIGNALS)
            task_status.started()
            try:
                async for number in signals:
                    if number == signal.SIGHUP:
                        logs.reopen()
                    else:
                        log.info("%s received: stopping", signal.Signals(number).name)
                        self.ask_to_exit()
            finally:
                signal.pthread_sigmask(signal.SIG_BLOCK, SUPERVISOR_SIGNALS)

    @contextlib.contextmanager
    def while_running(self) -> Iterator[Application]:
        """For an operation, which would wait for ever on an application that stopped under it."""
        if self.application:
            with trio.CancelScope() as scope:
                self._operations.add(scope)
                try:
                    yield self.application
                    return
                finally:
                    self._operations.remove(scope)
        state = (
            "is still starting" if self.is_starting else "is stopped; start it with 'leveretctl start_app'"
        )
        if self.is_running:
            state = "is a witness, which runs none"
        raise WrongState(
            f"this command requires the 'rabbit' app to be running on the target node. It {state}"
        )

    @property
    def effective_settings(self) -> Settings:
        """With the limits that commands have changed."""
        if not self.application:
            return self.loaded.settings
        alarms = self.application.alarms
        return msgspec.structs.replace(
            self.loaded.settings,
            vm_memory_high_watermark=alarms.memory_watermark,
            disk_free_limit=alarms.disk_limit,
        )

    async def start_application(self) -> None:
        async with self.changing:
            await self._start()

    async def restart_application(self) -> None:
        """With the configuration as it is now. If that fails, the node stays as `stop_app` left it."""
        async with self.changing:
            if self.is_running:
                return
            try:
                self.loaded = load_settings(self.environment)
                logs.configure(self.loaded.settings, self.environment)
                await self._start()
            except* (ConfigError, StartError, CrashLoop, StorageError, OSError) as failures:
                log.error("start_app failed: %s", first_leaf(failures))
                raise Failed(str(first_leaf(failures))) from None
            if not self.is_running:
                raise Failed("the node was stopped while it waited for its cluster")

    async def _start(self) -> None:
        for notice in self.loaded.notices:
            log.warning("%s", notice)
        if await self._become_member():
            await self._start_application()

    async def _become_member(self) -> bool:
        """False if no application is to run."""
        cluster = self.loaded.settings.cluster
        is_asked_for = self.environment.has_cookie or cluster.nodes or cluster.witness
        if not (self._clustering or self.has_membership or is_asked_for):
            return True
        self.is_starting = True
        try:
            with trio.CancelScope() as self._waiting:
                if not self._exit_asked.is_set():
                    return await self.clustering.prepare()
        finally:
            self._waiting, self.is_starting = None, False
        return False

    async def _start_application(self) -> None:
        settings = self.loaded.settings
        application = Application(settings, self.environment, self.directory, self._launcher, self.local)
        self._application_ended = trio.Event()
        self.is_starting = True
        try:
            with trio.CancelScope() as self._starting:
                await self._nursery.start(self._run_application, application)
            if self._starting.cancelled_caught:
                return
            self.application = application
            self.services = [make(application, self.perform) for make in SERVICES]
            for service in self.services:
                await service.follow(self.loaded.settings)
        except Exception:
            await self._stop()
            raise
        finally:
            self.is_starting = False
        self.announce(self._banner(application))
        log.info("Server startup complete")

    async def _run_application(self, application: Application, task_status: trio.TaskStatus[None]) -> None:
        try:
            await application.run(task_status)
        finally:
            self._application_ended.set()

    async def stop_application(self) -> None:
        self._stop_waiting()
        async with self.changing:
            await self._stop()

    async def _stop(self) -> None:
        if self._clustering:
            self._clustering.stop_witnessing()
        if application := self.application:
            self.application, self.services = None, []
            for scope in self._operations:
                scope.cancel()
            application.stop()
            await self._application_ended.wait()
            log.info("The application has stopped")

    def require_stopped(self) -> None:
        if self.is_running or self.is_waiting:
            raise WrongState(
                "this command requires the 'rabbit' app to be stopped on the target node. "
                "Stop it with 'leveretctl stop_app'"
            )

    @contextlib.asynccontextmanager
    async def stopped(self) -> AsyncIterator[None]:
        """For a command that needs `stop_app`, and keeps the application from starting meanwhile."""
        if self.is_waiting:
            self.require_stopped()
        async with self.changing:
            self.require_stopped()
            yield

    async def reset(self) -> None:
        """Of a single node."""
        async with self.stopped():
            if self.has_membership:
                raise Failed("the node has just become part of a cluster; run the command again")
            try:
                await trio.to_thread.run_sync(self.directory.erase)
            except OSError as error:
                raise Failed(f"cannot erase {self.directory.path}: {error.strerror}") from error
            log.warning("The node was reset: its definitions and messages are erased")

    async def reload_plugins(self) -> None:
        """Only what depends on the plugins changes. Other settings wait for the next start."""
        async with self.changing:
            if not (application := self.application):
                return
            try:
                fresh = load_settings(self.environment).settings
                settings = msgspec.structs.replace(
                    self.loaded.settings,
                    plugins=fresh.plugins,
                    management=fresh.management,
                    prometheus=fresh.prometheus,
                    trust_store_directory=fresh.trust_store_directory,
                )
                application.tls.follow(settings)
                for service in self.services:
                    await service.follow(settings)
            except (ConfigError, StartError) as error:
                with contextlib.suppress(StartError):
                    application.tls.follow(self.loaded.settings)
                raise Failed(str(error)) from None
            self.loaded = msgspec.structs.replace(self.loaded, settings=settings)
            await application.tls.check(tell_anyway=True)
            log.info("Plugins now running: %s", ", ".join(sorted(settings.plugins.running)) or "none")

    def _banner(self, application: Application) -> str:
        rows = [(f"Listening ({listener.protocol})", str(listener)) for listener in application.listeners]
        rows += [
            ("Workers", str(len(application.workers))),
            ("Data", self.environment.data_dir),
            ("Log", logs.log_file(self.loaded.settings, self.environment) or "(no file)"),
            ("Configuration", ", ".join(self.loaded.files) or "(none)"),
        ]
        for name, value in rows:
            log.info("%s: %s", name, value)
        width = max(len(name) for name, _ in rows) + 1
        lines = [f"  {name + ':':<{width}} {value}" for name, value in rows]
        lines += first_definitions.login_warnings(application.registry.catalog, self.loaded.settings)
        lines += _message_of_the_day(self.loaded.settings.motd_file)
        return "\n".join([f"{PRODUCT} {VERSION} is running as {self.environment.node_name}", *lines])


def _message_of_the_day(path: str | None) -> list[str]:
    try:
        text = read_text(path) if path else None
    except ConfigError as error:
        log.warning("%s", error)
        return []
    lines = (text or "").strip().splitlines()
    for line in lines:
        log.info("%s", line)
    return lines


def _write_pid_file(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(os.getpid()))
        path.chmod(0o644)
    except OSError as error:
        problem = f"cannot write the pid file {path}: {error.strerror}"
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise StartError(problem) from error
        log.warning("%s", problem)  # Only a running node lets consumers make room.


def _notify_systemd(state: bytes) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifier:
            notifier.sendto(state, "\0" + address[1:] if address.startswith("@") else address)
