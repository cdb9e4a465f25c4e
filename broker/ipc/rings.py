"""Sizes a node's links, and makes the shared memory, doorbells and sockets of each."""

import errno
import mmap
import os
import shutil
import socket
from typing import Final, NamedTuple

import posix_ipc

from broker.amqp.errors import ResourceError

# Three nodes must fit the 64 MiB of /dev/shm that a container has.
NODE_SIZE_MIN: Final = 16 << 20
# A node with many workers takes more, but only a small part of what there is.
WORKER_SIZE: Final = 4 << 20
FREE_SHARE: Final = 1 / 4
MEMORY_SHARE: Final = 1 / 64
LINK_SIZE_MIN: Final = 2 * mmap.PAGESIZE
LINK_SIZE_MAX: Final = 4 << 20
STORES: Final = 2


class LinkSizes(NamedTuple):
    persistent: int  # Between a worker and msg_store_persistent.
    other: int


def node_size(workers: int, total_memory: int) -> int:
    try:
        free = shutil.disk_usage("/dev/shm").free
    except OSError:
        free = 0  # Making the first link says what is wrong.
    allowed = min(free * FREE_SHARE, total_memory * MEMORY_SHARE)
    return max(NODE_SIZE_MIN, min(workers * WORKER_SIZE, int(allowed)))


def link_sizes(workers: int, total: int) -> LinkSizes:
    """The pairs of workers grow with the square of their number, and would leave the store next to
    nothing. But all of a worker's persistent messages go down one link, so those keep about a third."""
    others = workers * (workers - 1) // 2 + workers
    other = _fitted(total / (others + workers * max(1, workers / 4)))
    return LinkSizes(_fitted((total - others * other) / workers), other)


def _fitted(size: float) -> int:
    return max(LINK_SIZE_MIN, min(LINK_SIZE_MAX, int(size // mmap.PAGESIZE) * mmap.PAGESIZE))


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
            f"A node needs {NODE_SIZE_MIN >> 20} MiB, and up to as much again while it restarts a process. "
            "Enlarge it, in Docker with --shm-size"
        ) from error
    return int(memory.fd)


def create_link(size: int) -> list[int]:
    """The descriptors that `RingLink` takes."""
    fds = [create_shared_memory(size)]
    for end in socket.socketpair(type=socket.SOCK_SEQPACKET):
        fds += os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), end.detach()
    return fds
