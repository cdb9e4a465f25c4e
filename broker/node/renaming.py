"""Gives a stopped node another name, in its cluster and on its disk."""

from msgspec.structs import replace

from broker.cluster import files
from broker.cluster.errors import ClusterError
from broker.cluster.membership import voting
from broker.cluster.membership.local_member import LocalMember, host_of
from broker.node.formation import full_name


async def rename(local: LocalMember, pairs: list[tuple[str, str]]) -> str | None:
    """Returns the new name, if a pair names this node. After a crash it can be run again."""
    names = {full_name(local, old)[0]: full_name(local, new)[0] for old, new in pairs}
    if len(names) < len(pairs) or len(set(names.values())) < len(pairs):
        raise ClusterError("a node is named twice")
    own = local.environment.node_name
    new = names.get(own) or (names.get(local.node.name) if local.recorded else None)
    if not new:
        return None
    path = local.data.path
    moved = path if local.environment.get("MNESIA_DIR") else path.with_name(new)
    if moved != path and moved.exists():
        raise ClusterError(f"{moved} already exists; move it away first")
    if local.recorded:
        await local.connect()
        node = replace(local.node, name=new, host=host_of(new))
        voting.require_distinct(node, await local.confirm())
        local.amend(node=node)
        await voting.publish(local)
        await voting.move_member(local)
        await local.member.stop()
    if moved != path:
        path.rename(moved)
        files.sync(moved.parent)
    return new
