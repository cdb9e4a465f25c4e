"""Starts and ends child processes.

A node's first children are forked before trio runs, from a process that has done the imports, so
they share its memory. The supervisor cannot fork safely after that, so later ones are new interpreters.
"""

import gc
import os
import signal
import socket
import sys
from typing import Final

import trio

from broker.process import startup

REAP_POLL_S: Final = 0.002


class Process:
    def __init__(self, pid: int, control: socket.socket) -> None:
        self.pid = pid
        self.control = control

    def kill(self) -> None:
        """Only before `reap`. Until then the pid cannot pass to another process."""
        os.kill(self.pid, signal.SIGKILL)

    async def reap(self) -> str:
        """Returns how it ended. It has been killed, so the wait is short."""
        while not (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            await trio.sleep(REAP_POLL_S)
        code = os.waitstatus_to_exitcode(ended[1])
        return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"


class Launcher:
    def __init__(self, lock_fd: int) -> None:
        """Children hold the data directory's lock too, so it lasts until the last of them is dead."""
        self._lock_fd = lock_fd
        self._forked: list[Process] = []

    def fork_ahead(self, count: int) -> None:
        gc.collect()
        gc.freeze()  # The collector would otherwise write to every object, and so copy every page.
        supervisor = os.getpid()
        for _ in range(count):
            ours, theirs = socket.socketpair()
            if not (pid := os.fork()):
                _close_all_but(theirs.fileno(), self._lock_fd)
                startup.main(theirs.detach(), supervisor)
            theirs.close()
            self._forked.append(Process(pid, ours))

    def launch(self) -> Process:
        if self._forked:
            return self._forked.pop(0)
        ours, theirs = socket.socketpair()
        with theirs:
            pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-P", "-m", startup.__name__, str(theirs.fileno()), str(os.getpid())],
                os.environ,
                # Duplicating a descriptor onto itself lets the new program keep it.
                file_actions=[(os.POSIX_SPAWN_DUP2, fd, fd) for fd in (theirs.fileno(), self._lock_fd)],
                setsigmask=startup.SUPERVISOR_SIGNALS,
            )
        return Process(pid, ours)


def _close_all_but(*kept: int) -> None:
    """Their numbers stay taken, since inherited objects still name them and may close them."""
    null = os.open(os.devnull, os.O_RDONLY)
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd not in (null, *kept):
            os.dup2(null, fd, inheritable=False)
