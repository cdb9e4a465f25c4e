"""Every setting: its spellings, its type and its meaning.

Parsing, validation, `environment` and the reference in docs/configuration.rst all follow this table.
Defaults are those of `Settings`.
"""

from broker.config.compound_kinds import (
    DiskLimit,
    Interceptors,
    Linger,
    ListOf,
    MemoryWatermark,
    NameSet,
    PermissionSet,
    Properties,
)
from broker.config.kinds import (
    INT32_MAX,
    Choice,
    Endpoint,
    FrameSize,
    Integer,
    Name,
    Only,
    Pattern,
    Ratio,
    Secret,
    Size,
    Text,
)
from broker.config.settings import (
    ACCEPT_EVERYTHING,
    FRAME_SIZE_MAX,
    MESSAGE_SIZE_MAX,
    MIB,
    MIN_PASSWORD_LENGTH,
    PASSWORD_REGEXP,
    WORKERS_MAX,
)
from broker.config.table import vhost_defaults
from broker.config.table.cluster import CLUSTER
from broker.config.table.http import MANAGEMENT, PROMETHEUS
from broker.config.table.limits import DEFAULTS, LIMITS
from broker.config.table.log import LOG, SYSTEM_LOG
from broker.config.table.rows import FLAG, INTERNAL_BACKEND, PATH, TLS_VERSIONS, row, tls_rows
from broker.config.terms import Atom, Binary

_MILLISECONDS = Integer(1, unit="milliseconds", infinity=INT32_MAX)


_NETWORK = [
    row(
        "tcp_listeners",
        ListOf(Endpoint(), "listeners.tcp"),
        "AMQP listeners, in place of the environment's. ``listeners.tcp = none`` turns them off.",
        "listeners.tcp.<n> listeners.tcp",
    ),
    row(
        "ssl_listeners",
        ListOf(Endpoint(), "listeners.ssl"),
        "AMQP over TLS.",
        "listeners.ssl.<n> listeners.ssl",
    ),
    row(
        "num_acceptors",
        Integer(1, 65535),
        "Acceptor processes, at most one for each worker.",
        "num_acceptors.tcp",
        "rabbit.num_tcp_acceptors",
    ),
    row(
        "~num_acceptors.ssl",
        Integer(1, 65535),
        "The larger of the two counts.",
        None,
        "rabbit.num_ssl_acceptors",
    ),
    row("tcp_listen_options.backlog", Integer(1), "Connections that may wait to be accepted."),
    row("tcp_listen_options.nodelay", FLAG, "Send small frames at once."),
    row("tcp_listen_options.keepalive", FLAG, "Let the kernel probe idle peers."),
    row("tcp_listen_options.sndbuf", Size(1, INT32_MAX), "Unset, the kernel tunes the send buffer."),
    row("tcp_listen_options.recbuf", Size(1, INT32_MAX), "Likewise the receive buffer."),
    row(
        "tcp_listen_options.linger",
        Linger(),
        "``SO_LINGER`` on client sockets.",
        "tcp_listen_options.linger.on tcp_listen_options.linger.timeout",
    ),
    row(
        "tcp_listen_options.send_timeout",
        Integer(1, unit="milliseconds", infinity=None),
        "Drop a client that takes none of what is sent to it for this long.",
    ),
    row("tcp_listen_options.tos", Integer(0, 255), "``IP_TOS`` on client sockets."),
    row("tcp_listen_options.priority", Integer(), "``SO_PRIORITY``."),
    row("tcp_listen_options.dontroute", FLAG, "``SO_DONTROUTE``."),
    row("proxy_protocol", FLAG, "Every AMQP connection must begin with a PROXY header."),
    row("connection_handoff", FLAG, "Move a connection to the worker that owns its queue."),
    row("reverse_dns_lookups", FLAG, "Show peers by host name."),
]

