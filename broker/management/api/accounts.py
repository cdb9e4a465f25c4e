"""Vhosts, users, permissions and limits."""

import contextlib
from collections.abc import Iterator
from typing import Final

import msgspec
from starlette.responses import Response

from broker.amqp.errors import NotFound, PreconditionFailed
from broker.management import counts
from broker.management.answering import Refusal
from broker.management.api import details, guard
from broker.management.api.call import ADMINISTRATOR, Call, Row, User, made, not_theirs, only
from broker.management.api.details import Details
from broker.management.api.routes import endpoint
from broker.management.figures import PublishFigures, QueueFigures

PROTECTED: Final = "protected"  # The tag of a user whom only commands may change.


class _Vhost(msgspec.Struct):
    description: str = ""
    tags: str | list[str] = ""
    default_queue_type: str | None = None
    defaultqueuetype: str | None = None  # Its first spelling.
    tracing: bool | None = None
    protected_from_deletion: bool | None = None


class _Permission(msgspec.Struct):
    configure: str
    write: str
    read: str


class _User(msgspec.Struct):
    password: str | None = None
    password_hash: str | None = None
    hashing_algorithm: str | None = None
    tags: str | list[str] | None = None
    administrator: bool | None = None  # What came before tags.
    limits: dict[str, int] | tuple[()] | None = None
    permissions: dict[str, _Permission] = {}  # By vhost, for a new user.


class _Users(msgspec.Struct):
    users: list[str]


class _TopicPermission(msgspec.Struct):
    exchange: str
    write: str
    read: str


class _Limit(msgspec.Struct):
    value: int


@contextlib.contextmanager
def _as_bad_request() -> Iterator[None]:
    """RabbitMQ's status when it is the user or the vhost that is missing, and not what is being set."""
    try:
        yield
    except NotFound as error:
        raise Refusal(400, error.reason) from None


@endpoint("GET", "whoami")
async def whoami(call: Call) -> Row:
    return guard.whoami(call.user)


# Vhosts


async def _vhost_rows(call: Call, name: str | None) -> list[Row]:
    rows = [row for row in await call.perform("list_vhosts", name=name) if call.user.watches(row["name"])]
    mirror, adding = await call.monitor.refresh(), Details(call, with_samples=name is not None)
    by_queues, by_publishes = mirror.queues_by_vhost(), mirror.publishes_by_vhost()
    for row in rows:
        vhost = row["name"]
        row["metadata"]["default_queue_type"] = row["default_queue_type"]
        queues, publishes = by_queues.get(vhost, QueueFigures()), by_publishes.get(vhost, PublishFigures())
        adding.add(row, ("queues", vhost), details.LENGTHS, queues)
        adding.add(row, ("vhost counts", vhost), details.VHOST_TRAFFIC, counts.of_vhost(mirror, vhost))
        row["message_stats"] = adding.add({}, ("queues", vhost), details.DELIVERIES, queues)
        adding.add(row["message_stats"], ("publishes", vhost), details.PUBLISHES, publishes)
    return rows


@endpoint("GET", "vhosts")
async def list_vhosts(call: Call) -> list[Row]:
    return await _vhost_rows(call, None)


@endpoint("GET", "vhosts/{vhost}", may_enter=User.watches)
async def get_vhost(call: Call, vhost: str) -> Row:
    return only(await _vhost_rows(call, vhost))


@endpoint("PUT", "vhosts/{vhost}", tag=ADMINISTRATOR)
async def put_vhost(call: Call, vhost: str) -> Response:
    given = msgspec.structs.asdict(await call.body(_Vhost))
    older_spelling = given.pop("defaultqueuetype")
    given["default_queue_type"] = given["default_queue_type"] or older_spelling
    if is_new := await call.perform("put_vhost", name=vhost, **given):
        await call.perform(
            "set_permissions", vhost=vhost, user=call.user.name, configure=".*", write=".*", read=".*"
        )
    return made(is_new)


@endpoint("DELETE", "vhosts/{vhost}", tag=ADMINISTRATOR)
async def delete_vhost(call: Call, vhost: str) -> None:
    try:
        await call.perform("delete_vhost", name=vhost)
    except PreconditionFailed as error:  # It is protected.
        raise Refusal(412, error.reason) from None


