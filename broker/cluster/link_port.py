"""The port on which other nodes reach this one's supervisor and workers."""

import contextlib
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable
from typing import Any, Final

import trio

from broker.amqp.errors import AmqpError
from broker.calls.queue_states import LINK_MAGIC, SUPERVISOR
from broker.cluster import calls
from broker.cluster.errors import ClusterError
from broker.ipc.control import Q
from broker.ipc.faults import log_failed_connection

log = logging.getLogger("leveret.cluster")

# Connections that have yet to prove that they know the cookie. One more closes the oldest, so that
# idle strangers cannot keep members out.
OPENING_MAX: Final = 512
_PREAMBLE_SIZE: Final = len(LINK_MAGIC) + 2
_BACKLOG: Final = 1024
_ACCEPT_RETRY_S: Final = 0.05
_REFUSALS: Final = (OSError, trio.BrokenResourceError, AmqpError)  # The last: this node has no cookie.


class LinkPort:
    def __init__(self, server_context: Callable[[], Awaitable[ssl.SSLContext]]) -> None:
        self._pass_to_worker: Callable[[int, int], None] | None = None
        self._server_context = server_context
        self._handlers: dict[str, tuple[type, Callable[[Any], Awaitable[Any]]]] = {}
        self._unanswered: dict[trio.CancelScope, type] = {}
        self._opening: dict[trio.CancelScope, None] = {}

    def serve(self, request: type[Q], handler: Callable[[Q], Awaitable[Any]]) -> None:
        """The handler returns the answer, or refuses with an AmqpError."""

        async def answer(call: Q) -> Any:
            with trio.CancelScope() as scope:
                self._unanswered[scope] = request
                try:
                    return await handler(call)
                finally:
                    del self._unanswered[scope]
            raise ClusterError("its application has stopped")

        self._handlers[request.__name__] = (request, answer)

    def pass_links_to(self, receiver: Callable[[int, int], None] | None) -> None:
        """It is given a worker's number and a descriptor, which is closed afterwards. None: no workers."""
        self._pass_to_worker = receiver

    def stop_serving(self, request: type[Q]) -> None:
        """Refuses the calls under way too. What they wait for has ended, and the link goes on."""
        self._handlers.pop(request.__name__, None)
        for scope, served in self._unanswered.items():
            if served is request:
                scope.cancel()

    async def run(
        self, host: str, port: int, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Has started once it listens. Raises OSError if it cannot. An empty host is every interface."""
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        bound = socket.create_server((host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=both)
        with trio.socket.from_stdlib_socket(bound) as listener:
            task_status.started()
            async with trio.open_nursery() as nursery:
                while True:
                    try:
                        accepted, address = await listener.accept()
                    except OSError as error:
                        log.warning("cannot accept a link: %s", error.strerror)
                        await trio.sleep(_ACCEPT_RETRY_S)
                    else:
                        nursery.start_soon(self._serve, accepted, address[0], nursery)

    async def _serve(self, accepted: trio.socket.SocketType, source: str, nursery: trio.Nursery) -> None:
        with accepted:
            stream = None
            if len(self._opening) >= OPENING_MAX:
                oldest = next(iter(self._opening))
                del self._opening[oldest]
                oldest.cancel()
            with trio.move_on_after(calls.OPENING_S) as scope:
                self._opening[scope] = None
                try:
                    stream = await self._open(accepted)
                except Exception as error:  # Nothing that a stranger sends may stop the node.
                    log_failed_connection(error, f"a link from {source}", _REFUSALS)
                finally:
                    self._opening.pop(scope, None)
            if stream:
                await calls.answer_calls(stream, self._handlers, nursery)

    async def _open(self, accepted: trio.socket.SocketType) -> trio.abc.Stream | None:
        preamble = b""
        while len(preamble) < _PREAMBLE_SIZE:
            # No more than the preamble: what follows may be a worker's to read.
            if not (data := await accepted.recv(_PREAMBLE_SIZE - len(preamble))):
                return None
            preamble += data
        if not preamble.startswith(LINK_MAGIC):
            raise ConnectionError("it is no Leveret node, or one with another link protocol")
        accepted.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        with contextlib.suppress(OSError):
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if (number := int.from_bytes(preamble[len(LINK_MAGIC) :])) != SUPERVISOR:
            if self._pass_to_worker:
                self._pass_to_worker(number, accepted.fileno())
            return None
        stream = trio.SSLStream(trio.SocketStream(accepted), await self._server_context(), server_side=True)
        await stream.do_handshake()
        return stream
