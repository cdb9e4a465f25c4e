"""Timers, deferred calls and small coroutines that run inside a worker's turn.

A pass through trio costs more than delivering a hundred messages, and an answer from a queue must
be acted on before the deliveries that follow it. So a Future resumes its waiter at once, on the
resolver's stack. The scheduler is told the time, which lets tests choose it.
"""

import contextlib
import heapq
import itertools
import math
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")


class Future(Generic[T]):
    __slots__ = ("_callbacks", "_value", "done", "error")

    def __init__(self) -> None:
        self.done = False
        self.error: Exception | None = None
        self._value: T | None = None
        self._callbacks: list[Callable[[], object]] = []

    def resolve(self, value: T) -> None:
        self._value, self.done = value, True
        callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()

    def fail(self, error: Exception) -> None:
        self.error = error
        self.resolve(cast(T, None))

    def result(self) -> T:
        if self.error:
            raise self.error
        return cast(T, self._value)

    def then(self, callback: Callable[[], object]) -> None:
        if self.done:
            callback()
        else:
            self._callbacks.append(callback)

    def __await__(self) -> Generator["Future[T]", None, T]:
        if not self.done:
            yield self
        return self.result()


def resolved(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.resolve(value)
    return future


def all_done(futures: Iterable[Future[Any]]) -> Future[None]:
    """Whether they fail or not."""

    async def wait() -> None:
        for future in list(futures):
            with contextlib.suppress(Exception):
                await future

    return spawn(wait())


def spawn(
    coroutine: Coroutine[Future[Any], None, T], expected: type[Exception] | tuple[type[Exception], ...] = ()
) -> Future[T]:
    """Runs it as far as it goes now. An `expected` error fails the result; any other is raised."""
    outcome: Future[T] = Future()
    _resume(coroutine, expected, outcome)
    return outcome


def _resume(
    coroutine: Coroutine[Future[Any], None, T],
    expected: type[Exception] | tuple[type[Exception], ...],
    outcome: Future[T],
) -> None:
    try:
        awaited = coroutine.send(None)
    except StopIteration as stop:
        value = stop.value
    except expected as error:
        return outcome.fail(error)
    else:
        return awaited.then(lambda: _resume(coroutine, expected, outcome))
    return outcome.resolve(value)


def slices(items: Iterable[T], count: int) -> Iterator[list[T]]:
    rest = iter(items)
    while piece := list(itertools.islice(rest, count)):
        yield piece


class Timer:
    __slots__ = ("_scheduler", "callback")

    def __init__(self, scheduler: "Scheduler", callback: Callable[[], object]) -> None:
        self._scheduler = scheduler
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        if self.callback:
            self.callback = None
            self._scheduler._note_cancelled()


class Scheduler:
    def __init__(self) -> None:
        self.elapsed_s = 0.0  # Monotonic.
        self.unix_ms = 0
        self.turn = 0
        self.deferred: list[Callable[[], object]] = []
        # Runs a callback at the end of this turn, so that one call serves all that the turn brought.
        self.soon = self.deferred.append
        self._timers: list[tuple[float, int, Timer]] = []
        self._cancelled = 0
        self._order = itertools.count()

    def later(self, delay_s: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(self, callback)
        heapq.heappush(self._timers, (self.elapsed_s + delay_s, next(self._order), timer))
        return timer

    def sleep(self, delay_s: float) -> Future[None]:
        woken: Future[None] = Future()
        self.later(delay_s, lambda: woken.resolve(None))
        return woken

    def next_turn(self) -> Future[None]:
        """A long job waits for this between its slices, so that other clients are served."""
        return self.sleep(1e-6)

    async def in_turns(self, items: Iterable[T], count: int, visit: Callable[[T], object]) -> None:
        """Visits `count` in each turn, the first of them at once."""
        for number, piece in enumerate(slices(items, count)):
            if number:
                await self.next_turn()
            for item in piece:
                visit(item)

    @property
    def next_deadline_s(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def run_due(self) -> float:
        """Returns the next deadline."""
        timers = self._timers
        while timers and timers[0][0] <= self.elapsed_s:
            timer = heapq.heappop(timers)[2]
            if timer.callback:
                callback, timer.callback = timer.callback, None
                callback()
            else:
                self._cancelled -= 1
        deferred = self.deferred
        for callback in deferred:  # It grows while we go.
            callback()
        deferred.clear()
        self.turn += 1
        return timers[0][0] if timers else math.inf

    def _note_cancelled(self) -> None:
        self._cancelled += 1
        if self._cancelled > 64 + len(self._timers) // 2:
            self._timers[:] = [item for item in self._timers if item[2].callback]
            heapq.heapify(self._timers)
            self._cancelled = 0
