"""Serves the API, the console and the metrics on sockets that the supervisor has bound."""

import logging
import socket
from http import HTTPStatus
from typing import Any, Final, cast

import h11
import hypercorn.protocol
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState, H11SendableEvent
from starlette.types import ASGIApp

from broker.calls.protocol import Boot
from broker.config.settings import HttpListener
from broker.ipc.faults import log_failed_connection
from broker.management import site
from broker.management.access_log import AccessLog
from broker.management.api.call import Backend
from broker.management.api.sessions import Sessions
from broker.management.exporter import Exporter
from broker.management.monitor import Monitor, Performer
from broker.node.management_host import ServeHttp
from broker.process import served_tls

log = logging.getLogger("leveret.node")

CONNECTIONS_MAX: Final = 2048  # On one listener.
IDLE_TIMEOUT_S: Final = 60.0
HEAD_SIZE_MAX: Final = 64 << 10  # The request line and headers.
_BROKEN: Final = (
    OSError,
    trio.BrokenResourceError,
    trio.ClosedResourceError,
    trio.TooSlowError,
    h11.RemoteProtocolError,
)


async def serve(
    boot: Boot, call: ServeHttp, sockets: list[socket.socket], perform: Performer, monitor: Monitor
) -> None:
    vars(hypercorn.protocol)["H11Protocol"] = _WithReasonPhrases  # It offers no other way to choose one.
    sessions = Sessions(call.management.login_session_timeout * 60)
    backend = Backend(boot.settings, call.management, boot.environment.node_name, perform, monitor, sessions)
    management, metrics = site.Site(backend), Exporter(call.prometheus, backend)
    log_dir = call.management.http_log_dir
    logged: ASGIApp = AccessLog(management, log_dir) if log_dir else management
    served: list[tuple[HttpListener, ASGIApp]] = [(one, logged) for one in call.management.listeners]
    served += [(one, metrics) for one in call.prometheus.listeners]
    async with trio.open_nursery() as nursery:
        for (listener, app), listening in zip(served, sockets, strict=True):
            nursery.start_soon(
                _Listener(listener, app, boot.settings.ssl_handshake_timeout / 1000).serve, listening
            )


class _WithReasonPhrases(H11Protocol):
    """Hypercorn leaves the phrase out of a status line, and probes look for "200 OK"."""

    async def _send_h11_event(self, event: H11SendableEvent) -> None:
        if isinstance(event, h11.Response | h11.InformationalResponse):
            phrase = HTTPStatus(event.status_code).phrase
            event = type(event)(headers=event.headers, status_code=event.status_code, reason=phrase)
        await super()._send_h11_event(event)


class _Connection(TCPServer):
    async def _read_data(self) -> None:
        """Once reading has ended, Hypercorn would keep the socket until its idle timer ran out."""
        await super()._read_data()
        await self.idle_task.stop()


class _Listener:
    """Hypercorn's own accept loop has no limit, and ends with the first connection that fails."""

    def __init__(self, listener: HttpListener, app: ASGIApp, handshake_timeout_s: float) -> None:
        self._tls = listener.ssl_options
        self._app = ASGIWrapper(cast(Any, app))
        self._context = WorkerContext(None)
        self._open = 0
        self._config = config = Config()
        config.errorlog = log
        config.include_server_header = False
        config.keep_alive_timeout = (
            listener.request_timeout / 1000 if listener.request_timeout else IDLE_TIMEOUT_S
        )
        config.read_timeout = cast(Any, listener.idle_timeout and listener.idle_timeout / 1000)
        if listener.max_keepalive is not None:
            config.keep_alive_max_requests = listener.max_keepalive
        config.ssl_handshake_timeout = handshake_timeout_s
        config.h11_max_incomplete_size = HEAD_SIZE_MAX

    async def serve(self, listening: socket.socket) -> None:
        await trio.serve_listeners(
            self._answer, [trio.SocketListener(trio.socket.from_stdlib_socket(listening))]
        )

    async def _answer(self, plain: trio.SocketStream) -> None:
        if self._open >= CONNECTIONS_MAX:
            return log.warning("an HTTP connection is refused: %d are open", CONNECTIONS_MAX)
        tls = served_tls.context(served_tls.HTTP, self._tls) if self._tls else None
        stream = trio.SSLStream(plain, tls, server_side=True, https_compatible=True) if tls else plain
        self._open += 1
        try:
            await _Connection(
                self._app, self._config, self._context, ConnectionState({}), cast(Any, stream)
            ).run()
        except Exception as error:
            log_failed_connection(error, "an HTTP connection", _BROKEN)
        finally:
            self._open -= 1
        return None
