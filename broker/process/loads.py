"""How many connections each worker has, in memory that acceptors and workers share.

Each cell has one writer. Sockets on their way count too, or a burst would all go to one worker.
"""

import mmap
import os
from typing import Final

from broker.amqp.errors import ResourceError
from broker.ipc.rings import create_shared_memory
from broker.process.errors import StartError

_OPEN, _TAKEN, _HANDED = range(3)
_CELL_SIZE: Final = 8
ROW_CELLS: Final = _HANDED + 64  # There are at most as many acceptors as workers.


def create_load_table(workers: int) -> int:
    try:
        return create_shared_memory(workers * ROW_CELLS * _CELL_SIZE)
    except ResourceError as error:
        raise StartError(error.reason) from error


class LoadTable:
    def __init__(self, fd: int) -> None:
        """Takes over `fd`."""
        cells = memoryview(mmap.mmap(fd, 0)).cast("q")
        os.close(fd)
        self._rows = [cells[at : at + ROW_CELLS] for at in range(0, len(cells), ROW_CELLS)]

    def set_open(self, worker: int, connections: int) -> None:
        self._rows[worker][_OPEN] = connections

    def note_taken(self, worker: int) -> None:
        self._rows[worker][_TAKEN] += 1

    def note_handed(self, worker: int, acceptor: int) -> None:
        self._rows[worker][_HANDED + acceptor] += 1

    def loads(self) -> list[int]:
        return [row[_OPEN] - row[_TAKEN] + sum(row[_HANDED:]) for row in self._rows]

    def least_loaded_first(self) -> list[int]:
        loads = self.loads()
        return sorted(range(len(loads)), key=loads.__getitem__)
