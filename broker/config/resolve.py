"""Turns the chosen values into `Settings`, and applies the rules that involve more than one of them."""

import os
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from broker.config import tls
from broker.config.choices import Choices
from broker.config.environment import AMQP_PORT, PREFIX, Environment
from broker.config.errors import ConfigError, Origin, suggestion
from broker.config.kinds import Host
from broker.config.plugins import AVAILABLE
from broker.config.settings import (
    FRAME_SIZE_MAX,
    LOOPBACK,
    MANAGEMENT_PORT,
    PROMETHEUS_PORT,
    Cluster,
    HttpListener,
    Listener,
    Plugins,
    Settings,
    SslOptions,
)
from broker.config.table import TABLE

T = TypeVar("T")
_HTTP_PORTS = {"management": MANAGEMENT_PORT, "prometheus": PROMETHEUS_PORT}


def resolve(choices: Choices, plugins: Plugins, environment: Environment) -> Settings:
    return _Resolver(choices, plugins, environment).settings()


def _with_field(section: T, path: str, value: Any) -> T:
    """A copy of a struct or dictionary with one value, at any depth, changed."""
    holder: Any = section
    name, _, rest = path.partition(".")
    changed = _with_field(getattr(holder, name), rest, value) if rest else value
    return cast(
        T, holder | {name: changed} if isinstance(holder, dict) else replace(holder, **{name: changed})
    )


