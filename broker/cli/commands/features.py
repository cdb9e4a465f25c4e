"""Feature flags, and the features that RabbitMQ has deprecated."""

from typing import Final

import click

from broker.amqp.errors import NotFound, PreconditionFailed
from broker.cli.commands.listings import with_columns
from broker.cli.framework import BOTH, chosen_columns, command
from broker.cli.output import show_boxed, show_message, show_rows
from broker.cli.session import Exit, Failure, Session

FLAG_COLUMNS: Final = ("name state", "stability provided_by desc doc_url")
DEPRECATED_COLUMNS: Final = ("name deprecation_phase state", "provided_by desc doc_url")


@command()
@with_columns(FLAG_COLUMNS)
def list_feature_flags(session: Session, columns: tuple[str, ...]) -> None:
    """List feature flags, all of which are always enabled."""
    chosen = chosen_columns(columns, *FLAG_COLUMNS)
    session.banner("Listing feature flags ...")
    show_rows(session, session.call("list_feature_flags"), chosen)


@command(exits={NotFound: Exit.USAGE, PreconditionFailed: Exit.USAGE})
@click.argument("name", metavar="NAME|all")
@click.option("-o", "-e", "--opt-in", "--experimental", is_flag=True, hidden=True, expose_value=False)
def enable_feature_flag(session: Session, name: str) -> None:
    """Succeed if the node has the feature flag."""
    session.banner(
        "Enabling all feature flags ..." if name == "all" else f'Enabling feature flag "{name}" ...'
    )
    session.call("enable_feature_flag", name=name)


@command()
@with_columns(DEPRECATED_COLUMNS)
@click.option("--used", is_flag=True, help="Only those that are in use.")
def list_deprecated_features(session: Session, columns: tuple[str, ...], used: bool) -> None:
    """List the features that RabbitMQ has deprecated, and whether they are permitted here."""
    chosen = chosen_columns(columns, *DEPRECATED_COLUMNS)
    session.banner(f"Listing deprecated features{' in use' * used} ...")
    show_boxed(session, session.call("list_deprecated_features", used_only=used), chosen)


@command(*BOTH)
def check_if_any_deprecated_features_are_used(session: Session) -> None:
    """Fail if a feature that RabbitMQ has deprecated is in use."""
    session.banner("Checking if any deprecated features are used ...")
    if names := [row["name"] for row in session.call("list_deprecated_features", used_only=True)]:
        raise Failure(
            Exit.UNAVAILABLE, f"deprecated features are in use: {', '.join(names)}", deprecated_features=names
        )
    show_message(session, "Cluster reported no deprecated features in use")
