"""All definitions, indexed for look-up. The supervisor holds the original and each worker a copy."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import msgspec

from broker.amqp.errors import NotFound, missing
from broker.definitions import groups
from broker.definitions.kinds import DELAY, KINDS, QueueKind
from broker.definitions.policy_choice import PolicyChoice, kind_of
from broker.definitions.records import (
    Binding,
    Change,
    Exchange,
    GlobalParameter,
    InVhost,
    Parameter,
    Permission,
    Policy,
    Queue,
    Record,
    TopicPermission,
    User,
    Vhost,
)

K = TypeVar("K")
V = TypeVar("V")


def _set(index: dict[K, V], key: K, record: V, removed: bool) -> V | None:
    previous = index.get(key)
    if removed:
        index.pop(key, None)
    else:
        index[key] = record
    return previous


def _set_member(index: groups.Groups[K, V], key: K, member: V, removed: bool) -> bool:
    """Returns whether it was a member before."""
    was_member = member in index.get(key, ())
    (groups.discard if removed else groups.add)(index, key, member)
    return was_member


class VhostCatalog:
    def __init__(self, record: Vhost) -> None:
        self.record = record
        self.name = record.name
        self.permissions: dict[str, Permission] = {}
        self.topic_permissions: dict[tuple[str, str], TopicPermission] = {}  # By user and exchange.
        self.exchanges: dict[str, Exchange] = {}
        self.queues: dict[str, Queue] = {}
        self._hidden = {kind.name: dict[str, Queue]() for kind in KINDS.values() if kind.is_hidden}
        self.delays = self._hidden[DELAY]
        self.bindings_from: groups.Groups[str, Binding] = {}
        self.bindings_to: groups.Groups[tuple[str, str], Binding] = {}  # By type and name.
        self.policies: dict[tuple[str, bool], Policy] = {}  # By name, and whether it is an operator's.
        self.parameters: dict[tuple[str, str], Parameter] = {}  # By component and name.
        self._choices: dict[tuple[str, bool], PolicyChoice] = {}  # By kind of subject, and as `policies`.

    def exchange(self, name: str) -> Exchange:
        if found := self.exchanges.get(name):
            return found
        raise missing("exchange", name, self.name)

    def queue(self, name: str) -> Queue:
        if found := self.queues.get(name):
            return found
        raise missing("queue", name, self.name)

    def delay(self, name: str) -> Queue:
        if found := self.delays.get(name):
            return found
        raise missing(KINDS[DELAY].noun, name, self.name)

    def namespace(self, kind: QueueKind) -> dict[str, Queue]:
        """The queues among which one of that kind has its name."""
        return self._hidden.get(kind.name, self.queues)

    def hidden_queues(self, owner: str, name: str) -> list[Queue]:
        """Those that the broker keeps for that exchange, say."""
        owned = (queues for kind, queues in self._hidden.items() if KINDS[kind].owner == owner)
        return [queues[name] for queues in owned if name in queues]

    def bindings(self) -> Iterator[Binding]:
        """Not the default exchange's, which are implied."""
        for from_one in self.bindings_from.values():
            yield from from_one

    def policy_for(self, subject: Queue | Exchange, *, operator: bool = False) -> Policy | None:
        return (
            self._choice(subject, operator).choose(subject.name) if self.policies and subject.name else None
        )

    def policies_for(self, subject: Queue | Exchange, *, operator: bool = False) -> list[Policy]:
        """All that could apply, best first."""
        return self._choice(subject, operator).matching(subject.name) if subject.name else []

    def _choice(self, subject: Queue | Exchange, operator: bool) -> PolicyChoice:
        kind = kind_of(subject)
        if not (choice := self._choices.get((kind, operator))):
            among = (policy for policy in self.policies.values() if policy.operator == operator)
            choice = self._choices[kind, operator] = PolicyChoice(kind, among)
        return choice

    def records(self) -> Iterator[InVhost]:
        """Each comes after those that it refers to."""
        yield from self.permissions.values()
        yield from self.topic_permissions.values()
        yield from self.policies.values()
        yield from self.parameters.values()
        yield from self.exchanges.values()
        for queues in (*self._hidden.values(), self.queues):
            yield from queues.values()
        yield from self.bindings()

    def _share_names(self, binding: Binding) -> None:
        """Decoding gave it copies of names that its ends hold already, and they are most of its size."""
        source = self.exchanges.get(binding.source)
        destination = self.queues.get(binding.destination) or self.exchanges.get(binding.destination)
        if source and destination:
            msgspec.structs.force_setattr(binding, "source", source.name)
            msgspec.structs.force_setattr(binding, "destination", destination.name)

    def _update_choices(self, record: InVhost, removed: bool) -> None:
        for (kind, operator), choice in self._choices.items():
            if isinstance(record, Policy) and record.operator == operator:
                choice.remove(record.name) if removed else choice.put(record)
            elif removed and isinstance(record, Queue | Exchange) and kind_of(record) == kind:
                choice.forget(record.name)

    def describe(self, record: Vhost) -> None:
        self.record = record

    def apply(self, record: InVhost, removed: bool) -> Record | None:
        if self._choices and (removed or isinstance(record, Policy)):
            self._update_choices(record, removed)
        match record:
            case Queue():
                return _set(self.namespace(record.kind), record.name, record, removed)
            case Binding():
                self._share_names(record)
                _set_member(self.bindings_to, (record.destination_type, record.destination), record, removed)
                return record if _set_member(self.bindings_from, record.source, record, removed) else None
            case Exchange():
                return _set(self.exchanges, record.name, record, removed)
            case Permission():
                return _set(self.permissions, record.user, record, removed)
            case TopicPermission():
                return _set(self.topic_permissions, (record.user, record.exchange), record, removed)
            case Policy():
                return _set(self.policies, (record.name, record.operator), record, removed)
            case Parameter():
                return _set(self.parameters, (record.component, record.name), record, removed)


class Catalog:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.vhosts: dict[str, VhostCatalog] = {}
        self.users: dict[str, User] = {}
        self.global_parameters: dict[str, GlobalParameter] = {}
        self.queues_by_id: dict[int, Queue] = {}
        self.exclusive_queues: groups.Groups[int, Queue] = {}  # By connection id.
        for record in records:
            self.apply(Change(record))

    def vhost(self, name: str) -> VhostCatalog:
        if found := self.vhosts.get(name):
            return found
        raise NotFound(f"vhost '{name}' not found")

    def records(self) -> Iterator[Record]:
        """Each comes after those that it refers to."""
        yield from self.global_parameters.values()
        yield from self.users.values()
        for vhost in self.vhosts.values():
            yield vhost.record
            yield from vhost.records()

    def apply(self, change: Change) -> Change:
        """Returns the change that undoes it."""
        record, removed = change.record, change.removed
        previous: Record | None
        match record:
            case User():
                previous = _set(self.users, record.name, record, removed)
            case GlobalParameter():
                previous = _set(self.global_parameters, record.name, record, removed)
            case Vhost():
                existing = self.vhosts.get(record.name)
                previous = existing.record if existing else None
                vhost = existing or VhostCatalog(record)
                vhost.describe(record)
                _set(self.vhosts, record.name, vhost, removed)
            case _:
                previous = self.vhosts[record.vhost].apply(record, removed)
        if isinstance(record, Queue):
            _set(self.queues_by_id, record.id, record, removed)
            if record.exclusive_to:
                _set_member(self.exclusive_queues, record.exclusive_to, record, removed)
        return Change(previous) if previous else Change(record, removed=True)
