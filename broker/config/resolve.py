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
    GUEST,
    LOOPBACK,
    MANAGEMENT_PORT,
    MIN_PASSWORD_LENGTH,
    PASSWORD_REGEXP,
    PROMETHEUS_PORT,
    Cluster,
    CredentialValidator,
    DefaultPolicy,
    HttpListener,
    Listener,
    Plugins,
    Settings,
    SslOptions,
    Syslog,
)
from broker.config.table import TABLE
from broker.config.tls_files import OptionError, read_files

T = TypeVar("T")
_OF_THE_LOG_FILE = ("log.file", "log.rotation", "~log.dir")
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
            section = section.removesuffix("_directory")
            if section in (*_HTTP_PORTS, "trust_store") and not self._runs(section):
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
        settings = replace(settings, trust_store_directory=self._trust_store_directory(settings))
        if settings.ssl_listeners:
            directory = settings.trust_store_directory
            self._check_tls(settings.ssl_options, "ssl_options", "ssl_options", "ssl_listeners", directory)
        self._check_definitions(settings)
        self._warn_of_open_guest(settings)
        self._check_validator(settings.credential_validator)
        derived = {
            "default_pass": self._default_pass(settings),
            "default_policies": self._default_policies(settings),
            "quorum_cluster_size": self._quorum_cluster_size(settings),
            "initialized_marker": self._initialized_marker(),
            "num_acceptors": max(settings.num_acceptors, self._values.get("~num_acceptors.ssl", 1)),
            "frame_max": self._frame_max(settings),
            "auth_mechanisms": self._mechanisms(settings),
            "log.file": self._log_file(settings),
            "log.syslog": self._syslog(settings.log.syslog),
            **{
                f"log.{category}_file.path": os.path.normpath(os.path.join(self._log_dir(), file.path or ""))
                for category, file in settings.log.category_files.items()
            },
            "management.listeners": self._http_listeners("management", settings),
            "prometheus.listeners": self._http_listeners("prometheus", settings),
            "cluster": self._cluster(settings),
            **self._partition_handling(settings),
            **self._values.get("~interceptors", {}),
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

    def _cluster(self, settings: Settings) -> Cluster:
        cluster = settings.cluster
        nodes, node_type = self._values.get("~cluster_nodes", ((), None))
        cluster = replace(cluster, nodes=nodes, node_type=node_type or cluster.node_type)
        if cluster.witness and (cluster.node_type == "ram" or cluster.etcd_endpoints):
            raise ConfigError(
                "a witness only runs an etcd member, so it cannot be a ram node or use an outside etcd",
                self._origins["cluster.witness"],
            )
        if cluster.node_type == "ram" and not settings.permits("ram_node_type"):
            raise ConfigError(
                "this would be a ram node, and deprecated_features.permit.ram_node_type is false",
                self._origins["permit_deprecated_features"],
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
            settings.default_user == settings.default_pass == GUEST and not settings.load_definitions
        )
        if is_well_known and GUEST not in settings.loopback_users:
            self._notice(
                "guest may log in from other hosts; set default_pass before the first start, or change it",
                self._origins["loopback_users"],
            )

    def _default_pass(self, settings: Settings) -> str:
        """Only guest is kept to loopback by default, so no other user may get a password that all know."""
        return (
            settings.default_pass if settings.default_user == GUEST or "default_pass" in self._values else ""
        )

    def _check_validator(self, validator: CredentialValidator) -> None:
        prefix, backend = "credential_validator.", validator.validation_backend
        if backend == PASSWORD_REGEXP and validator.regexp is None:
            raise ConfigError(f"{backend} needs {prefix}regexp", self._origins[prefix + "validation_backend"])
        for name, needed in (("min_length", MIN_PASSWORD_LENGTH), ("regexp", PASSWORD_REGEXP)):
            if backend != needed and (origin := self._origins.get(prefix + name)):
                self._notice(
                    f"{prefix}{name} has no effect without {prefix}validation_backend = {needed}", origin
                )

    def _default_policies(self, settings: Settings) -> tuple[DefaultPolicy, ...]:
        for policy in settings.default_policies:
            if not policy.definition:
                self._notice(
                    f"the default policy {policy.name} sets nothing", self._origins["default_policies"]
                )
        return tuple(policy for policy in settings.default_policies if policy.definition)

    def _quorum_cluster_size(self, settings: Settings) -> int:
        prefix = "~quorum_membership_reconciliation_"
        target = self._values.get(prefix + "enabled") and self._values.get(prefix + "target_group_size")
        return max(settings.quorum_cluster_size, target or 0)

    def _initialized_marker(self) -> str | None:
        is_wanted = self._values.get("~prevent_startup_if_node_was_reset")
        return os.path.join(self._environment.data_dir, "node_initialized.marker") if is_wanted else None

    def _frame_max(self, settings: Settings) -> int:
        """A client that took up a larger offer would be closed at its first full frame."""
        if settings.frame_max > FRAME_SIZE_MAX:
            self._notice(f"frame_max: Leveret offers at most {FRAME_SIZE_MAX}", self._origins["frame_max"])
        return min(settings.frame_max, FRAME_SIZE_MAX)

    def _mechanisms(self, settings: Settings) -> tuple[str, ...]:
        offered, origin = settings.auth_mechanisms, self._origins.get("auth_mechanisms")
        if settings.anonymous_login_user == "none":
            offered = tuple(name for name in offered if name != "ANONYMOUS")
        elif not origin and "anonymous_login_user" in self._values:
            offered = (*offered, "ANONYMOUS")
        if not offered:
            raise ConfigError(
                "auth_mechanisms: list PLAIN, AMQPLAIN or EXTERNAL, or nobody can log in", origin
            )
        return offered

    def _log_file(self, settings: Settings) -> str | None:
        """As `LogSettings.file` has it. The environment beats the files."""
        environment, log = self._environment, settings.log
        if environment.log_file is None or environment.get("LOGS"):
            return ""
        # As in RabbitMQ, asking only for the console turns the file off.
        wants_file = any(field.startswith(_OF_THE_LOG_FILE) for field in self._values)
        if log.file is None or (log.console and not wants_file):
            return None
        path = os.path.normpath(
            os.path.join(self._log_dir(), log.file or os.path.basename(environment.log_file))
        )
        return "" if path == environment.log_file else path

    def _log_dir(self) -> str:
        configured = None if self._environment.get("LOG_BASE") else self._values.get("~log.dir")
        return configured or self._environment.log_base

    def _syslog(self, syslog: Syslog) -> Syslog:
        for field, value in self._values.get("~log.syslog.classic_protocol", {}).items():
            syslog = _with_field(syslog, field, value)
        if not syslog.enabled or syslog.transport != "tls":
            return syslog
        try:
            tls.client_context(syslog.ssl_options, "log.syslog.ssl_options")
        except OptionError as error:
            origin = self._origins.get(f"log.syslog.ssl_options.{error.option}")
            raise ConfigError(str(error), origin or self._origins["log.syslog.enabled"]) from error
        return replace(syslog, protocol="rfc5424")

    def _http_listeners(self, plugin: str, settings: Settings) -> tuple[HttpListener, ...]:
        if not self._runs(plugin):
            return ()
        plain, secure, older = (self._under(f"~{plugin}.{name}") for name in ("tcp", "ssl", "listener"))
        port = _HTTP_PORTS[plugin]
        # Each is its name, what was given, the port if none was, and TLS options.
        wanted: list[tuple[str, dict[str, Any], int, SslOptions | None]] = []
        if plain and "listener" not in plain:
            wanted.append(("tcp", plain, port, None))
        if secure:
            wanted.append(("ssl", secure, port - 1, self._http_tls(f"~{plugin}.ssl", f"{plugin}.ssl")))
        if older.get("ssl"):
            options = self._http_tls(
                f"~{plugin}.listener", f"{plugin}.listener.ssl_opts", settings.ssl_options
            )
            wanted.append(("listener", older, port, options))
        elif older and not plain:
            wanted.append(("listener", older, port, None))
        if not (plain or secure or older):
            wanted.append(("tcp", {"ip": LOOPBACK} if self._plugins.by_default else {}, port, None))

        listeners = []
        for name, given, default_port, ssl_options in wanted:
            chosen = given["port"] if "port" in given else self._shifted(default_port)
            if chosen > 65535:
                self._notice(
                    f"rabbitmq_{plugin} has no listener: its port would be {chosen}; set {plugin}.tcp.port"
                )
            else:
                limits = self._under(f"~{plugin}.limits.{name}")
                if inactivity := limits.pop("inactivity_timeout", None):
                    limits["idle_timeout"] = min(inactivity, limits.get("idle_timeout", inactivity))
                listeners.append(HttpListener(given.get("ip", ""), chosen, ssl_options, **limits))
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

    def _trust_store_directory(self, settings: Settings) -> str | None:
        if not self._runs("trust_store"):
            return None
        providers = self._values.get("~trust_store.providers", ())
        if set(providers) - {"file", "rabbit_trust_store_file_provider"}:
            raise ConfigError(
                "trust_store.providers: Leveret takes certificates only from trust_store.directory",
                self._origins["~trust_store.providers"],
            )
        base = os.path.dirname(os.path.dirname(self._environment.data_dir))
        return settings.trust_store_directory or os.path.join(base, "trust_store", "whitelist")

    def _check_tls(
        self,
        options: SslOptions,
        section: str,
        field: str,
        listener_field: str,
        trust_store: str | None = None,
    ) -> None:
        def origin(option: str) -> Origin | None:
            """The option's own line, else one that asked for the listener."""
            others = (place for name, place in self._origins.items() if name.startswith(listener_field))
            return self._origins.get(f"{field}.{option}") or next(others, None)

        if (
            self._values.get(f"{field}.fail_if_no_peer_cert")
            and options.verify != "verify_peer"
            and not trust_store
        ):
            raise ConfigError(
                f"{section}.fail_if_no_peer_cert checks nothing without {section}.verify = verify_peer",
                origin("fail_if_no_peer_cert"),
            )
        try:
            tls.server_context(read_files(options, section, trust_store), section)
        except OptionError as error:
            raise ConfigError(str(error), origin(error.option)) from error
        if older := [version for version in options.versions if version not in tls.VERSIONS]:
            self._notice(f"{section}.versions: Leveret does not offer {', '.join(older)}", origin("versions"))
        if any(map(tls.is_tls13_suite, options.ciphers)):
            self._notice(
                f"{section}.ciphers: TLS 1.3 uses all of OpenSSL's default suites", origin("ciphers")
            )
