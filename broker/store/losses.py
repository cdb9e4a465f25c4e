"""What missing or damaged files have cost. It is kept until the operator accepts it."""

from typing import Final

import msgspec

from broker.ipc.store_protocol import LANE_BITS

FILES_NAMED: Final = 20


class Losses(msgspec.Struct):
    queues: dict[int, int] = {}  # Messages, by queue id.
    files: list[str] = []  # The first few that were missing or damaged.
    # False if a file is gone whose content nothing recorded in full. Any queue may then have lost more.
    is_exact: bool = True

    def __bool__(self) -> bool:
        return bool(self.files)

    def add(self, log: int, count: int) -> None:
        queue = log >> LANE_BITS
        self.queues[queue] = self.queues.get(queue, 0) + count

    def blame(self, name: str) -> None:
        if name not in self.files and len(self.files) < FILES_NAMED:
            self.files.append(name)
