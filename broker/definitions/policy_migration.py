"""Keeps the effect of the policies that the first release stored.

That release applied a policy whatever its keys, let a quorum queue's x-overflow beat a policy's, and read
patterns with the module `regex`. Its policies stay as they are, since `load_definitions` may set them again
at each start. New ones stand in where they no longer apply. Each of those means the same to both releases, so
a cluster's old and new nodes agree.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Final

import msgspec
from msgspec.structs import replace

from broker.amqp import tables
from broker.definitions import patterns
from broker.definitions.accounts import NAME_SIZE_MAX
from broker.definitions.catalog import VhostCatalog
from broker.definitions.edit import Edit
from broker.definitions.kinds import CLASSIC, QUORUM
from broker.definitions.policy_choice import EXCHANGE, is_meant_for, kind_of, lacking_keys, rank, suits
from broker.definitions.records import Exchange, Policy, Queue

_NO_EFFECT: Final = {"queue-version": 2}  # A definition may not be empty.
_APPLY_TO: Final = {CLASSIC: "classic_queues", QUORUM: "quorum_queues", EXCHANGE: "exchanges"}
_NAMES_SIZE_MAX: Final = 8192  # In one pattern.
_OLD_MATCH_S: Final = 0.05
_OLD_SLOW_MATCH_S: Final = 0.0005


# By the policies that were migrated: the definition to keep for each subject, or None if it keeps its own.
Findings = dict[tuple[Policy, ...], dict[Queue | Exchange, bytes | None]]


def migrate(edit: Edit, findings: Findings | None = None) -> list[str]:
    """Returns what to log. Later starts only name the patterns that cannot be used.

    In a cluster the rule runs again whenever another node's change comes first. With the same `findings` it
    is then quick enough to get its turn.
    """
    notes: list[str] = []
    for vhost in edit.catalog.vhosts.values():
        for operator in {policy.operator for policy in vhost.policies.values() if not policy.typed}:
            migration = _Migration(edit, vhost, operator)
            migration.run({} if findings is None else findings)
            notes += migration.notes
        for records in (vhost.policies, vhost.permissions, vhost.topic_permissions):
            notes += filter(None, map(patterns.unusable_warning, records.values()))
    return notes


def _old_matcher(pattern: str) -> Callable[[str], bool]:
    import regex  # No other start needs it.

    timeout_s = _OLD_MATCH_S
    try:
        compiled = regex.compile(pattern)
    except (regex.error, RecursionError):
        return lambda name: False

    def matches(name: str) -> bool:
        nonlocal timeout_s
        try:
            return compiled.search(name, timeout=timeout_s) is not None
        except (TimeoutError, MemoryError):
            timeout_s = _OLD_SLOW_MATCH_S
            return False

    return matches


def _effect(policy: Policy | None, kind: str) -> dict[str, Any]:
    """The part of its definition that acts on that kind of subject."""
    given = policy.definition if policy else {}
    if kind == EXCHANGE:
        return {key: value for key, value in given.items() if key == "alternate-exchange"}
    idle = {*lacking_keys(given, kind), *_NO_EFFECT, "alternate-exchange"}
    kept = {key: value for key, value in given.items() if key not in idle}
    if kind == QUORUM and (locator := given.get("queue-master-locator")):
        kept.setdefault("queue-leader-locator", "balanced" if locator == "min-masters" else locator)
    return kept


def _old_effect(policy: Policy | None, subject: Queue | Exchange) -> dict[str, Any]:
    effect = _effect(policy, kind_of(subject))
    if policy and not policy.typed and kind_of(subject) == QUORUM and "overflow" in effect:
        argument = tables.decode(subject.arguments).get("x-overflow")
        if argument and argument.value != effect["overflow"]:
            del effect["overflow"]
    return effect


def _patterns_of(names: list[str]) -> Iterator[str]:
    spelled = [patterns.escape(name) for name in sorted(names)]
    ends = itertools.accumulate(len(one.encode()) + 1 for one in spelled)
    for _, group in itertools.groupby(zip(ends, spelled, strict=True), lambda one: one[0] // _NAMES_SIZE_MAX):
        yield f"^(?:{'|'.join(one for _, one in group)})$"


class _Migration:
    """Of a vhost's policies, or of its operator policies."""

    def __init__(self, edit: Edit, vhost: VhostCatalog, operator: bool) -> None:
        self._edit, self._vhost, self._operator = edit, vhost, operator
        self._noun = "operator policy" if operator else "policy"
        self.notes: list[str] = []

    def run(self, findings: Findings) -> None:
        subjects: list[Queue | Exchange] = [*self._vhost.queues.values(), *self._vhost.exchanges.values()]
        found = findings.setdefault(tuple(self._ranked()), {})
        fresh = [subject for subject in subjects if subject.name and subject not in found]
        effects = list(self._old_effects(fresh))
        old = [policy.name for policy in self._ranked() if not policy.typed]
        for name in old:
            self._edit.put(replace(self._named(name), typed=True))
            for kind in (CLASSIC, QUORUM):
                self._stand_in(self._named(name), kind)
        for subject, effect in zip(fresh, effects, strict=True):
            now = _effect(self._vhost.policy_for(subject, operator=self._operator), kind_of(subject))
            found[subject] = None if now == effect else msgspec.msgpack.encode(effect)
        changed: defaultdict[tuple[str, bytes], list[str]] = defaultdict(list)
        for subject in subjects:
            if definition := found.get(subject):
                changed[kind_of(subject), definition].append(subject.name)
        if changed:
            self._keep_by_name(changed)
        self._note(f"each {self._noun} ({len(old)}) is migrated, and has the effect that it had")

    def _ranked(self) -> list[Policy]:
        return sorted(
            (one for one in self._vhost.policies.values() if one.operator == self._operator), key=rank
        )

    def _named(self, name: str) -> Policy:
        return self._vhost.policies[name, self._operator]

    def _note(self, text: str) -> None:
        self.notes.append(f"in vhost '{self._vhost.name}', {text}")

    def _old_effects(self, subjects: list[Queue | Exchange]) -> Iterator[dict[str, Any]]:
        ranked = self._ranked()
        old = {one.name: _old_matcher(one.pattern) for one in ranked if not one.typed}
        suited = {kind: [one for one in ranked if suits(one, kind)] for kind in _APPLY_TO}
        for subject in subjects:
            matching = (
                one
                for one in suited[kind_of(subject)]
                if (patterns.matches(one.pattern, subject.name) if one.typed else old[one.name](subject.name))
            )
            yield _old_effect(next(matching, None), subject)

    def _stand_in(self, policy: Policy, kind: str) -> None:
        """Adds a policy right behind this one, if queues of that type now pass it over."""
        if not (is_meant_for(policy.apply_to, kind) and (lacking := lacking_keys(policy.definition, kind))):
            return
        behind = [
            one for one in self._ranked() if rank(one) > rank(policy) and is_meant_for(one.apply_to, kind)
        ]
        effect = _effect(policy, kind)
        if not (effect or behind):
            return
        wanted = replace(policy, definition=effect or _NO_EFFECT, apply_to=_APPLY_TO[kind])
        if behind and replace(behind[0], name=policy.name) == wanted:
            return  # It was migrated before, and an old node has set it again.
        # Among equal priorities the name decides, so the new one must sort before the next.
        names = [f"{policy.name}-{kind}", f"{policy.name} ({kind})"]
        for candidate in (replace(wanted, name=name) for name in filter(self._is_free, names)):
            if not behind or rank(candidate) < rank(behind[0]):
                break
        else:
            self._spread_priorities()
            name = self._free_name(f"{policy.name[:50]}-{kind}")
            candidate = replace(wanted, name=name, priority=self._named(policy.name).priority - 1)
        self._edit.put(candidate)
        self._note(
            f"{self._noun} '{policy.name}' no longer applies to {kind} queues, which have no '{lacking[0]}'; "
            f"the new {self._noun} '{candidate.name}' keeps its effect on them"
        )

    def _keep_by_name(self, changed: dict[tuple[str, bytes], list[str]]) -> None:
        if self._ranked()[0].priority >= 2**63 - 1:
            self._spread_priorities()
        priority = self._ranked()[0].priority + 1
        for (kind, effect), names in changed.items():
            definition = msgspec.msgpack.decode(effect) or _NO_EFFECT
            for pattern in _patterns_of(names):
                name = self._free_name(f"kept-by-upgrade-{kind}")
                settings = (pattern, definition, _APPLY_TO[kind], priority, self._operator)
                self._edit.put(Policy(self._vhost.name, name, *settings, typed=True))
                self._note(
                    f"the new {self._noun} '{name}' keeps the settings of {pattern[:200]}, which would have "
                    "changed now that patterns are PCRE and a policy's overflow beats a quorum queue's own"
                )

    def _spread_priorities(self) -> None:
        for number, policy in enumerate(reversed(self._ranked())):
            self._edit.put(replace(policy, priority=2 * number, fraction=0.0))
        self._note(f"each {self._noun} has a new priority, in the same order")

    def _is_free(self, name: str) -> bool:
        return len(name.encode()) <= NAME_SIZE_MAX and (name, self._operator) not in self._vhost.policies

    def _free_name(self, stem: str) -> str:
        return next(filter(self._is_free, (f"{stem}-{number}" for number in itertools.count(1))))
