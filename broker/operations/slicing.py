"""Long listings are made in slices, since the supervisor also answers every client's declares."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Final, TypeVar

import trio

from broker.bounds import BOUNDS
from broker.scheduling import slices

T = TypeVar("T")
R = TypeVar("R")

NEVER: Final = 2**30
PAUSE_S: Final = 0.002  # A mere checkpoint would let a declare take only one of its many steps.


async def map_in_slices(
    make: Callable[[T], R | None], items: Iterable[T], count: int = BOUNDS.slice_count
) -> list[R]:
    """Leaves out those for which it gives None."""
    made: list[R] = []
    with _no_full_collection():
        for number, piece in enumerate(slices(list(items), count)):
            if number:
                await trio.sleep(PAUSE_S)
            made += (one for one in map(make, piece) if one is not None)
    return made


@contextlib.contextmanager
def _no_full_collection() -> Iterator[None]:
    """It would visit every row made so far. Of listings that overlap, the first to begin sees to it."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, NEVER)
    try:
        yield
    finally:
        if old != NEVER:
            gc.set_threshold(young, middle, old)
