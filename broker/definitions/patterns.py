"""Patterns in permissions and policies.

One that the first release stored may be no PCRE, and then matches nothing.
"""

from collections.abc import Iterator
from typing import Final, TypeVar

import msgspec

from broker.amqp.errors import PreconditionFailed
from broker.definitions.records import Permission, Policy, TopicPermission
from broker.pcre import escape, matches, problem

__all__ = ["check", "escape", "matches", "problems", "unusable_warning", "usable"]

WithPatterns = Permission | TopicPermission | Policy
R = TypeVar("R", bound=WithPatterns)
_FIELDS: Final = {
    Permission: ("configure", "write", "read"),
    TopicPermission: ("write", "read"),
    Policy: ("pattern",),
}
_NOTHING: Final = "(?!)"


def _refusal(pattern: str) -> str | None:
    cause = problem(pattern)
    return cause and f"'{pattern[:200]}' is not a usable regular expression: {cause}"


def check(pattern: str) -> None:
    """Raises PreconditionFailed unless the pattern can be used."""
    if refusal := _refusal(pattern):
        raise PreconditionFailed(refusal)


def _patterns(record: WithPatterns) -> dict[str, str]:
    return {name: getattr(record, name) for name in _FIELDS[type(record)]}


def problems(record: R, stored: R | None = None) -> Iterator[str]:
    """What is stored already passes, since `load_definitions` sets it again at each start."""
    for name, pattern in _patterns(record).items():
        if not (stored and getattr(stored, name) == pattern) and (refusal := _refusal(pattern)):
            yield refusal


def unusable_warning(record: WithPatterns) -> str | None:
    if not (causes := "; ".join(dict.fromkeys(problems(record)))):
        return None
    owner = (
        f"policy '{record.name}'" if isinstance(record, Policy) else f"a permission of user '{record.user}'"
    )
    return f"{owner} in vhost '{record.vhost}' matches nothing until it is set again: {causes}"


def usable(record: R) -> R:
    """With the same effect, in a form that can be imported."""
    unusable = {name: _NOTHING + escape(one[:200]) for name, one in _patterns(record).items() if problem(one)}
    return msgspec.structs.replace(record, **unusable) if unusable else record
