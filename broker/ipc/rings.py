"""Makes the shared memory and the doorbells of a link."""

import errno
import mmap
import os
from typing import Final

import posix_ipc

from broker.amqp.errors import ResourceError

# Three nodes must fit the 64 MiB of /dev/shm that a container has.
NODE_TOTAL_SIZE: Final = 16 << 20
LINK_SIZE_MAX: Final = 4 << 20
STORES: Final = 2


def link_size(workers: int) -> int:
    links = workers * (workers - 1) // 2 + workers * STORES
    pages = min(LINK_SIZE_MAX, NODE_TOTAL_SIZE // links) // mmap.PAGESIZE
    return max(pages, 2) * mmap.PAGESIZE


def create_shared_memory(size: int) -> int:
    """A descriptor. The memory has no name, so it goes with its last user. Raises ResourceError."""
    try:
        memory = posix_ipc.SharedMemory(None, posix_ipc.O_CREX, mode=0o600)
    except (posix_ipc.Error, OSError) as error:
        raise ResourceError(
            f"cannot make shared memory in /dev/shm, which must be writable: {error}"
        ) from error
    memory.unlink()
    try:
        os.posix_fallocate(memory.fd, 0, size)  # A full /dev/shm is an error now, not a SIGBUS later.
    except OSError as error:
        room = os.fstatvfs(memory.fd)
        memory.close_fd()
        if error.errno != errno.ENOSPC:
            raise ResourceError(f"cannot reserve shared memory in /dev/shm: {error.strerror}") from error
        raise ResourceError(
            f"/dev/shm is too small, or full: it holds {room.f_blocks * room.f_frsize / 2**20:,.1f} MiB. "
            f"A node needs up to {NODE_TOTAL_SIZE >> 20} MiB, and as much again while it restarts a process. "
            "Enlarge it, in Docker with --shm-size"
        ) from error
    return int(memory.fd)


def create_link(size: int) -> list[int]:
    """The descriptors that `RingLink` takes."""
    return [create_shared_memory(size), *(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC) for _ in range(2))]
