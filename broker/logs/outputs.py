"""The console, amq.rabbitmq.log and systemd's journal."""

import logging
import re
import socket
from typing import Final, TextIO

from broker.config.settings import LogFormat, Syslog
from broker.logs.formats import category_of, formatter_for, level_of, severity_of

DATAGRAM_SIZE_MAX: Final = 65_536
JOURNAL_SOCKET: Final = "/run/systemd/journal/socket"


class Output(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._write(record, self.format(record))
        except OSError:
            pass  # A full disk or a closed pipe loses the record, and must not stop the broker.
        except Exception:
            self.handleError(record)

    def _write(self, record: logging.LogRecord, text: str) -> None:
        raise NotImplementedError


class Console(Output):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream

    def _write(self, record: logging.LogRecord, text: str) -> None:
        self._stream.write(text + "\n")
        self._stream.flush()


class _Datagrams(Output):
    """What the reader cannot take at once is dropped, so logging never waits."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)

    def close(self) -> None:
        self._socket.close()
        super().close()


class ToExchange(_Datagrams):
    """Sends to the worker that publishes."""

    def _write(self, record: logging.LogRecord, text: str) -> None:
        self._socket.sendto(f"{level_of(record)} {text}".encode()[:DATAGRAM_SIZE_MAX], self._path)


class ToJournal(_Datagrams):
    def __init__(self, fields: str, path: str = JOURNAL_SOCKET) -> None:
        super().__init__(path)
        self.setFormatter(formatter_for("plaintext", LogFormat(template="$msg")))
        self._fields = {"SYSLOG_IDENTIFIER": Syslog().identity} | dict(re.findall(r'(\w+)="([^"]*)"', fields))

    def _write(self, record: logging.LogRecord, text: str) -> None:
        own = {"PRIORITY": severity_of(record), "SYSLOG_PID": record.process, "CATEGORY": category_of(record)}
        fields = self._fields | own | {"MESSAGE": text[:DATAGRAM_SIZE_MAX]}
        # With its size in front, a value may hold line ends.
        values = ((name.upper().encode(), str(value).encode()) for name, value in fields.items())
        parts = (b"%b\n%b%b\n" % (name, len(value).to_bytes(8, "little"), value) for name, value in values)
        self._socket.sendto(b"".join(parts), self._path)
