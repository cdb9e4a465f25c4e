"""A record as text or as JSON."""

import json
import logging
import re
from datetime import datetime
from typing import Any, Final

from broker.config.errors import printable
from broker.config.settings import LogFormat

ROOT: Final = "leveret"
LEVELS: Final = {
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
MESSAGE_LENGTH_MAX: Final = 8192
_LEVEL_NAMES: Final = {number: name for name, number in LEVELS.items()}
_SHORT_LEVELS: Final = {
    "3": dict(zip(LEVELS, ("dbg", "inf", "ntc", "wrn", "err", "crt", "alt", "emg"), strict=False)),
    "4": dict(zip(LEVELS, ("dbug", "info", "noti", "warn", "erro", "crit", "alrt", "emgc"), strict=False)),
}
_TEMPLATE: Final = "$time [$level] $pid $category: $msg"


def category_of(record: logging.LogRecord) -> str:
    return record.name.removeprefix(ROOT + ".").partition(".")[0]


def level_of(record: logging.LogRecord) -> str:
    return _LEVEL_NAMES.get(record.levelno, "info")


def severity_of(record: logging.LogRecord) -> int:
    """As syslog counts: 0 is an emergency."""
    return 7 - list(LEVELS).index(level_of(record))


def time_of(record: logging.LogRecord) -> datetime:
    return datetime.fromtimestamp(record.created).astimezone()


def formatter_for(name: str, options: LogFormat) -> logging.Formatter:
    return (_JsonFormatter if name == "json" else _TextFormatter)(options)


class _TextFormatter(logging.Formatter):
    def __init__(self, options: LogFormat) -> None:
        super().__init__()
        self._options = options

    def format(self, record: logging.LogRecord) -> str:
        fields = self._fields(record) | {"pid": f"<{record.process}>"}
        template = self._options.template or _TEMPLATE
        head = re.sub(r"\$(\w+)", lambda name: printable(str(fields.get(name[1], ""))), template)
        # Indented, so that an exception's text cannot pass for a record.
        joint = " " if self._options.single_line else "\n    "
        return joint.join([head, *map(printable, self._traceback(record))])

    def _fields(self, record: logging.LogRecord) -> dict[str, Any]:
        spelling, level = self._options.level_format, level_of(record)
        level = _SHORT_LEVELS.get(spelling[2:], {}).get(level, level)
        return {
            "time": self._time(record),
            "level": level.upper() if spelling.startswith("uc") else level,
            "pid": str(record.process),
            "category": printable(category_of(record)),
            "msg": _shortened(record.getMessage()),
        }

    def _time(self, record: logging.LogRecord) -> str | float:
        match self._options.time_format:
            case "epoch_usecs":
                return round(record.created * 1e6)
            case "epoch_secs":
                return round(record.created, 6)
            case "lager_default":
                return time_of(record).replace(tzinfo=None).isoformat(" ", "milliseconds")
            case name:
                return time_of(record).isoformat("T" if name == "rfc3339_T" else " ", "microseconds")

    def _traceback(self, record: logging.LogRecord) -> list[str]:
        if not record.exc_info:
            return []
        return [_shortened(line) for line in self.formatException(record.exc_info).split("\n")]


class _JsonFormatter(_TextFormatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = self._fields(record)
        if lines := self._traceback(record):
            fields["traceback"] = "\n".join(lines)
        verbosities, names = dict(self._options.verbosity_map), dict(self._options.field_map)
        if verbosity := verbosities.get(level_of(record), verbosities.get("*")):
            fields["verbosity"] = int(verbosity)
        shown = {name: fields[field] for field, name in names.items() if field in fields and name != "-"}
        if names.get("*") != "-":
            shown |= {field: value for field, value in fields.items() if field not in names}
        return json.dumps(shown, separators=(",", ":"))


def _shortened(text: str) -> str:
    extra = len(text) - MESSAGE_LENGTH_MAX
    return f"{text[:MESSAGE_LENGTH_MAX]}... ({extra} more characters)" if extra > 0 else text