@endpoint("POST", "vhosts/{vhost}/deletion/protection", tag=ADMINISTRATOR)
@endpoint("DELETE", "vhosts/{vhost}/deletion/protection", tag=ADMINISTRATOR)
async def set_deletion_protection(call: Call, vhost: str) -> None:
    is_wanted = call.request.method == "POST"
    await call.perform("put_vhost", name=vhost, exists=True, protected_from_deletion=is_wanted)


@endpoint("POST", "vhosts/{vhost}/start/{node}", tag=ADMINISTRATOR)
async def start_vhost(call: Call, vhost: str, node: str) -> None:
    """A vhost has no processes of its own, so it runs wherever a node does."""
    await call.perform("list_vhosts", name=vhost)
    if node not in (await call.monitor.refresh()).nodes:
        raise Refusal(400, f"no node named {node} is running")


# Users


@endpoint("GET", "users", tag=ADMINISTRATOR)
async def list_users(call: Call) -> list[Row]:
    return list(await call.perform("list_users"))


@endpoint("GET", "users/without-permissions", tag=ADMINISTRATOR)
async def list_users_without_permissions(call: Call) -> list[Row]:
    permitted = {row["user"] for row in await call.perform("list_permissions")}
    return [row for row in await list_users(call) if row["name"] not in permitted]


async def _changeable(call: Call, name: str) -> bool:
    """Whether there is such a user. Raises if they are protected."""
    try:
        (row,) = await call.perform("list_users", name=name)
    except NotFound:
        return False
    if PROTECTED in row["tags"]:
        raise Refusal(400, f"Protected users cannot be modified via the HTTP API, and '{name}' is one")
    return True


@endpoint("POST", "users/bulk-delete", tag=ADMINISTRATOR)
async def delete_users(call: Call) -> None:
    names = dict.fromkeys((await call.body(_Users)).users)
    for name in [name for name in names if await _changeable(call, name)]:
        await call.perform("delete_user", name=name)


@endpoint("GET", "users/{user}", tag=ADMINISTRATOR)
async def get_user(call: Call, user: str) -> Row:
    return only(await call.perform("list_users", name=user))


def _account(given: _User) -> Row:
    if given.password and given.password_hash:
        raise Refusal(400, "give a password or a password_hash, not both")
    tags = given.tags
    if tags is None and given.administrator is not None:
        tags = ADMINISTRATOR if given.administrator else ""
    # Some clients send both, with one of them empty. With neither, the user is to have no password.
    if given.password:
        return {"tags": tags, "password": given.password}
    if tags is None and given.password is None and given.password_hash is None:
        return {}
    algorithm = given.hashing_algorithm or None
    return {"tags": tags, "password_hash": given.password_hash or "", "hashing_algorithm": algorithm}


@endpoint("PUT", "users/{user}", tag=ADMINISTRATOR)
async def put_user(call: Call, user: str) -> Response:
    given = await call.body(_User)
    await _changeable(call, user)
    granted = {vhost: msgspec.structs.astuple(one) for vhost, one in given.permissions.items()}
    limits = None if given.limits is None else dict(given.limits)
    with _as_bad_request():
        return made(
            await call.perform(
                "put_user_with_rights", name=user, account=_account(given), limits=limits, granted=granted
            )
        )


@endpoint("DELETE", "users/{user}", tag=ADMINISTRATOR)
async def delete_user(call: Call, user: str) -> None:
    await _changeable(call, user)
    await call.perform("delete_user", name=user)


@endpoint("GET", "auth/hash_password/{password}", tag=ADMINISTRATOR)
async def hash_password(call: Call, password: str) -> Row:
    return {"ok": await call.perform("hash_password", password=password)}


# Permissions


@endpoint("GET", "permissions", "vhosts/{vhost}/permissions", "users/{user}/permissions", tag=ADMINISTRATOR)
async def list_permissions(call: Call, **names: str) -> list[Row]:
    return list(await call.perform("list_permissions", **names))


@endpoint("GET", "permissions/{vhost}/{user}", tag=ADMINISTRATOR)
async def get_permission(call: Call, **names: str) -> Row:
    return only(await list_permissions(call, **names))


async def _grant(call: Call, given: _Permission, **names: str) -> Response:
    with _as_bad_request():
        return made(await call.perform("set_permissions", **names, **msgspec.structs.asdict(given)))