class _Resolver:
    def __init__(self, choices: Choices, plugins: Plugins, environment: Environment) -> None:
        self._notice = choices.notice
        self._plugins = plugins
        self._environment = environment
        self._values: dict[str, Any] = {}
        self._origins: dict[str, Origin] = {}
        for setting in TABLE:
            if (choice := choices.by_setting.get(setting)) is None:
                continue
            section = setting.field.lstrip("~").partition(".")[0]
            if section in _HTTP_PORTS and not self._runs(section):
                self._notice(f"{choice.key} has no effect: rabbitmq_{section} is not enabled", choice.origin)
                continue
            self._values[setting.field] = choice.value(setting)
            self._origins[setting.field] = choice.origin

    def settings(self) -> Settings:
        self._warn_of_missing_plugins()
        settings = Settings(tcp_listeners=(self._default_listener(),), plugins=self._plugins)
        for field, value in self._values.items():
            if not field.startswith("~"):
                settings = _with_field(settings, field, value)
        if settings.ssl_listeners:
            self._check_tls(settings.ssl_options, "ssl_options", "ssl_options", "ssl_listeners")
        self._check_definitions(settings)
        self._warn_of_open_guest(settings)
        derived = {
            "num_acceptors": max(settings.num_acceptors, self._values.get("~num_acceptors.ssl", 1)),
            "frame_max": self._frame_max(settings),
            "auth_mechanisms": self._mechanisms(settings),
            "log.file": self._log_file(settings),
            "management.listeners": self._http_listeners("management", settings),
            "prometheus.listeners": self._http_listeners("prometheus", settings),
            "cluster": self._cluster(settings.cluster),
            **self._partition_handling(settings),
        }
        if self._environment.get("LOGS") == "-stderr":
            derived["log.console_stream"] = "stderr"
        for field, value in derived.items():
            settings = _with_field(settings, field, value)
        return settings

    def _runs(self, plugin: str) -> bool:
        return f"rabbitmq_{plugin}" in self._plugins.running

    def _under(self, prefix: str) -> dict[str, Any]:
        start = prefix + "."
        return {
            field.removeprefix(start): value
            for field, value in self._values.items()
            if field.startswith(start)
        }

    def _default_listener(self) -> Listener:
        address = self._environment.node_ip_address
        try:
            return Listener(address and Host().parse(address), self._environment.node_port)
        except ValueError as error:
            raise ConfigError(str(error), Origin(PREFIX + "NODE_IP_ADDRESS")) from error

    def _cluster(self, cluster: Cluster) -> Cluster:
        nodes, node_type = self._values.get("~cluster_nodes", ((), None))
        cluster = replace(cluster, nodes=nodes, node_type=node_type or cluster.node_type)
        if cluster.witness and (cluster.node_type == "ram" or cluster.etcd_endpoints):
            raise ConfigError(
                "a witness only runs an etcd member, so it cannot be a ram node or use an outside etcd",
                self._origins["cluster.witness"],
            )
        for name in ("link_port", "etcd_peer_port", "etcd_client_port"):
            if f"cluster.{name}" not in self._values:
                port = self._shifted(getattr(cluster, name))
                cluster = replace(cluster, **{name: port if port <= 65535 else 0})
        return cluster

    def _partition_handling(self, settings: Settings) -> dict[str, Any]:
        mode, nodes = self._values.get("~cluster_partition_handling", (None, ()))
        nodes = nodes or settings.pause_if_all_down_nodes
        if mode == "pause_if_all_down" and not nodes:
            raise ConfigError(
                "pause_if_all_down needs cluster_partition_handling.pause_if_all_down.nodes.1",
                self._origins["~cluster_partition_handling"],
            )
        return {"cluster_partition_handling": mode, "pause_if_all_down_nodes": nodes}

    def _warn_of_missing_plugins(self) -> None:
        for name in sorted(self._plugins.enabled - AVAILABLE.keys()):
            nearest = suggestion(name, AVAILABLE, cutoff=0.92)
            self._notice(f"plugin {name} is enabled, but Leveret does not have it{nearest}")

    def _check_definitions(self, settings: Settings) -> None:
        path = settings.load_definitions
        if path is not None and not os.access(path, os.R_OK):
            cause = "cannot be read" if os.path.exists(path) else "does not exist"
            raise ConfigError(f"the definitions to load, {path}, {cause}", self._origins["load_definitions"])

    def _warn_of_open_guest(self, settings: Settings) -> None:
        is_well_known = (
            settings.default_user == settings.default_pass == "guest" and not settings.load_definitions
        )
        if is_well_known and "guest" not in settings.loopback_users:
            self._notice(
                "guest may log in from other hosts; set default_pass before the first start, or change it",
                self._origins["loopback_users"],
            )

    def _frame_max(self, settings: Settings) -> int:
        """A client that took up a larger offer would be closed at its first full frame."""
        if settings.frame_max > FRAME_SIZE_MAX:
            self._notice(f"frame_max: Leveret offers at most {FRAME_SIZE_MAX}", self._origins["frame_max"])
        return min(settings.frame_max, FRAME_SIZE_MAX)

    def _mechanisms(self, settings: Settings) -> tuple[str, ...]:
        offered = tuple(name for name in settings.auth_mechanisms if name != "ANONYMOUS")
        origin = self._origins.get("auth_mechanisms")
        if not offered:
            raise ConfigError(
                "auth_mechanisms: list PLAIN, AMQPLAIN or EXTERNAL, or nobody can log in", origin
            )
        if offered != settings.auth_mechanisms:
            self._notice("auth_mechanisms: Leveret does not offer ANONYMOUS", origin)
        return offered

    def _log_file(self, settings: Settings) -> str | None:
        """As `LogSettings.file` has it. The environment beats the files."""
        environment, log = self._environment, settings.log
        if environment.log_file is None or environment.get("LOGS"):
            return ""
        # As in RabbitMQ, asking only for the console turns the file off.
        wants_file = any(field.startswith(("log.file", "log.rotation", "~log.dir")) for field in self._values)
        if log.file is None or (log.console and not wants_file):
            return None
        directory, default_name = os.path.split(environment.log_file)
        if not environment.get("LOG_BASE"):
            directory = self._values.get("~log.dir") or directory
        path = os.path.normpath(os.path.join(directory, log.file or default_name))
        return "" if path == environment.log_file else path

    def _http_listeners(self, plugin: str, settings: Settings) -> tuple[HttpListener, ...]:
        if not self._runs(plugin):
            return ()
        plain, secure, older = (self._under(f"~{plugin}.{name}") for name in ("tcp", "ssl", "listener"))
        port = _HTTP_PORTS[plugin]
        # Each is what was given, the port if none was, and TLS options.
        wanted: list[tuple[dict[str, Any], int, SslOptions | None]] = []
        if plain and "listener" not in plain:
            wanted.append((plain, port, None))
        if secure:
            wanted.append((secure, port - 1, self._http_tls(f"~{plugin}.ssl", f"{plugin}.ssl")))
        if older.get("ssl"):
            options = self._http_tls(
                f"~{plugin}.listener", f"{plugin}.listener.ssl_opts", settings.ssl_options
            )
            wanted.append((older, port, options))
        elif older and not plain:
            wanted.append((older, port, None))
        if not (plain or secure or older):
            wanted.append(({"ip": LOOPBACK} if self._plugins.by_default else {}, port, None))

        listeners = []
        for given, default_port, ssl_options in wanted:
            chosen = given["port"] if "port" in given else self._shifted(default_port)
            if chosen > 65535:
                self._notice(
                    f"rabbitmq_{plugin} has no listener: its port would be {chosen}; set {plugin}.tcp.port"
                )
            else:
                listeners.append(HttpListener(given.get("ip", ""), chosen, ssl_options))
        return tuple(listeners)

    def _shifted(self, port: int) -> int:
        """Port 0 asks the kernel for a free port, and so do the ports that follow from it."""
        node_port = self._environment.node_port
        return node_port and port + node_port - AMQP_PORT

    def _http_tls(self, listener: str, section: str, fallback: SslOptions | None = None) -> SslOptions:
        given = self._under(f"{listener}.options")
        options = fallback if fallback and not given else SslOptions(**given)
        self._check_tls(options, section, f"{listener}.options", listener)
        return options

    def _check_tls(self, options: SslOptions, section: str, field: str, listener_field: str) -> None:
        def origin(option: str) -> Origin | None:
            """The option's own line, else one that asked for the listener."""
            others = (place for name, place in self._origins.items() if name.startswith(listener_field))
            return self._origins.get(f"{field}.{option}") or next(others, None)

        if self._values.get(f"{field}.fail_if_no_peer_cert") and options.verify != "verify_peer":
            raise ConfigError(
                f"{section}.fail_if_no_peer_cert checks nothing without {section}.verify = verify_peer",
                origin("fail_if_no_peer_cert"),
            )
        try:
            tls.server_context(options, section)
        except tls.OptionError as error:
            raise ConfigError(str(error), origin(error.option)) from error
        if older := [version for version in options.versions if version not in tls.VERSIONS]:
            self._notice(f"{section}.versions: Leveret does not offer {', '.join(older)}", origin("versions"))
        if any(map(tls.is_tls13_suite, options.ciphers)):
            self._notice(
                f"{section}.ciphers: TLS 1.3 uses all of OpenSSL's default suites", origin("ciphers")
            )
