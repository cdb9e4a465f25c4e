"""What every HTTP request goes through, on both ports."""

import contextlib
import gzip
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Final

import msgspec
import trio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from broker.amqp import errors
from broker.calls.operations import Failed, WrongState
from broker.ipc.control import PeerGone

log = logging.getLogger("leveret.node")

COMPRESSED_FROM_SIZE: Final = 4096
UNREAD_BODY_WAIT_S: Final = 2.0
_ERRORS: Final = {
    400: "bad_request",
    401: "not_authorised",
    404: "not_found",
    405: "method_not_allowed",
    408: "request_timeout",
    412: "precondition_failed",
    413: "payload_too_large",
    500: "internal_server_error",
    503: "service_unavailable",
}
_STATUSES: Final = {
    errors.NotFound: 404,
    errors.InternalError: 500,
    errors.ResourceError: 503,
    Failed: 503,
    WrongState: 503,
}


class Refusal(Exception):
    def __init__(
        self, status: int, reason: str, headers: dict[str, str] | None = None, *, error: str | None = None
    ) -> None:
        super().__init__(reason)
        self.status, self.reason, self.headers = status, reason, headers
        self.error = error or _ERRORS[status]

    def response(self) -> Response:
        reason = self.reason.encode(errors="backslashreplace").decode()
        return as_json({"error": self.error, "reason": reason}, self.status, self.headers)


def not_found() -> Refusal:
    """Clients compare both fields with these words."""
    return Refusal(404, "Not Found", error="Object Not Found")


def as_json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


async def _response(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
    try:
        return await respond(request)
    except Refusal as refusal:
        return refusal.response()
    except errors.AccessRefused as error:
        return Refusal(401, f"Access refused. {error.reason}").response()
    except errors.AmqpError as error:
        return Refusal(_STATUSES.get(type(error), 400), error.reason).response()
    except ClientDisconnect:
        return Refusal(400, "the request was cut short").response()
    except PeerGone:
        return Refusal(503, "the node is stopping").response()
    except Exception:
        log.exception("%s %s failed", request.method, request.scope["raw_path"].decode("latin-1"))
        return Refusal(500, "the node's log has the cause").response()


async def answer(
    scope: Scope,
    receive: Receive,
    send: Send,
    respond: Callable[[Request], Awaitable[Response]],
    headers: dict[str, str],
) -> None:
    """Responses are whole, never streamed. `headers` are added to each."""
    if scope["type"] != "http":
        return await send({"type": "websocket.close"})
    has_more = True

    async def receive_body() -> Message:
        nonlocal has_more
        message = await receive()
        has_more = message.get("more_body", False)
        return message

    async def discard_body() -> None:
        while has_more:
            await receive_body()

    request = Request(scope, receive_body)
    response = await _response(request, respond)
    response.headers.update({"cache-control": "no-cache", **headers})
    await _compress(request, response)
    # A client that is still sending would get a reset in place of the answer,
    with trio.move_on_after(UNREAD_BODY_WAIT_S):
        await discard_body()
    # and the server cannot finish with a request while pieces of its body wait to be taken.
    async with trio.open_nursery() as nursery:
        nursery.start_soon(discard_body)
        with contextlib.suppress(OSError):
            await response(scope, receive, send)
        nursery.cancel_scope.cancel()
    return None


async def _compress(request: Request, response: Response) -> None:
    if len(response.body) >= COMPRESSED_FROM_SIZE:
        response.headers.add_vary_header("accept-encoding")
        if "gzip" in request.headers.get("accept-encoding", ""):
            response.body = await trio.to_thread.run_sync(gzip.compress, response.body, 1)
            response.headers.update({"content-encoding": "gzip", "content-length": str(len(response.body))})
