"""A node's effective settings. `Settings()` gives the defaults. Times are in milliseconds unless noted."""

from typing import Any

import msgspec

from broker.config.limits import Limit

MIB = 1024 * 1024
MESSAGE_SIZE_MAX = 512 * MIB
FRAME_SIZE_MAX = 16 * MIB  # Also what "no limit" comes to.
WORKERS_MAX = 64
MANAGEMENT_PORT = 15672
PROMETHEUS_PORT = 15692
LINK_PORT = 25672
LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency", "none")
SYSLOG_FACILITIES = (  # In the order of their numbers.
    *("kern", "user", "mail", "daemon", "auth", "syslog", "lpr", "news"),
    *("uucp", "cron", "authpriv", "ftp", "ntp", "audit", "alert", "clock"),
    *(f"local{number}" for number in range(8)),
)
LOOPBACK = "127.0.0.1"
DEFAULT_PLUGINS = frozenset({"rabbitmq_management"})
GUEST = "guest"
ACCEPT_EVERYTHING = "rabbit_credential_validator_accept_everything"
MIN_PASSWORD_LENGTH = "rabbit_credential_validator_min_password_length"
PASSWORD_REGEXP = "rabbit_credential_validator_password_regexp"
_SECRET_FIELDS = ("password", "default_pass", "anonymous_login_pass")


class _Section(msgspec.Struct, frozen=True):
    def __repr__(self) -> str:
        shown = (
            f"{name}={'...' if name in _SECRET_FIELDS else repr(getattr(self, name))}"
            for name in self.__struct_fields__
        )
        return f"{type(self).__name__}({', '.join(shown)})"


class Listener(_Section, frozen=True):
    host: str  # "" is every interface. An IPv6 address has no brackets.
    port: int


class SslOptions(_Section, frozen=True):
    cacertfile: str | None = None
    certfile: str | None = None
    keyfile: str | None = None
    password: str | None = None
    dhfile: str | None = None
    verify: str = "verify_none"
    fail_if_no_peer_cert: bool = True  # Counts only with verify_peer.
    depth: int = 10
    versions: tuple[str, ...] = ("tlsv1.3", "tlsv1.2")
    ciphers: tuple[str, ...] = ()
    honor_cipher_order: bool = True
    reuse_sessions: bool = True


class TcpOptions(_Section, frozen=True):
    backlog: int = 4096
    nodelay: bool = True
    keepalive: bool = False
    sndbuf: int | None = None  # None lets the kernel tune it.
    recbuf: int | None = None
    linger: int | None = None  # SO_LINGER in seconds; None is off.
    send_timeout: int | None = None
    tos: int | None = None
    priority: int | None = None
    dontroute: bool = False


class Permissions(_Section, frozen=True):
    configure: str = ".*"
    write: str = ".*"
    read: str = ".*"


class DefaultUser(_Section, frozen=True):
    """A user who is made, and given permissions, whenever a vhost that matches is created."""

    name: str
    password: str | None = None  # None: the user cannot log in with a password.
    vhost_pattern: str = ".*"
    tags: tuple[str, ...] = ()
    permissions: Permissions = Permissions()


class DefaultLimits(_Section, frozen=True):
    """For each new vhost that matches."""

    name: str
    pattern: str = ".*"
    limits: dict[str, int] = {}


class DefaultPolicy(_Section, frozen=True):
    """An operator policy for each new vhost that matches."""

    name: str
    vhost_pattern: str = ".*"
    queue_pattern: str = ".*"
    apply_to: str = "all"
    definition: dict[str, Any] = {}


class CredentialValidator(_Section, frozen=True):
    validation_backend: str = ACCEPT_EVERYTHING
    min_length: int = 5  # Bytes.
    regexp: str | None = None


class LogFormat(_Section, frozen=True):
    time_format: str = "rfc3339_space"
    level_format: str = "lc"
    single_line: bool = False
    template: str | None = None  # With $time, $level, $pid, $category and $msg.
    field_map: tuple[tuple[str, str], ...] = ()  # A field, and its new name or "-". "*" is the rest.
    verbosity_map: tuple[tuple[str, str], ...] = ()  # A level or "*", and a number.


class Rotation(_Section, frozen=True):
    size: int = 0
    date: str = ""
    count: int = 5
    compress: bool = False


class CategoryFile(_Section, frozen=True):
    path: str | None = None
    rotation: Rotation = Rotation()


