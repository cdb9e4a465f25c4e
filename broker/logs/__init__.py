"""The log that all of a node's processes share. Loggers are named `leveret.<category>`."""

import logging
import sys
from collections.abc import Callable

from broker.config.environment import Environment, log_socket_path
from broker.config.errors import ConfigError, quoted
from broker.config.settings import LogSettings, Rotation, Settings
from broker.logs.files import SharedFile
from broker.logs.formats import LEVELS, ROOT, category_of, formatter_for
from broker.logs.outputs import DATAGRAM_SIZE_MAX, Console, ToExchange, ToJournal

__all__ = ["DATAGRAM_SIZE_MAX", "LEVELS", "ROOT"]

_outputs: dict[logging.Handler, "_Threshold"] = {}


def configure(settings: Settings, environment: Environment) -> None:
    """Set up this process's log, in place of any earlier one. Raises ConfigError if it cannot be written."""
    log = settings.log
    for handler in list(_outputs):
        remove_output(handler)
    own_files = log.category_files
    if path := log_file(settings, environment):
        _add_file(path, log.rotation, log, lambda category: category not in own_files)
    for name, file in own_files.items():
        _add_file(file.path or "", file.rotation, log, name.__eq__)
    if log.console or environment.log_file is None:
        console = Console(sys.stderr if log.console_stream == "stderr" else sys.stdout)
        add_output(console, log, log.console_level, formatter_for(log.console_formatter, log.console_format))
    if log.exchange:
        exchange = ToExchange(log_socket_path(environment.node_name))
        add_output(
            exchange, log, log.exchange_level, formatter_for(log.exchange_formatter, log.exchange_format)
        )
    if (syslog := log.syslog).enabled:
        from broker.logs.syslog import ToSyslog  # It brings TLS, which a command has no use for.

        add_output(ToSyslog(syslog), log, syslog.level, formatter_for(syslog.formatter, syslog.format))
    if log.journald:
        add_output(ToJournal(log.journald_fields), log, log.journald_level)
    if not _outputs:
        add_output(logging.NullHandler(), log, "none")  # Or else logging falls back on stderr.
    logging.captureWarnings(True)


def _add_file(path: str, rotation: Rotation, log: LogSettings, takes: Callable[[str], bool]) -> None:
    try:
        file = SharedFile(path, rotation)
    except OSError as error:
        raise ConfigError(
            f"cannot write the log {path}: {error.strerror}; RABBITMQ_LOG_BASE chooses another directory"
        ) from error
    file.addFilter(lambda record: takes(category_of(record)))
    add_output(file, log, log.file_level, formatter_for(log.file_formatter, log.file_format))


def log_file(settings: Settings, environment: Environment) -> str | None:
    """The file that the node logs to, if any."""
    return environment.log_file if settings.log.file == "" else settings.log.file


def add_output(
    handler: logging.Handler, log: LogSettings, level: str | None, formatter: logging.Formatter | None = None
) -> None:
    """Send records to one more place, under the same levels."""
    _outputs[handler] = _Threshold(log, level)
    handler.addFilter(_outputs[handler])
    if formatter:
        handler.setFormatter(formatter)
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
        if isinstance(handler, SharedFile):
            handler.reopen()


def flush() -> None:
    """Gives records that are on their way a moment, before the process ends."""
    for handler in _outputs:
        handler.flush()


def _set_logger_level() -> None:
    # So that a record which no output wants is never built.
    lowest = (
        min(min([each.default, *each.categories.values()]) for each in _outputs.values()) if _outputs else 0
    )
    logging.getLogger(ROOT).setLevel(lowest)


class _Threshold(logging.Filter):
    """A category's level replaces the default. An output's own level holds for every category."""

    def __init__(self, log: LogSettings, output_level: str | None) -> None:
        super().__init__()
        floor = LEVELS[output_level] if output_level else 0
        self.default = LEVELS[output_level or log.level]
        self.categories = {name: max(LEVELS[level], floor) for name, level in log.categories.items()}

    def filter(self, record: logging.LogRecord) -> bool:
        return record.levelno >= self.categories.get(category_of(record), self.default)
