"""Finding and removing the policies that mirror classic queues."""

from broker.cli.commands.policies import POLICY_COLUMNS
from broker.cli.framework import DIAGNOSTICS, QUEUES, command
from broker.cli.output import Row, compact_json, show_message, show_rows
from broker.cli.session import Exit, Failure, Session


def _mirroring(session: Session, operator: bool) -> list[Row]:
    return [row for row in session.call("list_policies", operator=operator) if "ha-mode" in row["definition"]]


def _show(session: Session, rows: list[Row]) -> None:
    show_rows(
        session, [row | {"definition": compact_json(row["definition"])} for row in rows], POLICY_COLUMNS
    )


@command(DIAGNOSTICS, QUEUES)
def list_policies_with_classic_queue_mirroring(session: Session) -> None:
    """List the policies of all vhosts that have ha-mode."""
    session.banner("Listing policies with classic queue mirroring ...")
    _show(session, _mirroring(session, False))


@command(DIAGNOSTICS, QUEUES)
def list_operator_policies_with_classic_queue_mirroring(session: Session) -> None:
    """List the operator policies of all vhosts that have ha-mode."""
    session.banner("Listing operator policies with classic queue mirroring ...")
    _show(session, _mirroring(session, True))


@command(DIAGNOSTICS, QUEUES)
def check_if_cluster_has_classic_queue_mirroring_policy(session: Session) -> None:
    """Fail if a policy or an operator policy has ha-mode."""
    session.banner("Checking if cluster has any classic queue mirroring policy ...")
    if rows := _mirroring(session, False) + _mirroring(session, True):
        names = ", ".join("'{name}' in vhost '{vhost}'".format_map(row) for row in rows)
        raise Failure(Exit.UNAVAILABLE, f"these policies mirror classic queues: {names}", policies=rows)
    show_message(session, "Cluster reported no policies that enable classic queue mirroring")


@command()
def remove_classic_queue_mirroring_from_policies(session: Session) -> None:
    """Take the ha-* keys out of every policy, which leaves each classic queue on one node.

    A policy that has no other key is deleted.
    """
    session.banner(
        "Will remove keys that enable classic queue mirroring from all regular and operator policies"
    )
    for operator in (False, True):
        for row in _mirroring(session, operator):
            which = {"vhost": row["vhost"], "name": row["name"], "operator": operator}
            if kept := {key: value for key, value in row["definition"].items() if not key.startswith("ha-")}:
                rest = {"pattern": row["pattern"], "apply_to": row["apply-to"], "priority": row["priority"]}
                session.call("set_policy", definition=kept, **which, **rest)
            else:
                session.call("clear_policy", **which)
