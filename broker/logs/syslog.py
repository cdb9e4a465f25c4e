"""Sends records to a syslog server. A thread does, so that a slow server holds nobody up."""

import logging
import socket
import ssl
import threading
import time
from collections import deque
from typing import Final

from broker.config import tls
from broker.config.errors import ConfigError
from broker.config.settings import SYSLOG_FACILITIES, Syslog
from broker.logs.background import start_thread
from broker.logs.formats import category_of, severity_of, time_of
from broker.logs.outputs import Output

log = logging.getLogger("leveret.node")

WAITING_MAX: Final = 1000  # Messages. Beyond it the newest are dropped.
MESSAGE_SIZE_MAX: Final = 16_384
TIMEOUT_S: Final = 5.0
RETRY_S: Final = 1.0
FLUSH_S: Final = 1.0
_MONTHS: Final = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")


class ToSyslog(Output):
    def __init__(self, settings: Syslog) -> None:
        super().__init__()
        self._settings = settings
        self._host_name = socket.gethostname()
        self._waiting: deque[bytes] = deque()
        self._changed = threading.Condition()
        self._is_started = self._is_closed = self._is_failing = False
        self._socket: socket.socket | None = None

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting or self._is_failing, FLUSH_S)

    def close(self) -> None:
        self.flush()
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        super().close()

    def _write(self, record: logging.LogRecord, text: str) -> None:
        head = self._head(record)
        with self._changed:
            for line in [text] if self._settings.multiline_mode else text.split("\n"):
                if len(self._waiting) < WAITING_MAX:
                    self._waiting.append((head + line).encode()[:MESSAGE_SIZE_MAX])
            self._changed.notify_all()
        if not self._is_started:  # Not sooner: the supervisor forks once its log is set up.
            self._is_started = True
            start_thread(self._send_all)

    def _head(self, record: logging.LogRecord) -> str:
        settings, at = self._settings, time_of(record)
        priority = SYSLOG_FACILITIES.index(settings.facility) * 8 + severity_of(record)
        name, pid, category = settings.identity, record.process, category_of(record)
        if settings.protocol == "rfc5424":
            stamp = at.isoformat("T", "microseconds")
            return f"<{priority}>1 {stamp} {self._host_name} {name} {pid} {category} - "
        stamp, host = f"{_MONTHS[at.month - 1]} {at.day:2} {at:%H:%M:%S}", self._host_name.partition(".")[0]
        return f"<{priority}>{stamp} {host} {name}[{pid}] {category} - "

    def _send_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
            if self._is_closed:
                return self._disconnect()
            try:
                self._send(self._waiting[0])
            except (OSError, ConfigError, UnicodeError) as error:
                self._disconnect()
                if not self._is_failing:
                    self._is_failing = True
                    log.warning(
                        "cannot send to syslog at %s, port %d: %s",
                        self._settings.host,
                        self._settings.port,
                        error,
                    )
                time.sleep(RETRY_S)
            else:
                with self._changed:
                    self._is_failing = False
                    self._waiting.popleft()
                    self._changed.notify_all()

    def _send(self, message: bytes) -> None:
        settings = self._settings
        if settings.transport == "udp":
            family, kind, _, _, address = socket.getaddrinfo(
                settings.host, settings.port, type=socket.SOCK_DGRAM
            )[0]
            with socket.socket(family, kind) as sender:
                sender.sendto(message, address)
            return
        # The first write after the server has hung up would succeed, and be lost.
        if self._socket and _has_ended(self._socket):
            self._disconnect()
        self._socket = self._socket or self._connect()
        self._socket.sendall(b"%d %b" % (len(message), message))

    def _connect(self) -> socket.socket:
        settings = self._settings
        self._socket = socket.create_connection((settings.host, settings.port), TIMEOUT_S)
        if settings.transport == "tls":
            context = tls.client_context(settings.ssl_options, "log.syslog.ssl_options")
            self._socket = context.wrap_socket(self._socket, server_hostname=settings.host)
            tls.check_depth(tls.verified_chain(self._socket), settings.ssl_options.depth)
        return self._socket

    def _disconnect(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None


def _has_ended(connected: socket.socket) -> bool:
    """It also takes in TLS session tickets: a socket closed with them unread would send a reset."""
    connected.setblocking(False)
    try:
        return not connected.recv(4096)
    except OSError as error:
        return not isinstance(error, BlockingIOError | ssl.SSLWantReadError)
    finally:
        connected.settimeout(TIMEOUT_S)
