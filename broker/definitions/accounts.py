"""The rules for vhosts, users, permissions and limits, and what a blank node starts with."""

import base64
import binascii
from collections.abc import Iterable, Iterator
from typing import Any, Final

import msgspec

from broker.amqp.errors import NotFound, PreconditionFailed
from broker.config.settings import Permissions, Settings
from broker.definitions import node_rules, passwords, patterns
from broker.definitions.catalog import Catalog, VhostCatalog
from broker.definitions.edit import Edit
from broker.definitions.kinds import QUEUE_TYPES
from broker.definitions.records import Exchange, Permission, TopicPermission, User, Vhost

TRACE_EXCHANGE: Final = "amq.rabbitmq.trace"
LOG_EXCHANGE: Final = "amq.rabbitmq.log"
VHOST_LIMITS: Final = ("max-connections", "max-queues")
USER_LIMITS: Final = ("max-connections", "max-channels")
NAME_SIZE_MAX: Final = 255
USER_NAME_SIZE_MAX: Final = 1024  # It may be a certificate's subject.
TAGS_MAX: Final = 32
DESCRIPTION_SIZE_MAX: Final = 65_536
_STANDARD_EXCHANGES: Final = {
    "": "direct",
    "amq.direct": "direct",
    "amq.fanout": "fanout",
    "amq.topic": "topic",
    "amq.headers": "headers",
    "amq.match": "headers",
    TRACE_EXCHANGE: "topic",
}

Tags = str | list[str]  # A list, or one string with commas.


def check_name(kind: str, name: str, size_max: int = NAME_SIZE_MAX) -> None:
    if not 0 < len(name.encode()) <= size_max:
        raise PreconditionFailed(f"the name of a {kind} must be 1 to {size_max} bytes long")


def _tags(given: Tags) -> tuple[str, ...]:
    words: Iterable[str] = given.split(",") if isinstance(given, str) else given
    tags = tuple(dict.fromkeys(filter(None, map(str.strip, words))))
    if len(tags) > TAGS_MAX:
        raise PreconditionFailed(f"{len(tags)} tags are given; the limit is {TAGS_MAX}")
    for tag in tags:
        check_name("tag", tag)
    return tags


def _limits(given: dict[str, Any], known: tuple[str, ...]) -> dict[str, int]:
    """A negative limit is none."""
    for name, value in given.items():
        if name not in known:
            raise PreconditionFailed(f"'{name}' is not a limit: use {' or '.join(known)}")
        if type(value) is not int:
            raise PreconditionFailed(f"the limit {name} must be an integer")
    return dict(given)


# Users


def find_user(catalog: Catalog, name: str) -> User:
    if user := catalog.users.get(name):
        return user
    raise NotFound(f"user '{name}' not found")


def new_user(name: str, password: str | None, tags: tuple[str, ...], settings: Settings) -> User:
    if password:
        node_rules.check_password(settings, password)
    algorithm = settings.password_hashing_module
    hashed = passwords.hash_password(password.encode(), algorithm) if password else b""
    return User(name, hashed, algorithm, tags)


def put_user(
    edit: Edit,
    settings: Settings,
    name: str,
    *,
    password: str | None = None,
    password_hash: str | None = None,
    hashing_algorithm: str | None = None,
    tags: Tags | None = None,
) -> bool:
    """What is None stays as it is. Returns whether the user is new."""
    check_name("user", name, USER_NAME_SIZE_MAX)
    existing = edit.catalog.users.get(name)
    changes: dict[str, Any] = {} if tags is None else {"tags": _tags(tags)}
    if password and password_hash:
        raise PreconditionFailed(f"user '{name}' is given both a password and a password hash")
    if password or (password is not None and not password_hash):
        fresh = new_user(name, password, (), settings)
        changes |= {"password_hash": fresh.password_hash, "hashing_algorithm": fresh.hashing_algorithm}
    elif password_hash is not None:
        try:
            hashed = base64.b64decode(password_hash.strip(), validate=True)
        except (binascii.Error, ValueError):
            raise PreconditionFailed(f"the password hash of user '{name}' is not base64") from None
        named = hashing_algorithm or passwords.algorithm_of(hashed) or settings.password_hashing_module
        changes |= {"password_hash": hashed, "hashing_algorithm": passwords.algorithm_named(named)}
    edit.put(msgspec.structs.replace(existing or User(name), **changes))
    return not existing


def delete_user(edit: Edit, name: str) -> None:
    user = find_user(edit.catalog, name)
    for vhost in edit.catalog.vhosts.values():
        for granted in (vhost.permissions.values(), vhost.topic_permissions.values()):
            for permission in [one for one in granted if one.user == name]:
                edit.remove(permission)
    edit.remove(user)


def set_user_limits(edit: Edit, name: str, limits: dict[str, Any]) -> None:
    """These and no others."""
    edit.put(msgspec.structs.replace(find_user(edit.catalog, name), limits=_limits(limits, USER_LIMITS)))


# Permissions


