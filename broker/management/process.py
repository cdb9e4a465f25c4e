"""The management process. It asks the supervisor for everything, and is never on a message's path."""

import gc
import socket
from typing import Any

import trio

from broker.calls import protocol
from broker.calls.operations import Perform
from broker.ipc.trio_control import TrioControl
from broker.management.monitor import Monitor
from broker.node.management_host import ReportFindings, ServeHttp
from broker.process import startup


async def run(boot: protocol.Boot, connected: socket.socket) -> None:
    control = TrioControl(connected)
    startup.serve_common_calls(control.channel)

    async def perform(operation: str, /, **arguments: Any) -> Any:
        return await control.ask(Perform(operation, arguments))

    monitor = Monitor(perform)

    def begin(call: ServeHttp) -> None:
        sockets = [socket.socket(fileno=fd) for fd in control.channel.fds]
        nursery.start_soon(monitor.run, boot.settings.collect_statistics_interval / 1000)
        nursery.start_soon(serve_http, call, sockets)

    async def serve_http(call: ServeHttp, sockets: list[socket.socket]) -> None:
        # The web stack costs memory and a moment of a core, which a node that nobody asks is spared.
        await _first_client(sockets)
        from broker.management import server

        gc.freeze()
        await server.serve(boot, call, sockets, perform, monitor)

    async with trio.open_nursery() as nursery:
        control.channel.serve(ServeHttp, begin)
        control.channel.serve(ReportFindings, lambda _: [one.row() for one in monitor.findings])
        await control.run()
        nursery.cancel_scope.cancel()


async def _first_client(sockets: list[socket.socket]) -> None:
    async def watch(listener: socket.socket) -> None:
        await trio.lowlevel.wait_readable(listener)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for listener in sockets:
            nursery.start_soon(watch, listener)
