"""Finding another node by its name, and forming a cluster from the configured list of them."""

import contextlib
from typing import TYPE_CHECKING, Final

import trio

from broker.cluster import joining
from broker.cluster.errors import ClusterError, NoMajority
from broker.cluster.joining import Target
from broker.cluster.seat import Seat
from broker.config.environment import find_control_socket, split_node_address
from broker.config.errors import ConfigError
from broker.config.settings import LINK_PORT
from broker.operations import client

if TYPE_CHECKING:
    from broker.node.clustering import Clustering

RETRY_S: Final = 0.5
LOCAL_CALL_S: Final = 10.0


def full_name(seat: Seat, text: str) -> tuple[str, int | None]:
    """The name, and the link port if `text` gives one."""
    try:
        return split_node_address(text, "." in seat.environment.node_name.partition("@")[2])
    except ConfigError as error:
        raise ClusterError(str(error)) from None


async def locate(seat: Seat, text: str) -> Target:
    """A node on this host is asked for its link port, which it opens if need be."""
    name, port = full_name(seat, text)
    if name == seat.environment.node_name:
        raise ClusterError(f"{name} is this node itself")
    if not port:
        with contextlib.suppress(OSError, ConfigError):
            call = (find_control_socket(name), "open_link_port", dict[str, object](), LOCAL_CALL_S)
            port = await trio.to_thread.run_sync(lambda: client.perform(*call), abandon_on_cancel=True)
    known = (one.link_port for one in (seat.recorded.others if seat.recorded else ()) if one.name == name)
    return Target(name, name.partition("@")[2], port or next(known, LINK_PORT))


async def form(clustering: "Clustering") -> None:
    """Returns once this blank node is a member, or at once if the list names no other node."""
    seat = clustering.seat
    listed = seat.settings.nodes
    others = [text for text in listed if full_name(seat, text)[0] != seat.environment.node_name]
    if not others:
        return None
    is_first = listed[0] not in others
    await seat.prove(create_cookie=True)
    await clustering.open_link_port()
    with clustering.joining():
        while True:
            target, causes = await _choose(seat, others, listed[0])
            if target:
                try:
                    return await joining.join(
                        seat, target, "ram" if seat.settings.node_type == "ram" else "disc"
                    )
                except NoMajority as error:
                    causes = [str(error)]
                    await clustering.finish_step_patiently()
            elif is_first:
                return await clustering.found()
            clustering.say_waiting(
                f"for {listed[0]} to found the cluster, or a member to answer ({'; '.join(causes)})"
            )
            await trio.sleep(RETRY_S)


async def _choose(seat: Seat, others: list[str], first: str) -> tuple[Target | None, list[str]]:
    """Any member will do. So will the first listed node, if it runs alone with data of its own."""
    members: list[Target] = []
    founders: list[Target] = []
    causes = dict.fromkeys(others, "is in no cluster")

    async def ask(text: str) -> None:
        try:
            target = await locate(seat, text)
            description = await joining.describe(seat, target)
        except ClusterError as error:
            causes[text] = str(error).partition(". ")[0]
            return
        if description.membership:
            members.append(target)
        elif text == first and description.runs_alone:
            founders.append(target)

    async with trio.open_nursery() as nursery:
        for text in others:
            nursery.start_soon(ask, text)
    return next(iter(members + founders), None), [f"{name}: {cause}" for name, cause in causes.items()]
