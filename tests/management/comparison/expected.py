"""Where Leveret's answers may differ from RabbitMQ's, and why. Requests are named by globs."""

from tests.support.comparing import Rules

_OF_ERLANG = """garbage_collection reductions gc_num gc_bytes_reclaimed context_switches applications
    net_ticktime cluster_links metrics_gc_queue_length mnesia_*_tx_count cowboy_opts ssl_opts socket_opts.*
    callbacks"""
_OF_ITS_STORES = """storage_version cached_segments pending_raft_commands open_files ra_open_file_metrics
    io_read_* io_seek_* io_reopen_count io_write_count io_write_avg_time io_sync_avg_time_details
    msg_store_read_count queue_index_* Last?* Commit?Index Snapshot?Index Term Machine?Version"""
_NOT_KEPT = "publishers sample_retention_policies.detailed"

_OF_THIS_RUN = """*port ports connected_at os_pid uptime db_dir *_files *certfile *_expires_on password_hash
    ok idle_since rate samples avg avg_rate recv_oct send_oct recv_cnt send_cnt auth_attempts* disk_free"""
_OF_THE_PRODUCT = """product_* erlang_* crypto_lib_version explanation sample_retention_policies ssl_cipher
    exchange_types.description contexts.description memory mem_used mem_limit fd_* sockets_* proc_* run_queue
    socket_opts io_* msg_store_* disk_reads disk_writes messages*_ram message_bytes_ram *_paged_out
    consumer_capacity consumer_utilisation"""
# RabbitMQ opens a connection for each publish and get over HTTP, and counts those.
_COUNTED_OTHERWISE = "churn_rates connection_c* channel_c* queue_declared queue_created queue_deleted"

RULES = Rules().plus(
    # An object is idle only once a sample has passed without a change.
    absent=f"{_OF_ERLANG} {_OF_ITS_STORES} {_NOT_KEPT} idle_since",
    varying=f"{_OF_THIS_RUN} {_OF_THE_PRODUCT} {_COUNTED_OTHERWISE}",
    unordered="exchange_types consumer_details",
)
# An export is in no order, has no id of its cluster, and names a vhost's queue type only if one was chosen.
_EXPORT = {
    "unordered": "users vhosts permissions parameters policies queues exchanges bindings",
    "varying": "global_parameters",
    "absent": "vhosts.metadata.default_queue_type vhosts.metadata.protected_from_deletion",
}
ANY_VALUES = {"varying": "*"}

# Added to the rules for some requests.
EXCEPTIONS = {
    "GET exchanges/*": {"absent": "user_who_performed_action"},  # Who declared it is not kept.
    "POST vhosts/none/deletion/protection": {"varying": "reason"},
    "GET definitions*": _EXPORT,
    "GET all-configuration*": _EXPORT,
    "*GET vhosts[?]*": {"absent": "metadata.protected_from_deletion"},  # It is false there, once lifted.
    "GET auth/attempts/*": {"unordered": "*"},
    # A get over HTTP acknowledges only what it has read, where RabbitMQ's takes with no acknowledgement.
    "GET overview": {"varying": "message_stats listeners"},
    "GET vhosts/v": {"varying": "message_stats"},
    "GET overview[?]lengths_age=*": ANY_VALUES,
    "GET nodes*": {"varying": "auth_mechanisms"},
    "GET *enable_queue_totals=true": {"absent": "online"},  # It is null there, for a classic queue.
    # Each broker has its own.
    "*GET feature-flags": ANY_VALUES,
    "GET deprecated-features*": ANY_VALUES,
    "GET health/checks/protocol-listener/*": {"varying": "protocols"},
}

# Requests whose answers differ on purpose, with Leveret's status.
DELIBERATE = {
    # It shows less of what is another's.
    "app: GET queues/none": 401,
    "app: GET user-limits/guest": 401,
    "app: GET queues/v/busy?columns=consumers,consumer_details.channel_details": 200,
    "app: GET queues/v/mine?columns=owner_pid_details": 200,
    # What a user sees in a list, it may also ask for by name.
    "app: GET vhosts/v?columns=name": 200,
    "app: GET policies/v/a": 200,
    "app: GET operator-policies/v/op": 200,
    "admin: GET aliveness-test/v": 200,
    # It accepts more.
    'PUT users/u1 {"password": "secret"}': 201,
    "GET queues/v/busy?lengths_age=60&lengths_incr=0&columns=name": 200,
    # It does not pass over a mistake, or make a vhost's new queues classic for want of a key.
    "GET queues/v/?columns=name&sort_reverse=nonsense": 400,
    "GET vhosts/old?columns=default_queue_type": 200,
    # RabbitMQ lists a binding to a queue that is not there, and says of a user "vhost_not_found".
    "GET queues/v/none/bindings": 200,
    "DELETE user-limits/none/max-connections": 404,
    # It names the script of RabbitMQ's own console.
    "GET extensions": 200,
}
