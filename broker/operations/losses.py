"""Accepting the loss of stored messages."""

import contextlib
import logging
import time
from typing import TYPE_CHECKING

import trio

from broker.calls import store_calls
from broker.calls.loss_report import LossReport, name_losses
from broker.calls.operations import Failed
from broker.definitions.records import Queue
from broker.definitions.storage import SqliteStorage, StorageError
from broker.node.persistent_store import report_of
from broker.node.store_process import open_store
from broker.operations.table import Row, node_operation

if TYPE_CHECKING:
    from broker.node.supervisor import Supervisor

log = logging.getLogger("leveret.store")


@node_operation
async def accept_message_loss(node: "Supervisor") -> Row:
    """Of this node's store, whether or not the application runs."""
    report = await (_accept_while_running(node) if node.is_running else _accept_while_stopped(node))
    if not (report and report.files):
        return {"notes": ["No loss was waiting to be accepted"], "warnings": []}
    for line in report.lines():
        log.warning("Accepted by the operator: %s", line)
    return {"notes": list(report.lines()), "warnings": []}


async def _accept_while_running(node: "Supervisor") -> LossReport:
    with node.while_running() as app:
        if not (control := app.stores[0].control):
            raise Failed(f"{app.stores[0].name} is being restarted; try again")
        return report_of(app.mode, await control.ask(store_calls.AcceptLosses()))


async def _accept_while_stopped(node: "Supervisor") -> LossReport | None:
    async with node.stopped():
        return await trio.to_thread.run_sync(_accept_in_files, node) if node.directory.has_had_store else None


def _accept_in_files(node: "Supervisor") -> LossReport:
    directory = node.directory
    queues = None if node.has_membership else _stored_queues(node)  # A member's are in etcd.
    service = open_store(
        node.loaded.settings,
        directory.persistent_store,
        durable=True,
        live_queues=None if queues is None else set(queues),
        has_run=bool(directory.read_delivered_marks()),
        may_lack_journal=lambda losses: True,
    )
    with contextlib.closing(service):
        if losses := service.losses:
            accepted = service.accept_losses()
            while not accepted.done:
                service.work(time.monotonic())
            accepted.result()
    return name_losses(losses, queues or {}, lambda queue_id: False)


def _stored_queues(node: "Supervisor") -> dict[int, Queue]:
    try:
        with contextlib.closing(SqliteStorage(node.directory.definitions)) as storage:
            return {one.id: one for one in storage.snapshot().records if isinstance(one, Queue)}
    except StorageError as error:
        raise Failed(str(error)) from error
