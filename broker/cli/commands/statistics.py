"""Counts of logins and of messages by size."""

import itertools

import click

from broker.cli.framework import DIAGNOSTICS, command
from broker.cli.output import show_boxed, show_rows, show_value
from broker.cli.session import Exit, Failure, Session


@command()
@click.option("--by-source", is_flag=True, hidden=True)
def list_node_auth_attempt_stats(session: Session, by_source: bool) -> None:
    """Count the node's AMQP logins, since its workers started."""
    if by_source:
        raise Failure(Exit.USAGE, "logins are not counted by source; the log names the address of each")
    session.banner(f'Listing authentication attempts for node "{session.node}" ...')
    row = {"protocol": "amqp091", **session.call("count_logins")}
    if session.formatter == "json":
        show_value(session, {"result": "ok", "node": session.node, "attempts": [row]})
    else:
        show_rows(session, [row], list(row))


def _bytes(size: int) -> str:
    unit, factor = next(pair for pair in (("MB", 10**6), ("KB", 1000), ("B", 1)) if size >= pair[1])
    return f"{size // factor}{unit}"


@command(DIAGNOSTICS)
def message_size_stats(session: Session) -> None:
    """Count the messages published in the cluster by size, since its workers started."""
    session.banner(f"Gathering message size statistics across the cluster using node {session.node} ...")
    sizes = session.call("count_message_sizes")
    bounds, total = list(map(_bytes, sizes["bounds"])), sum(sizes["counts"]) or 1
    between = [f"between {low} and {high}" for low, high in itertools.pairwise(bounds)]
    rows = [
        {"Message Size": name, "Count": count, "Percentage": f"{count / total * 100:.2f}"}
        for name, count in zip(
            [f"below {bounds[0]}", *between, f"above {bounds[-1]}"], sizes["counts"], strict=True
        )
    ]
    show_boxed(session, rows, list(rows[0]))


@command()
@click.option("--all", "everywhere", is_flag=True, help="On every node.")
def reset_stats_db(session: Session, everywhere: bool) -> None:
    """Forget the history behind the charts and rates, by restarting the management process."""
    session.banner(
        f"Resetting statistics database on {'all nodes' if everywhere else 'node ' + session.node}"
    )
    session.call("reset_history", everywhere=everywhere)
