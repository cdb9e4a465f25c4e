"""Keys of RabbitMQ 3.7 to 4.2 that Leveret accepts and ignores. A word in <> stands for any word.

A key that is not safe to ignore belongs in the table, with the kind `Only`.
"""

# Plugins that Leveret lacks. Those for login and discovery do nothing until `auth_backends` or
# `peer_discovery_backend` names them, and the table refuses that.
PLUGIN_SECTIONS = (
    *("amqp1_0.", "mqtt.", "stomp.", "stream.", "web_mqtt.", "web_stomp."),
    *("event_exchange.", "federation.", "shovel.", "tracing.", "trust_store."),
    *("auth_cache.", "auth_http.", "auth_ldap.", "auth_oauth2.", "aws."),
    *(f"cluster_formation.{name}." for name in ("aws", "consul", "etcd", "k8s", "node_cleanup", "proxy")),
)

# Renegotiation is always off. The rest tune or log, or matter only beside an option that is refused.
_TLS = """client_renegotiation secure_renegotiate honor_ecc_order reuse_sessions log_alert log_level
    psk_identity bypass_pem_cache"""
_HTTP = "compress idle_timeout inactivity_timeout request_timeout shutdown_timeout max_keepalive"
_FORMAT = "time_format level_format single_line plaintext.format json.field_map json.verbosity_map"
_ROTATION = "rotation.date rotation.compress rotation.size rotation.count"
_TLS_CLIENT = f"""{_TLS} verify fail_if_no_peer_cert cacertfile certfile cert keyfile key.<type> password
    depth dh dhfile crl_check honor_cipher_order reuse_session versions.<n> ciphers.<n>"""
_OAUTH = """oauth_provider_url oauth_client_id oauth_client_secret oauth_response_type oauth_scopes
    oauth_metadata_url oauth_initiated_logon_type oauth_authorization_endpoint_params.<name>
    oauth_token_endpoint_params.<name>"""

# The same as Erlang terms, where an HTTPS listener's options share a list with its TLS options.
HARMLESS_TLS_OPTIONS = frozenset(
    f"{_TLS} {_HTTP} crl_cache hibernate_after backlog cowboy_opts ranch_opts".split()
)

_BY_PREFIX = {
    "": """anonymous_login_user anonymous_login_pass background_gc_enabled background_gc_target_interval
        channel_max_per_node channel_operation_timeout classic_queue.default_version cluster_exchange_limit
        cluster_keepalive_interval cluster_queue_limit cluster_tags.<tag> collect_statistics connection_max
        consumer_max_per_channel default_worker_pool_size delegate_count deprecated_features.permit.<name>
        erlang.K exchange_types.local_random.enabled hipe_compile initial_frame_max
        lazy_queue_explicit_gc_run_operation_threshold link_max_per_session memory_monitor_interval
        message_interceptors.<stage>.<name>.<key> message_store_shutdown_timeout
        metadata_store.khepri.default_timeout mirroring_sync_batch_size mirroring_sync_max_throughput
        mnesia_table_loading_retry_limit mnesia_table_loading_retry_timeout motd_file net_ticktime
        node_tags.<tag> prevent_startup_if_node_was_reset product.name product.version
        queue_explicit_gc_run_operation_threshold
        ranch_connection_max runtime_parameters.limits.<category> session_max_per_connection
        socket_writer.gc_threshold ssl_allow_poodle_attack ssl_options tcp_listen_options vhost_max
        vhost_restart_strategy vm_memory_calculation_strategy""",
    "cluster_formation.": """registration.enabled internal_lock_retries lock_retry_limit
        lock_retry_timeout discovery_retry_limit discovery_retry_interval target_cluster_size_hint
        dns.hostname randomized_startup_delay_range.min randomized_startup_delay_range.max""",
    "cluster_partition_handling.pause_if_all_down.": "recover",
    "credential_validator.": "min_length regexp",
    "credentials_obfuscation.": "enabled cipher hash iterations",
    "default_limits.vhosts.<id>.": "pattern max_connections max_queues",
    "default_policies.operator.<id>.": """vhost_pattern queue_pattern apply_to expires message_ttl max_length
        max_length_bytes max_in_memory_bytes max_in_memory_length delivery_limit classic_queues.ha_mode
        classic_queues.ha_params classic_queues.ha_sync_mode classic_queues.queue_version""",
    "definitions.": "skip_if_unchanged hashing.algorithm https.url",
    "definitions.tls.": _TLS_CLIENT,
    "distribution.listener.": "port_range.max",
    "log.": """summarize_process_state error_logger_format_depth console.use_colors
        console.color_esc_seqs.<level> exchange.formatter file.rotation.compress journald journald.level
        journald.fields syslog""",
    **{f"log.{output}.formatter.": _FORMAT for output in ("console", "exchange", "file", "syslog")},
    **{f"log.{name}.": f"file {_ROTATION}" for name in ("default", "connection", "channel", "queue")},
    **{f"log.{name}.": f"level file {_ROTATION}" for name in ("federation", "mirroring", "ra", "upgrade")},
    "log.syslog.": "level formatter identity facility multiline_mode ip host port transport protocol",
    "log.syslog.ssl_options.": _TLS_CLIENT,
    "management.": f"""{_OAUTH} oauth_disable_basic_auth uaa_client_id uaa_client_secret uaa_location
        db_cache_multiplier delegate_count disable_stats enable_queue_totals http_log_dir listener.ssl_opts
        rates_mode require_auth_for_api_reference restrictions.quorum_queue_replica_operations.disabled
        sample_retention_policies.<section>.<interval>""",
    "management.listener.server.": _HTTP,
    "management.listener.ssl_opts.": _TLS,
    "management.oauth_resource_servers.<name>.": f"{_OAUTH} id disabled label",
    "management_agent.": "disable_metrics_collector filter_aggregated_queue_metrics_pattern",
    "prometheus.": "filter_aggregated_queue_metrics_pattern",
    **{f"{plugin}.tcp.": _HTTP for plugin in ("management", "prometheus")},
    **{f"{plugin}.ssl.": f"{_HTTP} {_TLS} backlog" for plugin in ("management", "prometheus")},
    "queue_types.": "classic.enabled quorum.enabled stream.enabled",
    "quorum_queue.": """commands_soft_limit compute_checksums initial_cluster_size
        property_equivalence.relaxed_checks_on_redeclaration""",
    "quorum_queue.continuous_membership_reconciliation.": """enabled auto_remove interval trigger_interval
        target_group_size""",
    "raft.": """data_dir segment_max_entries snapshot_chunk_size wal_hibernate_after wal_max_batch_size
        wal_max_entries wal_max_size_bytes""",
    "raft.adaptive_failure_detector.": "detection_threshold heartbeat_interval poll_interval scaling_factor",
    "ssl_options.": f"{_TLS} crl_sources.<n> crl_sources.<n>.path crl_sources.<n>.timeout",
    "sysmon_handler.thresholds.": "busy_ports busy_processes",
    "sysmon_handler.triggers.": """distribution_port port process.garbage_collection process.heap_size
        process.long_scheduled_execution""",
    "tcp_listen_options.": """buffer delay_send dontroute exit_on_close fd high_msgq_watermark high_watermark
        low_msgq_watermark low_watermark port priority send_timeout send_timeout_close tos""",
}
INERT_KEYS = tuple(prefix + name for prefix, names in _BY_PREFIX.items() for name in names.split())
