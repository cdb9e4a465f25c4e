"""The msg_store_persistent and msg_store_transient processes."""

import socket
import time
from collections.abc import Callable
from pathlib import Path

from broker.amqp.errors import ResourceError
from broker.calls import cluster_protocol, protocol, store_calls
from broker.config.settings import Settings
from broker.native.batch import Batch, tune_allocator
from broker.native.disk import ReadError, is_media_error
from broker.native.link import LinkBroken, RingLink
from broker.native.poller import LINK_BROKEN
from broker.process import startup
from broker.process.turns import TurnLoop
from broker.scheduling import Timer, spawn
from broker.store.damage import logger
from broker.store.errors import StoreIncomplete, StoreRefused
from broker.store.group_commit import GroupCommit
from broker.store.losses import Losses
from broker.store.service import GIVING_UP, READ_PATIENCE_SECONDS, RETRY_SECONDS, StoreService


async def run(boot: protocol.Boot, connected: socket.socket) -> None:
    tune_allocator()
    await _StoreProcess(boot, connected).loop.run()


def open_store(
    settings: Settings,
    directory: Path,
    *,
    durable: bool,
    live_queues: set[int] | None = None,
    is_deleted: Callable[[int], bool] = lambda queue: False,
    has_run: bool = False,
    may_lack_journal: Callable[[Losses], bool] = lambda losses: False,
) -> StoreService:
    """Raises StoreIncomplete or ResourceError."""
    give_up_at_s, gives_up = time.monotonic() + READ_PATIENCE_SECONDS, False
    while True:
        try:
            return StoreService(
                directory,
                durable=durable,
                embed_below=settings.queue_index_embed_msgs_below,
                file_size_limit=settings.msg_store_file_size_limit,
                max_journal_entries=settings.queue_index_max_journal_entries,
                live_queues=live_queues,
                is_deleted=is_deleted,
                skip_unreadable=gives_up,
                has_run=has_run,
                may_lack_journal=may_lack_journal,
            )
        except (StoreRefused, OSError) as error:
            if gives_up or not (isinstance(error, ReadError) and is_media_error(error)):
                raise ResourceError(str(error)) from error
            if gives_up := time.monotonic() >= give_up_at_s:
                logger.error(GIVING_UP, directory, READ_PATIENCE_SECONDS, error)
            time.sleep(RETRY_SECONDS)


class _StoreProcess:
    def __init__(self, boot: protocol.Boot, connected: socket.socket) -> None:
        self._boot = boot
        self.loop = TurnLoop()
        self._service: StoreService | None = None
        self._links: dict[int, RingLink] = {}
        self._entries = Batch()
        syncs = boot.role == protocol.PERSISTENT_STORE
        self._group = GroupCommit(self.loop.scheduler, self._commit, syncs=syncs)
        self._work_timer: Timer | None = None
        self._work_at_s = 0.0
        self._control = startup.blocking_channel(connected)
        self._control.serve(protocol.OpenStore, self._open_transient)
        self._control.serve(store_calls.OpenPersistentStore, self._open_persistent)
        self._control.serve(store_calls.ReportLosses, lambda _: self._opened().losses)
        self._control.serve(store_calls.AcceptLosses, lambda _: spawn(self._accept_losses(), ResourceError))
        self._control.serve(store_calls.DeleteQueues, self._delete_queues)
        self._control.serve(protocol.Connect, self._connect)
        self._control.serve(protocol.CloseStore, lambda _: self._close())
        self._control.serve(protocol.ReportStore, lambda _: self._opened().statistics())
        self._control.serve(cluster_protocol.ForgetDamage, lambda _: self._forget_damage())
        self.loop.poller.watch(connected.fileno(), self._on_control)

    def _on_control(self) -> None:
        self._control.receive()
        self.loop.stopped = self._control.closed

    def _opened(self) -> StoreService:
        if not self._service:
            raise ResourceError(f"{self._boot.role} is not open")
        return self._service

    def _open_transient(self, call: protocol.OpenStore) -> None:
        self._service = open_store(self._boot.settings, Path(call.directory), durable=False)
        self._work_in(0)

    def _open_persistent(self, call: store_calls.OpenPersistentStore) -> store_calls.Opened:
        def can_be_mended(losses: Losses) -> bool:
            sole = call.sole_copies
            return sole is not None and not (sole.intersection(losses.queues) if losses.is_exact else sole)

        try:
            self._service = open_store(
                self._boot.settings,
                Path(call.directory),
                durable=True,
                live_queues=call.live_queues,
                is_deleted=call.deletions.includes,
                has_run=call.has_run,
                may_lack_journal=can_be_mended,
            )
        except StoreIncomplete as refusal:
            return store_calls.Opened(refusal.losses, is_refused=True)
        self._work_in(0)
        return store_calls.Opened(self._service.losses, unknown_queues=self._service.unknown_queues)

    async def _accept_losses(self) -> Losses:
        service = self._opened()
        if losses := service.losses:
            self._work_in(0)
            await service.accept_losses()
        return losses

    def _delete_queues(self, call: store_calls.DeleteQueues) -> None:
        self._opened().delete_queues(call.queues)
        self._work_in(0)

    def _forget_damage(self) -> None:
        self._opened().forget_damage()
        self._work_in(0)

    def _connect(self, call: protocol.Connect) -> None:
        service = self._opened()
        self._disconnect(call.number)

        def on_record(
            operation: int, number: int, subject: int, first: int, end: int, count: int, payload: bytes
        ) -> None:
            if operation == LINK_BROKEN:
                raise LinkBroken(f"from worker {call.number}")
            size = link.received.move_to(self._entries, count) if count else 0
            service.handle(link, operation, number, subject, first, end, payload, self._entries)
            self._group.note(link, size)

        link = self._links[call.number] = RingLink(self.loop.poller, self._control.fds, call.first, on_record)

    def _disconnect(self, worker: int) -> None:
        """Nothing that a dead worker wrote is read once its successor can open its queues."""
        if link := self._links.pop(worker, None):
            self._opened().forget(link)
            self._group.forget(link)
            link.close()

    def _commit(self) -> None:
        if self._service:
            self.loop.poller.flush()  # Reads that are answered need not wait for the sync.
            self._service.commit()
            self.loop.poller.flush()
            self._work()

    def _work(self) -> None:
        if self._group.is_waiting:  # Upkeep would sync what has come so far. It goes on after the commit.
            return
        if self._service and (delay_s := self._service.work(self.loop.scheduler.elapsed_s)) is not None:
            self._work_in(delay_s)

    def _work_in(self, delay_s: float) -> None:
        scheduler = self.loop.scheduler
        delay_s = max(delay_s, 1e-6)  # Never in this turn, so that the rings are read between steps.
        if self._work_timer and self._work_timer.callback:
            if self._work_at_s <= scheduler.elapsed_s + delay_s:
                return
            self._work_timer.cancel()
        self._work_at_s = scheduler.elapsed_s + delay_s
        self._work_timer = scheduler.later(delay_s, self._work)

    def _close(self) -> None:
        for worker in list(self._links):
            self._disconnect(worker)
        self._opened().close()
        self._service = None
