"""Finds a node's configuration files and builds its settings from them."""

import glob
import os
import re
from collections.abc import Iterator

import msgspec

from broker.config import keys
from broker.config.choices import Choices
from broker.config.conf_file import ConfReader, Entry
from broker.config.environment import ERLANG_ARGUMENT_NAMES, PREFIX, Environment
from broker.config.errors import ConfigError, Origin
from broker.config.files import read_text
from broker.config.plugins import load_plugins
from broker.config.resolve import resolve
from broker.config.settings import LOG_LEVELS, Settings
from broker.config.terms import parse_file

_INERT_VARIABLES = (
    *("SASL_LOGS", "PLUGINS_DIR", "PLUGINS_EXPAND_DIR", "QUORUM_DIR", "STREAM_DIR", "KEEP_PID_FILE_ON_EXIT"),
    # RabbitMQ's container image once made settings of these.
    "VM_MEMORY_HIGH_WATERMARK",
    *(
        f"{listener}SSL_{option}"
        for listener in ("", "MANAGEMENT_")
        for option in ("CACERTFILE", "CERTFILE", "KEYFILE", "VERIFY", "FAIL_IF_NO_PEER_CERT", "DEPTH")
    ),
)
_OUTPUTS = ("file", "console")
_CONF_SYNTAX = re.compile(r"(?:\s|[#%].*)*+[\w.\\-]+[ \t]*=")  # After any comments.


class Loaded(msgspec.Struct, frozen=True):
    settings: Settings
    notices: tuple[str, ...] = ()  # One line each, for the log.
    files: tuple[str, ...] = ()  # The configuration files that were read, in order.


def load_settings(environment: Environment) -> Loaded:
    """Later wins: the main file, conf.d by name, advanced.config, `-rabbit` arguments, variables.

    Raises ConfigError at the first mistake.
    """
    choices = Choices()
    main_file = _main_file(environment, choices)
    reader = ConfReader({PREFIX + "NODENAME": environment.node_name} | environment.variables)
    files = []
    if main_file.lower().endswith(".config"):
        files += _read_classic(main_file, choices, is_main=True)
    else:
        reader.read(main_file)
    for path in _further_files(environment.config_files):
        reader.read(path)
    choices.add_entries(reader.entries.values())
    files += reader.paths
    files += _read_classic(environment.advanced_config_file, choices)
    _read_variables(environment, choices)
    settings = resolve(choices, load_plugins(environment), environment)
    return Loaded(settings, tuple(choices.notices), tuple(files))


def _main_file(environment: Environment, choices: Choices) -> str:
    named = environment.config_file
    if not named or named.lower().endswith((".conf", ".config")):
        found = [named] if _may_exist(named) else []
    else:
        # RabbitMQ too prefers the classic format when there are both.
        found = [path for path in (f"{named}.config", f"{named}.conf") if _may_exist(path)]
        if not found and os.path.isfile(named):
            found = [named]
    if len(found) > 1:
        choices.notice(f"{found[1]} is not read, because {found[0]} exists; remove one of them")
    if not found and environment.get("CONFIG_FILE"):
        choices.notice(f"there is no configuration file at {named}", Origin(PREFIX + "CONFIG_FILE"))
    return found[0] if found else ""


def _may_exist(path: str) -> bool:
    """A file in a directory that we may not enter must be reported, not taken for missing."""
    try:
        os.stat(path)
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)
    return True


def _further_files(location: str) -> list[str]:
    if not os.path.isdir(location):
        return [location] if _may_exist(location) else sorted(glob.glob(location))
    try:
        names = sorted(os.listdir(location))
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}", Origin(location)) from error
    return [os.path.join(location, name) for name in names if name.endswith(".conf") and name[0] != "."]


def _read_classic(path: str, choices: Choices, *, is_main: bool = False) -> list[str]:
    """The path in a list, if there was such a file."""
    text = read_text(path)
    if text is None:
        return []
    if _CONF_SYNTAX.match(text):
        advice = f"rename it to {os.path.splitext(path)[0]}.conf" if is_main else "move them to rabbitmq.conf"
        raise ConfigError(f"holds 'key = value' lines, where Erlang terms belong; {advice}", Origin(path))
    if (term := parse_file(text, path)) is not None:
        choices.add_applications(term, path)
    return [path]


def _value_or_file(environment: Environment, name: str) -> str | None:
    """A container gets its secrets as files, which NAME_FILE names."""
    path, origin = environment.get(f"{name}_FILE"), Origin(f"{PREFIX}{name}_FILE")
    if not path:
        return environment.get(name)
    if environment.get(name):
        raise ConfigError(f"{PREFIX}{name} is set too; set only one of them", origin)
    if (text := read_text(path)) is None:
        raise ConfigError(f"there is no file {path}", origin)
    if not (value := text.strip()) or "\n" in value:
        raise ConfigError(f"{path} must hold one line, and {'has more' if value else 'is empty'}", origin)
    return value


def _log_entries(text: str) -> Iterator[Entry]:
    """RABBITMQ_LOG, as in `warning,connection=debug,-queue,+json`, as the lines that say the same."""
    lines: dict[str, str] = {}
    for word in filter(None, map(str.strip, text.split(","))):
        name, is_on = word.lstrip("+-"), not word.startswith("-")
        category, _, level = name.partition("=")
        if name == "json":
            lines |= {f"log.{output}.formatter": "json" if is_on else "plaintext" for output in _OUTPUTS}
        elif name == "single_line":
            lines |= {f"log.{output}.formatter.single_line": str(is_on) for output in _OUTPUTS}
        elif name in LOG_LEVELS:
            lines["log.default.level"] = name
        elif keys.find_setting(("log", category, "level")):  # RabbitMQ has many more categories.
            lines[f"log.{category}.level"] = (level or "info") if is_on else "none"
    return (Entry(key, value, Origin(PREFIX + "LOG")) for key, value in lines.items())


def _read_variables(environment: Environment, choices: Choices) -> None:
    for name in ERLANG_ARGUMENT_NAMES:
        choices.add_arguments(environment.get(name) or "", PREFIX + name)
    for name in ("DEFAULT_VHOST", "DEFAULT_USER", "DEFAULT_PASS"):
        if value := _value_or_file(environment, name):
            choices.add_term(("rabbit", name.lower()), value, Origin(PREFIX + name))
    for name in ("MOTD_FILE", "PRODUCT_NAME", "PRODUCT_VERSION"):
        if value := environment.get(name):
            choices.add_term(("rabbit", name.lower()), value, Origin(PREFIX + name))
    choices.add_entries(_log_entries(environment.get("LOG") or ""))
    if port := environment.get("DIST_PORT"):
        number = int(port) if port.isascii() and port.isdigit() and len(port) < 6 else port
        choices.add_term(("kernel", "inet_dist_listen_min"), number, Origin(PREFIX + "DIST_PORT"))
    for name in _INERT_VARIABLES:
        if environment.get(name):
            choices.notice(f"{PREFIX}{name} has no effect in Leveret")
