"""Users, their permissions and their limits."""

import sys
from typing import Any, Final

import click

from broker.amqp.errors import NotFound
from broker.cli.framework import NO_VHOST, Exits, command, json_argument
from broker.cli.output import compact_json, show_message, show_rows
from broker.cli.session import Exit, Failure, Session

PASSWORD_SIZE_MAX: Final = 65_536
NO_USER: Final[Exits] = {NotFound: Exit.NO_USER}
NOTHING_TO_DO: Final[Exits] = {NotFound: Exit.OK}
RIGHTS: Final = ("configure", "write", "read")
TOPIC_RIGHTS: Final = ("exchange", "write", "read")


def _password(given: str | None) -> str:
    if given is not None:
        return given
    if sys.stdin.isatty():
        return str(click.prompt("Password", hide_input=True, err=True))
    line = sys.stdin.buffer.readline(PASSWORD_SIZE_MAX + 1)
    if len(line) > PASSWORD_SIZE_MAX or not line.strip():
        raise Failure(
            Exit.DATA, "the password must be an argument, or a line of up to 64 KiB on standard input"
        )
    return line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")


def _require_user(session: Session, name: str) -> None:
    try:
        session.call("list_users", name=name)
    except NotFound as error:
        raise Failure(Exit.NO_USER, error.reason) from None


@command()
@click.argument("user")
@click.argument("password", required=False)
@click.option("--pre-hashed-password", is_flag=True, help="PASSWORD is what hash_password printed.")
def add_user(session: Session, user: str, password: str | None, pre_hashed_password: bool) -> None:
    """Add a user, with no tags or permissions.

    Without PASSWORD it is read from standard input. An empty one allows no login by password.
    """
    if not user:
        raise Failure(Exit.DATA, "the name of a user cannot be empty")
    secret = {"password_hash" if pre_hashed_password else "password": _password(password)}
    session.banner(f'Adding user "{user}" ...')
    session.call("put_user", name=user, exists=False, **secret)
    if session.has_banner:
        session.say("Done. The user can reach no vhost until set_permissions allows it.")


@command(exits=NOTHING_TO_DO)
@click.argument("user")
def delete_user(session: Session, user: str) -> None:
    """Delete a user, and close the user's connections."""
    session.banner(f'Deleting user "{user}" ...')
    session.call("delete_user", name=user)


@command(exits=NO_USER)
@click.argument("user")
@click.argument("password", required=False)
def change_password(session: Session, user: str, password: str | None) -> None:
    """Change a user's password. Without PASSWORD it is read from standard input."""
    password = _password(password)
    session.banner(f'Changing password for user "{user}" ...')
    session.call("put_user", name=user, password=password, exists=True)


@command()
@click.argument("user")
def clear_password(session: Session, user: str) -> None:
    """Allow a user no login by password."""
    session.banner(f'Clearing password for user "{user}" ...')
    session.call("put_user", name=user, password="", exists=True)


@command()
@click.argument("user")
@click.argument("password", required=False)
def authenticate_user(session: Session, user: str, password: str | None) -> None:
    """Check a user's password. Without PASSWORD it is read from standard input."""
    password = _password(password)
    session.banner(f'Authenticating user "{user}" ...')
    session.call("authenticate_user", name=user, password=password)
    show_message(session, "Success", even_if_silent=True)


@command()
@click.argument("password", required=False)
@click.option("--hashing-algorithm", default="sha256", help="sha256 (the default), sha512 or md5.")
def hash_password(session: Session, password: str | None, hashing_algorithm: str) -> None:
    """Print a hash for a definitions file. It needs no node."""
    import base64

    from broker.definitions import passwords

    secret = _password(password).encode(errors="surrogateescape")
    hashed = passwords.hash_password(secret, passwords.algorithm_named(hashing_algorithm))
    session.banner("Hashing the password ...")
    show_message(session, base64.b64encode(hashed).decode(), even_if_silent=True)


@command(exits=NO_USER)
@click.argument("user")
@click.argument("tags", nargs=-1)
def set_user_tags(session: Session, user: str, tags: tuple[str, ...]) -> None:
    """Replace a user's tags, such as administrator, monitoring, policymaker or management."""
    session.banner(f'Setting tags for user "{user}" to [{", ".join(tags)}] ...')
    session.call("put_user", name=user, tags=tags, exists=True)


@command()
def list_users(session: Session) -> None:
    """List users and their tags."""
    session.banner("Listing users ...")
    show_rows(session, [row | {"user": row["name"]} for row in session.call("list_users")], ("user", "tags"))


