"""One queue: what it takes, and when it lets go."""

from collections.abc import Callable, Mapping, Sequence

from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Queue
from broker.ipc.store_protocol import log_id
from broker.native.batch import ALL, DEAD_LETTER, Batch
from broker.queues.consumers import Consumer, Consumers
from broker.queues.context import QueueContext
from broker.queues.dead_letters import DeadLetters
from broker.queues.dispatching import Dispatcher
from broker.queues.dropping import is_limited
from broker.queues.links import KEPT_IF_REFUSED, Counts, Notice, QueueGone, Receipt
from broker.queues.storage import MARK_LANE, Replication, by_lane
from broker.scheduling import Future


class MessageQueue(Dispatcher):
    __slots__ = ("_is_guarded", "_refuses", "removed")

    def __init__(
        self,
        context: QueueContext,
        record: Queue,
        settings: QueueSettings,
        replication: Replication | None = None,
    ) -> None:
        super().__init__(context, record, settings, replication)
        self.removed = False
        self.configure(settings)

    def configure(self, settings: QueueSettings) -> None:
        self.settings = settings
        self._refuses = is_limited(settings) and settings.overflow != "drop-head"
        self.backlog.configure(settings)
        self.dropping.configure(settings)
        self._is_guarded = bool(
            is_limited(settings) or self.backlog.deduplication or settings.dead_letter_exchange is not None
        )
        self.wake()

    async def recover(self, stopped_at: Mapping[int, int]) -> None:
        """`stopped_at` has the exact marks of a clean stop, by log."""
        logs, marks = await self.storage.open(), None
        mark_log = log_id(self.record.id, MARK_LANE) if self.backlog.top_lane < MARK_LANE else None
        for summary in logs:
            if summary.log == mark_log:
                marks = await self._mark.recover(summary)
        await self.backlog.recover(
            [summary for summary in logs if summary.log != mark_log],
            lambda lane: stopped_at.get(log_id(self.record.id, lane), marks.get(lane, 0) if marks else ALL),
        )

    def await_claims(self) -> None:
        self.awaited_claims = Future()

    def end_claims(self) -> None:
        if awaited := self.awaited_claims:
            self.awaited_claims = None
            if not self.removed:
                self.consumers.line_up()
                self.restate_returns()
                self.dropping.configure(self.settings)  # What is held does not count against a limit.
                self.wake()
            awaited.resolve(None)

    def restate_returns(self) -> None:
        """Replicas are made equal in their entries alone, and a claim may know of a return that none has."""
        for batch in self.batches() if self._counts_returns else ():
            copies, returned = Batch(), Batch()
            batch.copy_to(copies)
            copies.move_returned(returned, 1)
            for number, part in by_lane(returned):
                self.storage.record_returns(number, part)

    def start(self) -> None:
        self._is_serving = True
        self.dropping.start()
        self.wake()

    @property
    def dead_letters(self) -> DeadLetters | None:
        return self.dropping.letters

    def counts(self) -> Counts:
        self.serve()
        return Counts(self.dropping.ready_count(), len(self.consumers.members))

    # Taking messages

    def enqueue(self, messages: Batch, receipt: Receipt | None, repeated: bool = False) -> None:
        """`repeated` ones may have been delivered by an earlier leader."""
        backlog, context = self.backlog, self._context
        if receipt and (context.persistent.failing or context.transient.failing):
            if self.storage.withholds_credit(messages, receipt):
                return None
            if backlog.is_blocked_by_disk(messages):
                messages.drop()
                return receipt.part_done(False)
        if repeated and messages:
            self._mark.remove()
        if self._is_guarded:
            return self._enqueue_guarded(messages, receipt, repeated)
        if count := messages.count():
            self.counters.published += count
            if count == 1 and backlog.known_empty and not repeated and self._pass_through(messages):
                return self.storage.confirm(receipt) if receipt else None
            backlog.add(messages, count, repeated)
        if not self._awake:
            self.wake()
        return self.storage.confirm(receipt) if receipt else None

    def _enqueue_guarded(self, messages: Batch, receipt: Receipt | None, repeated: bool) -> None:
        """With a length limit, de-duplication or dead letters."""
        if finding_keys := self.backlog.finding_keys:
            waiting = messages.take()
            return finding_keys.then(lambda: self._enqueue_later(waiting, receipt, repeated))
        for_letters = bool(receipt and messages and messages.message_flags() & DEAD_LETTER)
        add = self._add_without_repeats if self.settings.message_deduplication else self._add_what_fits
        refused_tags = add(messages, repeated)
        self.wake()
        return self.dropping.confirm(receipt, refused_tags, for_letters=for_letters) if receipt else None

    def _enqueue_later(self, messages: Batch, receipt: Receipt | None, repeated: bool) -> None:
        if not self.removed:
            self.enqueue(messages, receipt, repeated)
        elif receipt:
            receipt.part_done(False)

    def _add_without_repeats(self, messages: Batch, repeated: bool) -> Sequence[int]:
        """A message is a repeat only of one that the queue has taken."""
        keys, refused_tags = self.backlog.deduplication, list[int]()
        assert keys
        while messages:
            if count := keys.count_new(messages):
                refused_tags += self._add_what_fits(messages.take(count), repeated)
            elif self.storage.has_lost and not self._has_messages():
                keys.forget_all()  # These are the keys of messages that were damaged on disk.
            else:
                tag = messages.entry().tag
                if not keys.absorb(messages.take(1), self.backlog.lanes):
                    refused_tags.append(tag)
        return refused_tags

    def _add_what_fits(self, messages: Batch, repeated: bool) -> Sequence[int]:
        """Returns the tags of the rest."""
        if not self._refuses:
            self._add(messages, repeated)
            return ()
        refused = Batch()
        while messages:
            if not (count := self._room_for(messages)) and not self.awaited_claims:
                self._dispatch()
                count = self._room_for(messages)
            if count:
                self._add(messages.take(count), repeated)
            else:
                # Behind one that is too large, a smaller one may still fit.
                messages.move_to(refused, ALL if self.settings.max_length_bytes is None else 1)
        tags = [refused.entry(position).tag for position in range(len(refused))]
        if tags and self.settings.overflow == "reject-publish-dlx" and not tags[0] & KEPT_IF_REFUSED:
            self.dropping.discard_refused(refused)
        return tags

    def _add(self, messages: Batch, repeated: bool) -> None:
        if count := messages.count():
            self.counters.published += count
            if not (
                count == 1 and self.backlog.known_empty and not repeated and self._pass_through(messages)
            ):
                self.backlog.add(messages, count, repeated)

    def _room_for(self, messages: Batch) -> int:
        """As in RabbitMQ, letters that wait for their target take up room, which keeps them bounded."""
        backlog, count = self.backlog, len(messages)
        if (length_max := self.settings.max_length) is not None:
            parked = backlog.parking.count if backlog.parking else 0
            count = min(count, length_max - backlog.count - parked - sum(map(len, backlog.uncommitted)))
        if (size_max := self.settings.max_length_bytes) is not None:
            parked = backlog.parking.body_size if backlog.parking else 0
            room = size_max - backlog.body_size - parked - sum(one.body_size for one in backlog.uncommitted)
            if messages.body_size > room:
                count = min(count, messages.count_covering(max(0, room + 1)) - 1)
        return max(0, count)

    # Memory, and the end

    def batches(self) -> list[Batch]:
        """All its ready and unacknowledged entries that are not only on disk."""
        ready = [batch for lane in self.backlog.lanes for batch in (lane.fresh, lane.returned)]
        return list(filter(None, ready + [holder.held for holder in self.holders.values()]))

    def memory(self) -> int:
        """What it has in memory, though other queues may share its messages' bodies."""
        letters, keys = self.dropping.letters, self.backlog.deduplication
        batches = self.batches() + (letters.batches() if letters else [])
        return sum(batch.measure_resident().size for batch in batches) + (keys.memory if keys else 0)

    def page_out(self) -> None:
        if self._context.transient.failing or self.removed:
            return
        self.backlog.page_out()
        for holder in self.holders.values():
            self.storage.page_out(holder.held)
        if self.dropping.letters:
            self.dropping.letters.page_out()

    def stop(self, on_consumer_gone: Callable[[Consumer], None], notice: Notice) -> Batch:
        """Serves no more. Returns what it had in memory."""
        self.removed, self._is_serving = True, False
        is_deposed = self.storage.replication and self.storage.replication.is_deposed
        self._mark.stop(hands_over=notice == Notice.MOVED and not is_deposed)
        in_memory = self.dropping.stop(is_deleted=notice == Notice.CANCELLED)
        for batch in self.batches():
            batch.move_to(in_memory)
        self.backlog.uncommitted.clear()
        for holder in list(self.holders.values()):
            on_consumer_gone(holder)
        for consumer in self.consumers.members:
            consumer.sink.notify(notice)
        for _, answer in self._getters:
            answer.fail(QueueGone())
        self.end_claims()
        return in_memory

    def close(self, *, delete: bool) -> None:
        """After `stop`."""
        if self.backlog.deduplication:
            self.backlog.deduplication.close()
        self.storage.close(delete=delete)
        # With no cycle left it is freed at once, also if the collector no longer looks at it.
        self.consumers = Consumers(False, False)
        self._getters = []
        self._waker.clear()
