"""The secret that a cluster's nodes share. Whoever has it controls the cluster."""

import contextlib
import os
import secrets
import string
import tempfile
from pathlib import Path
from typing import Final

from broker.cluster import files
from broker.cluster.errors import ClusterError
from broker.config.environment import Environment

LENGTH_MIN: Final = 20  # Anyone who can reach a node's ports can try guesses at leisure.
LENGTH_MAX: Final = 4096
LENGTH_MADE: Final = 32


def read(environment: Environment, *, create: bool = False) -> bytes:
    if value := environment.get("ERLANG_COOKIE"):
        return _checked(value.encode(), "RABBITMQ_ERLANG_COOKIE")
    path = Path(environment.cookie_file)
    try:
        if create and not path.exists():
            _create(path)
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_mode & 0o077:
                raise ClusterError(f"others may use the cookie file {path}; run 'chmod 400' on it")
            return _checked(file.read(2 * LENGTH_MAX), str(path))
    except OSError as error:
        raise ClusterError(
            f"cannot use the cookie file {path}: {error.strerror}. Every node of a cluster needs the same "
            "cookie, there or in RABBITMQ_ERLANG_COOKIE"
        ) from error


def _checked(text: bytes, source: str) -> bytes:
    cookie = text.removeprefix(b"\xef\xbb\xbf").strip()
    if not LENGTH_MIN <= len(cookie) <= LENGTH_MAX:
        raise ClusterError(
            f"the cookie in {source} has {len(cookie)} characters, and a cluster needs from {LENGTH_MIN} to "
            f"{LENGTH_MAX}; 'openssl rand -hex 16' makes a good one"
        )
    return cookie


def _create(path: Path) -> None:
    """Nodes that share a home may do this at once. One wins, and none sees half a file."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=path.name) as file:
        file.write("".join(secrets.choice(string.ascii_uppercase) for _ in range(LENGTH_MADE)))
        file.flush()
        os.fchmod(file.fileno(), 0o400)
        os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(file.name, path)
    files.sync(path.parent)
