"""Users, their limits and their permissions."""

import base64
import logging
from typing import Any

from broker.amqp.errors import AccessRefused, PreconditionFailed
from broker.calls.operations import AlreadyExists
from broker.definitions import accounts, passwords, plain
from broker.definitions.edit import Edit
from broker.definitions.records import Permission, TopicPermission
from broker.node.application import Application
from broker.operations.scope import vhosts_named
from broker.operations.table import Row, operation

log = logging.getLogger("leveret.node")


@operation
async def list_users(app: Application, *, name: str | None = None) -> list[Row]:
    catalog = app.registry.catalog
    users = catalog.users.values() if name is None else [accounts.find_user(catalog, name)]
    return list(map(plain.user, users))


@operation
async def put_user(
    app: Application,
    *,
    name: str,
    password: str | None = None,
    password_hash: str | None = None,
    hashing_algorithm: str | None = None,
    tags: accounts.Tags | None = None,
    exists: bool | None = None,
) -> bool:
    """What is None stays as it is, and an empty password is none. `exists` is a precondition."""

    def rule(edit: Edit) -> bool:
        if exists:
            accounts.find_user(edit.catalog, name)
        elif exists is False and name in edit.catalog.users:
            raise AlreadyExists(f'User "{name}" already exists')
        return accounts.put_user(
            edit,
            app.settings,
            name,
            password=password,
            password_hash=password_hash,
            hashing_algorithm=hashing_algorithm,
            tags=tags,
        )

    is_new = await app.registry.change(rule)
    log.info("%s user '%s'", "Created" if is_new else "Changed", name)
    return is_new


@operation
async def delete_user(app: Application, *, name: str) -> None:
    await app.registry.change(lambda edit: accounts.delete_user(edit, name))
    log.info("Deleted user '%s'", name)


@operation
async def authenticate_user(app: Application, *, name: str, password: str) -> Row:
    """`loopback_only` says that the caller must also look where the client comes from."""
    user = app.registry.catalog.users.get(name)
    if not (passwords.is_password_of(user, password.encode()) and user):
        raise AccessRefused(f'failed to authenticate user "{name}": invalid credentials')
    return {"name": name, "tags": user.tags, "loopback_only": name in app.settings.loopback_users}


@operation
async def hash_password(app: Application, *, password: str) -> str:
    hashed = passwords.hash_password(password.encode(), app.settings.password_hashing_module)
    return base64.b64encode(hashed).decode()


@operation
async def set_user_limits(app: Application, *, name: str, limits: dict[str, Any]) -> None:
    """Limits that are not named stay."""
    await app.registry.change(
        lambda edit: accounts.set_user_limits(
            edit, name, accounts.find_user(edit.catalog, name).limits | limits
        )
    )


@operation
async def clear_user_limits(app: Application, *, name: str, limit: str = "all") -> None:
    if limit not in ("all", *accounts.USER_LIMITS):
        raise PreconditionFailed(f"'{limit}' is not a limit: use {', '.join(accounts.USER_LIMITS)} or all")

    def rule(edit: Edit) -> None:
        limits = accounts.find_user(edit.catalog, name).limits
        accounts.set_user_limits(edit, name, {k: v for k, v in limits.items() if limit not in ("all", k)})

    await app.registry.change(rule)


@operation
async def list_permissions(
    app: Application, *, vhost: str | None = None, user: str | None = None
) -> list[Row]:
    if user is not None:
        accounts.find_user(app.registry.catalog, user)
    granted = (one for each in vhosts_named(app, vhost) for one in each.permissions.values())
    return [plain.permission(one) for one in granted if user in (None, one.user)]


@operation
async def set_permissions(
    app: Application, *, vhost: str | None, user: str, configure: str, write: str, read: str
) -> bool:
    def rule(edit: Edit) -> bool:
        names = list(edit.catalog.vhosts) if vhost is None else [vhost]
        return True in [
            accounts.grant(edit, Permission(name, user, configure, write, read)) for name in names
        ]

    is_new = await app.registry.change(rule)
    where = "every vhost" if vhost is None else f"vhost '{vhost}'"
    log.info("Set permissions of user '%s' in %s to '%s', '%s', '%s'", user, where, configure, write, read)
    return is_new


@operation
async def clear_permissions(app: Application, *, vhost: str, user: str) -> bool:
    """Returns whether there were any. The user and the vhost must exist."""

    def rule(edit: Edit) -> bool:
        accounts.find_user(edit.catalog, user)
        if permission := edit.catalog.vhost(vhost).permissions.get(user):
            edit.remove(permission)
        return permission is not None

    if had_any := await app.registry.change(rule):
        log.info("Cleared permissions of user '%s' in vhost '%s'", user, vhost)
    return had_any


@operation
async def list_topic_permissions(
    app: Application, *, vhost: str | None = None, user: str | None = None
) -> list[Row]:
    if user is not None:
        accounts.find_user(app.registry.catalog, user)
    granted = (one for each in vhosts_named(app, vhost) for one in each.topic_permissions.values())
    return [plain.topic_permission(one) for one in granted if user in (None, one.user)]


@operation
async def set_topic_permissions(
    app: Application, *, vhost: str, user: str, exchange: str, write: str, read: str
) -> bool:
    permission = TopicPermission(vhost, user, exchange, write, read)
    is_new = await app.registry.change(lambda edit: accounts.grant(edit, permission))
    log.info("Set topic permissions of user '%s' on exchange '%s' in vhost '%s'", user, exchange, vhost)
    return is_new


@operation
async def clear_topic_permissions(
    app: Application, *, vhost: str, user: str, exchange: str | None = None
) -> bool:
    """Returns whether there were any. The user and the vhost must exist."""

    def rule(edit: Edit) -> bool:
        accounts.find_user(edit.catalog, user)
        granted = edit.catalog.vhost(vhost).topic_permissions.values()
        chosen = [one for one in granted if one.user == user and exchange in (None, one.exchange)]
        for permission in chosen:
            edit.remove(permission)
        return bool(chosen)

    if had_any := await app.registry.change(rule):
        log.info("Cleared topic permissions of user '%s' in vhost '%s'", user, vhost)
    return had_any
