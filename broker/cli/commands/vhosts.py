"""Vhosts, their limits and their tracing."""

from collections.abc import Callable
from typing import Any

import click

from broker.amqp.errors import NotFound, PreconditionFailed
from broker.cli.framework import NO_VHOST, chosen_columns, command, json_argument
from broker.cli.output import compact_json, show_message, show_rows, show_value
from broker.cli.session import Exit, Session


def _name_and_metadata(function: Callable[..., None]) -> Callable[..., None]:
    for parameter in (
        click.option(
            "--default-queue-type", metavar="classic|quorum", help="For queues declared with no type."
        ),
        click.option("--tags", help="Words with commas between them."),
        click.option("-d", "--description", help="Any text."),
        click.argument("name"),
    ):
        function = parameter(function)
    return function


@command()
@_name_and_metadata
def add_vhost(session: Session, name: str, **metadata: str | None) -> None:
    """Add a vhost, unless it exists."""
    session.banner(f'Adding vhost "{name}" ...')
    session.call("put_vhost", name=name, **metadata)


@command(exits=NO_VHOST)
@_name_and_metadata
@click.option("--protected-from-deletion", type=bool, is_flag=False, flag_value=True, metavar="true|false")
@click.option("--no-protected-from-deletion", "unprotected", is_flag=True, hidden=True)
def update_vhost_metadata(
    session: Session, name: str, unprotected: bool, **metadata: str | bool | None
) -> None:
    """Change a vhost's description, tags, default queue type or protection from deletion."""
    session.banner(f'Updating metadata of vhost "{name}" ...')
    if unprotected:
        metadata["protected_from_deletion"] = False
    given = {field: value for field, value in metadata.items() if value is not None}
    session.call("put_vhost", name=name, exists=True, **given)


@command(exits=NO_VHOST)
@click.argument("name")
def enable_vhost_deletion_protection(session: Session, name: str) -> None:
    """Refuse to delete a vhost."""
    session.banner(f'Protecting virtual host "{name}" from removal by updating its metadata...')
    session.call("put_vhost", name=name, exists=True, protected_from_deletion=True)


@command(exits=NO_VHOST)
@click.argument("name")
def disable_vhost_deletion_protection(session: Session, name: str) -> None:
    """Let a vhost be deleted again."""
    session.banner(f'Removing deletion protection from virtual host "{name}" by updating its metadata...')
    session.call("put_vhost", name=name, exists=True, protected_from_deletion=False)


@command(exits={**NO_VHOST, PreconditionFailed: Exit.DATA})
@click.argument("name")
def delete_vhost(session: Session, name: str) -> None:
    """Delete a vhost with all that it holds, and close its connections."""
    session.banner(f'Deleting vhost "{name}" ...')
    session.call("delete_vhost", name=name)


@command()
@click.argument("columns", nargs=-1)
def list_vhosts(session: Session, columns: tuple[str, ...]) -> None:
    """List vhosts.

    Columns: name. On request: description, tags, default_queue_type, tracing, cluster_state,
    protected_from_deletion, metadata.
    """
    chosen = chosen_columns(
        columns,
        "name",
        "description tags default_queue_type tracing cluster_state protected_from_deletion metadata",
    )
    session.banner("Listing vhosts ...")
    show_rows(session, session.call("list_vhosts"), chosen)


@command(exits={NotFound: Exit.OK})
def trace_on(session: Session) -> None:
    """Copy a vhost's publishes and deliveries to amq.rabbitmq.trace, until the next start."""
    session.banner(f'Starting tracing for vhost "{session.vhost}" ...')
    session.call("put_vhost", name=session.vhost, tracing=True, exists=True)
    text = f"Trace enabled for vhost {session.vhost}"
    show_message(session, text, value=text)


@command(exits={NotFound: Exit.OK})
def trace_off(session: Session) -> None:
    """Stop tracing a vhost."""
    session.banner(f'Stopping tracing for vhost "{session.vhost}" ...')
    session.call("put_vhost", name=session.vhost, tracing=False, exists=True)
    text = f"Trace disabled for vhost {session.vhost}"
    show_message(session, text, value=text)


@command(exits=NO_VHOST)
@click.argument("definition", metavar="JSON")
def set_vhost_limits(session: Session, definition: str) -> None:
    """Replace a vhost's limits, as in '{"max-connections": 10, "max-queues": 100}'."""
    session.banner(f'Setting vhost limits to "{definition}" for vhost "{session.vhost}" ...')
    session.call("set_vhost_limits", vhost=session.vhost, limits=json_argument(definition, dict[str, Any]))


@command()
def clear_vhost_limits(session: Session) -> None:
    """Lift a vhost's limits."""
    session.banner(f'Clearing vhost "{session.vhost}" limits ...')
    session.call("clear_vhost_limits", vhost=session.vhost)


@command(exits={NotFound: Exit.OK})
@click.option("--global", "of_all", is_flag=True, help="Of every vhost.")
def list_vhost_limits(session: Session, of_all: bool) -> None:
    """Show a vhost's limits as JSON, or an empty line."""
    which = "all vhosts" if of_all else f'vhost "{session.vhost}"'
    session.banner(f"Listing limits for {which} ...")
    vhosts = session.call("list_vhosts", name=None if of_all else session.vhost)
    rows = [{"vhost": row["name"], "limits": compact_json(row["limits"])} for row in vhosts if row["limits"]]
    if of_all:
        show_rows(session, rows, ("vhost", "limits"))
    else:
        limits = rows[0]["limits"] if rows else ""
        show_value(session, {"result": "ok", "node": session.node, "value": limits or []}, limits)
