"""The supervisor process, from start to exit. It outlives the application, which `stop_app` ends."""

import contextlib
import logging
import os
import signal
import socket
from collections.abc import Callable
from pathlib import Path

import trio
from setproctitle import setproctitle

import broker.node.acceptor
import broker.node.store
import broker.node.worker  # noqa: F401  # Imported before the fork, so that children share the memory.
from broker import PRODUCT, VERSION, logs
from broker.config.environment import Environment
from broker.config.load import Loaded
from broker.definitions.storage import StorageError
from broker.node import machine
from broker.node.application import Application, child_count
from broker.node.child import SUPERVISOR_SIGNALS
from broker.node.data_directory import DataDirectory
from broker.node.errors import CrashLoop, StartError
from broker.node.processes import Launcher

log = logging.getLogger("leveret.node")


def run_node(environment: Environment, loaded: Loaded, announce: Callable[[str], None]) -> None:
    """Returns after a clean stop. Raises ConfigError, StartError or CrashLoop."""
    # They stay pending until trio can take them, and a child ignores them before it unblocks them.
    signal.pthread_sigmask(signal.SIG_BLOCK, SUPERVISOR_SIGNALS)
    os.umask(0o077)
    machine.raise_open_files_limit()
    directory = DataDirectory(environment.data_dir)
    logs.configure(loaded.settings, environment)
    launcher = Launcher(directory.lock_fd)
    launcher.fork_ahead(child_count(loaded.settings))
    setproctitle(f"leveret: supervisor ({environment.node_name})")
    try:
        trio.run(Supervisor(environment, loaded, directory, launcher, announce).run)
    except* (StartError, CrashLoop, StorageError) as failures:
        failure = first_leaf(failures)
        log.critical("%s", failure)
        raise (failure if isinstance(failure, CrashLoop) else StartError(str(failure))) from None


def first_leaf(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


class Supervisor:
    def __init__(
        self,
        environment: Environment,
        loaded: Loaded,
        directory: DataDirectory,
        launcher: Launcher,
        announce: Callable[[str], None],
    ) -> None:
        self.environment, self.loaded, self.directory = environment, loaded, directory
        self._launcher, self._announce = launcher, announce
        self.application: Application | None = None  # While it is running.
        self.started_at_s = 0.0
        self._nursery: trio.Nursery
        self._changing = trio.Lock()
        self._application_ended = trio.Event()
        self._exit_asked = trio.Event()

    async def run(self) -> None:
        self.started_at_s = trio.current_time()
        log.info("Starting %s %s as %s", PRODUCT, VERSION, self.environment.node_name)
        pid_file = Path(self.environment.pid_file)
        try:
            async with trio.open_nursery() as self._nursery:
                await self._nursery.start(self._watch_signals)
                _write_pid_file(pid_file)
                await self.start_application()
                _notify_systemd(b"READY=1")
                await self._exit_asked.wait()
                _notify_systemd(b"STOPPING=1")
                await self.stop_application()
                self._nursery.cancel_scope.cancel()
        finally:
            with contextlib.suppress(OSError):
                pid_file.unlink()
        log.info("%s has stopped", PRODUCT)

    def ask_to_exit(self) -> None:
        self._exit_asked.set()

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

    async def start_application(self) -> None:
        async with self._changing:
            if self.application:
                return
            for notice in self.loaded.notices:
                log.warning("%s", notice)
            application = Application(self.loaded.settings, self.environment, self.directory, self._launcher)
            self._application_ended = trio.Event()
            await self._nursery.start(self._run_application, application)
            self.application = application
            self._announce(self._banner(application))
            log.info("Server startup complete")

    async def _run_application(self, application: Application, task_status: trio.TaskStatus[None]) -> None:
        try:
            await application.run(task_status)
        finally:
            self._application_ended.set()

    async def stop_application(self) -> None:
        async with self._changing:
            if application := self.application:
                self.application = None
                application.stop()
                await self._application_ended.wait()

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
        return "\n".join([f"{PRODUCT} {VERSION} is running as {self.environment.node_name}", *lines])


def _write_pid_file(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(os.getpid()))
        path.chmod(0o644)
    except OSError as error:
        raise StartError(f"cannot write the pid file {path}: {error.strerror}") from error


def _notify_systemd(state: bytes) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifier:
            notifier.sendto(state, "\0" + address[1:] if address.startswith("@") else address)
