"""The log that all of a node's processes share. Loggers are named `leveret.<category>`."""

import contextlib
import fcntl
import json
import logging
import os
import socket
import stat
import sys
from datetime import datetime
from itertools import pairwise
from typing import TextIO

from broker.config.environment import Environment, log_socket_path
from broker.config.errors import ConfigError, printable, quoted
from broker.config.schedule import parse_schedule
from broker.config.settings import LogSettings, Settings

ROOT = "leveret"
LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "notice": logging.INFO + 5,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
    "alert": logging.CRITICAL + 5,
    "emergency": logging.CRITICAL + 10,
    "none": logging.CRITICAL + 50,
}
MESSAGE_LENGTH_MAX = 8192
DATAGRAM_SIZE_MAX = 65_536

_LEVEL_NAMES = {number: name for name, number in LEVELS.items()}
_outputs: dict[logging.Handler, "_Threshold"] = {}


def configure(settings: Settings, environment: Environment) -> None:
    """Set up this process's log, in place of any earlier one. Raises ConfigError if it cannot be written."""
    log = settings.log
    for handler in list(_outputs):
        remove_output(handler)
    if path := log_file(settings, environment):
        try:
            file = _SharedFile(path, log)
        except OSError as error:
            raise ConfigError(
                f"cannot write the log {path}: {error.strerror}; RABBITMQ_LOG_BASE chooses another directory"
            ) from error
        add_output(file, log, log.file_level, log.file_formatter)
    if log.console or environment.log_file is None:
        console = _Console(sys.stderr if log.console_stream == "stderr" else sys.stdout)
        add_output(console, log, log.console_level, log.console_formatter)
    if log.exchange:
        add_output(_ToExchange(log_socket_path(environment.node_name)), log, log.exchange_level)
    if not _outputs:
        add_output(logging.NullHandler(), log, "none")  # Or else logging falls back on stderr.
    logging.captureWarnings(True)


def log_file(settings: Settings, environment: Environment) -> str | None:
    """The file that the node logs to, if any."""
    return environment.log_file if settings.log.file == "" else settings.log.file


def add_output(
    handler: logging.Handler, log: LogSettings, level: str | None, formatter: str = "plaintext"
) -> None:
    """Send records to one more place, such as amq.rabbitmq.log, under the same levels and format."""
    _outputs[handler] = _Threshold(log, level)
    handler.addFilter(_outputs[handler])
    handler.setFormatter(_JsonFormatter() if formatter == "json" else _TextFormatter())
    logging.getLogger().addHandler(handler)
    _set_logger_level()


def remove_output(handler: logging.Handler) -> None:
    logging.getLogger().removeHandler(handler)
    del _outputs[handler]
    handler.close()


def set_level(level: str) -> None:
    """Give every category and output of this process one level. Raises ValueError for an unknown one."""
    if level not in LEVELS:
        raise ValueError(f"{quoted(level)} is not a log level: use one of {', '.join(LEVELS)}")
    for threshold in _outputs.values():
        threshold.default = LEVELS[level]
        threshold.categories = {}
    _set_logger_level()


def reopen() -> None:
    """Start a new file if the old one was moved away. Every process also does so at its next record."""
    for handler in _outputs:
        if isinstance(handler, _SharedFile):
            handler.reopen()


def _set_logger_level() -> None:
    # So that a record which no output wants is never built.
    lowest = (
        min(min([each.default, *each.categories.values()]) for each in _outputs.values()) if _outputs else 0
    )
    logging.getLogger(ROOT).setLevel(lowest)


def _category(record: logging.LogRecord) -> str:
    return record.name.removeprefix(ROOT + ".").partition(".")[0]


