"""Vhosts, their limits and their tracing."""

import logging
from typing import Any

from broker.definitions import accounts, plain
from broker.definitions.edit import Edit
from broker.node.application import Application
from broker.operations.scope import vhosts_named
from broker.operations.table import Row, operation

log = logging.getLogger("leveret.node")


@operation
async def list_vhosts(app: Application, *, name: str | None = None) -> list[Row]:
    return [
        plain.vhost(vhost.record)
        | {
            "default_queue_type": vhost.record.default_queue_type or app.settings.default_queue_type,
            "tracing": vhost.record.tracing,
            "limits": vhost.record.limits,
            "cluster_state": {app.environment.node_name: "running"},
        }
        for vhost in vhosts_named(app, name)
    ]


@operation
async def put_vhost(
    app: Application,
    *,
    name: str,
    description: str | None = None,
    tags: accounts.Tags | None = None,
    default_queue_type: str | None = None,
    tracing: bool | None = None,
    exists: bool = False,
) -> bool:
    """What is None stays as it is. `exists` is a precondition."""

    def rule(edit: Edit) -> bool:
        if exists:
            edit.catalog.vhost(name)
        return accounts.put_vhost(
            edit,
            app.settings,
            name,
            description=description,
            tags=tags,
            default_queue_type=default_queue_type,
            tracing=tracing,
        )

    if is_new := await app.registry.change(rule):
        log.info("Added vhost '%s'", name)
    if tracing is not None:
        log.info("Tracing is %s in vhost '%s'", "on" if tracing else "off", name)
    return is_new


@operation
async def delete_vhost(app: Application, *, name: str) -> None:
    await app.registry.change(lambda edit: accounts.delete_vhost(edit, name))
    log.info("Deleted vhost '%s'", name)


@operation
async def set_vhost_limits(
    app: Application, *, vhost: str, limits: dict[str, Any], merge: bool = False
) -> None:
    def rule(edit: Edit) -> None:
        kept = edit.catalog.vhost(vhost).record.limits if merge else {}
        accounts.set_vhost_limits(edit, vhost, kept | limits)

    await app.registry.change(rule)


@operation
async def clear_vhost_limits(app: Application, *, vhost: str, limit: str = "all") -> None:
    def rule(edit: Edit) -> None:
        limits = edit.catalog.vhost(vhost).record.limits
        accounts.set_vhost_limits(edit, vhost, {k: v for k, v in limits.items() if limit not in ("all", k)})

    await app.registry.change(rule)
