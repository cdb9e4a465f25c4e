"""What every child process does first, whatever its role."""

import ctypes
import logging
import os
import pkgutil
import select
import signal
import socket
import sys
from typing import Final, NoReturn

import trio
from setproctitle import setproctitle

from broker import logs
from broker.calls import protocol
from broker.ipc.control import ControlChannel
from broker.process import served_tls

log = logging.getLogger("leveret.node")

# Each is `async def run(boot, connected)`.
ENTRY_POINTS: Final = {
    protocol.WORKER: "broker.worker.process:run",
    protocol.ACCEPTOR: "broker.node.acceptor:run",
    protocol.PERSISTENT_STORE: "broker.node.store_process:run",
    protocol.TRANSIENT_STORE: "broker.node.store_process:run",
    protocol.MANAGEMENT: "broker.management.process:run",
}
# They reach a whole process group or cgroup. The supervisor stops its children itself, in order.
SUPERVISOR_SIGNALS: Final = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_PDEATHSIG: Final = 1


def blocking_channel(connected: socket.socket) -> ControlChannel:
    """For a process that trio does not drive. It may wait to send, since the supervisor always reads."""

    def finish_sending() -> None:
        writable = select.poll()
        writable.register(connected, select.POLLOUT)
        while not channel.flush():
            writable.poll()

    channel = ControlChannel(connected, finish_sending)
    serve_common_calls(channel)
    return channel


def serve_common_calls(channel: ControlChannel) -> None:
    channel.serve(protocol.SetLogLevel, lambda call: logs.set_level(call.level))
    channel.serve(protocol.UseTls, lambda call: served_tls.use(call.served))


def main(control_fd: int, supervisor_pid: int) -> NoReturn:
    status = 1
    try:
        for number in SUPERVISOR_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SUPERVISOR_SIGNALS)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == supervisor_pid:
            _run(socket.socket(fileno=control_fd))
        status = 0
    except BaseException:
        log.exception("this process failed")
    finally:
        logs.flush()
        os._exit(status)  # A forked child must not run the supervisor's clean-up.


def _run(connected: socket.socket) -> None:
    if not (boot := protocol.receive_boot(connected)):
        return
    setproctitle(f"leveret: {protocol.process_name(boot.role, boot.number)} ({boot.environment.node_name})")
    logs.configure(boot.settings, boot.environment)
    served_tls.use(boot.tls)
    trio.run(pkgutil.resolve_name(ENTRY_POINTS[boot.role]), boot, connected)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
