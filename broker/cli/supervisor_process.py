"""Puts a node together: the supervisor, the operations on it, and the socket that takes them."""

import contextlib
import logging
import os
import signal
from collections.abc import Callable

import trio
from setproctitle import setproctitle

import broker.node.acceptor
import broker.node.store_process
import broker.worker.process  # noqa: F401  # Imported before the fork, so that children share the memory.
from broker import logs
from broker.config.environment import Environment
from broker.config.load import Loaded
from broker.definitions.storage import StorageError
from broker.ipc.faults import first_leaf
from broker.node import machine
from broker.node.application import child_count
from broker.node.data_directory import DataDirectory
from broker.node.processes import Launcher
from broker.node.supervisor import Supervisor
from broker.operations import table
from broker.operations.control_socket import ControlSocket
from broker.process.errors import CrashLoop, StartError
from broker.process.startup import SUPERVISOR_SIGNALS

log = logging.getLogger("leveret.node")


def run_node(environment: Environment, loaded: Loaded, announce: Callable[[str], None]) -> None:
    """Returns after a clean stop. Raises ConfigError, StartError or CrashLoop."""
    # They stay pending until trio can take them, and a child ignores them before it unblocks them.
    signal.pthread_sigmask(signal.SIG_BLOCK, SUPERVISOR_SIGNALS)
    os.umask(0o077)
    machine.raise_open_files_limit()
    directory = DataDirectory(environment.data_dir)
    with contextlib.closing(ControlSocket(environment.node_name)) as commands:
        logs.configure(loaded.settings, environment)
        launcher = Launcher(directory.lock_fd)
        launcher.fork_ahead(child_count(loaded.settings))
        setproctitle(f"leveret: supervisor ({environment.node_name})")
        try:
            supervisor = Supervisor(environment, loaded, directory, launcher, announce, table.perform)
            trio.run(supervisor.run, commands.serve)
        except* (StartError, CrashLoop, StorageError) as failures:
            failure = first_leaf(failures)
            log.critical("%s", failure)
            raise (failure if isinstance(failure, CrashLoop) else StartError(str(failure))) from None