@endpoint("PUT", "permissions/{vhost}/{user}", tag=ADMINISTRATOR)
async def put_permission(call: Call, **names: str) -> Response:
    return await _grant(call, await call.body(_Permission), **names)


@endpoint("DELETE", "permissions/{vhost}/{user}", tag=ADMINISTRATOR)
async def delete_permission(call: Call, **names: str) -> None:
    if not await call.perform("clear_permissions", **names):
        raise NotFound("there is no such permission")


@endpoint(
    "GET",
    "topic-permissions",
    "vhosts/{vhost}/topic-permissions",
    "users/{user}/topic-permissions",
    tag=ADMINISTRATOR,
)
async def list_topic_permissions(call: Call, **names: str) -> list[Row]:
    return list(await call.perform("list_topic_permissions", **names))


# What exists, or does not, is all of a user's topic permissions in a vhost, whichever exchange is named.
_TOPIC_PERMISSIONS: Final = ("topic-permissions/{vhost}/{user}", "topic-permissions/{vhost}/{user}/{name}")


@endpoint("GET", *_TOPIC_PERMISSIONS, tag=ADMINISTRATOR)
async def get_topic_permissions(call: Call, vhost: str, user: str, name: str | None = None) -> list[Row]:
    if not (rows := await list_topic_permissions(call, vhost=vhost, user=user)):
        raise NotFound("there is no such topic permission")
    return rows


@endpoint("PUT", *_TOPIC_PERMISSIONS, tag=ADMINISTRATOR)
async def put_topic_permission(call: Call, vhost: str, user: str, name: str | None = None) -> Response:
    given = msgspec.structs.asdict(await call.body(_TopicPermission))
    with _as_bad_request():
        had_any = await list_topic_permissions(call, vhost=vhost, user=user)
        await call.perform("set_topic_permissions", vhost=vhost, user=user, **given)
    return made(not had_any)


@endpoint("DELETE", *_TOPIC_PERMISSIONS, tag=ADMINISTRATOR)
async def delete_topic_permissions(call: Call, vhost: str, user: str, name: str | None = None) -> None:
    await get_topic_permissions(call, vhost, user)
    await call.perform("clear_topic_permissions", vhost=vhost, user=user, exchange=name)


# Limits


@endpoint("GET", "vhost-limits", "vhost-limits/{vhost}", may_enter=User.watches)
async def list_vhost_limits(call: Call, vhost: str | None = None) -> list[Row]:
    rows = [row for row in await call.perform("list_vhosts", name=vhost) if call.user.watches(row["name"])]
    return [{"vhost": row["name"], "value": row["limits"]} for row in rows if row["limits"]]


@endpoint("PUT", "vhost-limits/{vhost}/{name}", tag=ADMINISTRATOR)
async def put_vhost_limit(call: Call, vhost: str, name: str) -> None:
    await call.perform(
        "set_vhost_limits", vhost=vhost, limits={name: (await call.body(_Limit)).value}, merge=True
    )


@endpoint("DELETE", "vhost-limits/{vhost}/{name}", tag=ADMINISTRATOR)
async def delete_vhost_limit(call: Call, vhost: str, name: str) -> None:
    if not await call.perform("has_vhost", name=vhost):
        raise Refusal(404, "vhost_not_found")
    await call.perform("clear_vhost_limits", vhost=vhost, limit=name)


@endpoint("GET", "user-limits", "user-limits/{user}")
async def list_user_limits(call: Call, user: str | None = None) -> list[Row]:
    if user is not None and not call.user.sees_client(user):
        raise not_theirs()
    rows = [row for row in await call.perform("list_users", name=user) if call.user.sees_client(row["name"])]
    return [{"user": row["name"], "value": row["limits"]} for row in rows if row["limits"]]


@endpoint("PUT", "user-limits/{user}/{name}", tag=ADMINISTRATOR)
async def put_user_limit(call: Call, user: str, name: str) -> None:
    with _as_bad_request():
        await call.perform("set_user_limits", name=user, limits={name: (await call.body(_Limit)).value})


@endpoint("DELETE", "user-limits/{user}/{name}", tag=ADMINISTRATOR)
async def delete_user_limit(call: Call, user: str, name: str) -> None:
    await call.perform("clear_user_limits", name=user, limit=name)
