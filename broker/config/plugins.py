"""Which plugins Leveret has, and the enabled_plugins file."""

import errno
import os
import tempfile
from collections.abc import Iterable

from broker.config.environment import PREFIX, Environment
from broker.config.errors import ConfigError, Origin
from broker.config.files import read_text
from broker.config.settings import Plugins
from broker.config.terms import Atom, format_term, parse_file

MANAGEMENT = "rabbitmq_management"
PROMETHEUS = "rabbitmq_prometheus"
TRUST_STORE = "rabbitmq_trust_store"
_HTTP = ("rabbitmq_management_agent", "rabbitmq_web_dispatch")

# These work whether or not they are enabled.
BUILT_IN = (
    "rabbitmq_auth_mechanism_ssl",
    "rabbitmq_delayed_message_exchange",
    "rabbitmq_message_deduplication",
)
# Each plugin that Leveret has, with all that it needs.
AVAILABLE: dict[str, tuple[str, ...]] = {
    MANAGEMENT: _HTTP,
    PROMETHEUS: _HTTP,
    **dict.fromkeys((*_HTTP, *BUILT_IN, TRUST_STORE), ()),
}
# Plugins that Leveret lacks, but through which RabbitMQ users get one that it has.
_BRINGS = {
    "rabbitmq_federation_management": MANAGEMENT,
    "rabbitmq_shovel_management": MANAGEMENT,
    "rabbitmq_stream_management": MANAGEMENT,
    "rabbitmq_top": MANAGEMENT,
    "rabbitmq_tracing": MANAGEMENT,
    "rabbitmq_federation_prometheus": PROMETHEUS,
    "rabbitmq_shovel_prometheus": PROMETHEUS,
}


def load_plugins(environment: Environment) -> Plugins:
    """RABBITMQ_ENABLED_PLUGINS, else the file, else the default."""
    listed = environment.variables.get(PREFIX + "ENABLED_PLUGINS")
    if listed is not None:
        return with_dependencies(AVAILABLE if listed == "ALL" else listed.replace(",", " ").split())
    enabled = read_enabled_plugins(environment.enabled_plugins_file)
    return Plugins() if enabled is None else with_dependencies(enabled)


def with_dependencies(enabled: Iterable[str]) -> Plugins:
    names = frozenset(enabled)
    present = {_BRINGS.get(name, name) for name in names} & AVAILABLE.keys()
    running = frozenset(present.union(*(AVAILABLE[name] for name in present)))
    return Plugins(enabled=names, running=running, by_default=False)


def read_enabled_plugins(path: str) -> frozenset[str] | None:
    """None if there is no such file."""
    text = read_text(path)
    if text is None:
        return None
    names = parse_file(text, path)
    if names is None:
        return frozenset()
    if type(names) is not list or not all(isinstance(name, Atom) and name.isprintable() for name in names):
        raise ConfigError("expected a list of plugin names, as in [rabbitmq_management].", Origin(path))
    return frozenset(map(str, names))


def write_enabled_plugins(path: str, names: Iterable[str]) -> None:
    """Replace the file in one step, keeping its mode and owner. Raises ConfigError if it cannot."""
    text = format_term([Atom(name) for name in sorted(set(names))]) + ".\n"
    target = os.path.realpath(path)
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        try:
            _replace(target, text)
        except OSError as error:
            # A file mounted into a container, or writable in a directory that is not, cannot be replaced.
            if error.errno not in (errno.EBUSY, errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            with open(target, "w", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise ConfigError(f"cannot be written: {error.strerror}", Origin(path)) from error


def _replace(path: str, text: str) -> None:
    descriptor, scratch = tempfile.mkstemp(dir=os.path.dirname(path), prefix=".enabled_plugins")
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            old = os.stat(path) if os.path.exists(path) else None
            if old:
                os.fchown(descriptor, old.st_uid, old.st_gid)
            os.fchmod(descriptor, old.st_mode & 0o777 if old else 0o644)
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        os.replace(scratch, path)
    except OSError:
        os.unlink(scratch)
        raise
