"""The files that a store cannot do without. Each checkpoint lists them, and so does the tally."""

import msgspec

from broker.store.directory import Directory, File, Role


class Manifest(msgspec.Struct, array_like=True):
    """Sizes, by file number. No crash can take these files or bytes away, so their absence is a loss."""

    journals: dict[int, int] = {}
    indexes: dict[int, int] = {}
    bodies: dict[int, int] = {}


def list_journals(directory: Directory, replay_from: int) -> dict[int, int]:
    """From now on only a checkpoint may remove them."""
    journals = [f for f in directory.having(Role.JOURNAL) if replay_from <= f.number < directory.synced_below]
    for file in journals:
        file.is_in_manifest = True
    return {file.number: file.synced_size for file in journals}


def manifest_of(directory: Directory, replay_from: int, dead: set[File]) -> Manifest:
    indexes, bodies = (
        {file.number: file.size for file in directory.having(role) if file not in dead}
        for role in (Role.INDEX, Role.BODIES)
    )
    return Manifest(list_journals(directory, replay_from), indexes, bodies)
