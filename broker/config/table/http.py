"""The part of the settings table for the management and Prometheus plugins."""

from broker.config.compound_kinds import ListOf
from broker.config.kinds import (
    INT32_MAX,
    PORT,
    Choice,
    HeaderValue,
    Host,
    Integer,
    Kind,
    Only,
    Pattern,
    Size,
    UrlPath,
)
from broker.config.table.rows import FLAG, INTERNAL_BACKEND, PATH, Setting, row, tls_rows


def _plugin_row(field: str, kind: Kind, meaning: str, classic: str = "", keys: str | None = None) -> Setting:
    plugin, _, name = field.lstrip("~").partition(".")
    return row(field, kind, meaning, keys, f"rabbitmq_{plugin}.{classic or name}")


def _limit_rows(plugin: str, listener: str, key: str, classic: str) -> list[Setting]:
    """Under a field of their own, since none of them asks for a listener."""
    timeout = Integer(1, unit="milliseconds", infinity=INT32_MAX)
    limits = (
        (
            "request_timeout",
            timeout,
            f"How long a connection waits for a request. ``{plugin}.ssl.*`` has these too.",
        ),
        ("idle_timeout", timeout, "How long the client may send nothing."),
        ("inactivity_timeout", timeout, "The same; the lower counts."),
        ("max_keepalive", Integer(infinity=INT32_MAX), "Requests on one connection."),
    )
    return [
        _plugin_row(
            f"~{plugin}.limits.{listener}.{name}",
            kind,
            meaning if listener == "tcp" else "",
            f"{classic}.cowboy_opts.{name}",
            f"{plugin}.{key}.{name}",
        )
        for name, kind, meaning in limits
    ]


def _http_rows(plugin: str, offset: int) -> list[Setting]:
    tls = f"rabbitmq_{plugin}.ssl_config"
    return [
        _plugin_row(
            f"~{plugin}.tcp.port", PORT, f"By default the node's port + {offset}.", "tcp_config.port"
        ),
        _plugin_row(f"~{plugin}.tcp.ip", Host(), "By default every interface.", "tcp_config.ip"),
        _plugin_row(
            f"~{plugin}.ssl.port",
            PORT,
            f"HTTPS. ``{plugin}.ssl.*`` also takes the keys of ``ssl_options.*``.",
            "ssl_config.port",
        ),
        _plugin_row(f"~{plugin}.ssl.ip", Host(), "By default every interface.", "ssl_config.ip"),
        *tls_rows(f"~{plugin}.ssl.options", f"{plugin}.ssl", f"{tls} {tls}.ssl_opts"),
        *_limit_rows(plugin, "tcp", "tcp", "tcp_config"),
        *_limit_rows(plugin, "ssl", "ssl", "ssl_config"),
    ]


def _header_row(header: str, key: str, classic: str) -> Setting:
    meaning = f"The ``{header}`` header."
    return _plugin_row(f"management.headers.{header}", HeaderValue(), meaning, classic, f"management.{key}")


_NO_LOGIN_CHANGE = Only("the management API has only password login, which this would turn off", "false")
MANAGEMENT = [
    *_http_rows("management", 10_000),
    _plugin_row(
        "~management.listener.port", PORT, "The older spelling, with ``.ip``, ``.ssl`` and ``.ssl_opts.*``."
    ),
    _plugin_row("~management.listener.ip", Host(), ""),
    _plugin_row("~management.listener.ssl", FLAG, ""),
    *tls_rows(
        "~management.listener.options",
        "management.listener.ssl_opts",
        "rabbitmq_management.listener.ssl_opts",
    ),
    *_limit_rows("management", "listener", "listener.server", "listener"),
    _plugin_row("management.http_log_dir", PATH, "Gets an access log, with a file for each hour."),
    _plugin_row("management.path_prefix", UrlPath(str), "Goes before every path."),
    _plugin_row(
        "management.max_body_size",
        Size(1),
        "Of a request.",
        "max_http_body_size",
        "management.http.max_body_size",
    ),
    _plugin_row("management.login_session_timeout", Integer(1, unit="minutes"), "Of a console login."),
    _plugin_row(
        "management.cors_allow_origins",
        ListOf(HeaderValue(str), "management.cors.allow_origins"),
        "Sites whose pages may call the API.",
        keys="management.cors.allow_origins.<n> management.cors.allow_origins",
    ),
    _plugin_row(
        "management.cors_max_age",
        Integer(unit="seconds"),
        "Of a preflight answer.",
        keys="management.cors.max_age",
    ),
    _header_row("content-security-policy", "csp.policy", "content_security_policy"),
    _header_row("strict-transport-security", "hsts.policy", "strict_transport_security"),
    *(
        _header_row(f"x-{name.replace('_', '-')}", f"headers.{name}", f"headers.{name}")
        for name in ("content_type_options", "frame_options", "xss_protection")
    ),
    _plugin_row("~management.disable_basic_auth", _NO_LOGIN_CHANGE, "Password login cannot be turned off."),
    _plugin_row("~management.oauth_enabled", _NO_LOGIN_CHANGE, "OAuth 2 is not supported."),
    _plugin_row("~management.enable_uaa", _NO_LOGIN_CHANGE, ""),
    *(
        _plugin_row(
            f"management.{field}_disabled",
            FLAG,
            f"Refuse changes to {what} over HTTP, with 405.",
            f"restrictions.{key}.disabled",
            f"management.restrictions.{key}.disabled",
        )
        for field, key, what in (
            ("operator_policy_changes", "operator_policy_changes", "operator policies"),
            ("replica_operations", "quorum_queue_replica_operations", "the replicas of quorum queues"),
        )
    ),
    row(
        "~management.auth_backends",
        INTERNAL_BACKEND,
        "",
        " ".join(f"http_dispatch.auth_backends.<n>{role}" for role in ("", ".authn", ".authz")),
        "rabbitmq_web_dispatch.auth_backends",
    ),
]

PROMETHEUS = [
    *_http_rows("prometheus", 10_020),
    row("~prometheus.tcp.listener", Choice("none"), "Turns the plain listener off.", classic=""),
    _plugin_row("prometheus.path", UrlPath(str), "Where the metrics are."),
    _plugin_row("prometheus.return_per_object_metrics", FLAG, "Label them by queue rather than sum them."),
    _plugin_row(
        "prometheus.filter_aggregated_queue_metrics_pattern",
        Pattern(),
        "Queues whose names match are left out of the sums.",
        "filter_aggregated_queue_metrics_pattern",
        " ".join(
            f"{name}.filter_aggregated_queue_metrics_pattern" for name in ("prometheus", "management_agent")
        ),
    ),
    _plugin_row(
        "prometheus.authentication_enabled",
        FLAG,
        "Demand the password of a user with the tag ``monitoring`` or ``administrator``.",
        "authentication.enabled",
        "prometheus.authentication.enabled",
    ),
]
