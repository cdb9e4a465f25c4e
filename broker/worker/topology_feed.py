"""A worker's end of the feed of topology. See `broker.calls.topology_feed`."""

import os
from collections.abc import Callable
from typing import Final

import msgspec

from broker.calls.topology_feed import FollowFeed, ReadFeed
from broker.definitions.records import Change, Queue
from broker.ipc.control import ControlChannel
from broker.ipc.framing import ON_HOST
from broker.native.broadcast import Broadcast
from broker.process.turns import TurnLoop

_CHANGES: Final = msgspec.msgpack.Decoder(Change)


class FeedReader:
    def __init__(
        self, worker: int, host: Callable[[list[Queue]], None], apply: Callable[[list[Change]], None]
    ) -> None:
        """`host` and `apply` are what the calls Host and Apply do."""
        self._worker, self._host, self._apply = worker, host, apply
        self._feed: Broadcast | None = None
        self._position = 0

    def serve(self, control: ControlChannel, loop: TurnLoop) -> None:
        def follow(call: FollowFeed) -> None:
            (fd,) = control.fds
            self._feed, self._position = Broadcast(fd), call.position
            os.close(fd)
            loop.after_each_poll(self.catch_up)
            control.before_handling(self.catch_up)  # That socket is read later in the turn.

        control.serve(FollowFeed, follow)
        control.serve(ReadFeed, lambda _: None)

    def catch_up(self) -> None:
        """Whoever reads a descriptor in the middle of a turn must call this before acting on what came."""
        if not self._feed or (end := self._feed.end()) == self._position:
            return
        frames, self._position = self._feed.read(self._position, end), end
        changes = list(map(_CHANGES.decode, ON_HOST.take(frames)))
        added = (change.record for change in changes if not change.removed)
        self._host([one for one in added if isinstance(one, Queue) and one.owner == self._worker])
        self._apply(changes)
