"""A sender's session with a queue's leader, which drops the batches that the log already has."""

from typing import Final

from broker.capabilities import Capability
from broker.native.batch import Batch
from broker.queues.context import QueueContext
from broker.queues.hosted import HostedQueue
from broker.queues.links import NOT_HERE, Attach, Counts, Receipt

UNKNOWN: Final = 0  # As the count of a sender's batches.


class SenderSession:
    __slots__ = (
        "_context",
        "_is_broken",
        "_is_whole",
        "_next_number",
        "_queue",
        "_repeated_below",
        "_request",
    )

    def __init__(self, context: QueueContext, queue: HostedQueue, request: Attach) -> None:
        self._context, self._queue, self._request = context, queue, request
        self._next_number = request.first_number
        self._is_whole = True  # The log has every message so far.
        self._is_broken = False
        self._repeated_below = request.resent_below  # An earlier leader may have delivered these.

    @property
    def count(self) -> int:
        """Of the batches that need not be stored again. No count can say that a part was refused."""
        return self._next_number if self._is_whole else UNKNOWN

    def open(self) -> Counts:
        """Returns the answer to its Attach."""
        request, replication = self._request, self._queue.storage.replication
        in_doubt_below = 0
        if replication and replication.senders.get(request.sender, UNKNOWN) == UNKNOWN:
            if request.resent_below > request.first_number:
                in_doubt_below = request.resent_below
            else:
                replication.note_sender(request.sender, self.count)
        elif self._context.capabilities.all_have(Capability.RECLAIM):
            self._repeated_below = 0  # What an exact count leaves out was never committed.
        return Counts(in_doubt_below, self._queue.storage.epoch)

    def enqueue(self, messages: Batch, receipt: Receipt | None) -> None:
        queue, number = self._queue, self._next_number
        self._next_number += 1
        if replication := queue.storage.replication:
            # The sender will try this batch again, so none that follows it may get in first.
            self._is_broken |= self._context.persistent.failing or self._context.transient.failing
            if self._is_broken:
                messages.drop()
                return receipt.part_done(False, [NOT_HERE]) if receipt else None
            if number < replication.senders.get(self._request.sender, UNKNOWN):
                messages.drop()
                return queue.enqueue(messages, receipt)
        expected = queue.counters.published + len(messages)
        queue.enqueue(messages, receipt, bool(replication) and number < self._repeated_below)
        self._is_whole &= queue.counters.published == expected
        if replication:
            replication.note_sender(self._request.sender, number + 1 if self._is_whole else UNKNOWN)

    def enqueue_unconfirmed(self, messages: Batch, receipt: Receipt | None) -> None:
        """On a failing disk a queue keeps what comes with no receipt, and refuses the rest."""
        context = self._context
        if self._queue.storage.replication or not (context.persistent.failing or context.transient.failing):
            return self.enqueue(messages, receipt)
        self.enqueue(messages, None)
        return self._queue.enqueue(Batch(), receipt)
