"""Listeners, and their TLS options."""

import os
from typing import Any

from broker.config import tls
from broker.config.environment import PREFIX
from broker.config.errors import ConfigError, Origin
from broker.config.kinds import Host
from broker.config.resolve.given import HTTP_PORTS, Given
from broker.config.settings import LOOPBACK, HttpListener, Listener, Settings, SslOptions
from broker.config.tls_files import OptionError, read_files


def default_listener(given: Given) -> Listener:
    address = given.environment.node_ip_address
    try:
        return Listener(address and Host().parse(address), given.environment.node_port)
    except ValueError as error:
        raise ConfigError(str(error), Origin(PREFIX + "NODE_IP_ADDRESS")) from error


def http_listeners(given: Given, plugin: str, settings: Settings) -> tuple[HttpListener, ...]:
    if not given.runs(plugin):
        return ()
    plain, secure, older = (given.under(f"~{plugin}.{name}") for name in ("tcp", "ssl", "listener"))
    port = HTTP_PORTS[plugin]
    # Each is its name, what was given, the port if none was, and TLS options.
    wanted: list[tuple[str, dict[str, Any], int, SslOptions | None]] = []
    if plain and "listener" not in plain:
        wanted.append(("tcp", plain, port, None))
    if secure:
        wanted.append(("ssl", secure, port - 1, _http_tls(given, f"~{plugin}.ssl", f"{plugin}.ssl")))
    if older.get("ssl"):
        options = _http_tls(given, f"~{plugin}.listener", f"{plugin}.listener.ssl_opts", settings.ssl_options)
        wanted.append(("listener", older, port, options))
    elif older and not plain:
        wanted.append(("listener", older, port, None))
    if not (plain or secure or older):
        wanted.append(("tcp", {"ip": LOOPBACK} if given.plugins.by_default else {}, port, None))

    listeners = []
    for name, own, default_port, ssl_options in wanted:
        chosen = own["port"] if "port" in own else given.shifted(default_port)
        if chosen > 65535:
            given.notice(
                f"rabbitmq_{plugin} has no listener: its port would be {chosen}; set {plugin}.tcp.port"
            )
        else:
            limits = given.under(f"~{plugin}.limits.{name}")
            if inactivity := limits.pop("inactivity_timeout", None):
                limits["idle_timeout"] = min(inactivity, limits.get("idle_timeout", inactivity))
            listeners.append(HttpListener(own.get("ip", ""), chosen, ssl_options, **limits))
    return tuple(listeners)


def _http_tls(given: Given, listener: str, section: str, fallback: SslOptions | None = None) -> SslOptions:
    own = given.under(f"{listener}.options")
    options = fallback if fallback and not own else SslOptions(**own)
    check_tls(given, options, section, f"{listener}.options", listener)
    return options


def trust_store_directory(given: Given, settings: Settings) -> str | None:
    if not given.runs("trust_store"):
        return None
    providers = given.values.get("~trust_store.providers", ())
    if set(providers) - {"file", "rabbit_trust_store_file_provider"}:
        raise ConfigError(
            "trust_store.providers: Leveret takes certificates only from trust_store.directory",
            given.origins["~trust_store.providers"],
        )
    base = os.path.dirname(os.path.dirname(given.environment.data_dir))
    return settings.trust_store_directory or os.path.join(base, "trust_store", "whitelist")


def check_tls(
    given: Given,
    options: SslOptions,
    section: str,
    field: str,
    listener_field: str,
    trust_store: str | None = None,
) -> None:
    def origin(option: str) -> Origin | None:
        """The option's own line, else one that asked for the listener."""
        others = (place for name, place in given.origins.items() if name.startswith(listener_field))
        return given.origins.get(f"{field}.{option}") or next(others, None)

    if (
        given.values.get(f"{field}.fail_if_no_peer_cert")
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
        given.notice(f"{section}.versions: Leveret does not offer {', '.join(older)}", origin("versions"))
    if any(map(tls.is_tls13_suite, options.ciphers)):
        given.notice(f"{section}.ciphers: TLS 1.3 uses all of OpenSSL's default suites", origin("ciphers"))
