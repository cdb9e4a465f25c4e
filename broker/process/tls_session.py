"""TLS between a filtered socket and whoever speaks through it: a client's protocol, or a node link."""

import contextlib
import ssl
from typing import Final

from broker.native.client import ClientSocket

_RECORD_SIZE_MAX: Final = 1 << 14


class TlsSession:
    """Each method writes to the socket whatever TLS then has to send."""

    def __init__(self, context: ssl.SSLContext, *, server: bool) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.ssl = context.wrap_bio(self._incoming, self._outgoing, server_side=server)
        self.is_secured = False

    def receive(self, socket: ClientSocket, data: bytes) -> bytes:
        """Returns the plain text that `data` completes. A client begins with none. Raises SSLError."""
        self._incoming.write(data)
        pieces = []
        try:
            if not self.is_secured:
                self.ssl.do_handshake()
                self.is_secured = True
            while piece := self.ssl.read(_RECORD_SIZE_MAX):
                pieces.append(piece)
        except (ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            pass
        finally:
            self._flush(socket)
        return b"".join(pieces)

    def send(self, socket: ClientSocket, data: bytes | memoryview) -> None:
        """Before the handshake has ended, it is dropped."""
        if self.is_secured:
            # It fails only once the other end has ended the session, which reading will report.
            with contextlib.suppress(ssl.SSLError):
                self.ssl.write(data)
            self._flush(socket)

    def say_goodbye(self, socket: ClientSocket) -> None:
        if self.is_secured:
            with contextlib.suppress(ssl.SSLError):
                self.ssl.unwrap()
            self._flush(socket)

    def _flush(self, socket: ClientSocket) -> None:
        if self._outgoing.pending:
            socket.write_wire(self._outgoing.read())
