"""Vhosts, users, permissions and limits."""

import contextlib

import msgspec
from starlette.responses import Response

from broker.amqp.errors import NotFound
from broker.management.answering import Refusal
from broker.management.api import details, guard
from broker.management.api.call import ADMINISTRATOR, Call, Row, made, only
from broker.management.api.details import Details
from broker.management.api.routes import endpoint
from broker.management.figures import PublishFigures, QueueFigures


class _Vhost(msgspec.Struct):
    description: str | None = None
    tags: str | list[str] | None = None
    default_queue_type: str | None = None
    tracing: bool | None = None


class _User(msgspec.Struct):
    password: str | None = None
    password_hash: str | None = None
    hashing_algorithm: str | None = None
    tags: str | list[str] | None = None


class _Users(msgspec.Struct):
    users: list[str]


class _Permission(msgspec.Struct):
    configure: str
    write: str
    read: str


class _TopicPermission(msgspec.Struct):
    exchange: str
    write: str
    read: str


class _Limit(msgspec.Struct):
    value: int


@endpoint("GET", "whoami")
async def whoami(call: Call) -> Row:
    return guard.whoami(call.user)


# Vhosts


async def _vhost_rows(call: Call, name: str | None) -> list[Row]:
    rows = [row for row in await call.perform("list_vhosts", name=name) if call.user.sees(row["name"])]
    mirror, adding = await call.monitor.refresh(), Details(call, with_samples=name is not None)
    by_queues, by_publishes = mirror.queues_by_vhost(), mirror.publishes_by_vhost()
    for row in rows:
        vhost = row["name"]
        queues, publishes = by_queues.get(vhost, QueueFigures()), by_publishes.get(vhost, PublishFigures())
        adding.add(row, ("queues", vhost), details.LENGTHS, queues)
        row["message_stats"] = adding.add({}, ("queues", vhost), details.DELIVERIES, queues)
        adding.add(row["message_stats"], ("publishes", vhost), details.PUBLISHES, publishes)
    return rows


@endpoint("GET", "vhosts")
async def list_vhosts(call: Call) -> list[Row]:
    return await _vhost_rows(call, None)


@endpoint("GET", "vhosts/{vhost}")
async def get_vhost(call: Call, vhost: str) -> Row:
    return only(await _vhost_rows(call, vhost))


@endpoint("PUT", "vhosts/{vhost}", tag=ADMINISTRATOR)
async def put_vhost(call: Call, vhost: str) -> Response:
    given = await call.body(_Vhost)
    if given.default_queue_type in ("", "undefined"):
        given.default_queue_type = None
    if is_new := await call.perform("put_vhost", name=vhost, **msgspec.structs.asdict(given)):
        await call.perform(
            "set_permissions", vhost=vhost, user=call.user.name, configure=".*", write=".*", read=".*"
        )
    return made(is_new)


@endpoint("DELETE", "vhosts/{vhost}", tag=ADMINISTRATOR)
async def delete_vhost(call: Call, vhost: str) -> None:
    await call.perform("delete_vhost", name=vhost)


# Users


@endpoint("GET", "users", tag=ADMINISTRATOR)
async def list_users(call: Call) -> list[Row]:
    return list(await call.perform("list_users"))


@endpoint("GET", "users/without-permissions", tag=ADMINISTRATOR)
async def list_users_without_permissions(call: Call) -> list[Row]:
    permitted = {row["user"] for row in await call.perform("list_permissions")}
    return [row for row in await list_users(call) if row["name"] not in permitted]


@endpoint("POST", "users/bulk-delete", tag=ADMINISTRATOR)
async def delete_users(call: Call) -> None:
    for name in (await call.body(_Users)).users:
        with contextlib.suppress(NotFound):
            await call.perform("delete_user", name=name)


@endpoint("GET", "users/{user}", tag=ADMINISTRATOR)
async def get_user(call: Call, user: str) -> Row:
    return only(await call.perform("list_users", name=user))


@endpoint("PUT", "users/{user}", tag=ADMINISTRATOR)
async def put_user(call: Call, user: str) -> Response:
    given = await call.body(_User)
    if given.password and given.password_hash:
        raise Refusal(400, "give a password or a password_hash, not both")
    # Some clients send both, with one of them empty.
    if given.password:
        given.password_hash = None
    elif given.password_hash:
        given.password = None
    given.hashing_algorithm = given.hashing_algorithm or None
    return made(await call.perform("put_user", name=user, **msgspec.structs.asdict(given)))


