"""A checkpoint lists the live chunks, so that recovery reads neither them nor older journals."""

from typing import Final

import msgspec

from broker.native.record_file import Kind
from broker.store.chunk import Chunk
from broker.store.directory import Directory, File, Role
from broker.store.losses import Losses
from broker.store.manifest import Manifest
from broker.store.reserve import Reserve
from broker.store.writer import Writer

COPIES: Final = 2  # Damage to one copy then costs nothing.


class Checkpoint(msgspec.Struct, array_like=True):
    replay_from: int  # The number of the first journal that is still needed.
    chunks: list[Chunk]
    released: dict[int, int]  # File.released, by file number.
    damaged: int = 0  # Directory.unheeded
    manifest: Manifest | None = None  # The first release wrote none.
    losses: Losses = msgspec.field(default_factory=Losses)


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


def read_checkpoint(directory: Directory) -> tuple[int, Checkpoint] | None:
    """The newest that is whole, and its number. A torn one has not replaced the one before it yet."""
    for file in reversed(directory.having(Role.CHECKPOINT)):
        if copies := [run.payload for run in directory.runs(file) if run.kind is Kind.CHECKPOINT]:
            return file.number, msgspec.msgpack.decode(copies[0], type=Checkpoint)
    return None
