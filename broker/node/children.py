"""Keeps one child process running."""

import logging
from collections.abc import Awaitable, Callable
from typing import Final

import trio

from broker.amqp.errors import AmqpError
from broker.calls import protocol
from broker.ipc.control import PeerGone
from broker.ipc.trio_control import TrioControl
from broker.node.processes import Launcher, Process
from broker.process.errors import CrashLoop, StartError

log = logging.getLogger("leveret.node")

CRASHES_MAX: Final = 5  # Of one child: within the window, or in a row before it has served.
CRASH_WINDOW_S: Final = 10.0
LAUNCH_RETRY_S: Final = 1.0


class Child:
    """A place in the node, such as worker 1, which one process after another fills."""

    def __init__(self, role: str, number: int, set_up: Callable[["Child"], Awaitable[None]]) -> None:
        self.role, self.number = role, number
        self.name = protocol.process_name(role, number)
        self.process: Process | None = None
        self.control: TrioControl | None = None  # Set once the process may be called by anyone.
        self.starting_control: TrioControl
        self.restarts = 0
        self.ready = trio.Event()  # Its first process has been set up.
        self._set_up = set_up
        self._failed_starts = 0

    def open_to_calls(self) -> None:
        """Until now only its set-up has called it."""
        self.control = self.starting_control

    async def keep_running(self, launcher: Launcher, boot: Callable[["Child"], protocol.Boot]) -> None:
        crashes: list[float] = []
        while True:
            ending = await self._run_once(launcher, boot)
            now = trio.current_time()
            crashes = [at for at in crashes if now - at < CRASH_WINDOW_S] + [now]
            if (count := max(len(crashes), self._failed_starts)) > CRASHES_MAX:
                when = f"within {CRASH_WINDOW_S:.0f} s" if count == len(crashes) else "while starting"
                raise CrashLoop(
                    f"{self.name} ended {count} times {when} "
                    f"(the last time it {ending}), so the node stops; its log has the causes"
                )
            log.error("%s %s, and is started again", self.name, ending)
            self.restarts += 1

    async def _run_once(self, launcher: Launcher, boot: Callable[["Child"], protocol.Boot]) -> str:
        self._failed_starts += 1  # Until it is set up.
        try:
            process = self.process = launcher.launch()
        except OSError as error:
            await trio.sleep(LAUNCH_RETRY_S)
            return f"could not be launched: {error.strerror}"
        try:
            await trio.to_thread.run_sync(_send_boot, process, boot(self), abandon_on_cancel=True)
            control = self.starting_control = TrioControl(process.control)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._prepare)
                await control.run()
                nursery.cancel_scope.cancel()
        finally:
            self.process = self.control = None
            process.kill()
            with trio.CancelScope(shield=True):
                ending = await process.reap()
        return ending

    async def _prepare(self) -> None:
        try:
            await self._set_up(self)
        except PeerGone:
            return
        except (AmqpError, OSError) as error:
            raise StartError(f"{self.name} cannot start: {error}") from error
        self._failed_starts = 0
        self.ready.set()


def _send_boot(process: Process, boot: protocol.Boot) -> None:
    try:
        protocol.send_boot(process.control, boot)
    except ConnectionError:
        return  # It has died already, which reading will show.
