"""Has etcd elect a leader at once when the last one has died, instead of after 1 to 2 s of silence.

The fittest survivor is sent Raft's TimeoutNow, with which a leader hands over. It only makes that member
stand, and any member may do so at any time. If it has no effect, etcd's own time-out still holds.
"""

import contextlib
import itertools
import logging
import ssl
from collections.abc import Mapping
from typing import Final

import trio

from broker.cluster.etcd import requests
from broker.cluster.etcd.answers import Status
from broker.cluster.etcd.client import Etcd
from broker.cluster.etcd.connection import Connection
from broker.cluster.etcd.errors import EtcdError

log = logging.getLogger("leveret.cluster")

ANSWER_S: Final = 0.5
LOOK_S: Final = 0.02
LOOKS_FOR_EACH: Final = 15  # Then a candidate counts as beaten, and the next one stands.
PATIENCE_S: Final = 3.0
_TIMEOUT_NOW: Final = 14


async def ensure_leader(peer_urls: Mapping[str, str], majority: int, tls: ssl.SSLContext | None) -> bool:
    """`peer_urls` has the surviving voters, by client URL. Returns whether one of them leads now."""
    clients = {peer_url: Etcd([url], tls) for url, peer_url in peer_urls.items()}
    try:
        with trio.move_on_after(PATIENCE_S):
            return await _await_leader(clients, majority, tls)
        return False
    finally:
        for client in clients.values():
            client.disconnect()


async def _await_leader(clients: dict[str, Etcd], majority: int, tls: ssl.SSLContext | None) -> bool:
    for look in itertools.count():
        statuses = await _ask_all(clients)
        if len(statuses) < majority:
            break
        if any(status.leader == status.header.member_id for status in statuses.values()):
            return True
        clients = {url: clients[url] for url in statuses}
        turn, looks = divmod(look, LOOKS_FOR_EACH)
        # If one of them follows nobody, an election has begun already, and gets its turn first.
        if not looks and (turn or all(status.leader for status in statuses.values())):
            # Every node picks the same one, and a message for a term that has ended is ignored.
            ranked = sorted(statuses, key=lambda url: (-statuses[url].index, url))
            candidate = ranked[turn % len(ranked)]
            # A member does not tell the term of an election that it lost. 0 stands for any.
            await _make_stand(candidate, statuses[candidate], 0 if turn else statuses[candidate].term, tls)
        await trio.sleep(LOOK_S)
    return False


async def _ask_all(clients: Mapping[str, Etcd]) -> dict[str, Status]:
    statuses = {}

    async def ask(url: str) -> None:
        with contextlib.suppress(EtcdError):
            statuses[url] = await clients[url].call(requests.status(), Status)

    with trio.move_on_after(ANSWER_S):
        async with trio.open_nursery() as nursery:
            for url in clients:
                nursery.start_soon(ask, url)
    return statuses


async def _make_stand(peer_url: str, status: Status, term: int, tls: ssl.SSLContext | None) -> None:
    member = status.header.member_id
    fields = (_TIMEOUT_NOW, member, member, term)  # A raftpb.Message's type, to, from and term.
    message = b"".join(_varint(number << 3) + _varint(value) for number, value in enumerate(fields, 1))
    headers = [("X-Etcd-Cluster-ID", f"{status.header.cluster_id:x}"), ("X-Server-Version", status.version)]
    log.info("etcd has lost its leader, and the member at %s is asked to stand", peer_url)
    try:
        with trio.move_on_after(ANSWER_S), contextlib.closing(await Connection.open(peer_url, tls)) as peer:
            await peer.post("/raft", headers, message)
    except EtcdError as error:
        log.info("etcd is left to notice that by itself: %s", error)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
