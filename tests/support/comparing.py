"""Compares Leveret's JSON with RabbitMQ's, key by key."""

from fnmatch import fnmatchcase
from typing import NamedTuple


class Rules(NamedTuple):
    """Each is a list of globs, for the end of a path such as "consumer_details.queue.name"."""

    absent: tuple = ()  # Leveret need not have the key, or anything in it.
    varying: tuple = ()  # The value need only be of the same type. Keys beneath it are still compared.
    unordered: tuple = ()  # Each of RabbitMQ's items must match one of Leveret's, which may have more.

    def plus(self, absent="", varying="", unordered=""):
        """With more globs, separated by spaces."""
        added = (absent, varying, unordered)
        return Rules(*((*known, *globs.split()) for known, globs in zip(self, added, strict=True)))


def _applies(globs, path):
    return any(fnmatchcase(f".{path}", f"*.{glob}") for glob in globs)


def _kind(value):
    return float if type(value) is int else type(value)


def _is_empty(value):
    """Erlang writes an empty map as [], and a missing text now as "" and now as null."""
    return value in (None, "", [], {})


def differences(ours, theirs, rules=Rules(), path="", varies=False):  # noqa: B008
    """A line for each key that is missing, or has another type or value. Leveret may have more keys."""
    varies = varies or _applies(rules.varying, path)
    if _is_empty(ours) and (_is_empty(theirs) or _applies(rules.absent, path)):
        return []
    if _kind(ours) != _kind(theirs):
        return [f"{path}: {ours!r}, where RabbitMQ has {theirs!r}"]
    if isinstance(theirs, dict):
        return [line for key in theirs for line in _of_key(ours, theirs, key, rules, path, varies)]
    if isinstance(theirs, list):
        return _of_items(ours, theirs, rules, path, varies)
    return [] if varies or ours == theirs else [f"{path}: {ours!r}, where RabbitMQ has {theirs!r}"]


def _of_key(ours, theirs, key, rules, path, varies):
    path = f"{path}.{key}" if path else key
    if key in ours:
        return differences(ours[key], theirs[key], rules, path, varies)
    is_excused = _applies(rules.absent, path) or _applies(rules.absent, path.removesuffix("_details"))
    return [] if is_excused else [f"{path} is missing; RabbitMQ has {theirs[key]!r}"]


def _of_items(ours, theirs, rules, path, varies):
    if ours and (varies or _applies(rules.unordered, path)):
        nearest = (
            min((differences(one, item, rules, path, varies) for one in ours), key=len) for item in theirs
        )
        return [line for lines in nearest for line in lines]
    if len(ours) != len(theirs):
        return [f"{path}: {len(ours)} items, where RabbitMQ has {len(theirs)}: {ours!r} and {theirs!r}"]
    return [line for pair in zip(ours, theirs, strict=True) for line in differences(*pair, rules, path)]
