"""The rows of the settings table that limit what clients may make, or give it defaults."""

from broker.config.compound_kinds import Named, Prefetch
from broker.config.kinds import Integer
from broker.config.limits import BYTES_MAX
from broker.config.table import vhost_defaults
from broker.config.table.rows import FLAG, row
from broker.config.terms import Atom

_LIMIT, _POSITIVE_LIMIT = (Integer(lowest, BYTES_MAX, infinity=None) for lowest in (0, 1))
_LIMIT.description = _POSITIVE_LIMIT.description = "count, or infinity"

LIMITS = [
    row("connection_max", _LIMIT, "Open connections on this node. One more is refused with 530."),
    row("ranch_connection_max", _LIMIT, "AMQP sockets on this node. More wait in the backlog."),
    row("channel_max_per_node", _POSITIVE_LIMIT, "One more closes its connection with 530."),
    row("consumer_max_per_channel", _POSITIVE_LIMIT, "Likewise. Never more than 65,536."),
    row("vhost_max", _LIMIT, "Vhosts in the cluster."),
    row("cluster_queue_limit", _POSITIVE_LIMIT, "Queues in all vhosts. One more is refused with 406."),
    row("cluster_exchange_limit", _LIMIT, "Likewise exchanges, the predeclared ones included."),
    row(
        "parameter_limits",
        Named(Integer()),
        "Parameters of a component in all vhosts, such as ``policy`` or ``operator_policy``.",
        "runtime_parameters.limits.<component>",
        "rabbit.runtime_parameters.limits",
    ),
    *(
        row(
            f"{name}_queues_enabled", FLAG, "Whether new ones can be declared.", f"queue_types.{name}.enabled"
        )
        for name in ("classic", "quorum")
    ),
    row("local_random_exchange_enabled", FLAG, "Likewise.", "exchange_types.local_random.enabled"),
    row(
        "permit_deprecated_features",
        Named(FLAG, Atom),
        "``false`` refuses ``transient_nonexcl_queues``, ``queue_master_locator`` or ``ram_node_type``, "
        "and makes ``global_qos`` a prefetch for each consumer.",
        "deprecated_features.permit.<name>",
    ),
]

DEFAULTS = [
    row(
        "default_limits",
        vhost_defaults.Limits(),
        "A new vhost gets the limits of the first name whose pattern matches it.",
        vhost_defaults.Limits.keys(),
        "rabbit.default_limits.vhosts",
    ),
    row(
        "default_policies",
        vhost_defaults.Policies(),
        "Operator policies for each new vhost that matches. A time is written as in ``1h30m``.",
        vhost_defaults.Policies.keys(),
        "rabbit.default_policies.operator",
    ),
    row(
        "default_consumer_prefetch",
        Prefetch(),
        "A channel's prefetch until ``basic.qos``. Erlang terms only.",
        keys="",
    ),
    row(
        "quorum_cluster_size",
        Integer(1),
        "Replicas of a quorum queue that asks for no number.",
        "quorum_queue.initial_cluster_size",
    ),
    row(
        "~quorum_membership_reconciliation_enabled",
        FLAG,
        "Turns the next key on. Queues always regain the replicas that they should have.",
        "quorum_queue.continuous_membership_reconciliation.enabled",
    ),
    row(
        "~quorum_membership_reconciliation_target_group_size",
        Integer(),
        "Stands in for ``initial_cluster_size`` if it is larger.",
        "quorum_queue.continuous_membership_reconciliation.target_group_size",
    ),
    row(
        "quorum_relaxed_checks_on_redeclaration",
        FLAG,
        "A quorum queue may be declared again as a classic one. Only its TTLs, length limits, "
        "dead-letter exchange and key, and ``x-single-active-consumer`` must match.",
        "quorum_queue.property_equivalence.relaxed_checks_on_redeclaration",
    ),
]
