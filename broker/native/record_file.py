"""Files of checksummed records. native/record_file.h draws the format."""

import enum
from typing import Final

from broker.native._c import ffi, lib
from broker.native.disk import Disk, check, check_read

FORMAT_VERSION: Final[int] = lib.STORE_FORMAT_VERSION
FILE_HEAD_SIZE: Final[int] = lib.FILE_HEAD_SIZE
RECORD_HEAD_SIZE: Final[int] = lib.STORED_HEAD_SIZE


class Kind(enum.IntEnum):
    END = lib.STORED_END
    ENTRY = lib.STORED_ENTRY
    REFERENCE = lib.STORED_REFERENCE
    BODY = lib.STORED_BODY
    SETTLE = lib.STORED_SETTLE
    RETURNS = lib.STORED_RETURNS
    DELETE = lib.STORED_DELETE
    CHECKPOINT = lib.STORED_CHECKPOINT
    DAMAGE = lib.STORED_DAMAGE
    UNREADABLE = lib.STORED_UNREADABLE


def _salt(name: str) -> int:
    encoded = name.encode()
    salt: int = lib.crc32c(0, encoded, len(encoded))
    return salt


def file_version(disk: Disk, fd: int) -> int | None:
    """None if the file's head is damaged."""
    version: int = lib.file_version(disk.calls, fd)
    check_read(max(0, -version))
    return version or None


class Appender:
    """Writes one file after another from its start, through the same buffer."""

    __slots__ = ("_c",)

    def __init__(self) -> None:
        self._c = ffi.gc(ffi.new("appender *"), lib.appender_free)

    def start(self, disk: Disk, fd: int, name: str) -> None:
        lib.appender_start(self._c, disk.calls, fd, _salt(name))

    def prepare_ahead(self, file_size: int, size: int) -> None:
        self._c.prepared, self._c.prepare_size = file_size, size

    @property
    def size(self) -> int:
        size: int = self._c.size
        return size

    def add(self, kind: Kind, payload: bytes) -> None:
        lib.appender_add(self._c, kind, payload, len(payload))

    def write(self) -> None:
        check(lib.appender_write(self._c))

    def sync(self) -> None:
        check(lib.appender_sync(self._c))


class Reader:
    __slots__ = ("_c",)

    def __init__(self, disk: Disk, fd: int, name: str, offset: int, end: int) -> None:
        self._c = ffi.gc(ffi.new("file_reader *"), lib.file_reader_free)
        lib.file_reader_start(self._c, disk.calls, fd, _salt(name), offset, end)

    @property
    def position(self) -> int:
        position: int = self._c.position
        return position

    def peek(self, offset: int, size: int) -> bytes:
        """Unchecked bytes, or none."""
        found = lib.file_reader_view(self._c, offset, size)
        return bytes(ffi.buffer(found, size)) if found else b""
