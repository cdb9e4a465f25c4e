"""The supervisor's side of the persistent store: it opens it, and says what it has lost."""

import contextlib
import logging
from typing import Final

import trio

from broker.amqp.errors import AmqpError
from broker.calls import protocol, store_calls
from broker.calls.loss_report import ACCEPT_COMMAND, LossReport, name_losses
from broker.ipc.control import PeerGone
from broker.ipc.trio_control import TrioControl
from broker.node.data_directory import DataDirectory
from broker.node.mode import Mode, RunningNode
from broker.node.unknown_queues import UnknownQueues
from broker.process.errors import StartError
from broker.store.losses import Losses
from broker.store.service import StoreStatistics

log = logging.getLogger("leveret.store")

SAMPLED_QUEUES_MAX: Final = 100
SAMPLE_PATIENCE_S: Final = 1.0


async def open_persistent_store(
    mode: Mode, data: DataDirectory, unknown: UnknownQueues, control: TrioControl
) -> None:
    """Raises StartError or an AmqpError."""
    directory = data.persistent_store
    async with mode.registry.settled:
        live, sole = mode.stored_ids()
        deletions = unknown.deletions(mode.registry.catalog)
    has_run = bool(data.read_delivered_marks())
    opened = await control.ask(
        store_calls.OpenPersistentStore(str(directory), live, has_run, sole, deletions)
    )
    if opened.losses:
        report = report_of(mode, opened.losses)
        for line in report.lines():
            log.error("%s", line)
        if opened.is_refused:
            raise StartError(
                f"{directory} is incomplete: {report.cause}. It has lost {report.total}, and the log has "
                f"the details. Nothing was changed: restore the files, or run '{ACCEPT_COMMAND}'"
            )
        log.error("This is reported until '%s' is run", ACCEPT_COMMAND)
    if unwanted := await unknown.take(mode.registry.catalog, opened.unknown_queues):
        await control.ask(store_calls.DeleteQueues(unwanted))
    await mode.check_store(control)


async def sample_losses(
    app: RunningNode, mode: Mode, stores: dict[str, StoreStatistics]
) -> LossReport | None:
    """`stores` is what they have just reported."""
    statistics, control = stores.get(protocol.PERSISTENT_STORE), app.stores[0].control
    if statistics and statistics.has_losses and control:
        with trio.move_on_after(SAMPLE_PATIENCE_S), contextlib.suppress(AmqpError, PeerGone):
            return report_of(mode, await control.ask(store_calls.ReportLosses()), SAMPLED_QUEUES_MAX)
    return None


def report_of(mode: Mode, losses: Losses, named_max: int | None = None) -> LossReport:
    return name_losses(losses, mode.registry.catalog.queues_by_id, mode.has_other_replica, named_max)
