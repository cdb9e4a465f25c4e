"""One mutual-TLS connection between workers of two nodes. It carries the same records as a ring."""

import logging
import ssl
from collections.abc import Callable
from typing import Final

import msgspec

from broker import capabilities
from broker.calls.queue_states import Identity
from broker.native import poller as events
from broker.native.batch import Batch
from broker.native.client import ClientSocket
from broker.native.link import LinkBroken, StreamLink
from broker.native.poller import Poller
from broker.process.tls_session import TlsSession
from broker.scheduling import Scheduler

log = logging.getLogger("leveret.cluster")

PULSE_S: Final = 1.0
SILENT_PULSES_MAX: Final = 5
SEND_BACKLOG_MAX: Final = 1 << 20
_PULSE: Final = 62
_GREETING: Final = 63

# What follows a record's operation: four numbers whose meaning depends on it, the count of its entries
# in the link's `received`, and its payload.
Fields = tuple[int, int, int, int, int, bytes]
RecordHandler = Callable[["NodeLink", int, *Fields], None]


class _Greeting(msgspec.Struct):
    cluster_id: str
    generation: str
    node_id: str
    capabilities: tuple[str, ...] = ()
    version: int = 1  # The first release closes a link whose greeting has any other.


def tls_context(identity: Identity, *, server: bool) -> ssl.SSLContext:
    """Whoever has a certificate from the cookie's authority is one of us, under any host name."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(identity.ca_file)
    context.load_cert_chain(identity.certificate_file, identity.key_file)
    return context


class NodeLink:
    """A RecordSink. Once it is closed, what is sent is dropped."""

    def __init__(
        self,
        poller: Poller,
        scheduler: Scheduler,
        identity: Identity,
        fd: int,
        context: ssl.SSLContext,
        preamble: bytes,
        on_greeted: Callable[["NodeLink"], None],
        on_record: RecordHandler,
        on_closed: Callable[["NodeLink"], None],
    ) -> None:
        """Takes over `fd`. The end that dials has a preamble."""
        self._scheduler, self._identity = scheduler, identity
        self._on_greeted, self._on_record, self._on_closed = on_greeted, on_record, on_closed
        self.node_id = ""  # The other end's, once it has greeted us.
        self.capabilities: tuple[str, ...] = ()  # Likewise.
        self.closed = False
        self._socket = ClientSocket(poller, fd, self._on_socket_event)
        self._socket.set_filtered(True)
        self._stream = StreamLink(poller, self._on_stream_record)
        self.received = self._stream.received
        self._tls = TlsSession(context, server=not preamble)
        self._is_pump_due = self._is_hanging_up = self._has_hung_up = False
        self._silent_pulses = 0
        self._timer = scheduler.later(PULSE_S, self._pulse)
        greeting = _Greeting(identity.cluster_id, identity.generation, identity.node_id, capabilities.OWN)
        self.send(_GREETING, payload=msgspec.msgpack.encode(greeting))
        if preamble:
            self._socket.write_wire(preamble)
            self._receive(b"")

    def send(
        self, operation: int, a: int = 0, b: int = 0, c: int = 0, d: int = 0, payload: bytes = b""
    ) -> None:
        if not self.closed:
            self._stream.send(operation, a, b, c, d, payload)
            self._pump_soon()

    def send_entries(self, operation: int, a: int, b: int, entries: Batch) -> None:
        if self.closed:
            entries.drop()
        else:
            self._stream.send_entries(operation, a, b, entries)
            self._pump_soon()

    def hang_up(self) -> None:
        """The other end closes it, once it has read all that was sent."""
        self._is_hanging_up = True
        self._pump_soon()

    def _pump_soon(self) -> None:
        if not self._is_pump_due:
            self._is_pump_due = True
            self._scheduler.soon(self._pump)

    def _pump(self) -> None:
        self._is_pump_due = False
        while self._tls.is_secured and not (self.closed or self._has_hung_up):
            if self._socket.backlog > SEND_BACKLOG_MAX:
                self._is_pump_due = True
                return self._socket.watch_drain(SEND_BACKLOG_MAX // 2)
            if not (data := self._stream.take()):
                if self._is_hanging_up:
                    self._has_hung_up = True
                    self._socket.finish()
                return None
            self._tls.send(self._socket, data)

    def _on_socket_event(self, kind: int, *fields: *Fields) -> None:
        if kind == events.FILTER_IN:
            *_, data = fields
            self._receive(data)
        elif kind == events.DRAINED:
            self._pump()
        else:
            self.close("the other end closed it")

    def _receive(self, data: bytes) -> None:
        self._silent_pulses = 0
        was_secured = self._tls.is_secured
        try:
            self._stream.give(self._tls.receive(self._socket, data))
        except (ssl.SSLError, LinkBroken) as error:
            log.warning("a link with another node is refused: %s", error)
            return self.close(str(error))
        if self._tls.is_secured and not was_secured:
            self._pump_soon()

    def _on_stream_record(self, operation: int, *fields: *Fields) -> None:
        if operation == events.LINK_BROKEN:
            self.close("it carried something that is not a record")
        elif not self.node_id:
            *_, payload = fields
            self._on_greeting(operation, payload)
        elif operation != _PULSE:
            self._on_record(self, operation, *fields)

    def _on_greeting(self, operation: int, payload: bytes) -> None:
        try:
            theirs = msgspec.msgpack.decode(payload if operation == _GREETING else b"", type=_Greeting)
        except msgspec.DecodeError:
            return self.close("it began with no greeting")
        if (theirs.cluster_id, theirs.generation) != (self._identity.cluster_id, self._identity.generation):
            return self.close("the other node is of another cluster or generation")
        self.node_id, self.capabilities = theirs.node_id, theirs.capabilities
        self._on_greeted(self)

    def _pulse(self) -> None:
        """Counted and not timed, so that a process that was itself frozen first reads what has come."""
        self._silent_pulses += 1
        if self._silent_pulses > SILENT_PULSES_MAX:
            return self.close(f"it was silent for {SILENT_PULSES_MAX * PULSE_S:.0f} s")
        self.send(_PULSE)
        self._timer = self._scheduler.later(PULSE_S, self._pulse)

    def close(self, reason: str) -> None:
        if self.closed:
            return
        self.closed = True
        if self.node_id:
            log.info("a link with node %s is down: %s", self.node_id, reason)
        self._timer.cancel()
        self._socket.close()
        self._stream.close()
        self._on_closed(self)
