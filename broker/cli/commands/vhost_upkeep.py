"""A vhost's tags and state, and the policies that match one of its queues or exchanges."""

import click

from broker.amqp.errors import NotFound
from broker.cli.commands.policies import POLICY_COLUMNS
from broker.cli.framework import DIAGNOSTICS, NO_VHOST, command
from broker.cli.output import compact_json, show_boxed, show_message, show_value
from broker.cli.session import Exit, Failure, Session


@command(exits=NO_VHOST)
@click.argument("name")
@click.argument("tags", nargs=-1)
def set_vhost_tags(session: Session, name: str, tags: tuple[str, ...]) -> None:
    """Replace a vhost's tags."""
    session.banner(f'Setting tags for virtual host "{name}" to [{", ".join(tags)}] ...')
    session.call("put_vhost", name=name, tags=tags, exists=True)


def _require_no_faults(session: Session) -> None:
    if faults := session.call("list_faults"):
        raise Failure(Exit.SOFTWARE, f"{'; '.join(faults)}. The node keeps trying by itself")


@command(exits={NotFound: Exit.SOFTWARE})
def restart_vhost(session: Session) -> None:
    """Succeed if the vhost runs. What fails in a node is restarted unasked."""
    session.banner(f"Trying to restart vhost '{session.vhost}' on node '{session.node}' ...")
    session.call("list_vhosts", name=session.vhost)
    _require_no_faults(session)
    show_message(session, f"Vhost '{session.vhost}' is already running on node '{session.node}'")


@command()
def reconcile_vhosts(session: Session) -> None:
    """Succeed if the node serves every vhost. Each node of a cluster takes up a new one unasked."""
    session.banner(f"Checking that node {session.node} serves every vhost ...")
    _require_no_faults(session)


@command(DIAGNOSTICS, exits=NO_VHOST)
@click.argument("name")
@click.option(
    "--object-type", type=click.Choice(["queue", "exchange"]), default="queue", help="Default: queue."
)
def list_policies_that_match(session: Session, name: str, object_type: str) -> None:
    """List the policies that could apply to a queue or an exchange. The first one does."""
    session.banner(f"Listing policies that match {object_type} '{name}' in vhost '{session.vhost}' ...")
    rows = session.call("list_matching_policies", vhost=session.vhost, kind=object_type, name=name)
    if session.formatter == "json":
        policies = [row | {"definition": list(row["definition"].items())} for row in rows]
        show_value(session, {"result": "ok", "policies": policies})
    else:
        show_boxed(
            session, [row | {"definition": compact_json(row["definition"])} for row in rows], POLICY_COLUMNS
        )
