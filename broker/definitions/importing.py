"""Merges definitions files into the catalog, and finds all that is wrong with them."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final

import msgspec

from broker.amqp.errors import AmqpError, missing
from broker.config.settings import Settings
from broker.definitions import (
    accounts,
    documents,
    exact,
    node_rules,
    patterns,
    plain,
    policies,
    policy_choice,
    topology,
)
from broker.definitions.documents import Document
from broker.definitions.edit import Edit, require_encodable
from broker.definitions.import_plan import Item, Lines, Plan
from broker.definitions.records import (
    Binding,
    Exchange,
    Parameter,
    Permission,
    Policy,
    Queue,
    TopicPermission,
    User,
    Vhost,
)

_INTERNAL_HINT: Final = (
    "; rabbitmqctl leaves internal exchanges out of an export, and GET /api/definitions does not"
)


def import_documents(edit: Edit, settings: Settings, parsed: Sequence[Document]) -> list[str]:
    """All at once. Returns warnings, or raises PreconditionFailed with a line for each problem."""
    plan = Plan(parsed, None)
    for _ in plan.read():
        pass
    return merge(edit, settings, plan, plan.items)


def merge(edit: Edit, settings: Settings, plan: Plan, items: Iterable[Item]) -> list[str]:
    importer = Importer(edit, settings, plan)
    for item in items:
        importer.take(item)
    return importer.finish()


class Importer:
    """It goes on after a problem, with a stand-in for whatever is missing, so that each is named once.

    `finish` then raises, and the Edit is undone.
    """

    def __init__(self, edit: Edit, settings: Settings, plan: Plan) -> None:
        self._edit, self._catalog, self._settings, self._plan = edit, edit.catalog, settings, plan
        self._problems, self._warnings = Lines(plan.problems), Lines(plan.warnings)
        self._item: Item
        self._takers: dict[str, Callable[[Any], None]] = {
            "users": self._user,
            "vhosts": self._vhost,
            "permissions": self._permission,
            "topic_permissions": self._topic_permission,
            "global_parameters": self._global_parameter,
            "exchanges": self._exchange,
            "queues": self._queue,
            "bindings": self._binding,
            "policies": self._policy,
            "parameters": self._parameter,
        }
        if plan.vhost is not None:
            self._compare_metadata(self._catalog.vhost(plan.vhost).record)

    def take(self, item: Item) -> None:
        self._item, made = item, len(self._edit.changes)
        for fault in item.faults:
            self._refuse(fault)
        if item.entry is None:
            return self._stand_in()
        try:
            if isinstance(item.entry, documents.InVhost):
                self._require_vhost(item.entry.vhost)
            self._takers[item.section](item.entry)
            require_encodable(self._edit.changes[made:])
        except AmqpError as error:
            self._refuse(error.reason)
            self._stand_in()

    def finish(self) -> list[str]:
        self._problems.raise_any()
        return self._warnings.all()

    def _refuse(self, reason: str) -> None:
        self._problems.add(f"{self._item.place}: {reason}")

    def _warn(self, warning: str | None) -> None:
        if warning:
            self._warnings.add(warning)

    def _stand_in(self) -> None:
        """For the entry that was refused."""
        try:
            fields, section = self._item.fields(), self._item.section
        except (msgspec.MsgspecError, RecursionError):
            return
        name, home = fields.get("name"), self._plan.vhost or fields.get("vhost")
        vhost = self._catalog.vhosts.get(home) if isinstance(home, str) else None
        if not isinstance(name, str):
            return
        if section == "users" and name not in self._catalog.users:
            self._edit.put(User(name))
        elif section == "vhosts" and name not in self._catalog.vhosts:
            self._stand_in_for_vhost(name)
        elif section == "queues" and vhost and name not in vhost.queues:
            self._edit.put(Queue(vhost.name, name))
        elif section == "exchanges" and vhost and name not in vhost.exchanges:
            self._edit.put(Exchange(vhost.name, name, "direct"))

    def _stand_in_for_vhost(self, name: str) -> None:
        self._edit.put(Vhost(name))
        accounts.add_standard_exchanges(self._edit, name)

    def _require_vhost(self, name: str) -> None:
        if name not in self._catalog.vhosts:
            self._refuse(f"vhost '{name}' not found")
            self._stand_in_for_vhost(name)

    def _compare_metadata(self, vhost: Vhost) -> None:
        """The export of a vhost describes that vhost. As in RabbitMQ, the one imported into keeps its own."""
        queue_type = vhost.default_queue_type or self._settings.default_queue_type
        for document in self._plan.documents:
            with contextlib.suppress(msgspec.MsgspecError):
                its = msgspec.json.decode(document.parts.get("metadata", b"{}"), type=documents.VhostMetadata)
                if its.protected_from_deletion and not vhost.protected:
                    self._warn(
                        f"vhost '{vhost.name}' is not protected from deletion, unlike the exported one"
                    )
                if its.default_queue_type not in (None, "undefined", queue_type):
                    self._warn(f"vhost '{vhost.name}' keeps its default queue type, {queue_type}")

    def _user(self, entry: documents.UserEntry) -> None:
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

    def _vhost(self, entry: documents.VhostEntry) -> None:
        metadata = entry.metadata or entry
        protected = metadata.protected_from_deletion
        accounts.put_vhost(
            self._edit,
            self._settings,
            entry.name,
            description=entry.description or metadata.description,
            tags=entry.tags or metadata.tags,
            default_queue_type=metadata.default_queue_type or entry.default_queue_type,
            tracing=entry.tracing,
            protected=entry.protected_from_deletion if protected is None else protected,
        )
        if entry.limits:
            accounts.set_vhost_limits(self._edit, entry.name, dict(entry.limits))

    def _permission(self, entry: documents.PermissionEntry) -> None:
        self._grant(Permission(entry.vhost, entry.user, entry.configure, entry.write, entry.read))

    def _topic_permission(self, entry: documents.TopicPermissionEntry) -> None:
        self._grant(TopicPermission(entry.vhost, entry.user, entry.exchange, entry.write, entry.read))

    def _grant(self, permission: Permission | TopicPermission) -> None:
        if permission.user not in self._catalog.users:
            self._refuse(f"user '{permission.user}' not found")
            self._edit.put(User(permission.user))
        problems = list(accounts.permission_problems(self._catalog, permission))
        for problem in problems:
            self._refuse(problem)
        if not problems:
            accounts.grant(self._edit, permission)
            self._warn(patterns.unusable_warning(permission))

    def _global_parameter(self, entry: documents.GlobalParameterEntry) -> None:
        # These describe the cluster that was exported.
        if entry.name not in ("internal_cluster_id", documents.DIGEST_PARAMETER):
            policies.set_global_parameter(self._edit, entry.name, entry.value)

    def _parameter(self, entry: documents.ParameterEntry) -> None:
        parameter = Parameter(entry.vhost, entry.component, entry.name, entry.value)
        if parameter.component == policies.OPERATOR_POLICY:
            return self._set_policy(policies.operator_policy(parameter))
        policies.set_parameter(self._edit, parameter)
        self._warn(policies.idle_warning(parameter))

    def _policy(self, entry: documents.PolicyEntry) -> None:
        definition, apply_to = dict(entry.definition or {}), entry.apply_to or "all"
        policy = Policy(entry.vhost, entry.name, entry.pattern, definition, apply_to)
        self._set_policy(policies.with_priority(policy, entry.priority))

    def _set_policy(self, policy: Policy) -> None:
        vhost = self._catalog.vhost(policy.vhost)
        problems = list(policies.problems(vhost, policy))
        if policy.operator and self._plan.operator_policies_fixed:
            stored = vhost.policies.get((policy.name, True))
            if not stored or plain.policy(stored) != plain.policy(policy):
                problems.append(policies.OPERATOR_POLICIES_FIXED)
        for problem in problems:
            self._refuse(problem)
        if not problems:
            policies.set_policy(self._edit, policy)
            self._warn(patterns.unusable_warning(policy))
            self._warn(policy_choice.unsuited_warning(policy.name, policy.apply_to, policy.definition))

    def _arguments(self, entry: documents.WithArguments, **defaults: str) -> bytes:
        shown = dict(entry.arguments or {})
        if entry.exact_arguments:
            if exact.describes(entry.exact_arguments, shown) and defaults.keys() <= shown.keys():
                return entry.exact_arguments
            self._warn(f"{self._item.place}: `exact_arguments` is ignored, since `arguments` differs from it")
        return plain.encoded_table(shown | {key: one for key, one in defaults.items() if key not in shown})

    def _exchange(self, entry: documents.ExchangeEntry) -> None:
        flags = (entry.durable, entry.auto_delete, entry.internal)
        wanted = Exchange(entry.vhost, entry.name, entry.type, *flags, self._arguments(entry))
        existing = self._catalog.vhost(entry.vhost).exchanges.get(entry.name)
        if entry.name == accounts.LOG_EXCHANGE:  # rabbitmqctl exports it without its flag `internal`.
            accounts.add_log_exchange(self._edit, entry.vhost)
        elif existing:
            self._keep(lambda: topology.require_equivalent_exchange(existing, wanted))
        elif entry.name.startswith("amq."):
            self._warn(f"{wanted} is skipped: its name is reserved")
        else:
            topology.declare_exchange(self._edit, wanted)

    def _queue(self, entry: documents.QueueEntry) -> None:
        vhost = self._catalog.vhost(entry.vhost)
        accounts.check_name("queue", entry.name)
        kind = (entry.type or "").removeprefix("rabbit_").removesuffix("_queue")
        arguments = self._arguments(entry, **({"x-queue-type": kind} if kind else {}))
        asked = Queue(
            entry.vhost, entry.name, durable=entry.durable, auto_delete=entry.auto_delete, arguments=arguments
        )
        wanted = topology.typed_queue(vhost, asked, self._settings.default_queue_type)
        if existing := vhost.queues.get(entry.name):
            return self._keep(lambda: topology.require_equivalent_queue(existing, wanted))
        for problem, is_refused_by_rabbitmq in topology.queue_problems(wanted):
            self._refuse(problem) if is_refused_by_rabbitmq else self._warn(f"kept without effect: {problem}")
        if vhost.name not in self._plan.limited:  # A vhost may hold more queues than its limit now allows.
            topology.require_room(vhost, wanted)
        node_rules.admit_queue(self._settings, self._catalog, wanted)
        self._edit.put(wanted)

    def _keep(self, require_equivalent: Callable[[], None]) -> None:
        """As in RabbitMQ, what exists stays as it is: a node must still boot after such a drift."""
        try:
            require_equivalent()
        except AmqpError as difference:
            self._warn(f"kept as it is, unlike the file: {difference.reason}")

    def _binding(self, entry: documents.BindingEntry) -> None:
        if (entry.source, entry.destination_type, entry.routing_key) == ("", "queue", entry.destination):
            return None  # Implied.
        vhost, key = self._catalog.vhost(entry.vhost), entry.exact_routing_key
        if key is None or plain.text(key) != entry.routing_key:
            key = entry.routing_key.encode()
        if entry.destination_type == "exchange":
            self._require_exchange(entry.vhost, entry.destination)
        elif entry.destination not in vhost.queues:
            problem = missing("queue", entry.destination, entry.vhost).reason
            if _is_from_rabbitmqctl(self._item.document):
                return self._warn(f"{self._item.place} is skipped, as an exclusive queue's: {problem}")
            self._refuse(problem)
            self._edit.put(Queue(entry.vhost, entry.destination))
        self._require_exchange(entry.vhost, entry.source)
        ends = (entry.source, entry.destination_type, entry.destination)
        topology.bind(self._edit, Binding(entry.vhost, *ends, key, self._arguments(entry)))

    def _require_exchange(self, vhost: str, name: str) -> None:
        if name == accounts.LOG_EXCHANGE:  # Exports leave it out.
            accounts.add_log_exchange(self._edit, vhost)
        elif name not in self._catalog.vhost(vhost).exchanges:
            hint = _INTERNAL_HINT if _is_from_rabbitmqctl(self._item.document) else ""
            self._refuse(missing("exchange", name, vhost).reason + hint)
            self._edit.put(Exchange(vhost, name, "direct"))


def _is_from_rabbitmqctl(document: Document) -> bool:
    """Its exports leave out exclusive queues and internal exchanges, but not their bindings."""
    return document.parts.keys() == {"rabbit_version", "rabbitmq_version", *documents.SECTIONS}