def _stored(
    catalog: Catalog, permission: Permission | TopicPermission
) -> Permission | TopicPermission | None:
    vhost = catalog.vhost(permission.vhost)
    if isinstance(permission, Permission):
        return vhost.permissions.get(permission.user)
    return vhost.topic_permissions.get((permission.user, permission.exchange))


def permission_problems(catalog: Catalog, permission: Permission | TopicPermission) -> Iterator[str]:
    yield from patterns.problems(permission, _stored(catalog, permission))
    if isinstance(permission, TopicPermission) and len(permission.exchange.encode()) > NAME_SIZE_MAX:
        yield f"the name of a topic exchange may be at most {NAME_SIZE_MAX} bytes long"


def grant(edit: Edit, permission: Permission | TopicPermission) -> bool:
    """Returns whether it is new."""
    is_new = not _stored(edit.catalog, permission)
    find_user(edit.catalog, permission.user)
    for problem in permission_problems(edit.catalog, permission):
        raise PreconditionFailed(problem)
    edit.put(permission)
    return is_new


def _grant_default(edit: Edit, vhost: str, user: str, rights: Permissions) -> None:
    grant(edit, Permission(vhost, user, rights.configure, rights.write, rights.read))


# Vhosts


def add_vhost(edit: Edit, vhost: Vhost, settings: Settings) -> None:
    """`vhost` is not in the catalog yet."""
    node_rules.admit_vhost(settings, edit.catalog, vhost.name)
    limits = node_rules.default_limits(settings, vhost.name)
    edit.put(msgspec.structs.replace(vhost, tracing=vhost.name in settings.trace_vhosts, limits=limits))
    for policy in node_rules.default_policies(settings, vhost.name):
        edit.put(msgspec.structs.replace(policy, typed=True))
    add_standard_exchanges(edit, vhost.name)
    if vhost.name == settings.default_vhost:
        add_log_exchange(edit, vhost.name)
    for user in settings.default_users:
        patterns.check(user.vhost_pattern)
        if patterns.matches(user.vhost_pattern, vhost.name):
            if user.name not in edit.catalog.users:
                edit.put(new_user(user.name, user.password, user.tags, settings))
            _grant_default(edit, vhost.name, user.name, user.permissions)


def add_standard_exchanges(edit: Edit, vhost: str) -> None:
    for name, kind in _STANDARD_EXCHANGES.items():
        edit.put(Exchange(vhost, name, kind, internal=name == TRACE_EXCHANGE))


def add_log_exchange(edit: Edit, vhost: str) -> None:
    if LOG_EXCHANGE not in edit.catalog.vhost(vhost).exchanges:
        edit.put(Exchange(vhost, LOG_EXCHANGE, "topic", internal=True))


def put_vhost(
    edit: Edit,
    settings: Settings,
    name: str,
    *,
    description: str | None = None,
    tags: Tags | None = None,
    default_queue_type: str | None = None,
    tracing: bool | None = None,
    protected: bool | None = None,
) -> bool:
    """What is None stays as it is. Returns whether the vhost is new."""
    check_name("vhost", name)
    if description and len(description.encode()) > DESCRIPTION_SIZE_MAX:
        raise PreconditionFailed(f"a description may be at most {DESCRIPTION_SIZE_MAX} bytes long")
    if default_queue_type in ("", "undefined"):
        default_queue_type = None
    if default_queue_type not in (None, *QUEUE_TYPES):
        raise PreconditionFailed(
            f"vhost '{name}' cannot have the default queue type '{default_queue_type}': "
            f"use {' or '.join(QUEUE_TYPES)}"
        )
    if is_new := name not in edit.catalog.vhosts:
        add_vhost(edit, Vhost(name), settings)
    given: dict[str, Any] = {
        "description": description,
        "tags": None if tags is None else _tags(tags),
        "default_queue_type": default_queue_type,
        "tracing": tracing,
        "protected": protected,
    }
    if changes := {field: value for field, value in given.items() if value is not None}:
        edit.put(msgspec.structs.replace(edit.catalog.vhosts[name].record, **changes))
    return is_new


def set_vhost_limits(edit: Edit, name: str, limits: dict[str, Any]) -> None:
    """These and no others."""
    edit.put(msgspec.structs.replace(edit.catalog.vhost(name).record, limits=_limits(limits, VHOST_LIMITS)))


def deletable_vhost(catalog: Catalog, name: str) -> VhostCatalog:
    if (vhost := catalog.vhost(name)).record.protected:
        raise PreconditionFailed(
            f"Refusing to delete virtual host '{name}' because it is protected from deletion"
        )
    return vhost


def delete_vhost(edit: Edit, name: str) -> None:
    vhost = deletable_vhost(edit.catalog, name)
    for record in reversed(list(vhost.records())):
        edit.remove(record)
    edit.remove(vhost.record)


def add_defaults(edit: Edit, settings: Settings) -> None:
    add_vhost(edit, Vhost(settings.default_vhost, description="Default virtual host"), settings)
    edit.put(new_user(settings.default_user, settings.default_pass, settings.default_user_tags, settings))
    _grant_default(edit, settings.default_vhost, settings.default_user, settings.default_permissions)
