"""The rules for making and removing vhosts and users, and what a blank node starts with."""

from typing import Final

from broker.config.settings import Permissions, Settings
from broker.definitions import patterns
from broker.definitions.edit import Edit
from broker.definitions.passwords import hash_password
from broker.definitions.records import Exchange, Permission, User, Vhost

TRACE_EXCHANGE: Final = "amq.rabbitmq.trace"
LOG_EXCHANGE: Final = "amq.rabbitmq.log"
_STANDARD_EXCHANGES: Final = {
    "": "direct",
    "amq.direct": "direct",
    "amq.fanout": "fanout",
    "amq.topic": "topic",
    "amq.headers": "headers",
    "amq.match": "headers",
    TRACE_EXCHANGE: "topic",
}


def new_user(name: str, password: str | None, tags: tuple[str, ...], settings: Settings) -> User:
    algorithm = settings.password_hashing_module
    return User(name, hash_password(password.encode(), algorithm) if password else b"", algorithm, tags)


def _grant(edit: Edit, vhost: str, user: str, rights: Permissions) -> None:
    for pattern in (rights.configure, rights.write, rights.read):
        patterns.check(pattern)
    edit.put(Permission(vhost, user, rights.configure, rights.write, rights.read))


def add_vhost(edit: Edit, vhost: Vhost, settings: Settings) -> None:
    """`vhost` is not in the catalog yet."""
    edit.put(vhost)
    for name, kind in _STANDARD_EXCHANGES.items():
        edit.put(Exchange(vhost.name, name, kind, internal=name == TRACE_EXCHANGE))
    for user in settings.default_users:
        patterns.check(user.vhost_pattern)
        if patterns.matches(user.vhost_pattern, vhost.name):
            if user.name not in edit.catalog.users:
                edit.put(new_user(user.name, user.password, user.tags, settings))
            _grant(edit, vhost.name, user.name, user.permissions)


def delete_vhost(edit: Edit, name: str) -> None:
    vhost = edit.catalog.vhost(name)
    for record in reversed(list(vhost.records())):
        edit.remove(record)
    edit.remove(vhost.record)


def delete_user(edit: Edit, name: str) -> None:
    for vhost in edit.catalog.vhosts.values():
        for granted in (vhost.permissions.values(), vhost.topic_permissions.values()):
            for permission in [one for one in granted if one.user == name]:
                edit.remove(permission)
    if user := edit.catalog.users.get(name):
        edit.remove(user)


def add_defaults(edit: Edit, settings: Settings) -> None:
    add_vhost(edit, Vhost(settings.default_vhost, description="Default virtual host"), settings)
    edit.put(new_user(settings.default_user, settings.default_pass, settings.default_user_tags, settings))
    _grant(edit, settings.default_vhost, settings.default_user, settings.default_permissions)
