"""One HTTP connection to one etcd member."""

import contextlib
import ssl
from collections.abc import Iterator
from typing import Final, Self
from urllib.parse import urlsplit

import h11
import msgspec
import trio

from broker.cluster.etcd import answers
from broker.cluster.etcd.answers import NotTaken
from broker.cluster.etcd.errors import Unavailable
from broker.cluster.etcd.requests import Call

ANSWER_SIZE_MAX: Final = 2**30
_RECEIVE_SIZE: Final = 256 * 1024
_CLIENT_PORT: Final = 2379


@contextlib.contextmanager
def _failures_as(kind: type[Unavailable]) -> Iterator[None]:
    try:
        yield
    except (OSError, trio.BrokenResourceError, trio.ClosedResourceError, h11.ProtocolError) as error:
        cause: BaseException = error.__cause__ or error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise kind(f"its certificate, or its cookie, is another: {cause.verify_message}") from None
        raise kind(getattr(cause, "strerror", None) or str(cause)) from None


class Connection:
    def __init__(self, host: str, plain: trio.SocketStream, stream: trio.abc.Stream) -> None:
        self._host, self._plain, self._stream = host, plain, stream
        self._http = h11.Connection(h11.CLIENT)
        self._unread = bytearray()

    @classmethod
    async def open(cls, url: str, tls: ssl.SSLContext | None) -> Self:
        """`url` is http://, https:// or unix:PATH."""
        with _failures_as(NotTaken):
            if url.startswith("unix:"):
                plain = await trio.open_unix_socket(url.removeprefix("unix:"))
                return cls("localhost", plain, plain)
            parts = urlsplit(url)
            plain = await trio.open_tcp_stream(parts.hostname or "", parts.port or _CLIENT_PORT)
            if parts.scheme == "http":
                return cls(parts.netloc, plain, plain)
            context = tls or ssl.create_default_context()
            secure = trio.SSLStream(plain, context, server_hostname=parts.hostname, https_compatible=True)
            try:
                await secure.do_handshake()
            except BaseException:
                plain.socket.close()
                raise
            return cls(parts.netloc, plain, secure)

    def close(self) -> None:
        self._plain.socket.close()

    @property
    def is_reusable(self) -> bool:
        """An idle connection is readable only if the member has closed it."""
        return self._http.our_state is h11.IDLE and not self._plain.socket.is_readable()

    async def exchange(self, call: Call) -> bytes:
        await self.begin(call)
        return await self._read_all()

    async def begin(self, call: Call) -> None:
        # Without it, a member that is cut off keeps a request waiting and a watch silent.
        headers = [("Grpc-Metadata-hasleader", "true")] if call.needs_leader else []
        await self.post(f"/v3/{call.path}", headers, msgspec.json.encode(call.body))

    async def post(self, target: str, headers: list[tuple[str, str]], body: bytes) -> None:
        """Returns once the answer's head has come."""
        headers = [("Host", self._host), ("Content-Length", str(len(body))), *headers]
        request = h11.Request(method="POST", target=target, headers=headers)
        with _failures_as(Unavailable):
            parts = (self._http.send(event) for event in (request, h11.Data(body), h11.EndOfMessage()))
            await self._stream.send_all(b"".join(part or b"" for part in parts))
        response = await self._next_event()
        if not isinstance(response, h11.Response):
            raise Unavailable("it closed the connection")
        if response.status_code not in (200, 204):
            raise answers.failure(await self._read_all())

    async def read_line(self) -> bytes:
        searched = 0
        while (end := self._unread.find(b"\n", searched)) < 0:
            searched = len(self._unread)
            if not await self._read_more():
                raise Unavailable("it ended the stream")
        line = bytes(self._unread[:end])
        del self._unread[: end + 1]
        return line

    async def _read_all(self) -> bytes:
        while await self._read_more():
            pass
        body, self._unread = bytes(self._unread), bytearray()
        if self._http.their_state is h11.DONE and self._http.our_state is h11.DONE:
            self._http.start_next_cycle()
        return body

    async def _read_more(self) -> bool:
        if not isinstance(event := await self._next_event(), h11.Data):
            return False
        self._unread += event.data
        if len(self._unread) > ANSWER_SIZE_MAX:
            raise Unavailable(f"its answer is larger than {ANSWER_SIZE_MAX} bytes")
        return True

    async def _next_event(self) -> object:
        with _failures_as(Unavailable):
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(bytes(await self._stream.receive_some(_RECEIVE_SIZE)))
        return event
