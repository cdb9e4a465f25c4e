"""Changes of several kinds that one HTTP request asks for, and that hold together or not at all."""

import logging
from typing import Any

from broker.definitions import accounts
from broker.definitions.edit import Edit
from broker.definitions.records import Permission
from broker.node.application import Application
from broker.operations.table import operation

log = logging.getLogger("leveret.node")


@operation
async def put_user_with_rights(
    app: Application,
    *,
    name: str,
    account: dict[str, Any],
    limits: dict[str, int] | None,
    granted: dict[str, tuple[str, str, str]],
) -> bool:
    """`account` is as for `put_user`. `granted` has configure, write and read by vhost, for a new user."""

    def rule(edit: Edit) -> bool:
        if is_new := accounts.put_user(edit, app.settings, name, **account):
            for vhost, patterns in granted.items():
                accounts.grant(edit, Permission(vhost, name, *patterns))
        if limits is not None:
            accounts.set_user_limits(edit, name, accounts.find_user(edit.catalog, name).limits | limits)
        return is_new

    is_new = await app.registry.change(rule)
    log.info("%s user '%s'", "Created" if is_new else "Changed", name)
    return is_new