class Syslog(_Section, frozen=True):
    enabled: bool = False
    level: str | None = None
    formatter: str = "plaintext"
    format: LogFormat = LogFormat(template="$msg")
    host: str = LOOPBACK
    port: int = 514
    transport: str = "udp"
    protocol: str = "rfc3164"
    identity: str = "rabbitmq-server"
    facility: str = "daemon"
    multiline_mode: bool = False
    ssl_options: SslOptions = SslOptions(verify="verify_peer")


class LogSettings(_Section, frozen=True):
    """Levels are RabbitMQ's words. An output whose level is None follows the categories."""

    level: str = "info"
    categories: dict[str, str] = {}
    console: bool = False
    console_level: str | None = None
    console_stream: str = "stdout"
    console_formatter: str = "plaintext"
    console_format: LogFormat = LogFormat()
    file: str | None = ""  # "" is the environment's log file; None is no file.
    file_level: str | None = None
    file_formatter: str = "plaintext"
    file_format: LogFormat = LogFormat()
    rotation: Rotation = Rotation()
    connection_file: CategoryFile = CategoryFile()
    channel_file: CategoryFile = CategoryFile()
    queue_file: CategoryFile = CategoryFile()
    exchange: bool = False  # Whether to publish to amq.rabbitmq.log.
    exchange_level: str | None = None
    exchange_formatter: str = "plaintext"
    exchange_format: LogFormat = LogFormat()
    syslog: Syslog = Syslog()
    journald: bool = False
    journald_level: str | None = None
    journald_fields: str = ""

    @property
    def category_files(self) -> dict[str, CategoryFile]:
        files = {"connection": self.connection_file, "channel": self.channel_file, "queue": self.queue_file}
        return {category: file for category, file in files.items() if file.path}


class Plugins(_Section, frozen=True):
    enabled: frozenset[str] = DEFAULT_PLUGINS  # As listed, whether or not Leveret has them.
    # Those that Leveret has, with their dependencies.
    running: frozenset[str] = DEFAULT_PLUGINS | {"rabbitmq_management_agent", "rabbitmq_web_dispatch"}
    by_default: bool = True  # Nobody listed any: there is no enabled_plugins file.


class HttpListener(_Section, frozen=True):
    host: str
    port: int
    ssl_options: SslOptions | None = None
    request_timeout: int | None = None  # For the next request to begin.
    idle_timeout: int | None = None  # For any byte from the client.
    max_keepalive: int | None = None  # Requests on a connection.


class Management(_Section, frozen=True):
    listeners: tuple[HttpListener, ...] = (HttpListener(LOOPBACK, MANAGEMENT_PORT),)  # Empty when off.
    path_prefix: str = ""  # "" or "/prefix", with no slash at the end.
    max_body_size: int = 20_000_000
    login_session_timeout: int = 480  # Minutes.
    cors_allow_origins: tuple[str, ...] = ()
    cors_max_age: int = 1800  # Seconds.
    headers: dict[str, str] = {}  # Response headers that the operator set, by lower-case name.
    http_log_dir: str | None = None
    operator_policy_changes_disabled: bool = False
    replica_operations_disabled: bool = False


class Prometheus(_Section, frozen=True):
    listeners: tuple[HttpListener, ...] = ()  # Empty when off.
    path: str = "/metrics"
    return_per_object_metrics: bool = False
    authentication_enabled: bool = False
    filter_aggregated_queue_metrics_pattern: str | None = None


class Cluster(_Section, frozen=True):
    nodes: tuple[str, ...] = ()  # Whom a blank node joins. The first may found the cluster.
    node_type: str = "disc"
    witness: bool = False
    target_size_hint: int | None = None
    force_boot_wait: int = 60_000
    interface: str = ""  # "" is every interface.
    # A port is 0 if none follows from the node's.
    link_port: int = LINK_PORT
    etcd_peer_port: int = LINK_PORT + 1000
    etcd_client_port: int = LINK_PORT + 2000
    # Where the first release put those two: after the node's port. A member that has them keeps them.
    earlier_etcd_ports: tuple[int, int] = (LINK_PORT + 1000, LINK_PORT + 2000)
    etcd_binary: str = "etcd"
    etcd_quota: int = 2048 * MIB
    etcd_endpoints: tuple[str, ...] = ()  # Of an outside etcd.
    etcd_cacertfile: str | None = None
    etcd_certfile: str | None = None
    etcd_keyfile: str | None = None


