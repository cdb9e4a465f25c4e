"""The table of endpoints, and the checks that come before any of them."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, Final, NamedTuple, TypeVar
from urllib.parse import unquote_to_bytes

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import compile_path

from broker.management.answering import Refusal, as_json
from broker.management.api import guard, listing
from broker.management.api.call import MANAGEMENT, Backend, Call

Handler = Callable[..., Awaitable[Any]]
H = TypeVar("H", bound=Handler)


class _Route(NamedTuple):
    method: str
    pattern: re.Pattern[str]
    tag: str
    handler: Handler


_ROUTES: Final[list[_Route]] = []


def endpoint(method: str, *paths: str, tag: str = MANAGEMENT) -> Callable[[H], H]:
    """The handler gets the Call and the path's names. A `vhost` among them is one that the user may see.

    It returns a Response, None for 204, a list of rows to be sorted and paged, or one row.
    """

    def register(handler: H) -> H:
        _ROUTES.extend(_Route(method, compile_path(f"/{path}")[0], tag, handler) for path in paths)
        return handler

    return register


def _find(method: str, path: str) -> tuple[_Route, dict[str, str]]:
    allowed = set()
    for route in _ROUTES:
        if match := route.pattern.match(path):
            if route.method == method:
                try:
                    return route, {
                        key: unquote_to_bytes(text).decode() for key, text in match.groupdict().items()
                    }
                except UnicodeError:
                    raise Refusal(400, "a name in the path is not UTF-8") from None
            allowed.add(route.method)
    if allowed:
        raise Refusal(405, f"use {' or '.join(sorted(allowed))}", {"allow": ", ".join(sorted(allowed))})
    raise Refusal(404, "Not Found")


async def dispatch(backend: Backend, request: Request, path: str) -> Response:
    guard.refuse_cross_site(backend, request)
    if path == "/login" and request.method in ("POST", "DELETE"):
        return await guard.log_in_or_out(backend, request)
    route, names = _find("GET" if request.method == "HEAD" else request.method, path)
    user = await guard.authenticate(backend, request)
    if not user.has(route.tag):
        raise Refusal(401, f"this needs the tag '{route.tag}', which user '{user.name}' lacks")
    if "vhost" in names and not (user.sees if route.method == "GET" else user.governs)(names["vhost"]):
        raise Refusal(401, f"user '{user.name}' has no access to vhost '{names['vhost']}'")
    call = Call(backend, request, user)
    result = await route.handler(call, **names)
    if isinstance(result, list):
        return await listing.of_rows(call, result)
    if isinstance(result, dict):
        return as_json(listing.trimmed(call, result))
    return result or Response(status_code=204)
