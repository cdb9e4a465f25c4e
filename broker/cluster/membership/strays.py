"""Finds nodes that belong in this cluster and run outside it, as one does that has lost its disk."""

import contextlib
import logging
from collections.abc import Iterable
from typing import Final, NamedTuple, TypeVar

import trio

from broker.amqp.errors import AmqpError
from broker.calls.operations import Perform
from broker.cluster.calls import dial
from broker.cluster.membership.joining import DESCRIBING_PATIENCE_S, Describe, Description, Target
from broker.cluster.membership.local_member import LocalMember
from broker.cluster.membership_file import Membership
from broker.ipc.control import PeerGone, Request

log = logging.getLogger("leveret.cluster")
R = TypeVar("R")

LOOK_INTERVAL_S: Final = 5.0


class Stray(NamedTuple):
    target: Target
    problem: str
    remedy: str
    has_our_place: bool = False  # Its cluster lists this node's name, so it is this node that has strayed.


def report(before: dict[str, Stray], now: dict[str, Stray]) -> None:
    for name, stray in now.items():
        if stray != before.get(name):
            log.error("%s. %s", stray.problem, stray.remedy)


async def find(local: LocalMember, targets: Iterable[Target]) -> dict[str, Stray]:
    """By name. Nodes that do not answer are left out."""
    ours, found = local.membership, {}

    async def ask(target: Target) -> None:
        description = await _ask(local, target, Describe(target.name))
        if description and (stray := _judge(ours, target, description)):
            found[target.name] = stray

    async with trio.open_nursery() as nursery:
        for target in targets:
            nursery.start_soon(ask, target)
    return found


def _judge(ours: Membership, target: Target, description: Description) -> Stray | None:
    theirs, name, own = description.membership, target.name, ours.node.name
    if not (theirs.cluster_id != ours.cluster_id if theirs else description.runs_alone):
        return None
    if ours.named(name):
        where = "in a second cluster" if theirs else "as a single node"
        return Stray(
            target,
            f"{name} is a member of this cluster, but runs {where}, as after the loss of its disk",
            f"Keep clients off it. {_way_back(name, own, is_member=bool(theirs))}, or forget it",
        )
    if theirs and theirs.named(own):
        return Stray(
            target,
            f"{own} runs in a second cluster: that of {name} lists it too, as after the loss of its disk",
            f"Keep clients off it. {_way_back(own, name, is_member=True)}",
            has_our_place=True,
        )
    return None


def _way_back(stray: str, member: str, *, is_member: bool) -> str:
    commands = "stop_app, reset, " * is_member + f"join_cluster {member}" + " and start_app" * is_member
    return f"Consume its messages, and then run {commands} on {stray}"


async def has_majority(local: LocalMember, target: Target) -> bool:
    """Without one, its cluster could not take this node back."""
    status = await _ask(local, target, Perform("cluster_status"))
    return bool(status and "etcd" in status and status["etcd"]["has_majority"])


async def _ask(local: LocalMember, target: Target, request: Request[R]) -> R | None:
    """With the cookie that this node started with: reading it again could stop its etcd member."""
    with contextlib.suppress(PeerGone, AmqpError), trio.move_on_after(DESCRIBING_PATIENCE_S):
        async with dial(target.host, target.port, local.client_context) as peer:
            return await peer.ask(request)
    return None
