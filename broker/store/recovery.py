"""Rebuilds the queue index from the newest checkpoint and the journal behind it. Changes no file."""

from functools import partial
from typing import Final

from broker.native.record_file import FORMAT_VERSION, Kind, file_version
from broker.native.stored_entry import ranges_of
from broker.store.checkpoint import read_checkpoint
from broker.store.chunk import Chunk
from broker.store.damage import logger
from broker.store.directory import Directory, File, Role
from broker.store.errors import StoreRefused
from broker.store.index import QueueIndex
from broker.store.journal import SUBJECT

# A newer version would have written the newest files. Opening all of a large backlog's takes too long.
VERSIONS_CHECKED: Final = 256


def recover(directory: Directory, index: QueueIndex) -> int:
    """Returns the number of the first journal that is still needed."""
    directory.scan()
    _refuse_newer_format(directory)
    checkpoint = read_checkpoint(directory)
    if checkpoint is None:
        replay_from = 0
        _scan_segments(directory, index)
    else:
        replay_from = checkpoint.replay_from
        directory.damaged += checkpoint.damaged
        for chunk in checkpoint.chunks:
            index.restore(chunk)
        for number, released in checkpoint.released.items():
            if file := directory.files.get(number):
                file.released = released
    for file in directory.having(Role.JOURNAL):
        if file.number >= replay_from:
            _replay(directory, index, file)
    for chunk in index.segments.chunks():
        if chunk.file not in directory.files:
            index.segments.lose(chunk, spared=b"")
    directory.unheeded = directory.damaged
    return replay_from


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


def _scan_segments(directory: Directory, index: QueueIndex) -> None:
    files = directory.having(Role.INDEX)
    journals = directory.having(Role.JOURNAL)
    # Before the first checkpoint nothing is amiss: the journals still go back to the beginning.
    is_before_first = (
        not directory.having(Role.CHECKPOINT) and journals and files and journals[0].number < files[0].number
    )
    if files and not is_before_first:
        logger.warning(
            "%s has no whole checkpoint: reading every index file. Acknowledged messages may come back.",
            directory.disk.directory,
        )
    for file in files:
        for run in directory.runs(file):
            if run.kind is Kind.ENTRY:
                index.settle(run.log, ranges_of(run.entries))
                index.restore(Chunk.of(run.log, run.entries, file.number, run.offset, run.size))


def _replay(directory: Directory, index: QueueIndex, file: File) -> None:
    for kind, _, _, payload, log, entries in directory.runs(file):
        if kind is Kind.ENTRY:
            index.append(log, entries, entries.entry(len(entries) - 1).log_index + 1, index.journaled)
        elif kind is Kind.SETTLE:
            index.settle(SUBJECT.unpack_from(payload)[0], payload[SUBJECT.size :])
        elif kind is Kind.RETURNS:
            index.set_returns(SUBJECT.unpack_from(payload)[0], payload[SUBJECT.size :])
        elif kind is Kind.DELETE:
            index.delete(SUBJECT.unpack_from(payload)[0])
