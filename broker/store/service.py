"""A message store as workers see it. broker.ipc.store_protocol is the contract."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Final

import msgspec

from broker.amqp.errors import ResourceError
from broker.ipc.store_protocol import INDEX_RANGE, READ_LIMITS, RETURN_COUNT, FromStore, RecordSink, ToStore
from broker.native.batch import IN_PERSISTENT, IN_TRANSIENT, Batch
from broker.native.disk import Disk, is_media_error
from broker.native.stored_entry import Selection, admit, hand_out
from broker.scheduling import Future
from broker.store.audit import Audit
from broker.store.damage import logger
from broker.store.directory import Role
from broker.store.engine import Engine
from broker.store.errors import StoreIncomplete
from broker.store.losses import Losses
from broker.store.recovery import recover, sync_journals
from broker.store.tally import TallyFile, TallyKeeper
from broker.store.trimming import Job
from broker.store.upkeep import Upkeep

RETRY_SECONDS: Final = 0.5
READ_PATIENCE_SECONDS: Final = 5.0  # Then a sector that cannot be read counts as damaged.
REMINDER_SECONDS: Final = 60.0
GIVING_UP: Final = "%s: reading has failed for %.0f s (%s), so what cannot be read is given up"
CANNOT_ACCEPT: Final = "the loss cannot be accepted while {} cannot be written: {}"
READ_ENTRIES_MAX: Final = 65536
READ_SIZE_MAX: Final = 4 << 20


class StoreStatistics(msgspec.Struct, frozen=True):
    syncs: int
    sync_seconds: float
    entries_written: int
    bytes_written: int
    files: int
    live_bytes: int  # In .idx and .rdq files, as is the garbage. Both trail settles by about a second.
    garbage_bytes: int
    failing: str | None
    damaged: int  # Finds of damaged, torn or missing data: since it opened, or never forgotten.
    has_losses: bool = False  # That the operator has yet to accept.


@dataclass
class _Unanswered:
    sink: RecordSink
    reply: Callable[[], None]
    since: float | None = None  # Its first retry.


class StoreService:
    def __init__(
        self,
        directory: Path,
        *,
        durable: bool,
        embed_below: int,
        file_size_limit: int,
        max_journal_entries: int,
        live_queues: set[int] | None,
        is_deleted: Callable[[int], bool] = lambda queue: True,
        skip_unreadable: bool = False,
        has_run: bool = False,
        may_lack_journal: Callable[[Losses], bool] = lambda losses: False,
        disk: Disk | None = None,
    ) -> None:
        """`has_run` says that the directory is known to have held a store. Raises StoreRefused for a
        newer format, StoreIncomplete, and OSError if the directory cannot be read."""
        self._path = directory
        self._flag = IN_PERSISTENT if durable else IN_TRANSIENT
        self._engine = engine = Engine(
            disk or Disk(directory),
            durable=durable,
            embed_below=embed_below,
            file_size_limit=max(1, file_size_limit),
        )
        tally = TallyFile(disk or Disk(directory.parent), directory.name)
        try:
            with engine.directory.disk.skipping_unreadable() if skip_unreadable else nullcontext():
                recovered = recover(engine.directory, engine.index)
                audit = Audit(engine, recovered, tally.read() if durable else None, live_queues)
                if durable:
                    audit.check_history(has_run=has_run or tally.existed)
                self.unknown_queues = audit.drop_deleted_queues(is_deleted)  # As the start found them.
                audit.check_files()
            if audit.lacks_journal and not may_lack_journal(engine.directory.losses):
                raise StoreIncomplete(engine.directory.losses)
            engine.directory.disk.make_directory()
        except BaseException:
            engine.close()
            raise
        self._started_damaged = bool(engine.directory.damaged) or recovered.is_rebuilt
        engine.directory.damaged += recovered.earlier_damage
        engine.directory.unheeded = engine.directory.damaged
        self._upkeep = Upkeep(engine, recovered.replay_from, max(1, max_journal_entries))
        is_new = audit.is_empty and not audit.lacks_journal
        self._tally = TallyKeeper(tally, engine, self._upkeep.trimmer, is_new_store=is_new)
        self._accepting: list[tuple[int, Future[None]]] = []  # Each waits for a checkpoint after that one.
        self._owed: dict[RecordSink, int] = {}  # The sequence number that the next SAFE is to carry.
        self._appending: set[RecordSink] = set()  # Those with entries that are not saved yet.
        self._has_barrier = False
        self._failure: str | None = None
        self._sinks: set[RecordSink] = set()
        self._damaged_logs: set[int] = set()  # For workers that connect later.
        self._repair: Job | None = None
        self._retry_at: float | None = None
        self._unanswered: list[_Unanswered] = []
        self._remind_at = 0.0
        # False if the journals that we found could not be synced: only a trim can then replace them.
        self._is_history_safe = False
        try:
            sync_journals(engine.directory)
            engine.directory.sync_own_name()
            self._is_history_safe = True
            engine.reserve.refill()
            engine.journal.open()
        except OSError as error:
            self._fail(error)
        else:
            self._tally.step(-math.inf)

    def handle(
        self,
        sink: RecordSink,
        operation: int,
        number: int,
        subject: int,
        first: int,
        end: int,
        payload: bytes,
        entries: Batch,
    ) -> None:
        """`number` is a change's sequence number or a question's own, and `subject` is a log or a queue.

        Raises ValueError, and changes nothing, if the record breaks the protocol.
        """
        if sink not in self._sinks:
            self._sinks.add(sink)
            if self._failure:
                sink.send(FromStore.FAILING)
            if self._started_damaged:
                sink.send(FromStore.STARTED_DAMAGED)
            for log in self._damaged_logs:
                sink.send(FromStore.DAMAGED, log)
        engine = self._engine
        if operation == ToStore.APPEND:
            if subject in engine.settles or subject in engine.returns:
                engine.apply_gathered()
            if entries:
                engine.index.append(subject, entries, admit(entries), engine.index.arrived)
                self._appending.add(sink)
        elif operation == ToStore.SETTLE:
            ranges = _whole_items(payload, INDEX_RANGE.size)
            engine.settles[subject].append(ranges)
        elif operation == ToStore.READ:
            if len(payload) != READ_LIMITS.size:
                raise ValueError(f"a READ has {len(payload)} bytes of limits")
            count, size = READ_LIMITS.unpack(payload)
            count, size = min(max(1, count), READ_ENTRIES_MAX), min(max(1, size), READ_SIZE_MAX)
            self._answer(sink, partial(self._read, sink, number, subject, Selection(first, end, count, size)))
            return
        elif operation == ToStore.OPEN:
            self._answer(sink, partial(self._open, sink, number, subject))
            return
        elif operation == ToStore.INVENTORY:
            engine.apply_gathered()
            held = b"".join(map(engine.index.inventory, engine.index.logs_of(subject)))
            sink.send(FromStore.INVENTORIED, number, payload=held)
            return
        elif operation == ToStore.RETURNS:
            counts = _whole_items(payload, RETURN_COUNT.size)
            engine.returns[subject].append(counts)
        elif operation == ToStore.DELETE:
            engine.delete(subject)
        elif operation == ToStore.BARRIER:
            self._has_barrier = True
        else:
            raise ValueError(f"a store has no operation {operation}")
        self._owed[sink] = number
        self._upkeep.has_news = True

    def forget(self, sink: RecordSink) -> None:
        self._sinks.discard(sink)
        self._appending.discard(sink)
        self._owed.pop(sink, None)
        self._unanswered = [request for request in self._unanswered if request.sink is not sink]

    def delete_queues(self, queues: Iterable[int]) -> None:
        """For those that no worker knows."""
        for queue in queues:
            self._engine.delete(queue)
        self._upkeep.has_news = True
        self._upkeep.want_checkpoint()

    def forget_damage(self) -> None:
        self._engine.directory.unheeded = 0
        self._upkeep.want_checkpoint()

    @property
    def losses(self) -> Losses:
        return self._engine.directory.losses

    def accept_losses(self) -> Future[None]:
        """Resolves once no later start will report them. Fails with ResourceError."""
        if self._failure:
            raise ResourceError(CANNOT_ACCEPT.format(self._path, self._failure))
        self._engine.directory.losses = Losses()
        self._upkeep.want_checkpoint()
        self._accepting.append((self._upkeep.trimmer.checkpoint, Future()))
        return self._accepting[-1][1]

    def commit(self) -> None:
        self._engine.apply_gathered()
        if not self._owed:
            return
        if self._failure is None:
            try:
                self._save()
            except OSError as error:
                self._fail(error)
        if self._failure is not None:
            with suppress(OSError):
                self._save_changes()

    def work(self, now: float) -> float | None:
        self._engine.apply_gathered()
        wait = self._work(now)
        while self._accepting and self._accepting[0][0] < self._upkeep.trimmer.checkpoint:
            self._accepting.pop(0)[1].resolve(None)
        if self._failure is None and (tally_in := self._tally.step(now)) is not None:
            wait = tally_in if wait is None else min(wait, tally_in)
        return 0 if self._tell_of_damage() else wait

    def _work(self, now: float) -> float | None:
        if self._failure or self._unanswered:
            if self._retry_at is None:
                self._retry_at = now + RETRY_SECONDS
            if self._repair is None and now >= self._retry_at:
                self._retry_at = None
                self._answer_again(now)
                if self._failure is None:
                    return 0
                self._repair = self._try_to_resume()
            if self._repair is not None:
                if next(self._repair, None) is None:
                    self._repair = self._retry_at = None
                return 0
        retry_in = None if self._retry_at is None else max(0, self._retry_at - now)
        if self._failure:
            return retry_in
        try:
            if self._owed or self._engine.index.arrived:
                self._save()
            wait = self._upkeep.step(now)
        except OSError as error:
            self._fail(error)
            return RETRY_SECONDS
        return retry_in if wait is None else wait if retry_in is None else min(wait, retry_in)

    def close(self) -> None:
        self._engine.apply_gathered()
        self._has_barrier = True
        try:
            if self._failure:
                self._save_changes()
            else:
                self._save()
        except OSError as error:
            logger.error("%s: the last changes could not be saved: %s", self._path, error)
        if self._is_history_safe:
            with suppress(OSError):
                self._tally.write(is_final=True)
        self._engine.close()

    def statistics(self) -> StoreStatistics:
        directory = self._engine.directory
        data = directory.having(Role.INDEX, Role.BODIES)
        dead = set(self._upkeep.trimmer.dead_files())
        # A file that only the journal refers to has no summary yet.
        live = sum(min(file.size, file.referenced or file.size) for file in data if file not in dead)
        return StoreStatistics(
            syncs=directory.syncs,
            sync_seconds=directory.sync_seconds,
            entries_written=self._engine.entries_written,
            bytes_written=directory.bytes_written,
            files=len(directory.files) + len(directory.trash),
            live_bytes=live,
            garbage_bytes=sum(file.size for file in data) - live,
            failing=self._failure,
            damaged=directory.damaged,
            has_losses=bool(directory.losses),
        )

    def _save(self) -> None:
        if self._engine.index.arrived:
            self._engine.save_arrived()
        else:
            self._engine.journal.commit({}, sync=self._has_barrier)
        self._has_barrier = False
        self._appending.clear()
        for sink, sequence in self._owed.items():
            sink.send(FromStore.SAFE, sequence)
        self._owed.clear()

    def _save_changes(self) -> None:
        """While writes fail, the reserve takes everything but entries."""
        self._engine.journal.commit({}, sync=self._has_barrier)
        self._has_barrier = False
        if not self._is_history_safe:
            return
        if not self._engine.index.arrived:
            self._appending.clear()
        for sink in [sink for sink in self._owed if sink not in self._appending]:
            sink.send(FromStore.SAFE, self._owed.pop(sink))

    def _fail(self, error: OSError) -> None:
        self._failure = error.strerror or str(error)
        logger.error("%s: %s. Publishes are refused until writing works again.", self._path, self._failure)
        self._engine.reserve.in_use = True
        self._upkeep.abort()
        while self._accepting:
            self._accepting.pop()[1].fail(ResourceError(CANNOT_ACCEPT.format(self._path, self._failure)))
        for sink in self._sinks:
            sink.send(FromStore.FAILING)

    def _try_to_resume(self) -> Job:
        engine, trimmer = self._engine, self._upkeep.trimmer
        with suppress(OSError):
            yield from trimmer.free_space()
        with suppress(OSError):
            while engine.directory.trash:
                engine.directory.unlink_one()
                yield 0
            engine.reserve.prove_room()
            yield from trimmer.trim(busy=False)
            if not self._is_history_safe:
                engine.directory.sync_own_name()
                self._is_history_safe = True
            engine.reserve.prove_room()
            self._save()
            self._failure = None
            engine.reserve.in_use = False
            logger.warning("%s: writing works again", self._path)
            for sink in self._sinks:
                sink.send(FromStore.RESUMED)

    def _answer(self, sink: RecordSink, reply: Callable[[], None]) -> None:
        """A read error may pass, so it is not taken for damage at once: the request waits."""
        self._engine.apply_gathered()
        try:
            reply()
        except OSError as error:
            if not self._unanswered:
                logger.error("%s: reading fails, and will be tried again: %s", self._path, error)
            self._unanswered.append(_Unanswered(sink, reply))

    def _answer_again(self, now: float) -> None:
        requests, self._unanswered = self._unanswered, []
        for request in requests:
            request.since = now if request.since is None else request.since
            is_overdue = now - request.since >= READ_PATIENCE_SECONDS
            try:
                self._reply(request.reply, give_up=is_overdue)
            except OSError as error:
                self._unanswered.append(request)
                if is_overdue and now >= self._remind_at:
                    self._remind_at = now + REMINDER_SECONDS
                    logger.error("%s: reading still fails, and queues wait for it: %s", self._path, error)

    def _reply(self, reply: Callable[[], None], *, give_up: bool) -> None:
        try:
            reply()
        except OSError as error:
            if not (give_up and is_media_error(error)):
                raise
            with self._engine.directory.disk.skipping_unreadable():
                logger.error(GIVING_UP, self._path, READ_PATIENCE_SECONDS, error)
                self._engine.segments.salvage()
                reply()
            self._upkeep.want_checkpoint()  # It keeps the next start away from the bad place.

    def _read(self, sink: RecordSink, request: int, log: int, wanted: Selection) -> None:
        entries, end = self._engine.read(log, wanted) if wanted.first < wanted.end else (Batch(), wanted.end)
        hand_out(entries, self._flag)
        self._tell_of_damage()
        sink.send_entries(FromStore.LOADED, request, end, entries)

    def _open(self, sink: RecordSink, request: int, queue: int) -> None:
        index = self._engine.index
        summaries = b"".join(map(index.summary, index.logs_of(queue)))
        self._tell_of_damage()
        sink.send(FromStore.OPENED, request, payload=summaries)

    def _tell_of_damage(self) -> bool:
        """Upkeep finds it too, and a replica must hear of it before it next says what it has."""
        found = self._engine.directory.damaged_logs
        if not found:
            return False
        self._upkeep.want_checkpoint()  # It records the loss.
        while found:
            self._damaged_logs.add(log := found.pop())
            for sink in self._sinks:
                sink.send(FromStore.DAMAGED, log)
        return True


def _whole_items(payload: bytes, item_size: int) -> bytes:
    if len(payload) % item_size:
        raise ValueError(f"a payload of {len(payload)} bytes is not a list of {item_size}-byte items")
    return payload
