"""Rebuilds the queue index from the newest checkpoint and the journal behind it. Changes no file."""

from dataclasses import dataclass, field
from functools import partial
from typing import Final, NamedTuple

from broker.native.index_set import joined_ranges, sorted_pairs
from broker.native.record_file import FILE_HEAD_SIZE, FORMAT_VERSION, RECORD_HEAD_SIZE, Kind, file_version
from broker.native.stored_entry import ranges_of
from broker.store.checkpoint import read_checkpoint
from broker.store.chunk import Chunk
from broker.store.damage import logger
from broker.store.directory import Directory, File, Role
from broker.store.errors import StoreRefused
from broker.store.index import QueueIndex
from broker.store.journal import SUBJECT
from broker.store.manifest import Manifest

# A newer version would have written the newest files. Opening all of a large backlog's takes too long.
VERSIONS_CHECKED: Final = 256


class Extent(NamedTuple):
    whole_until: int  # The offset of the first damage, or else the end.
    end: int  # Of the last whole record.


@dataclass
class Recovered:
    checkpoint: int = 0  # Its file's number, or 0 if there is no whole one.
    replay_from: int = 0  # The number of the first journal that is still needed.
    manifest: Manifest | None = None
    is_rebuilt: bool = False  # From the index files, for want of a checkpoint.
    earlier_damage: int = 0  # Directory.unheeded, of the last run.
    # What was replayed.
    journals: dict[int, Extent] = field(default_factory=dict)
    settled: dict[int, list[bytes]] = field(default_factory=dict)  # Ranges, by log.
    deleted: set[int] = field(default_factory=set)


def recover(directory: Directory, index: QueueIndex) -> Recovered:
    directory.scan()
    _refuse_newer_format(directory)
    if found := read_checkpoint(directory):
        checkpoint = found[1]
        recovered = Recovered(found[0], checkpoint.replay_from, checkpoint.manifest)
        recovered.earlier_damage = checkpoint.damaged
        directory.losses = checkpoint.losses
        for chunk in checkpoint.chunks:
            index.restore(chunk)
        for number, released in checkpoint.released.items():
            if file := directory.files.get(number):
                file.released = released
    else:
        recovered = Recovered(is_rebuilt=_scan_segments(directory, index))
    for file in directory.having(Role.JOURNAL):
        if file.number >= recovered.replay_from:
            _replay(directory, index, file, recovered)
    return recovered


def sync_journals(directory: Directory) -> None:
    """A killed process leaves changes that were only written, and we are about to build on them."""
    for file in directory.having(Role.JOURNAL):
        if (fd := directory.descriptor(file.number)) is not None:
            directory.sync(partial(directory.disk.sync, fd))


def _refuse_newer_format(directory: Directory) -> None:
    newest = directory.having(Role.INDEX, Role.BODIES)[-VERSIONS_CHECKED:]
    for file in directory.having(Role.CHECKPOINT, Role.JOURNAL) + newest:
        fd = directory.descriptor(file.number)
        if fd is None or not file.size:
            continue
        path = directory.path(file.number, file.role)
        version = file_version(directory.disk, fd)
        if version is None:
            logger.warning("%s: the file's head is damaged or torn; its records are checked one by one", path)
        elif version > FORMAT_VERSION:
            raise StoreRefused(
                f"{path} has storage format {version}, and this version of Leveret reads up to format "
                f"{FORMAT_VERSION}. Nothing was changed. Start the newer Leveret that wrote it."
            )


def _scan_segments(directory: Directory, index: QueueIndex) -> bool:
    """Returns whether there must once have been a whole checkpoint."""
    files, journals = directory.having(Role.INDEX), directory.having(Role.JOURNAL)
    # Before the first checkpoint nothing is amiss: the journals still go back to the beginning.
    had_checkpoint = bool(files) and not (journals and journals[0].number < files[0].number)
    if had_checkpoint or (files and directory.having(Role.CHECKPOINT)):
        logger.warning(
            "%s has no whole checkpoint: reading every index file. Acknowledged messages may come back.",
            directory.disk.directory,
        )
    for file in files:
        for run in directory.runs(file):
            if run.kind is Kind.ENTRY:
                index.settle(run.log, ranges_of(run.entries))
                index.restore(Chunk.of(run.log, run.entries, file.number, run.offset, run.size))
    return had_checkpoint


def _replay(directory: Directory, index: QueueIndex, file: File, recovered: Recovered) -> None:
    whole_until = end = FILE_HEAD_SIZE
    for kind, offset, size, payload, log, entries in directory.runs(file):
        end = offset + size + (0 if kind is Kind.ENTRY else RECORD_HEAD_SIZE)
        if offset == whole_until:
            whole_until = end
        if kind is Kind.ENTRY:
            index.append(log, entries, entries.entry(len(entries) - 1).log_index + 1, index.journaled)
        elif kind is Kind.SETTLE:
            log, ranges = SUBJECT.unpack_from(payload)[0], joined_ranges(payload[SUBJECT.size :])
            index.settle(log, ranges)
            recovered.settled.setdefault(log, []).append(ranges)
        elif kind is Kind.RETURNS:
            index.set_returns(SUBJECT.unpack_from(payload)[0], sorted_pairs(payload[SUBJECT.size :]))
        elif kind is Kind.DELETE:
            index.delete(queue := SUBJECT.unpack_from(payload)[0])
            recovered.deleted.add(queue)
    recovered.journals[file.number] = Extent(whole_until, end)
