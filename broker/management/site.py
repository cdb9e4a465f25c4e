"""The management port: the console's files, and the API beneath /api."""

import functools
import hashlib
from pathlib import Path
from typing import Final
from urllib.parse import quote

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from broker.management.answering import Refusal, answer, not_found
from broker.management.api import dispatch
from broker.management.api.call import Backend

CONSOLE: Final = Path(__file__).with_name("console")
SAFETY_HEADERS: Final = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; object-src 'none'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
}
_MEDIA_TYPES: Final = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}


@functools.cache
def _console_files() -> dict[str, Path]:
    """A request picks among these, and never names a path itself."""
    files = {f"/{path.relative_to(CONSOLE)}": path for path in CONSOLE.rglob("*") if path.is_file()}
    return files | {"/": files["/index.html"]} if files else {}


def _console_file(request: Request, path: str) -> Response:
    if not (file := _console_files().get(path)):
        raise not_found()
    if request.method not in ("GET", "HEAD"):
        raise Refusal(405, "use GET", {"allow": "GET, HEAD"})
    content = file.read_bytes()
    headers = {"etag": f'W/"{hashlib.sha256(content).hexdigest()[:20]}"'}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_MEDIA_TYPES.get(file.suffix, "text/plain"))


class Site:
    def __init__(self, backend: Backend) -> None:
        self._backend, settings = backend, backend.management
        self._prefix = quote(settings.path_prefix, safe="/%")
        self._headers = SAFETY_HEADERS | settings.headers
        self._app: ASGIApp = functools.partial(answer, respond=self._respond, headers=self._headers)
        if origins := settings.cors_allow_origins:
            self._app = CORSMiddleware(
                self._app,
                allow_origins=origins,
                allow_methods=("GET", "HEAD", "PUT", "POST", "DELETE"),
                allow_headers=("*",),
                allow_credentials="*" not in origins,
                max_age=settings.cors_max_age,
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        # The decoded path could not tell the %2F in a name from a slash.
        path = request.scope["raw_path"].decode("latin-1")
        if self._prefix and path in ("/", self._prefix):
            return RedirectResponse(self._prefix + "/", 302)
        if not path.startswith(self._prefix + "/"):
            raise Refusal(404, f"everything is beneath {self._prefix}/")
        path = path.removeprefix(self._prefix)
        if path.startswith("/api/"):
            return await dispatch(self._backend, request, path.removeprefix("/api").removesuffix("/"))
        return _console_file(request, path)
