"""The TLS contexts with which this process serves. Like the log, they are the whole process's.

The supervisor reads the files and hands them out, so a process that starts while they are half written
serves what the others do.
"""

import ssl
from collections.abc import Iterable
from typing import Final

from broker.calls.protocol import Served
from broker.config.settings import SslOptions
from broker.config.tls import server_context
from broker.config.tls_files import TlsFiles

AMQP: Final = "amqp"
HTTP: Final = "http"


_files: dict[tuple[str, SslOptions], TlsFiles] = {}
_contexts: dict[tuple[str, SslOptions], ssl.SSLContext] = {}


def use(served: Iterable[Served]) -> None:
    for one in served:
        key = (one.protocol, one.files.options)
        if _files.get(key) != one.files:
            _files[key] = one.files
            _contexts.pop(key, None)


def context(protocol: str, options: SslOptions) -> ssl.SSLContext:
    """For one new connection."""
    key = (protocol, options)
    # Python cannot turn a context's session cache off, but a new context's is empty.
    if key not in _contexts or not options.reuse_sessions:
        _contexts[key] = server_context(_files[key])
    return _contexts[key]
