"""Merges definitions files into the catalog. One Edit takes them all, so a refusal changes nothing."""

from collections.abc import Callable, Sequence
from typing import Any, Final

from broker.amqp.errors import AmqpError, PreconditionFailed
from broker.config.errors import suggestion
from broker.config.settings import Settings
from broker.definitions import accounts, documents, plain, policies, topology
from broker.definitions.edit import Edit
from broker.definitions.records import (
    Binding,
    Exchange,
    Parameter,
    Permission,
    Policy,
    Queue,
    TopicPermission,
)

_OF_THE_WHOLE_NODE: Final = ("users", "vhosts", "permissions", "topic_permissions", "global_parameters")


def import_documents(
    edit: Edit, settings: Settings, parsed: Sequence[dict[str, Any]], vhost: str | None = None
) -> list[str]:
    """Returns warnings. With `vhost`, only what lies within a vhost is taken, and all goes into that one."""
    importer = _Importer(edit, settings)
    sections: dict[str, tuple[type, Callable[[Any], object]]] = {
        "users": (documents.UserEntry, importer.user),
        "vhosts": (documents.VhostEntry, importer.vhost),
        "permissions": (documents.PermissionEntry, importer.permission),
        "topic_permissions": (documents.TopicPermissionEntry, importer.topic_permission),
        "global_parameters": (documents.GlobalParameterEntry, importer.global_parameter),
        "policies": (documents.PolicyEntry, importer.policy),
        "exchanges": (documents.ExchangeEntry, importer.exchange),
        "queues": (documents.QueueEntry, importer.queue),
        "bindings": (documents.BindingEntry, importer.binding),
        # Last, since a vhost may hold more queues than its limit now allows.
        "parameters": (documents.ParameterEntry, importer.parameter),
    }
    if vhost is not None:
        edit.catalog.vhost(vhost)
    for section, (kind, take) in sections.items():
        for document in parsed if vhost is None or section not in _OF_THE_WHOLE_NODE else ():
            entry: Any
            for place, entry in documents.entries(document, section, kind, vhost):
                try:
                    take(entry)
                except AmqpError as error:
                    raise PreconditionFailed(f"{place}: {error.reason}") from None
    for name, limits in importer.vhost_limits.items():
        accounts.set_vhost_limits(edit, name, limits)
    for key in {
        key for document in parsed for key in document if isinstance(document[key], list)
    } - sections.keys():
        if hint := suggestion(key, sections, 0.8):
            importer.warnings.append(f"the section '{key}' is not imported{hint}")
    return importer.warnings


class _Importer:
    def __init__(self, edit: Edit, settings: Settings) -> None:
        self._edit, self._settings = edit, settings
        self.warnings: list[str] = []
        self.vhost_limits: dict[str, dict[str, Any]] = {}

    def user(self, entry: documents.UserEntry) -> None:
        accounts.put_user(
            self._edit,
            self._settings,
            entry.name,
            password=entry.password,
            password_hash=entry.password_hash,
            hashing_algorithm=entry.hashing_algorithm,
            tags=entry.tags or [],
        )
        if entry.limits:
            accounts.set_user_limits(self._edit, entry.name, dict(entry.limits))

    def vhost(self, entry: documents.VhostEntry) -> None:
        metadata = entry.metadata or entry
        accounts.put_vhost(
            self._edit,
            self._settings,
            entry.name,
            description=entry.description or metadata.description,
            tags=entry.tags or metadata.tags,
            default_queue_type=metadata.default_queue_type or entry.default_queue_type,
            tracing=entry.tracing,
        )
        if entry.limits:
            self.vhost_limits[entry.name] = dict(entry.limits)

    def permission(self, entry: documents.PermissionEntry) -> None:
        accounts.grant(
            self._edit, Permission(entry.vhost, entry.user, entry.configure, entry.write, entry.read)
        )

    def topic_permission(self, entry: documents.TopicPermissionEntry) -> None:
        accounts.grant(
            self._edit, TopicPermission(entry.vhost, entry.user, entry.exchange, entry.write, entry.read)
        )

    def global_parameter(self, entry: documents.GlobalParameterEntry) -> None:
        if entry.name != "internal_cluster_id":  # It identifies the cluster that was exported.
            policies.set_global_parameter(self._edit, entry.name, entry.value)

    def parameter(self, entry: documents.ParameterEntry) -> None:
        parameter = Parameter(entry.vhost, entry.component, entry.name, entry.value)
        policies.set_parameter(self._edit, parameter)
        if warning := policies.idle_warning(parameter):
            self.warnings.append(warning)

    def policy(self, entry: documents.PolicyEntry) -> None:
        definition, apply_to = dict(entry.definition or {}), entry.apply_to or "all"
        policies.set_policy(
            self._edit, Policy(entry.vhost, entry.name, entry.pattern, definition, apply_to, entry.priority)
        )

    def exchange(self, entry: documents.ExchangeEntry) -> None:
        vhost = self._edit.catalog.vhost(entry.vhost)
        flags = (entry.durable, entry.auto_delete, entry.internal)
        wanted = Exchange(entry.vhost, entry.name, entry.type, *flags, _table(entry.arguments))
        if existing := vhost.exchanges.get(entry.name):
            self._keep(lambda: topology.require_equivalent_exchange(existing, wanted))
        elif entry.name == accounts.LOG_EXCHANGE:
            accounts.add_log_exchange(self._edit, entry.vhost)
        elif entry.name.startswith("amq."):
            self.warnings.append(f"{wanted} is skipped: its name is reserved")
        else:
            topology.declare_exchange(self._edit, wanted)

    def queue(self, entry: documents.QueueEntry) -> None:
        vhost = self._edit.catalog.vhost(entry.vhost)
        accounts.check_name("queue", entry.name)
        arguments = dict(entry.arguments or {})
        if entry.type:
            arguments.setdefault("x-queue-type", entry.type.removeprefix("rabbit_").removesuffix("_queue"))
        asked = Queue(
            entry.vhost,
            entry.name,
            durable=entry.durable,
            auto_delete=entry.auto_delete,
            arguments=_table(arguments),
        )
        wanted = topology.with_queue_type(vhost, asked, self._settings.default_queue_type)
        if existing := vhost.queues.get(entry.name):
            self._keep(lambda: topology.require_equivalent_queue(existing, wanted))
        else:
            topology.declare_queue(self._edit, wanted)

    def _keep(self, require_equivalent: Callable[[], None]) -> None:
        """As in RabbitMQ, what exists stays as it is: a node must still boot after such a drift."""
        try:
            require_equivalent()
        except AmqpError as difference:
            self.warnings.append(f"kept as it is, unlike the file: {difference.reason}")

    def binding(self, entry: documents.BindingEntry) -> None:
        if (entry.source, entry.destination_type, entry.routing_key) == ("", "queue", entry.destination):
            return  # Implied.
        if entry.source == accounts.LOG_EXCHANGE:  # Exports leave the exchange itself out.
            accounts.add_log_exchange(self._edit, entry.vhost)
        ends = (entry.source, entry.destination_type, entry.destination)
        topology.bind(
            self._edit, Binding(entry.vhost, *ends, entry.routing_key.encode(), _table(entry.arguments))
        )


def _table(arguments: documents.Mapping) -> bytes:
    return plain.encoded_table(dict(arguments or {}))
