"""The rows of the settings table that concern the log."""

import re
from typing import Any

from broker.config.compound_kinds import pairs
from broker.config.errors import quoted
from broker.config.inert_keys import HARMLESS_TLS_OPTIONS
from broker.config.kinds import Choice, Flag, Host, Integer, Kind, LogFile, Only, RotationTime, Size, Text
from broker.config.settings import LOG_LEVELS, SYSLOG_FACILITIES
from broker.config.table.rows import FLAG, PATH, Setting, row, tls_rows
from broker.config.terms import Term

_LEVEL = Choice(*LOG_LEVELS)
_LEVEL.description = "level"
_FORMATTER = Choice("plaintext", "json")
_LOG_CATEGORIES = ("connection", "channel", "queue", "store", "node")
_FACILITY = Choice(*SYSLOG_FACILITIES, aliases={"kernel": "kern"})
_FACILITY.description = "facility"
_PROTOCOL = Choice("rfc3164", "rfc5424")
_TRANSPORT = Choice("udp", "tcp", "tls", aliases={"ssl": "tls"})
_SYSLOG_TLS = tls_rows("log.syslog.ssl_options", "log.syslog.ssl_options", "")


class _Switch(Flag):
    description = "on or off"

    def parse(self, text: str) -> bool:
        return super().parse({"on": "true", "off": "false"}.get(text, text))


class _Words(Kind):
    """Words of the form name:value. One with no colon stands for name:name."""

    def __init__(self, value: str, example: str) -> None:
        self._word, self._example = re.compile(rf"[\w*]+{value}"), example

    def parse(self, text: str) -> tuple[tuple[str, str], ...]:
        words = text.split()
        if not all(map(self._word.fullmatch, words)):
            raise ValueError(f"{quoted(text)} is not a list such as {self._example}")
        return tuple((word.partition(":")[0], word.split(":", 1)[-1]) for word in words)


class _Identity(Text):
    def parse(self, text: str) -> str:
        if not re.fullmatch(r"[!-~]{1,48}", text):
            raise ValueError("syslog takes from 1 to 48 ASCII characters, with no spaces")
        return text


class _ClassicProtocol(Kind):
    """Protocol, {Protocol, Transport} or {Protocol, tls, Options}, as the fields of `Syslog`."""

    def from_term(self, term: Term) -> dict[str, Any]:
        protocol, *rest = term if isinstance(term, tuple) and term else (term,)
        fields = {"protocol": _PROTOCOL.from_term(protocol)}
        if rest:
            fields["transport"] = _TRANSPORT.from_term(rest[0])
        kinds = {one.field.rpartition(".")[2]: one.kind for one in _SYSLOG_TLS}
        for name, value in pairs(rest[1]) if rest[1:] and fields["transport"] == "tls" else ():
            if name in kinds:
                parsed = kinds[name].from_term(value)
                fields |= {} if isinstance(kinds[name], Only) else {f"ssl_options.{name}": parsed}
            elif name not in HARMLESS_TLS_OPTIONS:
                raise ValueError(f"{name} is not supported, and ignoring a TLS option is not safe")
        return fields


def _format_rows(output: str, field: str) -> list[Setting]:
    options: list[tuple[str, str, Kind, str]] = [
        (
            "time_format",
            "time_format",
            Choice("rfc3339_space", "rfc3339_T", "epoch_usecs", "epoch_secs", "lager_default"),
            "The console, the exchange and syslog have this key and the next five too.",
        ),
        (
            "level_format",
            "level_format",
            Choice("lc", "uc", "lc3", "uc3", "lc4", "uc4"),
            "Lower or upper case; whole, or in 3 or 4 letters.",
        ),
        ("single_line", "single_line", _Switch(), "Keep a traceback on its record's line."),
        (
            "template",
            "plaintext.format",
            Text(),
            "With ``$time``, ``$level``, ``$pid``, ``$category`` and ``$msg``.",
        ),
        (
            "field_map",
            "json.field_map",
            _Words(r"(:\S+)?", "time:ts level msg *:-"),
            "Orders, renames and drops fields, as in ``time:ts level msg *:-``.",
        ),
        (
            "verbosity_map",
            "json.verbosity_map",
            _Words(r":-?[0-9]{1,9}", "debug:2 info:1 *:0"),
            "Adds the field ``verbosity``, as in ``debug:2 info:1 *:0``.",
        ),
    ]
    return [
        row(f"{field}formatter", _FORMATTER, "One record a line in either.", f"log.{output}.formatter", ""),
        *(
            row(
                f"{field}format.{name}",
                kind,
                meaning * (output == "file"),
                f"log.{output}.formatter.{key}",
                "",
            )
            for name, key, kind, meaning in options
        ),
    ]


