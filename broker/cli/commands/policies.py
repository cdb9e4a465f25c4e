"""Policies, operator policies and parameters."""

from collections.abc import Callable
from typing import Any, Final

import click

from broker.cli.framework import NO_VHOST, command, json_argument
from broker.cli.output import Row, compact_json, show_rows
from broker.cli.session import Session

POLICY_COLUMNS: Final = ("vhost", "name", "pattern", "apply-to", "definition", "priority")


def _policy_parameters(function: Callable[..., None]) -> Callable[..., None]:
    kinds = "all (the default), exchanges, queues, classic_queues or quorum_queues."
    for parameter in (
        click.option("--apply-to", default="all", help=kinds),
        click.option(
            "--priority", default=0, help="Of those that match, only the highest applies. Default: 0."
        ),
        click.argument("definition", metavar="JSON"),
        click.argument("pattern"),
        click.argument("name"),
    ):
        function = parameter(function)
    return function


def _set_policy(session: Session, kind: str, definition: str, **policy: Any) -> None:
    session.banner(
        f'Setting {kind} "{policy["name"]}" for pattern "{policy["pattern"]}" to "{definition}" '
        f'with priority "{policy["priority"]}" for vhost "{session.vhost}" ...'
    )
    from broker.definitions.policy_choice import unsuited_warning  # Other commands start sooner without it.

    keys = json_argument(definition, dict[str, Any])
    session.call("set_policy", vhost=session.vhost, definition=keys, **policy)
    if warning := unsuited_warning(policy["name"], policy["apply_to"], keys):
        session.warn(warning)


def _with_json(rows: list[Row], column: str) -> list[Row]:
    return [row | {column: compact_json(row[column])} for row in rows]


@command(exits=NO_VHOST)
@_policy_parameters
def set_policy(session: Session, **policy: Any) -> None:
    """Give settings, as in '{"max-length": 100}', to the queues and exchanges whose names match."""
    _set_policy(session, "policy", **policy)


@command(exits=NO_VHOST)
@_policy_parameters
def set_operator_policy(session: Session, **policy: Any) -> None:
    """Set limits on queues that neither a policy nor an argument can raise."""
    _set_policy(session, "operator policy override", operator=True, **policy)


@command()
@click.argument("name")
def clear_policy(session: Session, name: str) -> None:
    """Delete a policy."""
    session.banner(f'Clearing policy "{name}" on vhost "{session.vhost}" ...')
    session.call("clear_policy", vhost=session.vhost, name=name)


@command()
@click.argument("name")
def clear_operator_policy(session: Session, name: str) -> None:
    """Delete an operator policy."""
    session.banner(f'Clearing operator policy "{name}" on vhost "{session.vhost}" ...')
    session.call("clear_policy", vhost=session.vhost, name=name, operator=True)


@command(exits=NO_VHOST)
def list_policies(session: Session) -> None:
    """List a vhost's policies."""
    session.banner(f'Listing policies for vhost "{session.vhost}" ...')
    show_rows(
        session, _with_json(session.call("list_policies", vhost=session.vhost), "definition"), POLICY_COLUMNS
    )


@command(exits=NO_VHOST)
def list_operator_policies(session: Session) -> None:
    """List a vhost's operator policies."""
    session.banner(f'Listing operator policy overrides for vhost "{session.vhost}" ...')
    rows = session.call("list_policies", vhost=session.vhost, operator=True)
    show_rows(session, _with_json(rows, "definition"), POLICY_COLUMNS)


@command(exits=NO_VHOST)
@click.argument("component")
@click.argument("name")
@click.argument("value", metavar="JSON")
def set_parameter(session: Session, component: str, name: str, value: str) -> None:
    """Set a parameter of a component in a vhost."""
    # The value may hold a password, so the banner leaves it out.
    session.banner(
        f'Setting runtime parameter "{name}" for component "{component}" in vhost "{session.vhost}" ...'
    )
    session.call(
        "set_parameter", vhost=session.vhost, component=component, name=name, value=json_argument(value)
    )
    if component not in ("vhost-limits", "operator_policy"):
        session.warn(f"it is kept, but moves no messages: Leveret does not have the plugin for {component}")


@command()
@click.argument("component")
@click.argument("name")
def clear_parameter(session: Session, component: str, name: str) -> None:
    """Delete a parameter."""
    session.banner(
        f'Clearing runtime parameter "{name}" for component "{component}" on vhost "{session.vhost}" ...'
    )
    session.call("clear_parameter", vhost=session.vhost, component=component, name=name)


@command(exits=NO_VHOST)
def list_parameters(session: Session) -> None:
    """List a vhost's parameters."""
    session.banner(f'Listing runtime parameters for vhost "{session.vhost}" ...')
    rows = session.call("list_parameters", vhost=session.vhost)
    show_rows(session, _with_json(rows, "value"), ("component", "name", "value"))


@command()
@click.argument("name")
@click.argument("value", metavar="JSON")
def set_global_parameter(session: Session, name: str, value: str) -> None:
    """Set a parameter that belongs to no vhost."""
    session.banner(f'Setting global runtime parameter "{name}" ...')
    session.call("set_global_parameter", name=name, value=json_argument(value))


@command()
@click.argument("name")
def clear_global_parameter(session: Session, name: str) -> None:
    """Delete a global parameter."""
    session.banner(f'Clearing global runtime parameter "{name}" ...')
    session.call("clear_global_parameter", name=name)


@command()
def list_global_parameters(session: Session) -> None:
    """List the global parameters."""
    session.banner("Listing global runtime parameters ...")
    show_rows(session, _with_json(session.call("list_global_parameters"), "value"), ("name", "value"))
