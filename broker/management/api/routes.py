"""The table of endpoints, and the checks that come before any of them."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, Final, NamedTuple, TypeVar
from urllib.parse import unquote_to_bytes

from starlette.requests import Request
from starlette.responses import Response

from broker.amqp.errors import NotFound
from broker.management.answering import Refusal, as_json, not_found
from broker.management.api import guard, listing
from broker.management.api.call import (
    ADMINISTRATOR,
    MANAGEMENT,
    MONITORING,
    POLICYMAKER,
    STRANGER,
    Backend,
    Call,
    User,
    not_theirs,
)

Handler = Callable[..., Awaitable[Any]]
H = TypeVar("H", bound=Handler)

_METHODS: Final = ("HEAD", "GET", "PUT", "POST", "DELETE", "OPTIONS")
_LACKING_TAG: Final = {ADMINISTRATOR: "Not administrator user", MONITORING: "Not monitor user"}
_MAY_BE_EMPTY: Final = ("exchange", "source")  # The default exchange's name is.


class _Route(NamedTuple):
    method: str
    path: str
    pattern: re.Pattern[str]
    tag: str | None
    may_enter: Callable[[User, str], bool]
    handler: Handler


_ROUTES: Final[list[_Route]] = []


def _pattern(path: str) -> re.Pattern[str]:
    def group(name: re.Match[str]) -> str:
        return f"(?P<{name[1]}>[^/]{'*' if name[1] in _MAY_BE_EMPTY else '+'})"

    return re.compile("/" + re.sub(r"\{(\w+)}", group, path))


def endpoint(
    method: str, *paths: str, tag: str | None = MANAGEMENT, may_enter: Callable[[User, str], bool] = User.sees
) -> Callable[[H], H]:
    """The handler gets the Call and the path's names. A `vhost` among them has passed `may_enter`.

    It returns a Response, None for 204, a list of rows to be sorted and paged, or one row.
    With no `tag`, it needs no login.
    """

    def register(handler: H) -> H:
        _ROUTES.extend(_Route(method, path, _pattern(path), tag, may_enter, handler) for path in paths)
        return handler

    return register


def _find(method: str, path: str) -> tuple[_Route, dict[str, str]] | None:
    for route in _ROUTES:
        if route.method == method and (match := route.pattern.fullmatch(path)):
            names = match.groupdict().items()
            try:
                return route, {key: unquote_to_bytes(text).decode() for key, text in names}
            except UnicodeError:
                raise Refusal(400, "a name in the path is not UTF-8") from None
    return None


def _other_methods(method: str, path: str) -> Response:
    served = {route.method for route in _ROUTES if route.pattern.fullmatch(path)}
    if not served:
        raise not_found()
    implied = {"OPTIONS", "HEAD"} if "GET" in served else {"OPTIONS"}
    headers = {"allow": ", ".join(one for one in _METHODS if one in served | implied)}
    if method != "OPTIONS":
        raise Refusal(405, f"use {' or '.join(sorted(served))}", headers)
    return Response(headers=headers)


async def _admitted(backend: Backend, request: Request, route: _Route, vhost: str | None) -> User:
    if not route.tag:
        return STRANGER
    user = await guard.authenticate(backend, request)
    request.scope["user"] = user.name  # For the access log.
    if not user.has(route.tag):
        raise Refusal(401, _LACKING_TAG[route.tag]) if route.tag in _LACKING_TAG else not_theirs()
    # Also for a vhost that does not exist, or the answer would tell which do.
    if vhost is not None and not route.may_enter(user, vhost):
        refusal = Refusal(401, "User not authorised to access virtual host")
        raise not_theirs() if route.tag == POLICYMAKER else refusal
    return user


async def _missing(call: Call, method: str, vhost: str | None, error: NotFound) -> Refusal:
    """RabbitMQ says what is missing only when it is not what the request was to read or delete."""
    if method in ("GET", "DELETE"):
        return not_found()
    if vhost is not None and not await call.perform("has_vhost", name=vhost):
        return Refusal(404, "vhost_not_found")
    return Refusal(404, error.reason)


async def dispatch(backend: Backend, request: Request, path: str) -> Response:
    guard.refuse_cross_site(backend, request)
    if path == "/login" and request.method in ("POST", "DELETE"):
        return await guard.log_in_or_out(backend, request)
    if not (found := _find("GET" if request.method == "HEAD" else request.method, path)):
        return _other_methods(request.method, path)
    route, names = found
    call = Call(backend, request, await _admitted(backend, request, route, names.get("vhost")))
    try:
        result = await route.handler(call, **names)
    except NotFound as error:
        raise await _missing(call, route.method, names.get("vhost"), error) from None
    if isinstance(result, list):
        return await listing.of_rows(call, result)
    if isinstance(result, dict):
        return as_json(listing.trimmed(call, result))
    return result or Response(status_code=204)