@command()
@click.argument("user")
@click.argument("configure")
@click.argument("write")
@click.argument("read")
def set_permissions(session: Session, user: str, **patterns: str) -> None:
    """Let a user into a vhost. Each right is a regular expression; an empty one allows nothing."""
    session.banner(f'Setting permissions for user "{user}" in vhost "{session.vhost}" ...')
    _require_user(session, user)
    session.call("set_permissions", vhost=session.vhost, user=user, **patterns)


@command()
@click.argument("user")
@click.argument("configure")
@click.argument("write")
@click.argument("read")
def set_permissions_globally(session: Session, user: str, **patterns: str) -> None:
    """Give a user the same permissions in every vhost that exists."""
    session.banner(f'Setting permissions for user "{user}" in all virtual hosts ...')
    _require_user(session, user)
    session.call("set_permissions", vhost=None, user=user, **patterns)


@command(exits=NOTHING_TO_DO)
@click.argument("user")
def clear_permissions(session: Session, user: str) -> None:
    """Keep a user out of a vhost."""
    session.banner(f'Clearing permissions for user "{user}" in vhost "{session.vhost}" ...')
    session.call("clear_permissions", vhost=session.vhost, user=user)


@command(exits=NO_VHOST)
def list_permissions(session: Session) -> None:
    """List the permissions in a vhost."""
    session.banner(f'Listing permissions for vhost "{session.vhost}" ...')
    show_rows(session, session.call("list_permissions", vhost=session.vhost), ("user", *RIGHTS))


@command()
@click.argument("user")
def list_user_permissions(session: Session, user: str) -> None:
    """List a user's permissions."""
    session.banner(f'Listing permissions for user "{user}" ...')
    show_rows(session, session.call("list_permissions", user=user), ("vhost", *RIGHTS))


@command()
@click.argument("user")
@click.argument("exchange")
@click.argument("write")
@click.argument("read")
def set_topic_permissions(session: Session, user: str, exchange: str, **patterns: str) -> None:
    """Limit the routing keys with which a user may publish to and bind to a topic exchange."""
    session.banner(
        f'Setting topic permissions on "{exchange}" for user "{user}" in vhost "{session.vhost}" ...'
    )
    _require_user(session, user)
    session.call("set_topic_permissions", vhost=session.vhost, user=user, exchange=exchange, **patterns)


@command(exits=NOTHING_TO_DO)
@click.argument("user")
@click.argument("exchange", required=False)
def clear_topic_permissions(session: Session, user: str, exchange: str | None) -> None:
    """Lift a user's topic permissions, on one exchange or on all."""
    session.banner(f'Clearing topic permissions for user "{user}" in vhost "{session.vhost}" ...')
    session.call("clear_topic_permissions", vhost=session.vhost, user=user, exchange=exchange)


@command(exits=NO_VHOST)
def list_topic_permissions(session: Session) -> None:
    """List the topic permissions in a vhost."""
    session.banner(f'Listing topic permissions for vhost "{session.vhost}" ...')
    show_rows(session, session.call("list_topic_permissions", vhost=session.vhost), ("user", *TOPIC_RIGHTS))


@command()
@click.argument("user")
def list_user_topic_permissions(session: Session, user: str) -> None:
    """List a user's topic permissions: vhost, exchange, write and read."""
    session.banner(f'Listing topic permissions for user "{user}" ...')
    session.table_headers &= session.formatter != "table"  # RabbitMQ prints none here.
    show_rows(session, session.call("list_topic_permissions", user=user), ("vhost", *TOPIC_RIGHTS))


@command()
@click.argument("user")
@click.argument("definition", metavar="JSON")
def set_user_limits(session: Session, user: str, definition: str) -> None:
    """Limit a user, as in '{"max-connections": 10, "max-channels": 100}'. A negative limit is none."""
    session.banner(f'Setting user limits to "{definition}" for user "{user}" ...')
    session.call("set_user_limits", name=user, limits=json_argument(definition, dict[str, Any]))


@command()
@click.argument("user")
@click.argument("limit", metavar="max-connections|max-channels|all")
def clear_user_limits(session: Session, user: str, limit: str) -> None:
    """Lift one of a user's limits, or all."""
    session.banner(f'Clearing "{limit}" limit for user "{user}" ...')
    session.call("clear_user_limits", name=user, limit=limit)


@command()
@click.option("--user", default="guest", help="Default: guest.")
@click.option("--global", "of_all", is_flag=True, help="Of every user.")
def list_user_limits(session: Session, user: str, of_all: bool) -> None:
    """Show a user's limits as JSON."""
    session.banner("Listing limits for all users ..." if of_all else f'Listing limits for user "{user}" ...')
    users = session.call("list_users", name=None if of_all else user)
    rows = [{"user": row["name"], "limits": compact_json(row["limits"])} for row in users if row["limits"]]
    if of_all:
        show_rows(session, rows, ("user", "limits"))
    else:
        show_message(session, rows[0]["limits"] if rows else "{}", even_if_silent=True)
