"""Stopping, starting and waiting."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Final

import click

from broker.cli.framework import BOTH, command
from broker.cli.session import Exit, Failure, NodeDown, Session

POLL_S: Final = 0.05
WAIT_S: Final = 10.0
AWAIT_STARTUP_S: Final = 300.0
AWAIT_STOP_S: Final = 86_400.0


def _stop(session: Session, *, wait: bool = True) -> None:
    pid = session.call("stop")
    if session.is_remote:
        with contextlib.suppress(NodeDown):
            wait_until(session, "stop", lambda: not (wait and session.call("ping")), AWAIT_STARTUP_S)
        return
    if wait:
        wait_until(session, "stop", lambda: not _is_alive(pid), AWAIT_STOP_S)


@command()
@click.argument("pidfile", required=False)
@click.option("--idempotent", is_flag=True, help="Succeed if the node is not running.")
def stop(session: Session, pidfile: str | None, idempotent: bool) -> None:
    """Stop the node, and wait until its process has ended."""
    session.banner(f"Stopping and halting node {session.node} ...")
    try:
        _stop(session)
    except NodeDown:
        if not idempotent:
            raise


@command()
@click.option("--wait/--no-wait", default=True, help="Wait until the process has ended.")
def shutdown(session: Session, wait: bool) -> None:
    """Stop the node."""
    session.banner(f"Shutting down node {session.node} ...")
    _stop(session, wait=wait)


@command()
def stop_app(session: Session) -> None:
    """Close the listeners and clients, and keep answering commands."""
    session.banner(f"Stopping rabbit application on node {session.node} ...")
    session.call("stop_app")


@command()
def start_app(session: Session) -> None:
    """Read the configuration again and serve clients, after stop_app."""
    session.banner(f"Starting node {session.node} ...")
    session.call("start_app")


@command()
def suspend_listeners(session: Session) -> None:
    """Take no new AMQP connections, and keep those that are open."""
    session.banner(f"Will suspend client connection listeners on node {session.node}.")
    session.call("suspend_listeners")


@command()
def resume_listeners(session: Session) -> None:
    """Take AMQP connections again, after suspend_listeners."""
    session.banner(f"Will resume client connection listeners on node {session.node}.")
    session.call("resume_listeners")


def wait_until(session: Session, what: str, is_so: Callable[[], bool], default_s: float) -> None:
    session.timeout_s = session.timeout_s or default_s
    deadline = time.monotonic() + session.timeout_s
    while not is_so():
        if time.monotonic() > deadline:
            raise session.timed_out(what)
        time.sleep(POLL_S)


def has_started(session: Session) -> bool:
    state = session.call("ping")
    return bool(state["running"] and not state["starting"])


@command()
def await_startup(session: Session) -> None:
    """Wait until a node whose process runs serves clients."""
    wait_until(session, "await_startup", lambda: has_started(session), AWAIT_STARTUP_S)


def _is_alive(pid: int) -> bool:
    import psutil

    try:
        return pid > 0 and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (psutil.NoSuchProcess, OverflowError):
        return False


@command(*BOTH)
@click.argument("pidfile", required=False, type=Path)
@click.option("-P", "--pid", type=click.IntRange(1), help="The node's process, in place of a file.")
def wait(session: Session, pidfile: Path | None, pid: int | None) -> None:
    """Wait until the pid file exists and its node serves clients."""
    if (pidfile is None) == (pid is None):
        raise click.UsageError("give either a pid file or --pid")

    def named_process() -> int:
        try:
            return pid or int((pidfile and pidfile.read_text()) or 0)
        except FileNotFoundError:
            return 0
        except (OSError, ValueError):
            raise Failure(Exit.DATA, f"{pidfile} cannot be read as a pid file") from None

    def is_serving() -> bool:
        if not _is_alive(process):
            raise Failure(Exit.UNAVAILABLE, f"process {process} is not running")
        try:
            return has_started(session)
        except NodeDown:
            return False

    session.banner(f"Waiting for node {session.node} to start ...")
    patience_s = session.timeout_s
    try:
        # The file may be that of a node that was killed, and about to be replaced.
        wait_until(session, "wait", lambda: bool(pid) or _is_alive(named_process()), WAIT_S)
    except Failure as failure:
        if not named_process():
            raise Failure(failure.code, f"{failure}: no node has written {pidfile}") from None
    process, session.timeout_s = named_process(), patience_s
    wait_until(session, "wait", is_serving, AWAIT_STARTUP_S)
