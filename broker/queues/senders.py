"""A sender's session with a queue's leader, which drops the batches that the log already has."""

from typing import Final

from broker.native.batch import Batch
from broker.queues.context import QueueContext
from broker.queues.hosted import HostedQueue
from broker.queues.links import NOT_HERE, Attach, Counts, Receipt

UNKNOWN: Final = 0  # As the count of a sender's batches.
COMMIT_MAX_S: Final = 60.0  # After this, a sender that has not ended its commits is taken to be dead.


class SenderSession:
    __slots__ = (
        *("_context", "_is_broken", "_is_whole", "_next_number", "_queue", "_request"),
        *("_commits", "_commit_at_s"),
    )

    def __init__(self, context: QueueContext, queue: HostedQueue, request: Attach) -> None:
        self._context, self._queue, self._request = context, queue, request
        self._next_number = request.first_number
        self._is_whole = True  # The log has every message so far.
        self._is_broken = False
        self._commits, self._commit_at_s = 0, 0.0

    def note_commit(self, begins: bool) -> None:
        self._commits += 1 if begins else -1
        self._commit_at_s = self._context.scheduler.elapsed_s

    @property
    def is_committing(self) -> bool:
        return self._commits > 0 and self._context.scheduler.elapsed_s - self._commit_at_s < COMMIT_MAX_S

    @property
    def count(self) -> int:
        """Of the batches that need not be stored again. No count can say that a part was refused."""
        return self._next_number if self._is_whole else UNKNOWN

    def open(self) -> Counts:
        """Returns the answer to its Attach."""
        request, replication = self._request, self._queue.storage.replication
        if replication and replication.senders.get(request.sender, UNKNOWN) == UNKNOWN:
            if request.resent_below > request.first_number:
                return Counts(request.resent_below)
            replication.note_sender(request.sender, self.count)
        return Counts()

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
        queue.enqueue(messages, receipt, bool(replication) and number < self._request.resent_below)
        self._is_whole &= queue.counters.published == expected
        if replication:
            replication.note_sender(self._request.sender, number + 1 if self._is_whole else UNKNOWN)
