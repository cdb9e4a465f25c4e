"""Writes queue states, each by its own compare-and-swap, many to a transaction."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Final

import trio

from broker.calls.queue_states import QueueState
from broker.cluster import layout
from broker.cluster.errors import ClusterError
from broker.cluster.etcd import requests
from broker.cluster.etcd.client import Etcd
from broker.cluster.etcd.errors import EtcdError, Refused
from broker.cluster.signals import Signal
from broker.cluster.view import View

log = logging.getLogger("leveret.cluster")

SWAPS_IN_A_TRANSACTION: Final = 100
RETRY_S: Final = 0.1
HURRY_S: Final = 2.5  # Longer than an election in etcd.
HURRIED_ANSWER_S: Final = 0.5
SLOWNESS_FACTOR: Final = 4


async def swap(etcd: Etcd, states: Sequence[QueueState]) -> list[QueueState]:
    """Returns those that were written. Raises EtcdError."""
    written = []
    for start in range(0, len(states), SWAPS_IN_A_TRANSACTION):
        some = states[start : start + SWAPS_IN_A_TRANSACTION]
        outcome = await etcd.transact([], [_swap_of(state) for state in some])
        answers = zip(some, outcome.responses, strict=True)
        written += [state for state, answer in answers if answer.nested and answer.nested.succeeded]
    return written


def _swap_of(state: QueueState) -> requests.Operation:
    assert state.revision  # Comparing with 0 would bring a deleted queue's state back.
    key = layout.state_key(state.queue_id)
    return requests.nested(
        [requests.unchanged(key, state.revision)], [requests.put(key, layout.encode_state(state))]
    )


class StateWriter:
    def __init__(self, view: View) -> None:
        self._view = view
        self._proposed: dict[int, QueueState] = {}
        self._arrived = Signal()
        self._answer_s = 0.0  # How long etcd took over the last swaps.

    def propose(self, states: Iterable[QueueState]) -> None:
        """For workers, which repeat a proposal until its revision moves."""
        self._proposed.update((state.queue_id, state) for state in states)
        self._arrived.send()

    async def run(self) -> None:
        while True:
            await self._arrived.until(lambda: self._proposed)
            proposed, self._proposed = self._proposed, {}
            states = list(proposed.values())
            for start in range(0, len(states), SWAPS_IN_A_TRANSACTION):
                if not await self._write(states[start : start + SWAPS_IN_A_TRANSACTION]):
                    break

    async def _write(self, states: list[QueueState]) -> bool:
        """A swap that went to a dead etcd leader is never answered, and repeating one is harmless."""
        hurry_until = trio.current_time() + HURRY_S
        while True:
            is_hurried = trio.current_time() < hurry_until
            try:
                # An etcd that is merely slow would have to carry out each repeat too.
                patience_s = max(HURRIED_ANSWER_S, SLOWNESS_FACTOR * self._answer_s)
                with trio.move_on_after(patience_s if is_hurried else math.inf):
                    if current := list(filter(self._is_current, states)):
                        began_s = trio.current_time()
                        await swap(self._view.etcd, current)
                        self._answer_s = trio.current_time() - began_s
                    return True
            except EtcdError as error:
                log.debug("queue states were not written: %s", error)
                await trio.sleep(RETRY_S)
                if not is_hurried:
                    return False

    def _is_current(self, state: QueueState) -> bool:
        known = self._view.states.get(state.queue_id)
        return known is not None and known.revision == state.revision

    async def change(self, rule: Callable[[], list[QueueState]]) -> list[QueueState]:
        """Writes what `rule` makes of the view, and asks it again while any swap loses.

        Returns what was written, once the view shows it. Raises ClusterError without a majority.
        """
        written: list[QueueState] = []
        while states := rule():
            try:
                won = await swap(self._view.etcd, states)
            except EtcdError as error:
                if not self._view.has_majority or isinstance(error, Refused):
                    raise ClusterError(f"queue states cannot be changed: {error}") from None
                await trio.sleep(RETRY_S)
                continue
            written += won
            unseen = list(states)
            while unseen and self._view.has_majority:
                if self._is_current(unseen[-1]):
                    await self._view.changed.wait()
                else:
                    unseen.pop()
            if len(won) == len(states):
                break
        return written
