"""Counts that the commands show: logins and the sizes of messages."""

import itertools
from typing import TYPE_CHECKING

from broker.calls import protocol
from broker.calls.operations import Failed
from broker.native.routes import SIZE_BOUNDS
from broker.node.application import Application
from broker.node.management_host import ManagementHost
from broker.operations.across import from_others
from broker.operations.table import Row, node_operation, operation

if TYPE_CHECKING:
    from broker.node.supervisor import Supervisor


@operation
async def count_logins(app: Application) -> Row:
    fronts = [report.front for report in await app.ask_workers(protocol.ReportWorker())]
    failed, succeeded = sum(one.logins_failed for one in fronts), sum(one.logins_succeeded for one in fronts)
    return {
        "auth_attempts": failed + succeeded,
        "auth_attempts_failed": failed,
        "auth_attempts_succeeded": succeeded,
    }


@operation
async def count_message_sizes(app: Application, *, own_only: bool = False) -> Row:
    """`counts` has one more than `bounds`, for what lies above the last."""
    counts = [report.sizes for report in await app.ask_workers(protocol.ReportWorker())]
    if not own_only:
        counts += [
            one["counts"] for one in (await from_others(app, "count_message_sizes", own_only=True)).values()
        ]
    columns = itertools.zip_longest([0] * (len(SIZE_BOUNDS) + 1), *counts, fillvalue=0)
    return {"bounds": SIZE_BOUNDS, "counts": list(map(sum, columns))}


@node_operation
async def reset_history(node: "Supervisor", *, everywhere: bool = False) -> None:
    """The charts and rates that the management process keeps."""
    with node.while_running() as app:
        hosts = [one for one in node.services if isinstance(one, ManagementHost) and one.child]
        if not (hosts or everywhere):
            raise Failed("no management process runs on this node")
        for host in hosts:
            host.restart()
        if everywhere:
            await from_others(app, "reset_history")