def _rotation_rows(field: str, category: str) -> list[Setting]:
    """The default category's are the main file's."""
    options: list[tuple[str, str, Kind, str]] = [
        ("size", "max_no_bytes", Size(), "Rotate at this size; 0 is never."),
        (
            "date",
            "rotate_on_date",
            RotationTime(str),
            "Rotate daily (``$D0``), weekly (``$W0D23``), monthly (``$M1D0``) or hourly (``$H00``).",
        ),
        ("count", "max_no_files", Integer(0, 10_000), "Old files to keep; ``.0`` is the newest."),
        ("compress", "compress_on_rotate", FLAG, "Compress old files with gzip."),
    ]
    rows = []
    for name, classic_name, kind, meaning in options:
        keys, classic = f"log.{category}.rotation.{name}", f"rabbit.log.categories.{category}.{classic_name}"
        if is_main := category == "default":
            keys, classic = f"log.file.rotation.{name} {keys}", f"rabbit.log.file.{name} {classic}"
        rows.append(row(f"{field}.{name}", kind, meaning * is_main, keys, classic))
    return rows


LOG = [
    row(
        "log.file",
        LogFile(),
        "By default ``<node>.log``. Relative to the log directory.",
        "log.file log.default.file",
        "rabbit.log.file.file",
    ),
    row("~log.dir", PATH, "The log directory, unless ``RABBITMQ_LOG_BASE`` is set.", None, "rabbit.log_root"),
    row("log.console", FLAG, "Log to the console.", None, "rabbit.log.console.enabled"),
    row(
        "log.console_stream",
        Choice("stdout", "stderr"),
        "Which stream.",
        "log.console.stdio",
        "rabbit.log.console.stdio",
    ),
    row("log.exchange", FLAG, "Publish to ``amq.rabbitmq.log``.", None, "rabbit.log.exchange.enabled"),
    row(
        "log.level",
        _LEVEL,
        "Where no other is set.",
        "log.default.level",
        "rabbit.log.categories.default.level",
    ),
    *(
        row(f"log.{name}_level", _LEVEL, "For this output.", f"log.{name}.level", f"rabbit.log.{name}.level")
        for name in ("file", "console", "exchange")
    ),
    *(
        row(
            f"log.categories.{name}",
            _LEVEL,
            "For this category.",
            f"log.{name}.level",
            f"rabbit.log.categories.{name}.level rabbit.log_levels.{name}",
        )
        for name in _LOG_CATEGORIES
    ),
    *(one for name in ("console", "exchange", "file") for one in _format_rows(name, f"log.{name}_")),
    *_rotation_rows("log.rotation", "default"),
    *(
        one
        for name in ("connection", "channel", "queue")
        for one in (
            row(
                f"log.{name}_file.path",
                LogFile(),
                f"Takes this category from the main file. It rotates by ``log.{name}.rotation.*``.",
                f"log.{name}.file",
                f"rabbit.log.categories.{name}.file",
            ),
            *_rotation_rows(f"log.{name}_file.rotation", name),
        )
    ),
]

SYSTEM_LOG = [
    row("log.syslog.enabled", FLAG, "Send each record to a syslog server too.", "log.syslog"),
    row("log.syslog.level", _LEVEL, "For this output."),
    *_format_rows("syslog", "log.syslog."),
    row("log.syslog.host", Host(), "The server.", "log.syslog.host log.syslog.ip", "syslog.dest_host"),
    row("log.syslog.port", Integer(1, 65535), "Its port.", None, "syslog.dest_port"),
    row(
        "log.syslog.transport",
        _TRANSPORT,
        "For ``tls``, ``log.syslog.ssl_options.*`` takes the keys of ``ssl_options.*``. "
        "By default the server is verified, against ``cacertfile`` or else the system's authorities.",
        classic="",
    ),
    row("log.syslog.protocol", _PROTOCOL, "Over TLS, always ``rfc5424``.", classic=""),
    row("~log.syslog.classic_protocol", _ClassicProtocol(), "", "", "syslog.protocol"),
    *_SYSLOG_TLS,
    row("log.syslog.identity", _Identity(str), "The program's name in each record.", None, "syslog.app_name"),
    row("log.syslog.facility", _FACILITY, "Such as ``local0``.", None, "syslog.facility"),
    row(
        "log.syslog.multiline_mode",
        FLAG,
        "Send a traceback as one message, not one for each line.",
        None,
        "syslog.multiline_mode",
    ),
    row(
        "log.journald",
        FLAG,
        "Send each record to systemd's journal too.",
        None,
        "rabbit.log.journald.enabled",
    ),
    row("log.journald_level", _LEVEL, "For this output.", "log.journald.level", "rabbit.log.journald.level"),
    row(
        "log.journald_fields",
        Text(),
        'Each ``NAME="text"`` in it is added. ``SYSLOG_IDENTIFIER`` is ``rabbitmq-server`` unless set here.',
        "log.journald.fields",
        "",
    ),
]
