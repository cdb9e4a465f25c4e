"""Which of a vhost's policies applies to a queue or an exchange."""

import bisect
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Final

from broker.definitions import patterns
from broker.definitions.records import CLASSIC, QUORUM, Exchange, Policy, Queue

EXCHANGE: Final = "exchange"
STREAM: Final = "stream"
_TO_QUEUES: Final = ("all", "queues")
_APPLY_TO: Final = {
    EXCHANGE: ("all", "exchanges"),
    CLASSIC: (*_TO_QUEUES, "classic_queues"),
    QUORUM: (*_TO_QUEUES, "quorum_queues"),
}
# The keys that only one type of queue has. Any other suits all, as RabbitMQ's stream-filter-size-bytes does.
_ONLY_FOR: Final = {
    **dict.fromkeys(
        ("queue-mode", "queue-master-locator", "ha-mode", "ha-params", "ha-min-in-sync"), CLASSIC
    ),
    **dict.fromkeys(("ha-sync-mode", "ha-sync-batch-size"), CLASSIC),
    **dict.fromkeys(("ha-promote-on-shutdown", "ha-promote-on-failure"), CLASSIC),
    **dict.fromkeys(("delivery-limit", "dead-letter-strategy", "target-group-size"), QUORUM),
    **dict.fromkeys(("max-in-memory-length", "max-in-memory-bytes"), QUORUM),
    **dict.fromkeys(("max-age", "stream-max-segment-size-bytes", "initial-cluster-size"), STREAM),
}


def kind_of(subject: Queue | Exchange) -> str:
    return EXCHANGE if isinstance(subject, Exchange) else subject.type


def is_meant_for(apply_to: str, kind: str) -> bool:
    return apply_to in _APPLY_TO.get(kind, _TO_QUEUES)


def lacking_keys(definition: Mapping[str, Any], kind: str) -> list[str]:
    """Those that keep a policy off that kind of queue. An exchange just ignores them."""
    return [] if kind == EXCHANGE else [key for key in definition if _ONLY_FOR.get(key, kind) != kind]


def suits(policy: Policy, kind: str) -> bool:
    return is_meant_for(policy.apply_to, kind) and not (
        policy.typed and lacking_keys(policy.definition, kind)
    )


def unsuited_warning(name: str, apply_to: str, definition: Mapping[str, Any]) -> str | None:
    """For a policy that is meant for queues, and that every type of queue passes over."""
    lacking = {
        kind: lacking_keys(definition, kind) for kind in (CLASSIC, QUORUM) if is_meant_for(apply_to, kind)
    }
    if not lacking or not all(lacking.values()):
        return None
    causes = " and ".join(f"{kind} queues have no '{keys[0]}'" for kind, keys in lacking.items())
    return f"policy '{name}' applies to no queue: {causes}"


def rank(policy: Policy) -> tuple[int, str]:
    """The lowest wins."""
    return -policy.priority, policy.name


class PolicyChoice:
    """For one kind of subject, among either the policies or the operator policies of a vhost.

    It remembers each answer, so that after a change a name is matched only with what is new, and, if its
    own policy has gone, with those that were hidden behind that.
    """

    def __init__(self, kind: str, policies: Iterable[Policy]) -> None:
        self._kind = kind
        self._clock = 0
        self._policies: dict[str, tuple[int, Policy]] = {}  # By name, and in the order of their clocks.
        self._ranked: list[Policy] = []
        self._answers: dict[str, tuple[int, Policy | None]] = {}
        for policy in policies:
            self.put(policy)

    def put(self, policy: Policy) -> None:
        self.remove(policy.name)
        if suits(policy, self._kind):
            self._clock += 1
            self._policies[policy.name] = self._clock, policy
            bisect.insort(self._ranked, policy, key=rank)

    def remove(self, name: str) -> None:
        if found := self._policies.pop(name, None):
            self._clock += 1
            del self._ranked[bisect.bisect_left(self._ranked, rank(found[1]), key=rank)]

    def forget(self, name: str) -> None:
        self._answers.pop(name, None)

    def matching(self, name: str) -> list[Policy]:
        return [policy for policy in self._ranked if patterns.matches(policy.pattern, name)]

    def choose(self, name: str) -> Policy | None:
        if not self._ranked:
            return None
        if not (known := self._answers.get(name)):
            chosen = _first_match(self._ranked, name)
        elif known[0] == self._clock:
            return known[1]
        else:
            chosen = self._choose_again(name, *known)
        self._answers[name] = self._clock, chosen
        return chosen

    def _choose_again(self, name: str, clock: int, before: Policy | None) -> Policy | None:
        newer = itertools.takewhile(lambda one: one[0] > clock, reversed(self._policies.values()))
        rivals = [policy for _, policy in newer if not before or rank(policy) < rank(before)]
        if (chosen := _first_match(sorted(rivals, key=rank), name)) or not before:
            return chosen
        if self._policies.get(before.name, (0, None))[1] is before:
            return before
        return _first_match(self._ranked[bisect.bisect_left(self._ranked, rank(before), key=rank) :], name)


def _first_match(ranked: list[Policy], name: str) -> Policy | None:
    for policy in ranked:
        if patterns.matches(policy.pattern, name):
            return policy
    return None
