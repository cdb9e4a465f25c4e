"""What a member's supervisor does about its membership all the time, also after `stop_app`."""

import contextlib
import logging
from collections.abc import Callable
from typing import Final, NoReturn

import trio

from broker.cluster import downgrades, keys
from broker.cluster.errors import ClusterError, Expelled
from broker.cluster.etcd import answers, requests
from broker.cluster.etcd.answers import Answer
from broker.cluster.etcd.client import Etcd
from broker.cluster.etcd.errors import Compacted, EtcdError
from broker.cluster.keys import NodeRecord
from broker.cluster.membership import leaving, voting
from broker.cluster.membership.local_member import LocalMember

log = logging.getLogger("leveret.cluster")

ROUND_S: Final = 2.0
AFTER_FAILURE_S: Final = 10.0
RECLAIM_S: Final = 120.0


class Upkeep:
    def __init__(self, local: LocalMember, on_expelled: Callable[[Expelled], None]) -> None:
        self._local, self._on_expelled = local, on_expelled
        self._due = trio.Event()
        self._departed: list[NodeRecord] = []
        self._complaint = ""
        self._has_settled = False
        self._required: set[str] = set()  # The capabilities that the cluster is known to require.

    async def run(self) -> NoReturn:
        while True:
            # Revisions mean nothing in another generation, so each has its own watch.
            generation, self._has_settled = self._generation(), False
            self._required = set()
            async with trio.open_nursery() as nursery:
                if generation:
                    nursery.start_soon(self._local.etcd.follow, keys.NODES, self._wake, self._wake)
                    nursery.start_soon(self._local.history.keep_stamping, self._local.etcd.submit)
                while generation == self._generation():
                    self._due = trio.Event()
                    pause_s = await self._round()
                    with trio.move_on_after(pause_s):
                        await (self._due.wait() if pause_s == ROUND_S else trio.sleep_forever())
                nursery.cancel_scope.cancel()

    def _generation(self) -> str | None:
        return self._local.membership.generation if self._local.is_member else None

    async def _wake(self, _: object) -> None:
        self._due.set()

    async def _round(self) -> float:
        local = self._local
        async with local.changing:
            local.chore = trio.CancelScope()
            if not local.is_member or local.changing.statistics().tasks_waiting:
                return ROUND_S
            with local.chore:
                try:
                    nodes = await local.confirm(0)
                except Expelled as error:
                    self._on_expelled(error)
                    await leaving.step_down(local, error)
                    return ROUND_S
                except ClusterError:
                    return ROUND_S
                try:
                    await self._chores(nodes)
                except (ClusterError, EtcdError, OSError) as error:
                    if str(error) != self._complaint:
                        log.warning("membership upkeep will be tried again: %s", error)
                    self._complaint = str(error)
                    return AFTER_FAILURE_S
        return ROUND_S

    async def _chores(self, nodes: list[NodeRecord]) -> None:
        local = self._local
        if not downgrades.shared_by(nodes) <= self._required:
            self._required = await downgrades.forbid(local.etcd)
        # One that is seen twice is not the work of a command that is still running.
        before, self._departed = self._departed, await leaving.departed(local)
        for node in self._departed:
            if node in before:
                await leaving.finish_departure(local, node)
        if not (self._has_settled and local.node in nodes and self._has_right_vote()):
            await voting.settle(local)
            if local.member.has_data and not local.member.is_running:
                local.start_member()
            self._has_settled = True
        if local.node.voter:
            await self._prefer_own_member()
            await self._reclaim_space()

    def _has_right_vote(self) -> bool:
        local = self._local
        has_room = sum(node.voter for node in local.membership.others) < voting.VOTERS_MAX
        wants_vote = local.node.type == "disc" and not local.membership.outside_etcd
        should_vote = wants_vote and (local.node.voter or has_room)
        return should_vote == local.node.voter == local.member.has_data == local.member.is_running

    async def _prefer_own_member(self) -> None:
        """So that another node's failure does not cut this one's watch."""
        local, own = self._local, self._local.own_endpoint
        if local.etcd.endpoints[0] != own and await local.answering([local.node]):
            local.etcd.use(sorted(local.etcd.endpoints, key=lambda url: url != own))

    async def _reclaim_space(self) -> None:
        """A full etcd stays read-only until someone does this. History is what fills it."""
        local = self._local
        alarms = (await local.etcd.call(requests.list_alarms(), answers.Alarms)).alarms
        if not (full := [alarm.member for alarm in alarms if alarm.alarm == "NOSPACE"]):
            return
        own = Etcd([local.own_endpoint], local.etcd.tls)
        try:
            status = await own.call(requests.status(), answers.Status)
            with contextlib.suppress(Compacted):
                await own.call(requests.compact(status.revision), Answer, RECLAIM_S)
            await own.call(requests.defragment(), Answer, RECLAIM_S)
            status = await own.call(requests.status(), answers.Status)
            if status.size_bytes >= local.settings.etcd_quota:
                raise ClusterError(
                    "etcd is full; raise cluster.etcd.quota on every disc node, and restart them"
                )
            # A member that is still full raises its alarm again with the next write.
            for member in full:
                await own.call(requests.clear_space_alarm(member), Answer)
        finally:
            own.disconnect()
        log.warning("etcd was full; its history is dropped, and it now takes %d bytes", status.size_bytes)
