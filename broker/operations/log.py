"""The node's log: its level, its files, and their last lines."""

import contextlib
import glob
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Final

import msgspec
import trio

from broker import logs
from broker.amqp.errors import PreconditionFailed
from broker.calls import protocol
from broker.calls.operations import Failed
from broker.ipc.trio_control import gather
from broker.node.application import Application
from broker.operations.table import node_operation, operation

if TYPE_CHECKING:
    from broker.node.supervisor import Supervisor

READ_SIZE_MAX: Final = 32 << 20
FIRST_READ_SIZE: Final = 64 << 10


class Excerpt(msgspec.Struct):
    """Whole lines, and where the next one will begin."""

    lines: list[str]
    inode: int
    offset: int


@operation
async def set_log_level(app: Application, *, level: str) -> None:
    try:
        logs.set_level(level)
    except ValueError as error:
        raise PreconditionFailed(str(error)) from None
    await gather(app.tell(app.children, protocol.SetLogLevel(level)))


@node_operation
async def rotate_logs(node: "Supervisor") -> None:
    logs.reopen()


@node_operation
async def list_log_files(node: "Supervisor") -> list[str]:
    """The main one comes first."""
    settings = node.loaded.settings
    main = logs.log_file(settings, node.environment)
    others = [one.path or "" for one in settings.log.category_files.values()]
    return list(dict.fromkeys([main or "<stdout>", *others, *["<stdout>"] * settings.log.console]))


@node_operation
async def tail_log(node: "Supervisor", *, count: Annotated[int, msgspec.Meta(ge=0)]) -> Excerpt:
    with _reading(node) as path:
        return await trio.to_thread.run_sync(_last_lines, path, count)


@node_operation
async def follow_log(node: "Supervisor", *, inode: int, offset: int) -> Excerpt:
    with _reading(node) as path:
        return await trio.to_thread.run_sync(_lines_after, path, inode, offset)


@contextlib.contextmanager
def _reading(node: "Supervisor") -> Iterator[str]:
    if not (path := logs.log_file(node.loaded.settings, node.environment)):
        raise Failed("the node logs to no file")
    try:
        yield path
    except OSError as error:
        raise Failed(f"cannot read {path}: {error.strerror}") from None


def _read(path: str, offset: int) -> Excerpt:
    with open(path, "rb") as file:
        file.seek(offset)
        whole = (data := file.read(READ_SIZE_MAX))[: data.rfind(b"\n") + 1]
        lines = whole.decode(errors="backslashreplace").split("\n")[:-1]
        return Excerpt(lines, os.fstat(file.fileno()).st_ino, offset + len(whole))


def _last_lines(path: str, count: int) -> Excerpt:
    end, size = os.path.getsize(path), FIRST_READ_SIZE
    # Unless the read begins with the file, its first line may be cut.
    while len((excerpt := _read(path, max(0, end - size))).lines) <= count and size < end:
        if (size := size * 2) > READ_SIZE_MAX:
            raise PreconditionFailed(f"{count} lines are more than {READ_SIZE_MAX >> 20} MiB; read {path}")
    del excerpt.lines[: max(0, len(excerpt.lines) - count)]
    return excerpt


def _lines_after(path: str, inode: int, offset: int) -> Excerpt:
    """A file that was rotated is read to its end before the new one."""
    for name in (path, *glob.glob(glob.escape(path) + "?*")):
        with contextlib.suppress(FileNotFoundError):
            if (status := os.stat(name)).st_ino == inode:
                excerpt = _read(name, offset if offset <= status.st_size else 0)
                if excerpt.lines or name == path:
                    return excerpt
    try:
        return _read(path, 0)
    except FileNotFoundError:  # The next record makes it again.
        return Excerpt([], inode, offset)
