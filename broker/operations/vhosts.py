"""Vhosts, their limits and their tracing."""

import functools
import logging
from typing import Any

from broker.definitions import accounts, plain, steps, topology
from broker.definitions.edit import Edit
from broker.definitions.import_plan import STEP_ENTRIES, WHOLE_ENTRIES_MAX
from broker.definitions.records import InVhost
from broker.node.application import Application
from broker.operations.scope import vhosts_named
from broker.operations.table import Row, operation

log = logging.getLogger("leveret.node")


def _cluster_state(app: Application) -> dict[str, str]:
    """A vhost runs wherever the application does."""
    states = {name: "running" if runs else "nodedown" for name, runs in app.mode.others_running().items()}
    return states | {app.environment.node_name: "running"}


@operation
async def list_vhosts(app: Application, *, name: str | None = None) -> list[Row]:
    cluster_state = _cluster_state(app)
    return [
        plain.vhost(vhost.record)
        | {
            "default_queue_type": vhost.record.default_queue_type or app.settings.default_queue_type,
            "tracing": vhost.record.tracing,
            "protected_from_deletion": vhost.record.protected,
            "limits": vhost.record.limits,
            "cluster_state": cluster_state,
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
    protected_from_deletion: bool | None = None,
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
            protected=protected_from_deletion,
        )

    if is_new := await app.registry.change(rule):
        log.info("Added vhost '%s'", name)
    if tracing is not None:
        log.info("Tracing is %s in vhost '%s'", "on" if tracing else "off", name)
    if protected_from_deletion is not None:
        log.info("Deletion protection is %s for vhost '%s'", "on" if protected_from_deletion else "off", name)
    return is_new


@operation
async def delete_vhost(app: Application, *, name: str) -> None:
    """A large one is emptied first, in steps between which other clients' declares are served."""

    def delete(some: list[InVhost], edit: Edit) -> None:
        accounts.deletable_vhost(edit.catalog, name)
        steps.remove(some, edit)

    async with app.registry.settled:
        vhost = accounts.deletable_vhost(app.registry.catalog, name)
        declared = (one for one in vhost.exchanges.values() if not topology.is_standard(one.name))
        contents: list[InVhost] = [*vhost.bindings(), *vhost.queues.values(), *declared]
    for start in range(0, len(contents), STEP_ENTRIES) if len(contents) > WHOLE_ENTRIES_MAX else ():
        await app.registry.change(functools.partial(delete, contents[start : start + STEP_ENTRIES]))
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
