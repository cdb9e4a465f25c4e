"""Gives a stopped node another name, in its cluster and on its disk."""

from msgspec.structs import replace

from broker.cluster import files, voting
from broker.cluster.errors import ClusterError
from broker.cluster.seat import Seat, host_of
from broker.node.formation import full_name


async def rename(seat: Seat, pairs: list[tuple[str, str]]) -> str | None:
    """Returns the new name, if a pair names this node. After a crash it can be run again."""
    names = {full_name(seat, old)[0]: full_name(seat, new)[0] for old, new in pairs}
    if len(names) < len(pairs) or len(set(names.values())) < len(pairs):
        raise ClusterError("a node is named twice")
    own = seat.environment.node_name
    new = names.get(own) or (names.get(seat.node.name) if seat.recorded else None)
    if not new:
        return None
    path = seat.data.path
    moved = path if seat.environment.get("MNESIA_DIR") else path.with_name(new)
    if moved != path and moved.exists():
        raise ClusterError(f"{moved} already exists; move it away first")
    if seat.recorded:
        await seat.connect()
        node = replace(seat.node, name=new, host=host_of(new))
        voting.require_distinct(node, await seat.confirm())
        seat.amend(node=node)
        await voting.publish(seat)
        await voting.move_member(seat)
        await seat.member.stop()
    if moved != path:
        path.rename(moved)
        files.sync(moved.parent)
    return new