_TLS = [
    row("ssl_options.versions", TLS_VERSIONS, "", "", "ssl.versions ssl.protocol_version"),
    *tls_rows("ssl_options", "ssl_options", "rabbit.ssl_options", documented=True),
    row("ssl_handshake_timeout", _MILLISECONDS, "Time allowed for the TLS handshake."),
    row(
        "ssl_cert_login_from",
        Choice(
            "distinguished_name",
            "common_name",
            "subject_alternative_name",
            aliases={"subject_alt_name": "subject_alternative_name"},
        ),
        "The part of a certificate that names the user for EXTERNAL.",
    ),
    row(
        "ssl_cert_login_san_type",
        Choice("dns", "ip", "email", "uri", "other_name"),
        "Which alternative name.",
    ),
    row("ssl_cert_login_san_index", Integer(0, 65535), "Which of several of that type."),
    row(
        "trust_store_directory",
        PATH,
        "The clients' certificates that ``rabbitmq_trust_store`` lets in.",
        "trust_store.directory",
        "rabbitmq_trust_store.directory",
    ),
    row(
        "~trust_store.providers",
        ListOf(Text(Atom)),
        "With the plugin, only ``file``.",
        "trust_store.providers.<n>",
        "rabbitmq_trust_store.providers",
    ),
]

_PROTOCOL = [
    row("heartbeat", Integer(0, 65535, "seconds"), "Offered to clients; 0 is off."),
    row("frame_max", FrameSize(), "Offered to clients; 4 KiB to 16 MiB. With 0 they choose, up to 16 MiB."),
    row("initial_frame_max", Size(512, FRAME_SIZE_MAX, binary=True), "The largest frame before the login."),
    row("channel_max", Integer(0, 65535), "Channels on a connection; 0 is no limit."),
    row("max_message_size", Size(1, MESSAGE_SIZE_MAX), "The largest body; at most 512 MiB."),
    row("handshake_timeout", _MILLISECONDS, "Time allowed for the AMQP handshake."),
    row(
        "consumer_timeout",
        Integer(1, 2**53, "milliseconds", undefined=None, infinity=None, false=None),
        "Close a channel that leaves a delivery unacknowledged for this long.",
    ),
    row(
        "default_queue_type",
        Choice(
            "classic",
            "quorum",
            aliases={f"rabbit_{name}_queue": name for name in ("classic", "quorum")},
        ),
        "For a queue declared without ``x-queue-type``.",
    ),
    row("server_properties", Properties(), "Added to ``connection.start``. Erlang terms only.", keys=""),
    row(
        "timestamp_overwrites",
        FLAG,
        "If set, each message gets ``timestamp`` and the header ``timestamp_in_ms``; "
        "with ``true``, in place of its own.",
        "message_interceptors.incoming.set_header_timestamp.overwrite",
        "",
    ),
    row(
        "routing_node_overwrites",
        FLAG,
        "Likewise the header ``x-routed-by``, with the node's name.",
        "message_interceptors.incoming.set_header_routing_node.overwrite",
        "",
    ),
    row(
        "~interceptors",
        Interceptors(),
        "",
        "",
        "rabbit.message_interceptors rabbit.incoming_message_interceptors",
    ),
    row("trace_vhosts", ListOf(Name()), "Vhosts that start with tracing on. Erlang terms only.", keys=""),
]

_RESOURCES = [
    row(
        "workers",
        Integer(0, WORKERS_MAX, auto=0),
        "Worker processes; 0 is one for each core, up to 16 and one for each 128 MiB.",
    ),
    row(
        "vm_memory_high_watermark",
        MemoryWatermark(),
        "Publishers are blocked above it. If both are set, ``absolute`` counts.",
        "vm_memory_high_watermark.relative vm_memory_high_watermark.absolute",
    ),
    row(
        "vm_memory_high_watermark_paging_ratio",
        Ratio(),
        "Bodies move to disk at this share of the watermark.",
    ),
    row("total_memory_available_override_value", Size(1), "Stands in for the RAM or cgroup limit."),
    row(
        "disk_free_limit",
        DiskLimit(),
        "Publishers are blocked below it. If both are set, ``absolute`` counts.",
        "disk_free_limit.absolute disk_free_limit.relative",
    ),
    row(
        "queue_index_embed_msgs_below",
        Size(0, 16 * MIB, binary=True),
        "A smaller message is kept in its queue's index; at most 16 MiB.",
    ),
    row("queue_index_max_journal_entries", Integer(1), "Journal entries before the indexes are written."),
    row("msg_store_file_size_limit", Size(4096, 2048 * MIB, binary=True), "Of one message store file."),
    row("collect_statistics_interval", _MILLISECONDS, "The sampling period of rates."),
]

