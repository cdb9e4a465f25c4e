"""How messages die in a queue: by expiry, over a length limit, or when rejected.

Dying can take time, since the oldest may be on disk and dead letters must be handed over. Meanwhile
no consumer gets what is due out, a purge waits, and publishers are slowed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Queue
from broker.native.batch import ALL, NEVER, Batch
from broker.queues.backlog import Backlog, Run
from broker.queues.context import QueueContext
from broker.queues.counters import QueueCounters
from broker.queues.dead_letters import DeadLetters
from broker.queues.links import Receipt
from broker.queues.pacing import Pacing
from broker.queues.storage import OUTSIDE_ANY_LOG
from broker.scheduling import Future, Timer

EXPIRED_AT_ONCE_MAX: Final = 4096


def is_limited(settings: QueueSettings) -> bool:
    return settings.max_length is not None or settings.max_length_bytes is not None


class Dropping:
    __slots__ = (
        *("letters", "drops_head", "is_overdue", "is_awaited", "_context", "_record", "_backlog"),
        *("_counters", "_wake", "_settings", "_timer", "_timer_ms", "_is_expiring", "_refused"),
        *("_pacing", "_watchers"),
    )

    def __init__(
        self,
        context: QueueContext,
        record: Queue,
        backlog: Backlog,
        counters: QueueCounters,
        wake: Callable[[], None],
    ) -> None:
        self._context, self._record, self._backlog = context, record, backlog
        self._counters, self._wake = counters, wake
        self.letters: DeadLetters | None = None
        self.drops_head = False
        self.is_overdue = False  # It is over its limit by messages that no consumer had room for.
        self.is_awaited = False  # Someone needs `review`.
        self._is_expiring = False  # The first message is, or may be, past its time.
        self._refused = 0
        self._timer: Timer | None = None
        self._timer_ms = NEVER
        self._pacing: Pacing | None = None
        self._watchers: tuple[tuple[Callable[[], bool], Future[None]], ...] = ()

    def configure(self, settings: QueueSettings) -> None:
        self._settings = settings
        self.drops_head = is_limited(settings) and settings.overflow == "drop-head"
        self.is_overdue = self.drops_head and self._excess() is not None
        if self.letters:
            self.letters.configure(settings)

    def start(self) -> None:
        """Once what was on disk is counted."""
        self.configure(self._settings)
        if self._backlog.parking and self._backlog.parking.count:
            self._open_letters().resume()

    def stop(self, *, is_deleted: bool) -> Batch:
        """Returns the dead letters that are left to a successor."""
        if self._timer:
            self._timer.cancel()
        kept = self.letters.stop(is_deleted=is_deleted) if self.letters else Batch()
        self.review(is_over=True)
        return kept

    # Any death

    def _open_letters(self) -> DeadLetters:
        if not self.letters:
            self.letters = DeadLetters(self._context, self._record, self._settings, self._backlog, self._wake)
        return self.letters

    def discard(self, entries: Batch, reason: str) -> None:
        """Empties `entries`, through the dead-letter exchange if there is one."""
        if not (count := len(entries)):
            return None
        self._counters.discarded += count
        if self._settings.dead_letter_exchange is None:
            self._context.dead_lettered[reason, self._record.type, "disabled"] += count
            return self._backlog.retire(entries)
        self._context.dead_lettered[reason, self._record.type, self._settings.dead_letter_strategy] += count
        return self._open_letters().add(entries, reason)

    def discard_refused(self, messages: Batch) -> None:
        self._refused += len(messages)
        messages.stamp(OUTSIDE_ANY_LOG + self._refused - len(messages), 0, 0)
        self.discard(messages, "maxlen")

    def _is_congested(self) -> bool:
        return self.letters is not None and self.letters.is_congested

    def _may_discard(self) -> bool:
        return not (self._context.stopping or self._is_congested())

    # Length limits

    def _excess(self) -> tuple[int, int] | None:
        """By how many messages and bytes it is over its limits, if it is."""
        length_max, size_max = self._settings.max_length, self._settings.max_length_bytes
        count = 0 if length_max is None else max(0, self._backlog.count - length_max)
        size = 0 if size_max is None else max(0, self._backlog.body_size - size_max)
        return (count, size) if count or size else None

    def drop_overflow(self, *, is_wanted: bool = False) -> None:
        """`is_wanted`: a consumer has room, and only waits for the disk."""
        while (excess := self._excess()) and self._may_discard() and (run := self.next_live_run()):
            _, source, available = run
            if excess == self._excess():  # Finding the run may have expired some.
                count = min(available, max(excess[0], source.count_covering(excess[1])))
                self.discard(source.take(count), "maxlen")
        self.is_overdue = not is_wanted and excess is not None and self._excess() is not None

    def ready_count(self, *, with_uncommitted: bool = False) -> int:
        """Without those that are due out."""
        length_max = self._settings.max_length if self.drops_head else None
        uncommitted = sum(map(len, self._backlog.uncommitted)) if with_uncommitted else 0
        return min(self._backlog.count + uncommitted, ALL if length_max is None else length_max)

    # Expiry

    def next_live_run(self) -> Run | None:
        backlog = self._backlog
        while (run := backlog.next_run()) and backlog.may_expire:
            (lane, source, count), now_ms = run, self._context.scheduler.unix_ms
            count = min(count, EXPIRED_AT_ONCE_MAX)
            if live := source.count_by_expiry(count, now_ms, backlog.ttl_ms, expired=False):
                return lane, source, live
            if not self._drop_expired(source, now_ms):
                return None
        return run

    def _drop_expired(self, source: Batch, now_ms: int) -> int:
        if not self._may_discard():
            return 0
        count = source.count_by_expiry(EXPIRED_AT_ONCE_MAX, now_ms, self._backlog.ttl_ms, expired=True)
        self.discard(source.take(count), "expired")
        return count

    def expire(self) -> bool:
        """Returns whether a timer is set."""
        backlog, now_ms = self._backlog, self._context.scheduler.unix_ms
        soonest_ms, self._is_expiring = NEVER, False
        for lane in backlog.lanes:
            dropped = 0
            # Consumers have had their chance, so what is due in this very millisecond goes too.
            while (deadline_ms := lane.first_deadline_ms(backlog.ttl_ms)) <= now_ms and (
                count := self._drop_expired(lane.returned or lane.fresh, now_ms + 1)
            ):
                dropped += count
            if deadline_ms > now_ms:
                soonest_ms = min(soonest_ms, deadline_ms)
                continue
            # Reading the first from disk, or the end of the congestion, wakes us again.
            self._is_expiring = True
            if self._may_discard():
                lane.load(ALL if dropped or deadline_ms else 1)
        if soonest_ms < self._timer_ms:
            if self._timer:
                self._timer.cancel()
            self._timer_ms = soonest_ms
            self._timer = self._context.scheduler.later((soonest_ms - now_ms) / 1000, self._on_timer)
        return self._timer is not None

    def _on_timer(self) -> None:
        self._timer, self._timer_ms = None, NEVER
        self._wake()

    # Those who wait for the dying

    @property
    def has_letters_to_come(self) -> bool:
        """Some of the ready messages are owed to the dead-letter exchange."""
        return self._settings.dead_letter_exchange is not None and (self.is_overdue or self._is_expiring)

    def caught_up(self) -> Future[None]:
        return self._when(lambda: not self.has_letters_to_come)

    def flushed(self) -> Future[None]:
        """Resolves once the letters so far are with their targets, or parked."""
        letters = self.letters
        goal = letters.added if letters else 0
        return self._when(lambda: not letters or letters.finished >= goal)

    def _when(self, condition: Callable[[], bool]) -> Future[None]:
        """It does not wait for letters that are stuck: a purge is how room is made on a full disk."""
        met: Future[None] = Future()
        if condition() or (self.letters and self.letters.is_stuck):
            met.resolve(None)
        else:
            self._watchers, self.is_awaited = (*self._watchers, (condition, met)), True
        return met

    def _is_behind(self) -> bool:
        return not self._context.stopping and (
            self.is_overdue or bool(self.letters and self.letters.is_behind)
        )

    def _departed(self) -> int:
        return self._counters.discarded - (self.letters.added - self.letters.finished if self.letters else 0)

    def confirm(self, receipt: Receipt, refused_tags: Sequence[int], *, for_letters: bool) -> None:
        """Letters are not slowed as publishers are, or two queues that feed each other would both wait."""
        arrived, answer = self._counters.published + self._refused, self._backlog.storage.confirm
        pacing = self._pacing = self._pacing or Pacing(self._context.scheduler, arrived)
        if for_letters and self._refused and self._is_congested():
            pacing.hold_letters(partial(answer, receipt, refused_tags))
        elif not for_letters and self._is_behind():
            pacing.hold(partial(answer, receipt, refused_tags), arrived, self._departed())
        else:
            pacing.arrived = arrived
            return answer(receipt, refused_tags)
        self.is_awaited = True
        return None

    def review(self, *, is_over: bool = False) -> None:
        """An answer may bring new work at once, so nothing here counts on the state before it."""
        watchers, self._watchers, self.is_awaited = self._watchers, (), False
        if pacing := self._pacing:
            if is_over or not self._is_congested():
                pacing.release_letters()
            pacing.release(ALL if is_over or not self._is_behind() else self._departed())
        for condition, met in watchers:
            if is_over or condition() or (self.letters and self.letters.is_stuck):
                met.resolve(None)
            else:
                self._watchers += ((condition, met),)
        self.is_awaited = bool(self._watchers or (self._pacing and self._pacing.is_holding))
