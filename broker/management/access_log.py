"""The log of HTTP requests that `management.http_log_dir` asks for, in Apache's combined format."""

import base64
import contextlib
import logging
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Final

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger("leveret.node")

FIELD_SIZE_MAX: Final = 2048


class AccessLog:
    def __init__(self, app: ASGIApp, directory: str) -> None:
        self._app, self._directory = app, Path(directory)
        self._is_failing = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = size = 0

        async def note(message: Message) -> None:
            nonlocal status, size
            status, size = message.get("status", status), size + len(message.get("body", b""))
            await send(message)

        try:
            await self._app(scope, receive, note)
        finally:
            if scope["type"] == "http":
                self._append(scope, status, size)

    def _append(self, scope: Scope, status: int, size: int) -> None:
        headers, now = Headers(scope=scope), datetime.now(UTC)
        request = f"{scope['method']} {scope['raw_path'].decode('latin-1')} HTTP/{scope['http_version']}"
        client = (scope.get("client") or "-")[0].removeprefix("::ffff:")
        line = (
            f"{client} - {_user(scope, headers)} [{now:%d/%b/%Y:%H:%M:%S %z}] "
            f'"{_escaped(request)}" {status} {size} '
            f'"{_escaped(headers.get("referer", ""))}" "{_escaped(headers.get("user-agent", ""))}"\n'
        )
        try:
            os.makedirs(self._directory, exist_ok=True)
            with (self._directory / f"access.log.{now:%Y_%m_%d_%H}").open("a") as file:
                file.write(line)
        except OSError as error:
            if not self._is_failing:
                log.error("cannot write the access log in %s: %s", self._directory, error.strerror)
            self._is_failing = True
        else:
            self._is_failing = False


def _user(scope: Scope, headers: Headers) -> str:
    """The one who logged in, or else the name that was tried."""
    name = scope.get("user", "").encode()
    with contextlib.suppress(ValueError):
        tried, colon, _ = base64.b64decode(headers.get("authorization", "").partition(" ")[2]).partition(b":")
        name = name or (tried if colon else b"")
    return _escaped(name.decode("latin-1")).replace(" ", r"\x20") or "-"


def _escaped(text: str) -> str:
    return text[:FIELD_SIZE_MAX].encode("unicode_escape").decode().replace('"', r"\x22")
