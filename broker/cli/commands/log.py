"""The node's log."""

import math
import time
from typing import Final

import click

from broker.cli.framework import DIAGNOSTICS, command
from broker.cli.output import compact_json, show_rows, show_value
from broker.cli.session import Session

FOLLOW_INTERVAL_S: Final = 0.2


@command()
@click.argument("level")
def set_log_level(session: Session, level: str) -> None:
    """Set the level of every log category, until the next start."""
    session.banner(f'Setting log level to "{level}" ...')
    session.call("set_log_level", level=level)


@command()
def rotate_logs(session: Session) -> None:
    """Reopen the log file, after it was moved away."""
    session.banner(f"Rotating logs for node {session.node} ...")
    session.call("rotate_logs")


@command(DIAGNOSTICS)
@click.option("-a", "--all", "every", is_flag=True, help="Also the files of single categories.")
def log_location(session: Session, every: bool) -> None:
    """Show where the node writes its log."""
    session.banner(f"Log file location(s) on node {session.node} ...")
    paths = session.call("status")["log_files"][: None if every else 1]
    show_value(session, {"result": "ok", "node_name": session.node, "paths": paths}, *paths)


@command(DIAGNOSTICS)
@click.option("-N", "--number", type=click.IntRange(0), default=50, help="How many. Default: 50.")
def log_tail(session: Session, number: int) -> None:
    """Print the last lines of the log."""
    session.banner(f"Last {number} log lines on node {session.node} ...")
    lines = session.call("tail_log", count=number)["lines"]
    if session.is_plain:
        session.say(*lines)
    else:
        show_rows(session, [{"message": line} for line in lines], ["message"])


@command(DIAGNOSTICS)
@click.option("-d", "--duration", type=click.IntRange(0), metavar="SECONDS", help="Default: until Ctrl-C.")
def log_tail_stream(session: Session, duration: int | None) -> None:
    """Print the log's lines as they are written."""
    end = time.monotonic() + (math.inf if duration is None else duration)
    excerpt = session.call("tail_log", count=0)
    how_long = "" if duration is None else f" for {duration} seconds"
    session.banner(f"Streaming logs from node {session.node}{how_long} ...")
    while time.monotonic() < end:
        time.sleep(0 if excerpt["lines"] else FOLLOW_INTERVAL_S)
        excerpt = session.call("follow_log", inode=excerpt["inode"], offset=excerpt["offset"])
        as_json = session.formatter == "json"
        session.say(*(compact_json({"message": line}) if as_json else line for line in excerpt["lines"]))
