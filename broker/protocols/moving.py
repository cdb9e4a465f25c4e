"""Moves a connection to the worker that owns its queue, which saves every message two ring hops.

Only a connection that holds nothing can move: no consumer, delivery, transaction or exclusive
queue, and no TLS state. That is every consumer before its first subscription, and most publishers.
"""

from collections.abc import Callable
from typing import Final, Protocol

import msgspec

from broker.front.client import Client
from broker.protocols.connection import Connection
from broker.scheduling import spawn

ATTEMPTS_MAX: Final = 8
# A publish that has begun, confirms on their way and unsent output are waited for this long.
SETTLE_CHECKS: Final = 20
SETTLE_CHECK_S: Final = 0.001
# A publisher moves once this many samples in a row have all gone to the same other worker.
SAMPLES_NEEDED: Final = 3
RUNS_BETWEEN_SAMPLES_MIN: Final = 7
RUNS_BETWEEN_SAMPLES_MAX: Final = 1021


class OtherWorkers(Protocol):
    def has_room(self, worker: int) -> bool: ...

    def hand_over(self, worker: int, state: msgspec.Struct, fd: int) -> bool: ...


class Mover:
    __slots__ = (
        *("_connection", "_others", "_describe", "_attempts", "_moving"),
        *("_samples", "_sampled_worker", "_spacing"),
    )

    def __init__(
        self,
        connection: Connection,
        others: OtherWorkers,
        describe: Callable[[int, list[tuple[int, bytes]]], msgspec.Struct],
        attempts: int,
    ) -> None:
        """`describe` is given the attempts so far, and the packets that are parked."""
        self._connection, self._others, self._describe = connection, others, describe
        self._attempts = attempts
        self._moving = False
        self._sampled_worker: int | None = None
        self._samples = 0
        self._spacing = RUNS_BETWEEN_SAMPLES_MIN

    def note_publish(self, worker: int | None) -> int:
        """`worker` owns every queue of a sampled run, or is None. Returns the runs until the next sample."""
        self._samples = self._samples + 1 if worker == self._sampled_worker else 1
        self._sampled_worker = worker
        if self._samples == SAMPLES_NEEDED:
            self._samples = 0
            self._spacing = min(2 * self._spacing + 1, RUNS_BETWEEN_SAMPLES_MAX)
            self._try_to_move(worker, lambda: None)
        return self._spacing

    def try_for(self, queue_name: str, channel: int) -> bool:
        """Before a subscription. Returns whether it tries. If that comes to nothing, the channel resumes."""
        connection = self._connection
        if not (connection.client and (queue := connection.client.vhost.queues.get(queue_name))):
            return False
        worker = connection.context.routes.worker_of(queue)
        tries = self._try_to_move(worker, lambda: connection.parking.resume(channel))
        self._attempts = ATTEMPTS_MAX  # A consumer stays where it then is.
        return tries

    def _try_to_move(self, worker: int | None, on_staying: Callable[[], object]) -> bool:
        context = self._connection.context
        if worker is None or worker == context.worker or self._moving or self._attempts == ATTEMPTS_MAX:
            return False
        if not (self._movable_client() and self._others.has_room(worker)):
            return False
        self._attempts += 1
        self._moving = True
        self._hold_still(True)
        # Later, since this poll may have more events for it.
        context.scheduler.soon(lambda: spawn(self._move(worker, on_staying)))
        return True

    def _movable_client(self) -> Client | None:
        connection, client = self._connection, self._connection.client
        is_free = connection.is_open and not (connection.transport.tls or connection.context.alarms)
        return client if is_free and client and client.holds_nothing else None

    def _hold_still(self, still: bool) -> None:
        self._connection.socket.hold_still(still)
        self._connection.socket.pause(self._connection.flow.paused)

    async def _move(self, worker: int, on_staying: Callable[[], object]) -> None:
        connection = self._connection
        for _ in range(SETTLE_CHECKS):
            if connection.parking.handlers_waiting or not (client := self._movable_client()):
                break
            if self._has_settled(client):
                if self._hand_over(worker):
                    return connection.leave()
                break
            await connection.context.scheduler.sleep(SETTLE_CHECK_S)
        self._moving = False
        if connection.is_open:
            self._hold_still(False)
            on_staying()

    def _has_settled(self, client: Client) -> bool:
        """Receipts show that what it sent from here is ahead of anything that it sends from there."""
        publishers, socket = [one.publisher for one in client.channels.values()], self._connection.socket
        for publisher in publishers:
            publisher.bill()
        is_confirming = any(one.confirms and one.confirms.runs for one in publishers)
        return not (client.flow.in_flight or is_confirming or socket.backlog or socket.is_within_publish)

    def _hand_over(self, worker: int) -> bool:
        if (packets := self._connection.parking.packets()) is None:
            return False
        state = self._describe(self._attempts, packets)
        return self._others.hand_over(worker, state, self._connection.socket.fileno())
