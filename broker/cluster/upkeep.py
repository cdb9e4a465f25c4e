"""What a member's supervisor does about its membership all the time, also after `stop_app`."""

import contextlib
import logging
from collections.abc import Callable
from typing import Final, NoReturn

import trio

from broker.cluster import downgrades, keys, leaving, voting
from broker.cluster.errors import ClusterError, Expelled
from broker.cluster.etcd import answers, requests
from broker.cluster.etcd.answers import Answer
from broker.cluster.etcd.client import Etcd
from broker.cluster.etcd.errors import Compacted, EtcdError
from broker.cluster.keys import NodeRecord
from broker.cluster.seat import Seat

log = logging.getLogger("leveret.cluster")

ROUND_S: Final = 2.0
AFTER_FAILURE_S: Final = 10.0
RECLAIM_S: Final = 120.0


class Upkeep:
    def __init__(self, seat: Seat, on_expelled: Callable[[Expelled], None]) -> None:
        self._seat, self._on_expelled = seat, on_expelled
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
                    nursery.start_soon(self._seat.etcd.follow, keys.NODES, self._wake, self._wake)
                    nursery.start_soon(self._seat.history.keep_stamping, self._seat.etcd.submit)
                while generation == self._generation():
                    self._due = trio.Event()
                    pause_s = await self._round()
                    with trio.move_on_after(pause_s):
                        await (self._due.wait() if pause_s == ROUND_S else trio.sleep_forever())
                nursery.cancel_scope.cancel()

    def _generation(self) -> str | None:
        return self._seat.membership.generation if self._seat.is_member else None

    async def _wake(self, _: object) -> None:
        self._due.set()

    async def _round(self) -> float:
        seat = self._seat
        async with seat.changing:
            seat.chore = trio.CancelScope()
            if not seat.is_member or seat.changing.statistics().tasks_waiting:
                return ROUND_S
            with seat.chore:
                try:
                    nodes = await seat.confirm(0)
                except Expelled as error:
                    self._on_expelled(error)
                    await leaving.step_down(seat)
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
        seat = self._seat
        if not downgrades.shared_by(nodes) <= self._required:
            self._required = await downgrades.forbid(seat.etcd)
        # One that is seen twice is not the work of a command that is still running.
        before, self._departed = self._departed, await leaving.departed(seat)
        for node in self._departed:
            if node in before:
                await leaving.finish_departure(seat, node)
        if not (self._has_settled and seat.node in nodes and self._has_right_vote()):
            await voting.settle(seat)
            if seat.member.has_data and not seat.member.is_running:
                seat.start_member()
            self._has_settled = True
        if seat.node.voter:
            await self._prefer_own_member()
            await self._reclaim_space()

    def _has_right_vote(self) -> bool:
        seat = self._seat
        has_room = sum(node.voter for node in seat.membership.others) < voting.VOTERS_MAX
        wants_vote = seat.node.type == "disc" and not seat.membership.outside_etcd
        should_vote = wants_vote and (seat.node.voter or has_room)
        return should_vote == seat.node.voter == seat.member.has_data == seat.member.is_running

    async def _prefer_own_member(self) -> None:
        """So that another node's failure does not cut this one's watch."""
        seat, own = self._seat, self._seat.own_endpoint
        if seat.etcd.endpoints[0] != own and await seat.answering([seat.node]):
            seat.etcd.use(sorted(seat.etcd.endpoints, key=lambda url: url != own))

    async def _reclaim_space(self) -> None:
        """A full etcd stays read-only until someone does this. History is what fills it."""
        seat = self._seat
        alarms = (await seat.etcd.call(requests.list_alarms(), answers.Alarms)).alarms
        if not (full := [alarm.member for alarm in alarms if alarm.alarm == "NOSPACE"]):
            return
        own = Etcd([seat.own_endpoint], seat.etcd.tls)
        try:
            status = await own.call(requests.status(), answers.Status)
            with contextlib.suppress(Compacted):
                await own.call(requests.compact(status.revision), Answer, RECLAIM_S)
            await own.call(requests.defragment(), Answer, RECLAIM_S)
            status = await own.call(requests.status(), answers.Status)
            if status.size_bytes >= seat.settings.etcd_quota:
                raise ClusterError(
                    "etcd is full; raise cluster.etcd.quota on every disc node, and restart them"
                )
            # A member that is still full raises its alarm again with the next write.
            for member in full:
                await own.call(requests.clear_space_alarm(member), Answer)
        finally:
            own.disconnect()
        log.warning("etcd was full; its history is dropped, and it now takes %d bytes", status.size_bytes)
