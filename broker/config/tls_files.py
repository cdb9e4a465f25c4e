"""The contents of a TLS listener's files, read once so that every process serves the same."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

import msgspec

from broker.config.errors import ConfigError
from broker.config.settings import SslOptions

FILE_SIZE_MAX = 16 << 20
TRUST_STORE_FILES_MAX = 5000  # OpenSSL sorts them anew for each one, while a worker waits.
TRUST_STORE_KEY = "trust_store.directory"


class OptionError(ConfigError):
    def __init__(self, key: str, cause: str) -> None:
        super().__init__(f"{key}: {cause}")
        self.option = key.rpartition(".")[2]


class TlsFiles(msgspec.Struct, frozen=True):
    options: SslOptions
    contents: dict[str, bytes]  # By path.
    trust_store: dict[str, bytes] | None = None  # Likewise. None without the plugin.

    def __repr__(self) -> str:
        return f"<TlsFiles {', '.join(self.contents)}>"  # They hold a private key.

    @contextlib.contextmanager
    def opened(self, path: str) -> Iterator[str]:
        """A path to what was read, since Python gives OpenSSL a key only by path. It is never on a disk."""
        if (fd := ctypes.CDLL(None, use_errno=True).memfd_create(b"leveret-tls", 0)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        with open(fd, "wb") as file:
            file.write(self.contents[path])
            file.flush()
            yield f"/proc/self/fd/{fd}"


def read_files(options: SslOptions, section: str, trust_store: str | None = None) -> TlsFiles:
    """Raises OptionError."""
    paths = {name: getattr(options, name) for name in ("certfile", "keyfile", "cacertfile", "dhfile")}
    contents = {path: _read(path, f"{section}.{name}") for name, path in paths.items() if path}
    return TlsFiles(options, contents, None if trust_store is None else _read_directory(trust_store))


def _read_directory(directory: str) -> dict[str, bytes]:
    try:
        names = sorted(os.listdir(directory))
    except FileNotFoundError:  # RabbitMQ makes it, and so it may be yet to come.
        return {}
    except OSError as error:
        raise OptionError(TRUST_STORE_KEY, f"cannot read {directory}: {error.strerror}") from error
    if len(names) > TRUST_STORE_FILES_MAX:
        raise OptionError(TRUST_STORE_KEY, f"{directory} has more than {TRUST_STORE_FILES_MAX} files")
    paths = (os.path.join(directory, name) for name in names)
    return {path: _read(path, TRUST_STORE_KEY) for path in paths if os.path.isfile(path)}


def _read(path: str, key: str) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(FILE_SIZE_MAX + 1)
    except OSError as error:
        raise OptionError(key, f"cannot read {path}: {error.strerror}") from error
    if len(content) > FILE_SIZE_MAX:
        raise OptionError(key, f"{path} is larger than {FILE_SIZE_MAX >> 20} MiB")
    return content