@endpoint("DELETE", "users/{user}", tag=ADMINISTRATOR)
async def delete_user(call: Call, user: str) -> None:
    await call.perform("delete_user", name=user)


# Permissions


@endpoint("GET", "permissions", "vhosts/{vhost}/permissions", "users/{user}/permissions", tag=ADMINISTRATOR)
async def list_permissions(call: Call, **names: str) -> list[Row]:
    return list(await call.perform("list_permissions", **names))


@endpoint("GET", "permissions/{vhost}/{user}", tag=ADMINISTRATOR)
async def get_permission(call: Call, **names: str) -> Row:
    return only(await list_permissions(call, **names))


async def _grant(call: Call, operation: str, given: msgspec.Struct, names: dict[str, str]) -> Response:
    try:
        return made(await call.perform(operation, **names, **msgspec.structs.asdict(given)))
    except NotFound as error:  # RabbitMQ's status: it is not the permission that is missing.
        raise Refusal(400, error.reason) from None


@endpoint("PUT", "permissions/{vhost}/{user}", tag=ADMINISTRATOR)
async def put_permission(call: Call, **names: str) -> Response:
    return await _grant(call, "set_permissions", await call.body(_Permission), names)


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


@endpoint("GET", "topic-permissions/{vhost}/{user}", tag=ADMINISTRATOR)
async def get_topic_permissions(call: Call, **names: str) -> list[Row]:
    if not (rows := await list_topic_permissions(call, **names)):
        raise NotFound("there is no such topic permission")
    return rows


@endpoint("GET", "topic-permissions/{vhost}/{user}/{exchange}", tag=ADMINISTRATOR)
async def get_topic_permission(call: Call, exchange: str, **names: str) -> Row:
    return only(await list_topic_permissions(call, **names), exchange=exchange)


@endpoint("PUT", "topic-permissions/{vhost}/{user}", tag=ADMINISTRATOR)
async def put_topic_permission(call: Call, **names: str) -> Response:
    return await _grant(call, "set_topic_permissions", await call.body(_TopicPermission), names)


@endpoint(
    "DELETE",
    "topic-permissions/{vhost}/{user}",
    "topic-permissions/{vhost}/{user}/{exchange}",
    tag=ADMINISTRATOR,
)
async def delete_topic_permissions(call: Call, **names: str) -> None:
    if not await call.perform("clear_topic_permissions", **names):
        raise NotFound("there is no such topic permission")


# Limits


@endpoint("GET", "vhost-limits", "vhost-limits/{vhost}")
async def list_vhost_limits(call: Call, vhost: str | None = None) -> list[Row]:
    rows = await call.perform("list_vhosts", name=vhost)
    return call.visible([{"vhost": row["name"], "value": row["limits"]} for row in rows if row["limits"]])


@endpoint("PUT", "vhost-limits/{vhost}/{name}", tag=ADMINISTRATOR)
async def put_vhost_limit(call: Call, vhost: str, name: str) -> None:
    await call.perform(
        "set_vhost_limits", vhost=vhost, limits={name: (await call.body(_Limit)).value}, merge=True
    )


@endpoint("DELETE", "vhost-limits/{vhost}/{name}", tag=ADMINISTRATOR)
async def delete_vhost_limit(call: Call, vhost: str, name: str) -> None:
    await call.perform("clear_vhost_limits", vhost=vhost, limit=name)


@endpoint("GET", "user-limits", "user-limits/{user}")
async def list_user_limits(call: Call, user: str | None = None) -> list[Row]:
    if user is not None and not call.user.sees_client(user):
        raise Refusal(401, "those are another user's limits")
    rows = [row for row in await call.perform("list_users", name=user) if call.user.sees_client(row["name"])]
    return [{"user": row["name"], "value": row["limits"]} for row in rows if row["limits"]]


@endpoint("PUT", "user-limits/{user}/{name}", tag=ADMINISTRATOR)
async def put_user_limit(call: Call, user: str, name: str) -> None:
    await call.perform("set_user_limits", name=user, limits={name: (await call.body(_Limit)).value})


@endpoint("DELETE", "user-limits/{user}/{name}", tag=ADMINISTRATOR)
async def delete_user_limit(call: Call, user: str, name: str) -> None:
    await call.perform("clear_user_limits", name=user, limit=name)
