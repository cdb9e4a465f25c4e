"""The supervisor's end of the feed of topology. See `broker.calls.topology_feed`."""

import os
import weakref
from typing import Final

import trio

from broker.amqp.errors import ResourceError
from broker.bounds import BOUNDS
from broker.calls.topology_feed import FollowFeed, ReadFeed
from broker.definitions.records import Binding, Change, Exchange, Queue
from broker.ipc.framing import ON_HOST
from broker.ipc.rings import create_shared_memory
from broker.ipc.trio_control import TrioControl, gather
from broker.native.broadcast import Broadcast
from broker.node.children import Child
from broker.node.mode import RunningNode
from broker.process.errors import StartError

FEED_SIZE: Final = 64 << 10
WAKE_AFTER_S: Final = 0.1  # A new queue's owner may sleep, and must count the time in which it is unused.


class FeedWriter:
    def __init__(self, app: RunningNode) -> None:
        """Raises StartError."""
        self._app = app
        try:
            self._fd = create_shared_memory(FEED_SIZE)
        except ResourceError as error:
            raise StartError(error.reason) from error
        weakref.finalize(self, os.close, self._fd)
        self._feed = Broadcast(self._fd)
        self._followers = weakref.WeakSet[TrioControl]()
        self._read_by_all = 0  # A position.
        self._unread_count = 0  # Of the changes from there on.
        self._to_wake: set[Child] = set()
        self._has_one_to_wake = trio.Event()

    async def run(self) -> None:
        while True:
            await self._has_one_to_wake.wait()
            await trio.sleep(WAKE_AFTER_S)
            self._app.tell(self._to_wake, ReadFeed())
            self._to_wake, self._has_one_to_wake = set(), trio.Event()

    async def spread(self, changes: list[Change]) -> bool:
        """With the registry's `settled` held. False for changes that must go as calls instead."""
        if len(changes) > BOUNDS.slice_count:
            return False
        if not all(isinstance(change.record, Exchange | Queue | Binding) for change in changes):
            return False
        if len(data := b"".join(map(ON_HOST.pack, changes))) > self._feed.capacity:
            return False
        await self._add_followers()
        if not self._has_room(len(data), len(changes)):
            await self._app.ask_workers(ReadFeed())
            self._read_by_all, self._unread_count = self._feed.end(), 0
        self._feed.write(data)
        self._unread_count += len(changes)
        if owners := self._owners(changes, removed=False):
            self._to_wake |= owners
            self._has_one_to_wake.set()
        # Deleting a queue cancels its consumers and frees its messages, which must not wait for a wake-up.
        await gather(self._app.tell(self._owners(changes, removed=True), ReadFeed()))
        return True

    def _owners(self, changes: list[Change], *, removed: bool) -> set[Child]:
        records = (change.record for change in changes if change.removed == removed)
        return {self._app.workers[one.owner or 0] for one in records if isinstance(one, Queue)}

    async def _add_followers(self) -> None:
        """A worker that has just started was given the whole catalog."""
        controls = (worker.control for worker in self._app.workers)
        if new := [control for control in controls if control and control not in self._followers]:
            self._followers.update(new)
            await gather(control.channel.call(FollowFeed(self._feed.end()), [self._fd]) for control in new)

    def _has_room(self, size: int, count: int) -> bool:
        """A worker takes all that it lacks in one turn, so that is kept to one slice."""
        fits = self._feed.end() + size - self._read_by_all <= self._feed.capacity
        return fits and self._unread_count + count <= BOUNDS.slice_count
