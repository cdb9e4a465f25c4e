"""Which of a vhost's policies applies to a queue or an exchange."""

import bisect
import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any, Final

from broker import pcre
from broker.definitions.kinds import KINDS, QUEUE_TYPES
from broker.definitions.records import Exchange, Policy, Queue

EXCHANGE: Final = "exchange"
STREAM: Final = "stream"
# The keys that only one type of queue has. Any other suits all, as RabbitMQ's stream-filter-size-bytes does.
_ONLY_FOR: Final = {
    **dict.fromkeys(("max-age", "stream-max-segment-size-bytes", "initial-cluster-size"), STREAM),
    **{key: kind.name for kind in KINDS.values() for key in kind.own_policy_keys},
}


def kind_of(subject: Queue | Exchange) -> str:
    return EXCHANGE if isinstance(subject, Exchange) else subject.type


def is_meant_for(apply_to: str, kind: str) -> bool:
    if kind == EXCHANGE:
        return apply_to in ("all", "exchanges")
    return kind in QUEUE_TYPES and apply_to in ("all", "queues", KINDS[kind].apply_to)


def lacking_keys(definition: Mapping[str, Any], kind: str) -> list[str]:
    """Those that keep a policy off that kind of queue. An exchange just ignores them."""
    return [] if kind == EXCHANGE else [key for key in definition if _ONLY_FOR.get(key, kind) != kind]


def suits(policy: Policy, kind: str) -> bool:
    return is_meant_for(policy.apply_to, kind) and not (
        policy.typed and lacking_keys(policy.definition, kind)
    )


def unsuited_warning(name: str, apply_to: str, definition: Mapping[str, Any]) -> str | None:
    """For a policy that is meant for queues, and that every type of queue passes over."""
    lacking = {kind: lacking_keys(definition, kind) for kind in QUEUE_TYPES if is_meant_for(apply_to, kind)}
    if not lacking or not all(lacking.values()):
        return None
    causes = " and ".join(f"{kind} queues have no '{keys[0]}'" for kind, keys in lacking.items())
    return f"policy '{name}' applies to no queue: {causes}"


def rank(policy: Policy) -> tuple[float, str]:
    """The lowest wins."""
    return -policy.full_priority, policy.name


class _Candidate:
    __slots__ = ("clock", "policy", "prefix", "rank")

    def __init__(self, policy: Policy, clock: int) -> None:
        self.policy, self.clock, self.rank = policy, clock, rank(policy)
        self.prefix = pcre.prefix(policy.pattern)


_RANK: Final = operator.attrgetter("rank")


class PolicyChoice:
    """For one kind of subject, among either the policies or the operator policies of a vhost.

    It remembers each answer, so that after a change a name is matched only with what is new, and, if its
    own policy has gone, with those that were hidden behind that.
    """

    def __init__(self, kind: str, policies: Iterable[Policy]) -> None:
        self._kind = kind
        self._clock = 0
        self._candidates: dict[str, _Candidate] = {}  # By name, and in the order of their clocks.
        self._ranked: list[_Candidate] = []
        self._answers: dict[str, tuple[int, _Candidate | None]] = {}
        for policy in policies:
            self.put(policy)

    def put(self, policy: Policy) -> None:
        if not suits(policy, self._kind):
            return self.remove(policy.name)
        known = self._candidates.get(policy.name)
        if known and (known.policy.pattern, known.rank) == (policy.pattern, rank(policy)):
            known.policy = policy
            return None
        self.remove(policy.name)
        self._clock += 1
        self._candidates[policy.name] = candidate = _Candidate(policy, self._clock)
        bisect.insort(self._ranked, candidate, key=_RANK)

    def remove(self, name: str) -> None:
        if found := self._candidates.pop(name, None):
            self._clock += 1
            del self._ranked[self._place_of(found)]

    def forget(self, name: str) -> None:
        self._answers.pop(name, None)

    def matching(self, name: str) -> list[Policy]:
        return [one.policy for one in self._ranked if _first_match([one], name)]

    def choose(self, name: str) -> Policy | None:
        if not self._ranked:
            return None
        clock, chosen = self._answers.get(name, (0, None))
        if clock != self._clock:
            chosen = self._choose_again(name, clock, chosen) if clock else _first_match(self._ranked, name)
            self._answers[name] = self._clock, chosen
        return chosen.policy if chosen else None

    def _choose_again(self, name: str, clock: int, before: _Candidate | None) -> _Candidate | None:
        newer = itertools.takewhile(lambda one: one.clock > clock, reversed(self._candidates.values()))
        rivals = [one for one in newer if not before or one.rank < before.rank]
        if (chosen := _first_match(sorted(rivals, key=_RANK), name)) or not before:
            return chosen
        if self._candidates.get(before.policy.name) is before:
            return before
        return _first_match(self._ranked[self._place_of(before) :], name)

    def _place_of(self, candidate: _Candidate) -> int:
        return bisect.bisect_left(self._ranked, candidate.rank, key=_RANK)


def _first_match(ranked: list[_Candidate], name: str) -> _Candidate | None:
    for one in ranked:
        if name.startswith(one.prefix) and pcre.matches(one.policy.pattern, name):
            return one
    return None
