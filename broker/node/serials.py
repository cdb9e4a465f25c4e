"""A worker's serial is the high bits of the ids that it gives to connections and consumers."""

import itertools
from typing import Final

from broker.calls import protocol
from broker.calls.queue_states import BOOT_BITS
from broker.front.context import LOCAL_ID_BITS
from broker.node.children import Child

# It is the boot number and then these bits, so that ids are unique in a cluster.
SERIAL_BITS: Final = 63 - LOCAL_ID_BITS - BOOT_BITS
SINGLE_NODE_BOOT: Final = 0  # No member has it, so a single node's ids stay good when it founds a cluster.
_numbers: Final = itertools.count()


class Serials:
    def __init__(self, boot: int) -> None:
        self._boot = boot
        self._by_worker: dict[int, int] = {}

    def next_for(self, child: Child) -> int:
        """One comes round again only after hundreds of restarts, when nothing names its last holder."""
        if child.role != protocol.WORKER:
            return 0
        serials = (self._boot << SERIAL_BITS | number % 2**SERIAL_BITS for number in _numbers)
        serial: int = next(one for one in serials if one and one not in self._by_worker.values())
        self._by_worker[child.number] = serial
        return serial
