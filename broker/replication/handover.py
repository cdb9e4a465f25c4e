"""Planned changes of leader, which store no dead letter or resent publish twice.

The old leader finishes what it has on its way before it acts on the new state, and its successor follows
it until then. To the replicas that is no more than news that comes late, so safety does not rest on it.
"""

from collections.abc import Callable, Coroutine
from typing import Any, Final

from broker.calls.queue_states import QueueState
from broker.queues.host import QueueHost
from broker.replication.leader import Leader
from broker.replication.replica import Replica
from broker.scheduling import Future, Scheduler, spawn

FINISHING_MAX_S: Final = 4.0
FOLLOWING_MAX_S: Final = 5.0
CHECK_S: Final = 0.005


async def finish_work(host: QueueHost, queue_id: int) -> None:
    """What it forwards. What has arrived and stays in the log would be sent again."""
    scheduler, queue = host.context.scheduler, host.hosted.get(queue_id)
    until_s = scheduler.elapsed_s + FINISHING_MAX_S
    if queue:
        queue.pause_forwarding()
        while queue.is_forwarding and scheduler.elapsed_s < until_s:
            await scheduler.sleep(CHECK_S)


async def within(scheduler: Scheduler, limit_s: float, *futures: Future[Any]) -> None:
    """Waits for the first of them, and goes on in a turn of its own."""
    first = Future[None]()
    timer = scheduler.later(limit_s, lambda: first.resolve(None))
    for future in futures:
        future.then(lambda: scheduler.soon(lambda: first.resolve(None)))
    await first
    timer.cancel()


class Handovers:
    def __init__(self, host: QueueHost, act_on_state: Callable[[int], None]) -> None:
        self._host, self._scheduler, self._act_on_state = host, host.context.scheduler, act_on_state
        self._under_way: dict[int, Future[None]] = {}

    def delay(self, replica: Replica, state: QueueState) -> bool:
        """Whether the replica is to see the newest state later, through `act_on_state`."""
        before, queue_id, context = replica.state, state.queue_id, replica.context
        if queue_id in self._under_way:
            return True
        is_planned = before.leader in state.in_sync and context.is_live(before.leader)
        if not is_planned or state.leader == before.leader or state.epoch != before.epoch + 1:
            return False
        leader, follower = replica.leader, replica.follower
        if leader and not leader.stalled and (session := leader.sessions.get(state.leader)):
            self._begin(queue_id, self._finish_leading(leader, session.ended))
        elif state.leader == context.node_id and follower and not follower.closed:
            self._begin(queue_id, within(self._scheduler, FOLLOWING_MAX_S, follower.ended))
        return queue_id in self._under_way

    def _begin(self, queue_id: int, waiting: Coroutine[Future[Any], None, None]) -> None:
        async def run() -> None:
            await waiting
            del self._under_way[queue_id]
            self._act_on_state(queue_id)
            ended.resolve(None)

        ended = self._under_way[queue_id] = Future()
        spawn(run())

    async def _finish_leading(self, leader: Leader, successor_gone: Future[None]) -> None:
        await within(self._scheduler, FINISHING_MAX_S, successor_gone, spawn(self._commit_the_last(leader)))

    async def _commit_the_last(self, leader: Leader) -> None:
        await finish_work(self._host, leader.queue_id)
        if not leader.is_deposed:
            await self._host.withdraw(leader.queue_id)
            await leader.sync()

    async def await_all(self) -> None:
        while self._under_way:
            await next(iter(self._under_way.values()))
