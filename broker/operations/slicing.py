"""Long jobs go in slices, since the supervisor also answers every client's declares."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Final, TypeVar

import trio

T = TypeVar("T")
R = TypeVar("R")

NEVER: Final = 2**30
SLICE_S: Final = 0.004
PAUSE_S: Final = 0.002  # A mere checkpoint would let a declare take only one of its many steps.


async def map_in_slices(make: Callable[[T], R | None], items: Iterable[T]) -> list[R]:
    """Leaves out those for which it gives None. An iterator is advanced in the slices too, so what it
    reads must not change meanwhile. Any other collection is copied first."""
    made: list[R] = []
    until_s = time.monotonic() + SLICE_S
    with _no_full_collection():
        for item in items if isinstance(items, Iterator) else list(items):
            if (one := make(item)) is not None:
                made.append(one)
            if time.monotonic() > until_s:
                await trio.sleep(PAUSE_S)
                until_s = time.monotonic() + SLICE_S
    return made


@contextlib.contextmanager
def _no_full_collection() -> Iterator[None]:
    """It would visit every row made so far. Of jobs that overlap, the first to begin sees to it."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, NEVER)
    try:
        yield
    finally:
        if old != NEVER:
            gc.set_threshold(young, middle, old)
