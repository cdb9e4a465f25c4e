"""Changes to files that must outlast a power cut."""

import os
import shutil
from pathlib import Path


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def replace(path: Path, data: bytes) -> None:
    unfinished = path.with_name(path.name + ".new")
    with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
    sync(unfinished)
    unfinished.rename(path)
    sync(path.parent)


def move_into(directory: Path, paths: list[Path]) -> None:
    for path in filter(Path.exists, paths):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.rename(directory / path.name)
        for changed in (directory, directory.parent, path.parent):
            sync(changed)


def copy_into(directory: Path, paths: list[Path]) -> None:
    """`directory` is new, and appears only when it is whole."""
    unfinished = directory.with_suffix(".new")
    unfinished.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        for path in filter(Path.exists, paths):
            if path.is_dir():
                shutil.copytree(path, unfinished / path.name, dirs_exist_ok=True)
            else:
                shutil.copy2(path, unfinished)
        for path in (*unfinished.rglob("*"), unfinished):
            sync(path)
    except OSError:
        shutil.rmtree(unfinished, ignore_errors=True)  # It may be what has filled the disk.
        raise
    unfinished.rename(directory)
    for changed in (directory.parent, directory.parent.parent):
        sync(changed)


def remove(path: Path) -> None:
    """A directory is renamed first, so that half of one is never taken for a whole."""
    doomed = path.with_name(path.name + ".removed")
    if doomed.exists():
        shutil.rmtree(doomed)
    if path.is_dir():
        path.rename(doomed)
        sync(path.parent)
        shutil.rmtree(doomed)
    elif path.exists():
        path.unlink()
        sync(path.parent)
