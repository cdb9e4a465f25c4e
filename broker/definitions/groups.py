"""Ordered sets under keys. Most have one member, which a tuple holds in a fifth of the space."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")
Groups = dict[K, tuple[V] | dict[V, None]]


def add(groups: Groups[K, V], key: K, member: V) -> None:
    members = groups.get(key)
    if not members:
        groups[key] = (member,)
    elif isinstance(members, dict):
        members[member] = None
    elif member not in members:
        groups[key] = dict.fromkeys((*members, member))


def discard(groups: Groups[K, V], key: K, member: V) -> None:
    """A key goes with its last member."""
    members = groups.get(key, ())
    if member not in members:
        return
    if isinstance(members, dict) and len(members) > 1:
        del members[member]
    else:
        del groups[key]
