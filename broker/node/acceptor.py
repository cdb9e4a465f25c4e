"""The acceptor process: accepts, and hands each socket to the least loaded worker. It reads no AMQP."""

import logging
import socket
from typing import Final

import trio

from broker.calls import protocol
from broker.ipc.trio_control import TrioControl
from broker.process import startup
from broker.process.loads import LoadTable

log = logging.getLogger("leveret.node")

RETRY_S: Final = 0.05


async def run(boot: protocol.Boot, connected: socket.socket) -> None:
    control = TrioControl(connected)
    startup.serve_common_calls(control.channel)

    def begin(call: protocol.Accept) -> None:
        table_fd, *fds = control.channel.fds
        sockets = [socket.socket(fileno=fd) for fd in fds]
        for one in sockets:
            one.setblocking(False)
        acceptor = _Acceptor(
            boot.number, LoadTable(table_fd), sockets[: boot.workers], boot.settings.ranch_connection_max
        )
        for listener, tls in zip(sockets[boot.workers :], call.tls, strict=True):
            nursery.start_soon(acceptor.serve, listener, tls)

    async with trio.open_nursery() as nursery:
        control.channel.serve(protocol.Accept, begin)
        await control.run()
        nursery.cancel_scope.cancel()


class _Acceptor:
    def __init__(
        self, number: int, loads: LoadTable, inboxes: list[socket.socket], sockets_max: int | None
    ) -> None:
        self._number, self._loads, self._inboxes = number, loads, inboxes
        self._sockets_max = sockets_max

    async def serve(self, listener: socket.socket, tls: bool) -> None:
        while True:
            try:
                client, _ = listener.accept()
            except BlockingIOError:
                await trio.lowlevel.wait_readable(listener)
                continue
            except OSError as error:
                log.warning("cannot accept a connection: %s", error.strerror)
                await trio.sleep(RETRY_S)
                continue
            with client:
                while not self._hand_over(client, tls):
                    await trio.sleep(RETRY_S)  # The rest wait in the kernel's backlog.

    def _hand_over(self, client: socket.socket, tls: bool) -> bool:
        if self._sockets_max is not None and sum(self._loads.loads()) >= self._sockets_max:
            return False
        for worker in self._loads.least_loaded_first():
            try:
                socket.send_fds(self._inboxes[worker], [b"%c" % tls], [client.fileno()])
            except OSError:
                continue
            self._loads.note_handed(worker, self._number)
            return True
        return False
