"""RabbitMQ's commands that have no meaning here, each with its reason."""

from broker.cli.framework import BOTH, CTL, DIAGNOSTICS, QUEUES, refuse

_NO_ERLANG = "it concerns the Erlang runtime, and Leveret runs on Python"

refuse(CTL, names="exec force_gc", reason=_NO_ERLANG)
refuse(DIAGNOSTICS, names="remote_shell", reason=_NO_ERLANG)
refuse(
    DIAGNOSTICS,
    names="erlang_version command_line_arguments",
    reason=f"{_NO_ERLANG}; see 'status' and 'os_env'",
)
refuse(
    DIAGNOSTICS,
    names="maybe_stuck observer runtime_thread_stats",
    reason=f"{_NO_ERLANG}; see 'doctor' and 'list_unresponsive_queues', or look at its processes with top",
)
refuse(
    DIAGNOSTICS,
    names="resolver_info",
    reason="it shows Erlang's inetrc, and the system's resolver is used; see 'resolve_hostname'",
)
refuse(
    *BOTH, names="schema_info", reason="it lists Mnesia's tables; 'export_definitions' shows what is stored"
)
refuse(CTL, names="force_standalone_khepri_boot", reason="definitions are not in Khepri; see 'force_boot'")
refuse(
    DIAGNOSTICS,
    QUEUES,
    names="reclaim_quorum_memory force_checkpoint",
    reason="queues keep no Raft log, and their memory and disk space are given back unasked",
)
refuse(
    *BOTH,
    names="encode decode encrypt_conf_value decrypt_conf_value list_ciphers list_hashes",
    reason="it reads no encrypted settings; give a secret as $(VARIABLE) or $(<file) in rabbitmq.conf",
)
refuse(
    DIAGNOSTICS,
    names="enable_auth_attempt_source_tracking disable_auth_attempt_source_tracking "
    "reset_node_auth_attempt_metrics",
    reason="its counts of logins only grow, and the log names the address and user of each attempt",
)
refuse(DIAGNOSTICS, names="consume_event_stream", reason="it has no internal events; see 'log_tail_stream'")
refuse(DIAGNOSTICS, QUEUES, names="stream_status coordinator_status", reason="it has no streams")