class _Threshold(logging.Filter):
    """A category's level replaces the default. An output's own level holds for every category."""

    def __init__(self, log: LogSettings, output_level: str | None) -> None:
        super().__init__()
        floor = LEVELS[output_level] if output_level else 0
        self.default = LEVELS[output_level or log.level]
        self.categories = {name: max(LEVELS[level], floor) for name, level in log.categories.items()}

    def filter(self, record: logging.LogRecord) -> bool:
        return record.levelno >= self.categories.get(_category(record), self.default)


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = self._fields(record)
        head = "{time} [{level}] <{pid}> {category}: ".format_map(fields) + printable(fields["msg"])
        # Indented, so that an exception's text cannot pass for a record.
        return "\n    ".join([head, *map(printable, self._traceback(record))])

    def _fields(self, record: logging.LogRecord) -> dict[str, str]:
        return {
            "time": datetime.fromtimestamp(record.created).astimezone().isoformat(" ", "microseconds"),
            "level": _LEVEL_NAMES.get(record.levelno, "info"),
            "pid": str(record.process),
            "category": printable(_category(record)),
            "msg": _shortened(record.getMessage()),
        }

    def _traceback(self, record: logging.LogRecord) -> list[str]:
        if not record.exc_info:
            return []
        return [_shortened(line) for line in self.formatException(record.exc_info).split("\n")]


class _JsonFormatter(_TextFormatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = self._fields(record)
        if lines := self._traceback(record):
            fields["traceback"] = "\n".join(lines)
        return json.dumps(fields, separators=(",", ":"))


def _shortened(text: str) -> str:
    extra = len(text) - MESSAGE_LENGTH_MAX
    return f"{text[:MESSAGE_LENGTH_MAX]}... ({extra} more characters)" if extra > 0 else text


class _Output(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._write(self.format(record) + "\n")
        except OSError:
            pass  # A full disk or a closed pipe loses the record, and must not stop the broker.
        except Exception:
            self.handleError(record)

    def _write(self, line: str) -> None:
        raise NotImplementedError


class _Console(_Output):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream

    def _write(self, line: str) -> None:
        self._stream.write(line)
        self._stream.flush()


class _ToExchange(logging.Handler):
    """Sends to the worker that publishes. What it cannot take at once is dropped, so logging never waits."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)

    def emit(self, record: logging.LogRecord) -> None:
        datagram = f"{_LEVEL_NAMES.get(record.levelno, 'info')} {self.format(record)}".encode()
        with contextlib.suppress(OSError):
            self._socket.sendto(datagram[:DATAGRAM_SIZE_MAX], self._path)

    def close(self) -> None:
        self._socket.close()
        super().close()


class _SharedFile(_Output):
    """Appends each record with one write. Whichever process finds the file due rotates it, under a lock."""

    def __init__(self, path: str, log: LogSettings) -> None:
        self._path = path
        self._size_max = log.rotation_size
        self._schedule = parse_schedule(log.rotation_date) if log.rotation_date else None
        self._count = log.rotation_count
        self._descriptor = self._open()
        super().__init__()

    def reopen(self) -> None:
        with contextlib.suppress(OSError):  # The old file is better than none.
            stale, self._descriptor = self._descriptor, self._open()
            os.close(stale)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
        super().close()

    def _open(self) -> int:
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)

    def _write(self, line: str) -> None:
        if self._was_moved():
            self.reopen()
        if self._is_due():
            with contextlib.suppress(OSError):  # A file that cannot be rotated still takes the record.
                self._rotate()
            self.reopen()
        os.write(self._descriptor, line.encode())

    def _was_moved(self) -> bool:
        try:
            return not os.path.samestat(os.stat(self._path), os.fstat(self._descriptor))
        except OSError:
            return True

    def _is_due(self) -> bool:
        if not self._size_max and not self._schedule:
            return False
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            return False
        if self._schedule and status.st_mtime < self._schedule.latest(datetime.now()).timestamp():
            return True
        return 0 < self._size_max <= status.st_size

    def _rotate(self) -> None:
        # Unlike flock, this lock is not shared with a forked child.
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            if self._was_moved():
                return
            names = [self._path, *(f"{self._path}.{number}" for number in range(self._count))]
            for newer, older in reversed(list(pairwise(names))):
                with contextlib.suppress(FileNotFoundError):
                    os.replace(newer, older)
            if not self._count:
                os.unlink(self._path)
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
