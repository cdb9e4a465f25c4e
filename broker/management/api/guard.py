"""Who is asking, and whether another site's page is asking in their name."""

import base64
import ipaddress
import logging
import socket
from typing import Final
from urllib.parse import urlsplit

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from broker.amqp.errors import AccessRefused
from broker.management.answering import Refusal, as_json
from broker.management.api.call import MANAGEMENT, Backend, Row, User, converted, parse_object, read_body

log = logging.getLogger("leveret.connection")

LOGIN_SIZE_MAX: Final = 64 << 10
# Nagios's checks, and other clients that wait to be asked, send their password only to this realm.
_CHALLENGE: Final = 'Basic realm="RabbitMQ Management"'
_NO_CREDENTIALS: Final = "Not_Authorized"
_SCRIPTED: Final = "x-requested-with"  # Another site's page cannot send it without our consent.


class _Login(msgspec.Struct):
    username: str
    password: str


def _origin(request: Request) -> tuple[str, str]:
    """The host with its port, and without."""
    try:
        parts = urlsplit(request.headers["origin"])
        return parts.netloc, parts.hostname or ""
    except ValueError:
        return "", ""


def refuse_cross_site(backend: Backend, request: Request) -> None:
    """A browser sends a remembered password along with a form that any site submits."""
    headers, allowed = request.headers, backend.management.cors_allow_origins
    if request.method in ("GET", "HEAD", "OPTIONS") or headers.get("origin") in allowed:
        return
    # JSON needs a preflight, and ours lets "*" send only a password that its script knows.
    if "*" in allowed and headers.get("content-type", "").startswith("application/json"):
        return
    if site := headers.get("sec-fetch-site"):
        is_ours = site in ("same-origin", "none")
    else:
        is_ours = "origin" not in headers or _origin(request)[0] in (
            headers.get("host"),
            headers.get("x-forwarded-host"),
        )
    if not is_ours:
        raise Refusal(401, "a request from another site changes nothing; see management.cors.allow_origins")


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip())
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_local(backend: Backend, request: Request) -> bool:
    """Not through a proxy on this host, nor from a page whose name was merely pointed at 127.0.0.1."""
    headers = request.headers
    if (origin := headers.get("origin")) and origin not in backend.management.cors_allow_origins:
        page = _origin(request)[1]
        if not (
            _is_loopback(page)
            or page.rpartition(".")[2] == "localhost"
            or page == socket.gethostname().lower()
        ):
            return False
    relayed = [
        hop
        for name in ("x-forwarded-for", "x-real-ip")
        for line in headers.getlist(name)
        for hop in line.split(",")
    ]
    return request.client is not None and all(map(_is_loopback, [request.client.host, *relayed]))


def _unknown(request: Request, reason: str = _NO_CREDENTIALS) -> Refusal:
    challenge = {} if _SCRIPTED in request.headers else {"www-authenticate": _CHALLENGE}
    # RabbitMQ spells it with a z for credentials that fail, and with an s for every other refusal.
    return Refusal(401, reason, challenge, error="not_authorized" if reason == _NO_CREDENTIALS else None)


async def _identify(backend: Backend, request: Request, name: str, **proof: str) -> User:
    user = None
    try:
        user = msgspec.convert(await backend.perform("identify_user", name=name, **proof), User)
    except AccessRefused:
        problem = "Login failed" if "password" in proof else "The session is over"
    else:
        if user.loopback_only and not _is_local(backend, request):
            problem = "User can only log in via localhost"
        elif not user.has(MANAGEMENT):
            problem = "Not management user"
        else:
            backend.attempts.count(succeeded=True)
            return user
    backend.attempts.count(succeeded=False)
    log.warning(
        "HTTP access denied to user %r from %s: %s", name, request.client and request.client.host, problem
    )
    raise _unknown(request, problem if user or _SCRIPTED in request.headers else _NO_CREDENTIALS)


def _cookie_name(request: Request) -> str:
    """Browsers share cookies among the ports of a host, which may be several nodes'."""
    return f"leveret_session_{request.scope['server'][1]}"


async def authenticate(backend: Backend, request: Request) -> User:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        try:
            name, _, password = base64.b64decode(credentials).decode().partition(":")
        except ValueError:
            raise _unknown(request, "the credentials are not UTF-8 in base64") from None
        return await _identify(backend, request, name, password=password)
    session = backend.sessions.find(request.cookies.get(_cookie_name(request), ""))
    if not session or _SCRIPTED not in request.headers:
        raise _unknown(request)
    return await _identify(backend, request, session.user, stamp=session.stamp)


def whoami(user: User) -> Row:
    return {"name": user.name, "tags": user.tags, "is_internal_user": True}


async def log_in_or_out(backend: Backend, request: Request) -> Response:
    cookie, path = _cookie_name(request), backend.management.path_prefix + "/"
    if request.method == "DELETE":
        backend.sessions.end(request.cookies.get(cookie, ""))
        response = Response(status_code=204)
        response.delete_cookie(cookie, path)
        return response
    login = converted(parse_object(await read_body(request, LOGIN_SIZE_MAX)), _Login)
    user = await _identify(backend, request, login.username, password=login.password)
    response, token = as_json(whoami(user)), backend.sessions.begin(user.name, user.stamp)
    secure = request.scope["scheme"] == "https"
    response.set_cookie(
        cookie, token, backend.sessions.lifetime_s, path=path, secure=secure, httponly=True, samesite="strict"
    )
    return response
