"""A checkpoint lists the live chunks, so that recovery reads neither them nor older journals."""

from typing import Final

import msgspec

from broker.native.record_file import Kind
from broker.native.stored_entry import read_runs
from broker.store.chunk import Chunk
from broker.store.damage import report_skipped
from broker.store.directory import Directory, File, Role
from broker.store.reserve import Reserve
from broker.store.writer import Writer

COPIES: Final = 2  # Damage to one copy then costs nothing.


class Checkpoint(msgspec.Struct, array_like=True):
    replay_from: int  # The number of the first journal that is still needed.
    chunks: list[Chunk]
    released: dict[int, int]  # File.released, by file number.


def write_checkpoint(directory: Directory, reserve: Reserve, checkpoint: Checkpoint) -> File:
    encoded = msgspec.msgpack.encode(checkpoint)
    reserve.make_room_for(COPIES * len(encoded))
    writer = Writer(directory, reserve, Role.CHECKPOINT)
    try:
        file = writer.open(reserve.take())
        for _ in range(COPIES):
            writer.appender.add(Kind.CHECKPOINT, encoded)
        writer.save()
    except OSError:
        writer.abandon()
        raise
    writer.close()
    return file


def read_checkpoint(directory: Directory) -> Checkpoint | None:
    """The newest that is whole. A torn one has not replaced the one before it yet."""
    for file in reversed(directory.having(Role.CHECKPOINT)):
        encoded = None
        for run in read_runs(directory.reader(file.number), 1, 0):
            if run.kind is Kind.CHECKPOINT:
                encoded = run.payload
            else:
                report_skipped(directory.path(file.number, file.role), run.offset, run.size)
        if encoded is not None:
            return msgspec.msgpack.decode(encoded, type=Checkpoint)
    return None
