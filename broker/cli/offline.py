"""Runs an operation on the data directory of a node whose process is not running."""

import os
from pathlib import Path
from typing import Any

import trio

from broker import logs
from broker.amqp.errors import AmqpError
from broker.calls.operations import Failed
from broker.config.environment import PREFIX, read_environment
from broker.config.load import load_settings
from broker.ipc.faults import first_leaf
from broker.node.data_directory import DataDirectory
from broker.node.processes import Launcher
from broker.node.supervisor import MEMBERSHIP_FILE, Supervisor
from broker.operations import table
from broker.process.errors import StartError

# Any other would act on a single node that someone merely forgot to start.
_ALSO_ON_SINGLE_NODES = ("force_boot", "rename_cluster_node", "accept_message_loss", "restore_unknown_queues")


def perform(node_name: str, operation: str, arguments: dict[str, Any]) -> Any:
    """None if this host has no such node. Raises an AmqpError or ConfigError."""
    environment = read_environment({**os.environ, PREFIX + "NODENAME": node_name})
    path = Path(environment.data_dir)
    # With a directory that is named outright, only its record says whose it is.
    is_named = not environment.get("MNESIA_DIR") or read_environment(os.environ).node_name == node_name
    wanted = path if operation in _ALSO_ON_SINGLE_NODES else path / MEMBERSHIP_FILE
    if environment.node_name != node_name or not is_named or not os.path.exists(wanted):
        return None
    if (owner := path.stat().st_uid) != os.geteuid():
        raise Failed(f"{node_name} is not running, and {path} belongs to user {owner}; run this as that user")
    os.umask(0o077)
    loaded = load_settings(environment)
    try:
        directory = DataDirectory(environment.data_dir)
        logs.configure(loaded.settings, environment)
        supervisor = Supervisor(
            environment, loaded, directory, Launcher(directory.lock_fd), lambda _: None, table.perform
        )
        return trio.run(supervisor.perform_alone, operation, arguments)
    except* (AmqpError, StartError) as failures:
        failure = first_leaf(failures)
        raise (failure if isinstance(failure, AmqpError) else Failed(str(failure))) from None
