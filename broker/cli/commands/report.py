"""Everything about a node in one text, which can be handed to a stranger."""

import functools
import sys
from collections.abc import Callable
from typing import Final

from broker.amqp.errors import AmqpError
from broker.cli.commands import host, listings, node, policies, users
from broker.cli.framework import BOTH, command
from broker.cli.output import compact_json, show_rows
from broker.cli.session import Exit, Failure, NodeDown, Session

SECTION_TIMEOUT_S: Final = 60.0
# Any other parameter may hold a password, as a shovel's URI does.
_PUBLIC: Final = {"vhost-limits", "operator_policy", "cluster_name", "cluster_tags", "internal_cluster_id"}


def _every(columns: tuple[str, str]) -> tuple[str, ...]:
    return tuple(" ".join(columns).split())


def _consumers(session: Session) -> None:
    """Of all vhosts at once, since finding those of one goes through every connection."""
    session.banner("Listing consumers ...")
    show_rows(
        session, session.call("list_consumers", typed=True), ("vhost", *_every(listings.CONSUMER_COLUMNS))
    )


def _parameters(session: Session, vhost: str | None) -> None:
    if vhost is None:
        session.banner("Listing global runtime parameters ...")
        rows, columns = session.call("list_global_parameters"), ["name", "value"]
    else:
        session.banner(f'Listing runtime parameters for vhost "{vhost}" ...')
        rows, columns = session.call("list_parameters", vhost=vhost), ["component", "name", "value"]
    for row in rows:
        row["value"] = compact_json(row["value"]) if row[columns[0]] in _PUBLIC else "(hidden)"
    show_rows(session, rows, columns)


@command(*BOTH)
def report(session: Session) -> None:
    """Print the status, the settings and every listing, for support. It holds no password, hash or message.

    A part that fails or times out is named, the rest follows, and the exit code is 69.
    """
    session.banner(f"Reporting server status of node {session.node} ...")
    session.timeout_s, is_whole = session.timeout_s or SECTION_TIMEOUT_S, True

    def show(*sections: Callable[[Session], None]) -> None:
        nonlocal is_whole
        for section in sections:
            session.say(*[""] * session.is_plain)
            try:
                section(session)
            except NodeDown:
                raise
            except (AmqpError, Failure) as error:
                is_whole = False
                session.warn(f"a part is missing: {error}")

    vhosts = [row["name"] for row in session.call("list_vhosts")]
    show(
        functools.partial(node.status, unit="gb"),
        node.cluster_status,
        node.environment,
        functools.partial(listings.list_connections, columns=_every(listings.CONNECTION_COLUMNS)),
        functools.partial(listings.list_channels, columns=_every(listings.CHANNEL_COLUMNS)),
        _consumers,
        host.os_env,
        functools.partial(_parameters, vhost=None),
    )
    every_queue = {
        "columns": tuple(one for one in _every(listings.QUEUE_COLUMNS) if "exclusive_consumer" not in one),
        "online": False,
        "offline": False,
        "local": False,
    }
    for session.vhost in vhosts:
        show(
            functools.partial(listings.list_queues, **every_queue),
            functools.partial(listings.list_exchanges, columns=_every(listings.EXCHANGE_COLUMNS)),
            functools.partial(listings.list_bindings, columns=()),
            users.list_permissions,
            policies.list_policies,
            policies.list_operator_policies,
            functools.partial(_parameters, vhost=session.vhost),
        )
    if not is_whole:
        sys.exit(Exit.UNAVAILABLE)
