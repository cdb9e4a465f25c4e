"""Makes the shared memory and the doorbells of a link."""

import mmap
import os
from typing import Final

import posix_ipc

# Three nodes must fit the 64 MiB of /dev/shm that a container has.
NODE_TOTAL_SIZE: Final = 16 << 20
LINK_SIZE_MAX: Final = 4 << 20
STORES: Final = 2


def link_size(workers: int) -> int:
    links = workers * (workers - 1) // 2 + workers * STORES
    pages = min(LINK_SIZE_MAX, NODE_TOTAL_SIZE // links) // mmap.PAGESIZE
    return max(pages, 2) * mmap.PAGESIZE


def create_link(size: int) -> list[int]:
    """The descriptors that `RingLink` takes. The memory has no name, so it goes with its last user."""
    memory = posix_ipc.SharedMemory(None, posix_ipc.O_CREX, mode=0o600)
    memory.unlink()
    try:
        os.posix_fallocate(memory.fd, 0, size)  # A full /dev/shm is an error now, not a SIGBUS later.
    except OSError:
        memory.close_fd()
        raise
    return [memory.fd, *(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC) for _ in range(2))]
