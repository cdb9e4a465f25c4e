"""What missing or damaged files have cost. It is kept until the operator accepts it."""

from typing import Final

import msgspec

from broker.ipc.store_protocol import LANE_BITS, LAST_LANE, log_id

FILES_NAMED: Final = 20


class Losses(msgspec.Struct):
    queues: dict[int, int] = {}  # Messages, by queue id.
    files: list[str] = []  # The first few that were missing or damaged.
    # False if a file is gone whose content nothing recorded in full. Any queue may then have lost more.
    is_exact: bool = True
    # The part of `queues` that was in the last lane, where most queues keep a mark and no message.
    in_last_lane: dict[int, int] = {}

    def __bool__(self) -> bool:
        return bool(self.files)

    def add(self, log: int, count: int) -> None:
        queue = log >> LANE_BITS
        self.queues[queue] = self.queues.get(queue, 0) + count
        if log == log_id(queue, LAST_LANE):
            self.in_last_lane[queue] = self.in_last_lane.get(queue, 0) + count

    def blame(self, name: str) -> None:
        if name not in self.files and len(self.files) < FILES_NAMED:
            self.files.append(name)
