"""Runs the management process for as long as a plugin wants HTTP served."""

import logging
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import trio

from broker.calls import protocol
from broker.calls.operations import Perform, Performer
from broker.config.settings import HttpListener, Management, Prometheus, Settings, TcpOptions
from broker.definitions.records import Change, Queue
from broker.ipc.control import Request
from broker.ipc.faults import first_leaf
from broker.node import listeners
from broker.node.application import Application
from broker.node.children import Child
from broker.node.processes import Launcher
from broker.process.errors import CrashLoop, StartError

log = logging.getLogger("leveret.node")

BACKLOG: Final = 1024
REST_AFTER_CRASHES_S: Final = 10.0


class ServeHttp(Request[None], frozen=True):
    """Brings a socket for each listener of the first plugin, and then of the second."""

    management: Management
    prometheus: Prometheus


class ReportFindings(Request[list[dict[str, Any]]], frozen=True):
    pass


class _Wanted(NamedTuple):
    protocol: str
    listener: HttpListener


class _ManagementChild(Child):
    async def keep_running(self, launcher: Launcher, boot: Callable[[Child], protocol.Boot]) -> None:
        """Messages flow without it, so its failures never stop the node."""
        while True:
            try:
                await super().keep_running(launcher, boot)
            except* (CrashLoop, StartError) as failures:
                log.error(
                    "%s keeps failing, and rests for %.0f s: %s",
                    *(self.name, REST_AFTER_CRASHES_S, first_leaf(failures)),
                )
            await trio.sleep(REST_AFTER_CRASHES_S)
            self.restarts += 1


class ManagementHost:
    def __init__(self, app: Application, perform: Performer) -> None:
        self._app, self._perform = app, perform
        self.child: Child | None = None
        self.queues_created = self.queues_deleted = 0
        self._call = ServeHttp(Management(listeners=()), Prometheus())
        self._sockets: dict[_Wanted, listeners.Listening] = {}
        app.watch_definitions(self._count_queues)
        app.nursery.start_soon(self._close_at_the_end)

    async def _count_queues(self, changes: list[Change]) -> None:
        for change in changes:
            if isinstance(change.record, Queue) and not change.record.kind.is_hidden:
                self.queues_created += not change.removed
                self.queues_deleted += change.removed

    async def _close_at_the_end(self) -> None:
        try:
            await trio.sleep_forever()
        finally:
            self._close(list(self._sockets))

    async def follow(self, settings: Settings) -> None:
        """Does not wait for the process: until it is up, clients wait in the sockets' backlogs."""
        call = ServeHttp(settings.management, settings.prometheus)
        if call == self._call:
            return
        wanted = _wanted(call)
        self._open([one for one in wanted if one not in self._sockets])
        self._stop_child()
        self._close([one for one in self._sockets if one not in wanted])
        self._call = call
        self._start_child()

    def restart(self) -> None:
        """Its history is in its memory, and goes with it."""
        self._stop_child()
        self._start_child()

    def _stop_child(self) -> None:
        if self.child:
            self._app.remove_child(self.child)

    def _start_child(self) -> None:
        self.child = _ManagementChild(protocol.MANAGEMENT, 0, self._set_up) if _wanted(self._call) else None
        if self.child:
            self._app.add_child(self.child)

    def _open(self, new: list[_Wanted]) -> None:
        """All or none. A listener that only moves to another address first lets go of its port."""
        ports = {one.listener.port for one in new}
        protocols = {one.protocol for one in new}
        self._close(
            [one for one in self._sockets if one.protocol in protocols and one.listener.port in ports]
        )
        try:
            for one in new:
                bound = self._app.bind(one.protocol, one.listener.host, one.listener.port, TcpOptions())
                self._sockets[one] = bound
                bound.listen(BACKLOG)
        except StartError:
            self._close([one for one in new if one in self._sockets])
            raise

    def _close(self, unwanted: list[_Wanted]) -> None:
        for listening in map(self._sockets.pop, unwanted):
            self._app.unbind(listening)

    async def _set_up(self, child: Child) -> None:
        child.starting_control.serve(Perform, lambda call: self._perform(call.operation, call.arguments))
        if not all(one in self._sockets for one in _wanted(self._call)):
            raise OSError("it has lost its port")
        fds = [self._sockets[one].socket.fileno() for one in _wanted(self._call)]
        await child.starting_control.ask(self._call, fds)
        child.open_to_calls()


def _wanted(call: ServeHttp) -> list[_Wanted]:
    return [
        _Wanted(("https" if listener.ssl_options else "http") + suffix, listener)
        for suffix, plugin in (("", call.management), ("/prometheus", call.prometheus))
        for listener in plugin.listeners
    ]
