"""Finding another node by its name, and forming a cluster from the configured list of them."""

import contextlib
from collections.abc import Collection
from typing import Final, Protocol

import trio

from broker.amqp.errors import AmqpError
from broker.calls import operation_client
from broker.cluster.errors import ClusterError, NameInUse, NoMajority
from broker.cluster.membership import joining, returning
from broker.cluster.membership.joining import Target
from broker.cluster.membership.local_member import LocalMember
from broker.config.environment import find_control_socket, split_node_address
from broker.config.errors import ConfigError
from broker.config.settings import LINK_PORT

RETRY_S: Final = 0.5
LOCAL_CALL_S: Final = 10.0


class Forming(Protocol):
    """`Clustering`, as far as this needs it."""

    local: LocalMember

    async def open_link_port(self) -> int: ...

    def joining(self) -> contextlib.AbstractContextManager[None]: ...

    async def found(self) -> None: ...

    async def finish_step_patiently(self) -> None: ...

    def say_waiting(self, what: str) -> None: ...


def full_name(local: LocalMember, text: str) -> tuple[str, int | None]:
    """The name, and the link port if `text` gives one."""
    try:
        return split_node_address(text, "." in local.environment.node_name.partition("@")[2])
    except ConfigError as error:
        raise ClusterError(str(error)) from None


async def locate(local: LocalMember, text: str) -> Target:
    """A node on this host is asked for its link port, which it opens if need be."""
    name, port = full_name(local, text)
    if name == local.environment.node_name:
        raise ClusterError(f"{name} is this node itself")
    if not port:
        with contextlib.suppress(OSError, ConfigError):
            call = (find_control_socket(name), "open_link_port", dict[str, object](), LOCAL_CALL_S)
            port = await trio.to_thread.run_sync(
                lambda: operation_client.perform(*call), abandon_on_cancel=True
            )
    known = (one.link_port for one in (local.recorded.others if local.recorded else ()) if one.name == name)
    return Target(name, name.partition("@")[2], port or next(known, LINK_PORT))


async def absentees(local: LocalMember, linked: Collection[str]) -> list[Target]:
    """The members whose ids are not in `linked`, and the listed nodes that are no members."""
    ours = local.membership
    targets = [Target(one.name, one.host, one.link_port) for one in ours.others if one.node_id not in linked]
    for text in local.settings.nodes:
        with contextlib.suppress(AmqpError):
            if not ours.named(full_name(local, text)[0]):
                targets.append(await locate(local, text))
    return targets


async def form(clustering: Forming) -> None:
    """Returns once this blank node is a member, or at once if the list names no other node."""
    local = clustering.local
    listed = local.settings.nodes
    others = [text for text in listed if full_name(local, text)[0] != local.environment.node_name]
    if not others:
        return None
    is_first = listed[0] not in others
    await local.prove(create_cookie=True)
    await clustering.open_link_port()
    with clustering.joining():
        while not local.is_member:
            target, causes = await _choose(local, others, listed[0])
            awaited = f"for {listed[0]} to found the cluster, or a member to answer ({'; '.join(causes)})"
            try:
                if target:
                    await returning.join(
                        local, target, "ram" if local.settings.node_type == "ram" else "disc"
                    )
                    return None
                if is_first:
                    return await clustering.found()
            except (NoMajority, NameInUse) as error:
                awaited = f"to join its cluster: {error}"
                await clustering.finish_step_patiently()
            if not local.is_member:
                clustering.say_waiting(awaited)
            await trio.sleep(RETRY_S)


async def _choose(local: LocalMember, others: list[str], first: str) -> tuple[Target | None, list[str]]:
    """Any member will do. So will the first listed node, if it runs alone with data of its own.

    Should there be two clusters, it is the one that knows this node, or else the larger.
    """
    members: dict[Target, tuple[bool, int]] = {}
    founders: list[Target] = []
    causes = dict.fromkeys(others, "is in no cluster")

    async def ask(text: str) -> None:
        try:
            target = await locate(local, text)
            description = await joining.describe(local, target)
        except ClusterError as error:
            causes[text] = str(error).partition(". ")[0]
            return
        if theirs := description.membership:
            members[target] = (bool(theirs.named(local.environment.node_name)), len(theirs.nodes))
        elif text == first and description.runs_alone:
            founders.append(target)

    async with trio.open_nursery() as nursery:
        for text in others:
            nursery.start_soon(ask, text)
    chosen = max(members, key=members.__getitem__, default=next(iter(founders), None))
    return chosen, [f"{name}: {cause}" for name, cause in causes.items()]
