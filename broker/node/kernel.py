"""The oldest kernel that a node runs on."""

import os
import re
from typing import Final

from broker.process.errors import StartError

OLDEST_KERNEL: Final = (4, 14)


def require_kernel() -> None:
    release = os.uname().release
    if tuple(map(int, re.findall("[0-9]+", release)[:2])) < OLDEST_KERNEL:
        oldest = ".".join(map(str, OLDEST_KERNEL))
        raise StartError(
            f"this is Linux {release}, and Leveret needs {oldest} or newer: an older kernel may report "
            "a failed write as synced, and a confirmed message would be lost"
        )