_ACCESS = [
    row("default_vhost", Name(), "Made at the first start, unless definitions are loaded."),
    row("default_user", Name(), "Likewise."),
    row(
        "default_pass",
        Secret(),
        "The default user's password. Unless set, ``guest`` has ``guest``, and another user none.",
    ),
    row("default_user_tags", NameSet(Atom), "The default user's tags.", "default_user_tags.<tag>"),
    row(
        "default_permissions",
        PermissionSet(),
        "The default user's permissions in the default vhost.",
        "default_permissions.configure default_permissions.write default_permissions.read",
    ),
    row(
        "default_users",
        vhost_defaults.Users(),
        "Further users, made with each vhost that matches. Tags are separated by commas.",
        vhost_defaults.Users.keys(),
    ),
    row(
        "loopback_users",
        NameSet(Binary, "loopback_users"),
        "Users who may log in only from this host. Any line replaces the default; ``none`` empties it.",
        "loopback_users.<user> loopback_users",
    ),
    row(
        "auth_mechanisms",
        ListOf(Choice("PLAIN", "AMQPLAIN", "EXTERNAL", "ANONYMOUS")),
        "Offered in this order.",
        "auth_mechanisms.<n>",
    ),
    row(
        "anonymous_login_user",
        Name(),
        "Whom ANONYMOUS logs in. Setting it adds ANONYMOUS to the default mechanisms; ``none`` turns it off.",
    ),
    row("anonymous_login_pass", Secret(), "That user's password; ``guest`` unless set."),
    row(
        "~auth_backends",
        INTERNAL_BACKEND,
        "LDAP, HTTP and OAuth 2 are not supported.",
        "auth_backends.<n> auth_backends.<n>.authn auth_backends.<n>.authz",
    ),
    row(
        "password_hashing_module",
        Choice(*(f"rabbit_password_hashing_{name}" for name in ("sha256", "sha512", "md5"))),
        "For passwords set from now on.",
    ),
    row(
        "credential_validator.validation_backend",
        Choice(ACCEPT_EVERYTHING, MIN_PASSWORD_LENGTH, PASSWORD_REGEXP),
        "The rule for each password that is set. A hash is not checked.",
    ),
    row("credential_validator.min_length", Integer(unit="bytes"), "For the second."),
    row("credential_validator.regexp", Pattern(), "For the third."),
    row(
        "load_definitions",
        PATH,
        "A JSON export, or a directory of them, imported at every start.",
        "load_definitions definitions.local.path management.load_definitions",
        "rabbit.load_definitions rabbit.definitions.local_path rabbitmq_management.load_definitions",
    ),
    row(
        "skip_unchanged_definitions",
        FLAG,
        "Import them only if they differ from those imported last.",
        "definitions.skip_if_unchanged",
        "rabbit.definitions.skip_if_unchanged",
    ),
    row(
        "definitions_hashing_algorithm",
        Choice("sha", "sha224", "sha256", "sha384", "sha512"),
        "How they are compared.",
        "definitions.hashing.algorithm",
        "rabbit.definitions.hashing_algorithm",
    ),
    row(
        "~prevent_startup_if_node_was_reset",
        FLAG,
        "Refuse to start blank if ``node_initialized.marker`` in the data directory shows an earlier start.",
    ),
    row(
        "~definitions.import_backend",
        Only(
            "Leveret loads definitions from local files only",
            "local_filesystem",
            "local",
            "rabbit_definitions_import_local_filesystem",
            "rabbitmq_definitions_import_local_filesystem",
        ),
        "Definitions are not fetched over HTTP.",
    ),
]

SECTIONS = {
    "Listeners": _NETWORK,
    "TLS": _TLS,
    "Protocol": _PROTOCOL,
    "Limits": LIMITS,
    "Defaults for vhosts, queues and channels": DEFAULTS,
    "Processes, memory and disk": _RESOURCES,
    "Users and definitions": _ACCESS,
    "Logging": LOG,
    "Syslog and journald": SYSTEM_LOG,
    "Management": MANAGEMENT,
    "Prometheus": PROMETHEUS,
    "Cluster": CLUSTER,
}
TABLE = [setting for section in SECTIONS.values() for setting in section]
