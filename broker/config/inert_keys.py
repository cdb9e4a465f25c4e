"""Keys of RabbitMQ 3.7 to 4.2 that Leveret accepts and ignores. A word in <> stands for any word.

A key that limits, protects or sets a default belongs in the table: with its effect, or with the kind `Only`.
"""

# Plugins that Leveret lacks. Those for login and discovery do nothing until `auth_backends` or
# `peer_discovery_backend` names them, and the table refuses that.
PLUGIN_SECTIONS = (
    *("amqp1_0.", "mqtt.", "stomp.", "stream.", "web_mqtt.", "web_stomp."),
    *("event_exchange.", "federation.", "shovel.", "tracing."),
    *("auth_cache.", "auth_http.", "auth_ldap.", "auth_oauth2.", "aws."),
    *(f"cluster_formation.{name}." for name in ("aws", "consul", "etcd", "k8s", "node_cleanup", "proxy")),
)

# Renegotiation is always off, and OpenSSL orders curves as it does ciphers. The rest log or cache.
_TLS = """client_renegotiation secure_renegotiate honor_ecc_order log_alert log_level psk_identity
    bypass_pem_cache"""
_HTTP = "compress shutdown_timeout"
_ROTATION = "rotation.date rotation.compress rotation.size rotation.count"
_OAUTH = """oauth_provider_url oauth_client_id oauth_client_secret oauth_response_type oauth_scopes
    oauth_metadata_url oauth_initiated_logon_type oauth_authorization_endpoint_params.<name>
    oauth_token_endpoint_params.<name>"""

# The same as Erlang terms, where an HTTPS listener's options share a list with its TLS options.
HARMLESS_TLS_OPTIONS = frozenset(
    f"""{_TLS} {_HTTP} crl_cache hibernate_after backlog cowboy_opts ranch_opts
    idle_timeout inactivity_timeout request_timeout max_keepalive""".split()
)

# They tune Erlang, its libraries, or the workings of RabbitMQ's own stores and statistics.
_TUNING = {
    "": """background_gc_enabled background_gc_target_interval channel_operation_timeout
        classic_queue.default_version cluster_keepalive_interval collect_statistics default_worker_pool_size
        delegate_count erlang.K hipe_compile lazy_queue_explicit_gc_run_operation_threshold
        memory_monitor_interval message_store_shutdown_timeout metadata_store.khepri.default_timeout
        mirroring_sync_batch_size mirroring_sync_max_throughput mnesia_table_loading_retry_limit
        mnesia_table_loading_retry_timeout net_ticktime queue_explicit_gc_run_operation_threshold
        socket_writer.gc_threshold vhost_restart_strategy vm_memory_calculation_strategy""",
    "cluster_formation.": """internal_lock_retries lock_retry_limit lock_retry_timeout discovery_retry_limit
        discovery_retry_interval randomized_startup_delay_range.min
        randomized_startup_delay_range.max""",
    "cluster_partition_handling.pause_if_all_down.": "recover",
    "credentials_obfuscation.": "enabled cipher hash iterations",
    "distribution.listener.": "port_range.max",
    "log.": """summarize_process_state error_logger_format_depth console.use_colors
        console.color_esc_seqs.<level>""",
    "log.syslog.ssl_options.": _TLS,
    "management.": """db_cache_multiplier delegate_count disable_stats enable_queue_totals rates_mode
        sample_retention_policies.<section>.<interval>""",
    "management.listener.server.": _HTTP,
    "management.listener.ssl_opts.": _TLS,
    "management_agent.": "disable_metrics_collector",
    **{f"{plugin}.tcp.": _HTTP for plugin in ("management", "prometheus")},
    **{f"{plugin}.ssl.": f"{_HTTP} {_TLS} backlog" for plugin in ("management", "prometheus")},
    "quorum_queue.": "commands_soft_limit compute_checksums",
    "quorum_queue.continuous_membership_reconciliation.": "auto_remove interval trigger_interval",
    "raft.": """data_dir segment_max_entries snapshot_chunk_size wal_hibernate_after wal_max_batch_size
        wal_max_entries wal_max_size_bytes""",
    "raft.adaptive_failure_detector.": "detection_threshold heartbeat_interval poll_interval scaling_factor",
    "ssl_options.": _TLS,
    "sysmon_handler.thresholds.": "busy_ports busy_processes",
    "sysmon_handler.triggers.": """distribution_port port process.garbage_collection process.heap_size
        process.long_scheduled_execution""",
    "tcp_listen_options.": """buffer delay_send exit_on_close fd high_msgq_watermark high_watermark
        low_msgq_watermark low_watermark port send_timeout_close""",
    "trust_store.": "refresh_interval",
}
# They govern something that Leveret does not have, or whose own key the table refuses.
_WITHOUT_SUBJECT = {
    "": """link_max_per_session session_max_per_connection queue_types.stream.enabled ssl_allow_poodle_attack
        message_interceptors.outgoing.timestamp.enabled""",
    "cluster_formation.": "registration.enabled dns.hostname",
    "definitions.": "https.url tls.<option> tls.<option>.<n>",
    **{f"log.{name}.": f"level file {_ROTATION}" for name in ("federation", "mirroring", "ra", "upgrade")},
    "management.": f"""{_OAUTH} oauth_disable_basic_auth uaa_client_id uaa_client_secret uaa_location
        require_auth_for_api_reference""",
    "management.oauth_resource_servers.<name>.": f"{_OAUTH} id disabled label",
    "ssl_options.": "crl_sources.<n> crl_sources.<n>.path crl_sources.<n>.timeout",
    "trust_store.": "url https_request_timeout ssl_options ssl_options.<option> ssl_options.<option>.<n>",
}
# They can only be `none`, which changes nothing.
_EMPTY_SECTIONS = {"": "ssl_options tcp_listen_options management.listener.ssl_opts"}

INERT_KEYS = tuple(
    prefix + name
    for by_prefix in (_TUNING, _WITHOUT_SUBJECT, _EMPTY_SECTIONS)
    for prefix, names in by_prefix.items()
    for name in names.split()
)
