"""Looks at a queue's ready messages, wherever they are, and changes nothing.

The queue goes on working meanwhile, so a place in a lane is kept as a log index and not as a position.
"""

from collections.abc import Callable
from typing import Final

from broker.amqp.errors import PreconditionFailed
from broker.native.batch import ALL, REDELIVERED, Batch
from broker.queues.lane import Lane
from broker.queues.queue import MessageQueue
from broker.queues.storage import QueueStorage

PASSED_ON_DISK_SIZE_MAX: Final = 1 << 30  # What lies before the offset on disk must be read to be counted.


async def browse(queue: MessageQueue, offset: int, count: int, show: Callable[[Batch], bool]) -> None:
    """Calls `show` for each message, which is first in the batch, until it returns False."""
    passed_size = 0
    for lane in list(queue.backlog.lanes):
        if offset >= lane.count:
            offset -= lane.count
            continue
        index, offset = _pass_in_memory(lane, offset)
        while count and index < lane.next_index and not queue.removed:
            piece, index = await _piece_from(lane, queue.storage, index, offset + count)
            passed = min(offset, len(piece))
            offset, passed_size = offset - passed, passed_size + piece.drop(passed)
            if offset and passed_size > PASSED_ON_DISK_SIZE_MAX:
                raise PreconditionFailed("the offset lies more than 1 GiB into the messages on disk")
            while piece and count:
                count = count - 1 if show(piece) else 0
                piece.drop(1)


def _pass_in_memory(lane: Lane, offset: int) -> tuple[int, int]:
    """The index to go on from, and what is left of the offset."""
    index = 0
    for entries in (lane.returned, lane.fresh):
        if passed := min(offset, len(entries)):
            index, offset = entries.entry(passed - 1).log_index + 1, offset - passed
    return index, offset


async def _piece_from(lane: Lane, storage: QueueStorage, index: int, count_max: int) -> tuple[Batch, int]:
    """Copies of the next messages from `index` on, and the index after them."""
    piece = Batch()
    for entries in (lane.returned, lane.fresh):
        if entries.copy_to(piece, entries.count_below(index), count_max):
            return await _with_bodies(piece, storage, count_max)
    frontier = ALL
    unread = [(store, max(index, spill.next_index), spill.end_index) for store, spill in lane.spills.items()]
    for spill in lane.spills.values():
        loaded = Batch()
        spill.loaded.copy_to(loaded, spill.loaded.count_below(index))
        loaded.merge_into(piece)
    for store, first, end in unread:
        if first < end:
            loaded, next_index = await storage.read(store, first, end, count_max)
            loaded.mark(REDELIVERED, below_index=lane.redelivered_below)
            loaded.merge_into(piece)
            frontier = min(frontier, next_index if next_index < end else ALL)
    return piece.take(piece.count_below(frontier)), frontier


async def _with_bodies(piece: Batch, storage: QueueStorage, count_max: int) -> tuple[Batch, int]:
    front = piece.entry()
    if not piece.count_within(1, ALL):
        store = storage.store_with(front.flags)
        end = piece.entry(len(piece) - 1).log_index + 1
        loaded, next_index = await storage.read(store, front.log_index, end)
        piece.fill(loaded, store.flag, front.log_index, next_index)  # Drops those settled meanwhile.
    whole = piece.take(piece.count_within(count_max, ALL))
    return whole, (whole.entry(len(whole) - 1) if whole else front).log_index + 1
