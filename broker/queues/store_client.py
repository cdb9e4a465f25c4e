"""A worker's end of its link to one message store. See `broker.ipc.store_protocol`."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from broker.bounds import BOUNDS
from broker.ipc.store_protocol import LANE_BITS, LOG_SUMMARY, READ_LIMITS, FromStore, RecordSink, ToStore
from broker.native.batch import Batch
from broker.scheduling import Future, spawn


class LogSummary(NamedTuple):
    log: int
    end_index: int
    messages: int
    size: int
    body_size: int


class Loaded(NamedTuple):
    entries: Batch
    next_index: int


class StoreClient:
    def __init__(self, flag: int) -> None:
        self.flag = flag  # What marks an entry as being in this store.
        self.failing = False
        self.has_met_damage = False  # Any change may have been lost, a settle too.
        self.resumed = Future[None]()  # The next time that it stops failing.
        self.on_damaged: Callable[[int], object] = lambda queue_id: None
        self.on_restarted: Callable[[], object] = lambda: None
        self.sequence = 0
        self.safe_sequence = 0
        self._sink: RecordSink | None = None
        self._unsafe: deque[tuple[int, ToStore, int, Batch | bytes]] = deque()
        self._waiters: deque[tuple[int, Callable[[bool], object]]] = deque()
        self._questions: dict[int, tuple[tuple[Any, ...], Future[Any]]] = {}
        self._question_numbers = itertools.count(1)
        self._reads = 0
        self._read_turns: deque[Future[None]] = deque()
        self._outgoing = Batch()

    def connect(self, sink: RecordSink) -> None:
        """To a store that has just started, and may have missed anything that it did not call safe."""
        earlier, self._sink = self._sink, sink
        self.failing = False
        for change in self._unsafe:
            self._send_change(*change)
        for record, _ in self._questions.values():
            sink.send(*record)
        if earlier:
            self.on_restarted()
            self._resume()

    def _resume(self) -> None:
        resumed, self.resumed = self.resumed, Future()
        resumed.resolve(None)

    def change(self, operation: ToStore, subject: int, content: Batch | bytes = b"") -> int:
        """Keeps `content`. Returns the change's sequence number."""
        self.sequence += 1
        self._unsafe.append((self.sequence, operation, subject, content))
        self._send_change(self.sequence, operation, subject, content)
        return self.sequence

    def _send_change(self, sequence: int, operation: ToStore, subject: int, content: Batch | bytes) -> None:
        if not self._sink:
            return
        if isinstance(content, bytes):
            self._sink.send(operation, sequence, subject, 0, 0, content)
        else:
            content.copy_to(self._outgoing)
            self._sink.send_entries(operation, sequence, subject, self._outgoing)

    def when_safe(self, sequence: int, callback: Callable[[bool], object]) -> None:
        """Calls back with False if the store begins to fail first."""
        if sequence <= self.safe_sequence or self.failing:
            callback(sequence <= self.safe_sequence)
        else:
            self._waiters.append((sequence, callback))

    def sync(self) -> Future[bool]:
        synced: Future[bool] = Future()
        self.when_safe(self.change(ToStore.BARRIER, 0), synced.resolve)
        return synced

    def open(self, queue_id: int) -> Future[list[LogSummary]]:
        return self._ask(ToStore.OPEN, queue_id)

    def inventory(self, queue_id: int) -> Future[bytes]:
        return self._ask(ToStore.INVENTORY, queue_id)

    def read(self, log: int, first: int, end: int, count_max: int, size_max: int) -> Future[Loaded]:
        return spawn(self._read(log, first, end, READ_LIMITS.pack(count_max, size_max)))

    async def _read(self, log: int, first: int, end: int, limits: bytes) -> Loaded:
        if self._reads == BOUNDS.reads:
            self._read_turns.append(Future())
            await self._read_turns[-1]
        self._reads += 1
        loaded: Loaded = await self._ask(ToStore.READ, log, first, end, limits)
        self._reads -= 1
        if self._read_turns:
            self._read_turns.popleft().resolve(None)
        return loaded

    def _ask(self, operation: ToStore, *arguments: Any) -> Future[Any]:
        number = next(self._question_numbers)
        record: tuple[Any, ...] = (operation, number, *arguments)
        answer: Future[Any] = Future()
        self._questions[number] = (record, answer)
        if self._sink:
            self._sink.send(*record)
        return answer

    def on_record(
        self, operation: int, number: int, next_index: int, payload: bytes, entries: Batch, count: int
    ) -> None:
        """`number` is that of a change, a question or a log. Takes `count` from the front of `entries`."""
        if operation == FromStore.SAFE:
            self.safe_sequence = number
            while self._unsafe and self._unsafe[0][0] <= number:
                self._unsafe.popleft()
            while self._waiters and self._waiters[0][0] <= number:
                self._waiters.popleft()[1](True)
        elif operation == FromStore.LOADED:
            self._questions.pop(number)[1].resolve(Loaded(entries.take(count), next_index))
        elif operation == FromStore.INVENTORIED:
            self._questions.pop(number)[1].resolve(payload)
        elif operation == FromStore.DAMAGED:
            self.has_met_damage = True
            self.on_damaged(number >> LANE_BITS)
        elif operation == FromStore.STARTED_DAMAGED:
            self.has_met_damage = True
        elif operation == FromStore.OPENED:
            summaries = [LogSummary(*one) for one in LOG_SUMMARY.iter_unpack(payload)]
            self._questions.pop(number)[1].resolve(summaries)
        else:
            self.failing = operation == FromStore.FAILING
            while self.failing and self._waiters:
                sequence, callback = self._waiters.popleft()
                callback(sequence <= self.safe_sequence)
            if not self.failing:
                self._resume()
