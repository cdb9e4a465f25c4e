"""Ends the lease of a node that has died, as soon as its host says so, instead of up to 5 s later.

A port that refuses connections has no process behind it, however busy the machine is. A wrong verdict
costs a failover and no data, like any lease that runs out: the node sees it, and registers again.
"""

import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Final

import trio

from broker.cluster import keys
from broker.cluster.calls import OPENING_S
from broker.cluster.etcd import election, requests
from broker.cluster.etcd.errors import EtcdError
from broker.cluster.keys import NodeRecord
from broker.cluster.view import View
from broker.ipc.control import PeerGone

log = logging.getLogger("leveret.cluster")

RETRY_S: Final = 0.05
PATIENCE_S: Final = 5.0  # By then the lease has run out anyway.


class Refusing(PeerGone):
    """Its host is there, and nothing listens."""


async def find_address(member: NodeRecord) -> str:
    """The one of its host's addresses at which its link port answers. Raises PeerGone."""
    where = f"cannot reach the node at {member.host}, port {member.link_port}"
    try:
        with trio.move_on_after(OPENING_S):
            async with await trio.open_tcp_stream(member.host, member.link_port) as stream:
                numeric = socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
                return socket.getnameinfo(stream.socket.getpeername(), numeric)[0]
    except OSError as error:
        causes = error.__cause__.exceptions if isinstance(error.__cause__, ExceptionGroup) else [error]
        refusals = [cause for cause in causes if isinstance(cause, ConnectionRefusedError)]
        if refusals:  # Its name may also stand for addresses of a family that this machine lacks.
            raise Refusing(f"{where}: Connection refused") from None
        raise PeerGone(f"{where}: {getattr(causes[0], 'strerror', None) or causes[0]}") from None
    raise PeerGone(f"{where}: no answer within {OPENING_S:.0f} s")


async def declare_dead(view: View, member: NodeRecord, is_reached: Callable[[], Awaitable[bool]]) -> None:
    """For a member that is `Refusing`. `is_reached` tells whether another node still gets its answers."""
    with trio.move_on_after(PATIENCE_S):
        if member.voter:
            await _replace_etcd_leader(view, member)
        key = keys.LIVE + member.node_id
        while member.node_id in view.live:
            revision = view.revision  # If it registers after this, it has started again.
            if not await _is_refusing(member) or await is_reached():
                return
            try:
                when = [requests.present(key), requests.none_written_after(key, revision)]
                if (await view.etcd.transact(when, [requests.delete(key)])).succeeded:
                    log.warning("node %s has died: its port refuses connections", member.name)
                    return
            except EtcdError as error:
                log.debug("the lease of %s was not ended: %s", member.name, error)
            await trio.sleep(RETRY_S)


async def _is_refusing(member: NodeRecord) -> bool:
    try:
        await find_address(member)
    except PeerGone as error:
        return isinstance(error, Refusing)
    return False


async def _replace_etcd_leader(view: View, dead: NodeRecord) -> None:
    """The dead node's member is not asked, since it may outlive its supervisor by a moment."""
    voters = [node for node in view.members.values() if node.voter]
    survivors = {node.client_url: node.peer_url for node in voters if node.node_id != dead.node_id}
    known_term = view.etcd.term
    if await election.ensure_leader(survivors, len(voters) // 2 + 1, view.etcd.tls):
        with contextlib.suppress(EtcdError):
            await view.etcd.get(keys.CLUSTER)  # Its answer has the new term.
        if view.etcd.term > known_term:
            view.etcd.abandon_calls()
