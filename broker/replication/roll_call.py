"""Before a new leader serves, it asks the workers that use its queue whether they have reclaimed all.

Those of other nodes keep a link to each of the queue's replicas, so they are the ones that have dialled us.
"""

import itertools
import logging
import math
from collections.abc import Callable, Iterable
from typing import Final, Protocol

from broker.capabilities import Capability
from broker.ipc.store_protocol import RecordSink
from broker.queues.host import QueueHost
from broker.queues.links import CallRoll, QueueLink
from broker.queues.queue import MessageQueue
from broker.queues.served import ServedQueue
from broker.replication import wire
from broker.replication.handover import within
from broker.replication.pace import quiet_since_s
from broker.scheduling import Future, all_done, spawn

log = logging.getLogger("leveret.mirroring")

ROLL_CALL_MAX_S: Final = 5.0
DIALLING_S: Final = 1.0  # Once a worker can be dialled, until those that were linked to the last are back.
CHECK_S: Final = 0.02
CHECK_MAX_S: Final = 1.0  # Thousands of queues that looked often would leave no time to read the answers.


class Workers(Protocol):
    def own_workers(self) -> Iterable[QueueLink]:
        """Of this node."""

    def callers(self) -> Iterable[RecordSink]:
        """The links that workers of live nodes have dialled."""


class RollCalls:
    def __init__(self, host: QueueHost, workers: Workers, answer: Callable[[CallRoll], Future[None]]) -> None:
        self._host, self._scheduler, self._workers, self._answer = (
            host,
            host.context.scheduler,
            workers,
            answer,
        )
        self._dialled = Future[None]()
        self._is_reachable = False
        self._tickets = itertools.count(1)
        self._unanswered: dict[int, Future[None]] = {}
        self._answered_at_s = -math.inf  # By any worker, for any queue.
        host.answer_roll_calls(answer)

    def note_reachable(self) -> None:
        """Others can dial this worker. It may have dialled them, and come to lead, long before."""
        if not self._is_reachable:
            self._is_reachable = True
            self._scheduler.later(DIALLING_S, lambda: self._dialled.resolve(None))

    def begin(self, queue_id: int) -> None:
        """For a queue that has just been installed."""
        queue = self._host.hosted.get(queue_id)
        if isinstance(queue, ServedQueue) and self._host.context.capabilities.all_have(Capability.RECLAIM):
            queue.messages.await_claims()
            spawn(self._call(queue.messages))

    async def _call(self, queue: MessageQueue) -> None:
        scheduler, call = self._scheduler, CallRoll(queue.record.id, queue.storage.epoch)
        if call.epoch > 1:
            await self._dialled
        own = [link.request(call) for link in self._workers.own_workers()]
        tickets: dict[RecordSink, int] = {}
        began_s, check_s = scheduler.elapsed_s, CHECK_S
        for answer in own:
            answer.then(self._note_answer)
        while not queue.removed:
            awaited: list[Future[None]] = [all_done([answer]) for answer in own if not answer.done]
            for link in self._workers.callers():
                ticket = tickets[link] = tickets.get(link) or self._ask(link, call)
                awaited += filter(None, [self._unanswered.get(ticket)])
            if not awaited:
                break
            if queue.backlog.is_recalling:
                began_s = scheduler.elapsed_s
            elif scheduler.elapsed_s >= quiet_since_s(began_s, self._answered_at_s) + ROLL_CALL_MAX_S:
                log.warning(
                    "%s has a new leader, and serves without word from %d workers. "
                    "What their consumers hold may be delivered again",
                    *(queue.record, len(awaited)),
                )
                break
            await within(scheduler, check_s, all_done(awaited))
            check_s = min(2 * check_s, CHECK_MAX_S)
        for ticket in tickets.values():
            self._unanswered.pop(ticket, None)
        queue.end_claims()

    def _ask(self, link: RecordSink, call: CallRoll) -> int:
        ticket = next(self._tickets)
        self._unanswered[ticket] = Future()
        link.send(wire.ROLL_CALL, call.queue_id, call.epoch, ticket)
        return ticket

    def on_roll_call(self, link: RecordSink, queue_id: int, epoch: int, ticket: int) -> None:
        self._answer(CallRoll(queue_id, epoch)).then(lambda: link.send(wire.PRESENT, queue_id, ticket))

    def _note_answer(self) -> None:
        self._answered_at_s = self._scheduler.elapsed_s

    def on_present(self, ticket: int) -> None:
        self._note_answer()
        if answer := self._unanswered.pop(ticket, None):
            answer.resolve(None)
