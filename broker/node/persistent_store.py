"""The supervisor's side of the persistent store: it opens it, and says what it has lost."""

import contextlib
import logging
from functools import partial
from typing import TYPE_CHECKING, Final

import trio

from broker.amqp.errors import AmqpError
from broker.calls import protocol, store_calls
from broker.calls.loss_report import ACCEPT_COMMAND, LossReport, name_losses
from broker.ipc.control import PeerGone
from broker.ipc.trio_control import TrioControl
from broker.process.errors import StartError
from broker.store.losses import Losses
from broker.store.service import StoreStatistics

if TYPE_CHECKING:
    from broker.node.application import Application

log = logging.getLogger("leveret.store")

SAMPLED_QUEUES_MAX: Final = 100
SAMPLE_PATIENCE_S: Final = 1.0


async def open_persistent_store(app: "Application", control: TrioControl) -> None:
    """Raises StartError or an AmqpError."""
    directory = app.directory.persistent_store
    async with app.registry.settled:
        queues = app.registry.catalog.queues_by_id
        live, sole = set(queues), None
        if app.member:
            live = app.member.stored_ids()
            durable = (one for one in live if one in queues and queues[one].stored)
            sole = {one for one in durable if not _has_other_replica(app, one)}
    has_run = bool(app.directory.read_delivered_marks())
    opened = await control.ask(store_calls.OpenPersistentStore(str(directory), live, has_run, sole))
    if opened.losses:
        report = report_of(app, opened.losses)
        for line in report.lines():
            log.error("%s", line)
        if opened.is_refused:
            raise StartError(
                f"{directory} is incomplete: {report.cause}. It has lost {report.total}, and the log has "
                f"the details. Nothing was changed: restore the files, or run '{ACCEPT_COMMAND}'"
            )
        log.error("This is reported until '%s' is run", ACCEPT_COMMAND)
    if app.member:
        await app.member.check_store(control)


async def sample_losses(app: "Application", stores: dict[str, StoreStatistics]) -> LossReport | None:
    """`stores` is what they have just reported."""
    statistics, control = stores.get(protocol.PERSISTENT_STORE), app.stores[0].control
    if statistics and statistics.has_losses and control:
        with trio.move_on_after(SAMPLE_PATIENCE_S), contextlib.suppress(AmqpError, PeerGone):
            return report_of(app, await control.ask(store_calls.ReportLosses()), SAMPLED_QUEUES_MAX)
    return None


def report_of(app: "Application", losses: Losses, named_max: int | None = None) -> LossReport:
    return name_losses(losses, app.registry.catalog.queues_by_id, partial(_has_other_replica, app), named_max)


def _has_other_replica(app: "Application", queue_id: int) -> bool:
    member = app.member
    state = member and member.registry.state_of(queue_id)
    return bool(member and state and state.in_sync.keys() - {member.node_id})