class Settings(_Section, frozen=True):
    tcp_listeners: tuple[Listener, ...] = (Listener("", 5672),)
    ssl_listeners: tuple[Listener, ...] = ()
    ssl_options: SslOptions = SslOptions()
    ssl_cert_login_from: str = "distinguished_name"  # Or common_name, subject_alternative_name.
    ssl_cert_login_san_type: str = "dns"
    ssl_cert_login_san_index: int = 0
    trust_store_directory: str | None = None  # None without the plugin.
    tcp_listen_options: TcpOptions = TcpOptions()
    num_acceptors: int = 1
    proxy_protocol: bool = False
    reverse_dns_lookups: bool = False

    handshake_timeout: int = 10_000
    ssl_handshake_timeout: int = 5_000
    consumer_timeout: int | None = None
    frame_max: int = 131_072  # 0 is no limit, here and in channel_max.
    channel_max: int = 2047
    heartbeat: int = 60  # Seconds.
    max_message_size: int = 128 * MIB
    server_properties: dict[str, Any] = {}
    initial_frame_max: int = 131_072
    default_consumer_prefetch: tuple[bool, int] = (False, 0)  # Whether it is global, and the count.
    # None leaves messages alone. Otherwise, whether to replace what the publisher gave.
    timestamp_overwrites: bool | None = None
    routing_node_overwrites: bool | None = None

    # None is no limit.
    connection_max: int | None = None
    ranch_connection_max: int | None = None
    channel_max_per_node: int | None = None
    consumer_max_per_channel: int | None = None
    vhost_max: int | None = None
    cluster_queue_limit: int | None = None
    cluster_exchange_limit: int | None = None
    parameter_limits: dict[str, int] = {}  # By component.
    classic_queues_enabled: bool = True
    quorum_queues_enabled: bool = True
    local_random_exchange_enabled: bool = True
    permit_deprecated_features: dict[str, bool] = {}
    quorum_relaxed_checks_on_redeclaration: bool = False
    quorum_cluster_size: int = 3

    connection_handoff: bool = True
    workers: int = 0  # 0 follows the CPU count.
    vm_memory_high_watermark: Limit = Limit(relative=0.4)
    vm_memory_high_watermark_paging_ratio: float = 0.5
    total_memory_available_override_value: int | None = None
    disk_free_limit: Limit = Limit(absolute=50_000_000)
    queue_index_embed_msgs_below: int = 4096
    queue_index_max_journal_entries: int = 65_536
    msg_store_file_size_limit: int = 16 * MIB

    default_vhost: str = "/"
    default_user: str = GUEST
    default_pass: str = GUEST  # "" is none.
    default_user_tags: tuple[str, ...] = ("administrator",)
    default_permissions: Permissions = Permissions()
    default_users: tuple[DefaultUser, ...] = ()
    default_limits: tuple[DefaultLimits, ...] = ()
    default_policies: tuple[DefaultPolicy, ...] = ()
    default_queue_type: str = "classic"
    load_definitions: str | None = None  # A JSON file, or a directory of them.
    skip_unchanged_definitions: bool = False
    definitions_hashing_algorithm: str = "sha256"
    initialized_marker: str | None = None  # A file. If it exists, the node refuses to start blank.
    loopback_users: tuple[str, ...] = (GUEST,)
    auth_mechanisms: tuple[str, ...] = ("PLAIN", "AMQPLAIN")
    password_hashing_module: str = "rabbit_password_hashing_sha256"
    credential_validator: CredentialValidator = CredentialValidator()
    anonymous_login_user: str = GUEST
    anonymous_login_pass: str | None = None  # None is guest's.

    cluster_name: str | None = None  # None is the node's name.
    cluster_tags: dict[str, str] = {}
    node_tags: dict[str, str] = {}
    product_name: str | None = None
    product_version: str | None = None
    motd_file: str | None = None
    cluster: Cluster = Cluster()
    cluster_partition_handling: str | None = None  # None follows the number of voters.
    pause_if_all_down_nodes: tuple[str, ...] = ()
    queue_master_locator: str = "client-local"
    trace_vhosts: tuple[str, ...] = ()
    collect_statistics_interval: int = 5_000
    log: LogSettings = LogSettings()
    plugins: Plugins = Plugins()
    management: Management = Management()
    prometheus: Prometheus = Prometheus()

    @property
    def disabled_queue_types(self) -> list[str]:
        enabled = {"classic": self.classic_queues_enabled, "quorum": self.quorum_queues_enabled}
        return [name for name, is_enabled in enabled.items() if not is_enabled]

    def permits(self, deprecated_feature: str) -> bool:
        return self.permit_deprecated_features.get(deprecated_feature, True)
