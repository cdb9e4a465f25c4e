"""Disk space held back, so that settles and checkpoints can be written when the disk is full."""

from typing import Final

from broker.store.directory import Directory, File, Role

RESERVE_FILES: Final = 4  # A journal, the one that follows it, an index file and a checkpoint.
RESERVE_FILE_SIZE_MIN: Final = 512 << 10


class Reserve:
    """Files with their blocks allocated. They are renamed and overwritten, never freed to be used,
    since whatever filled the disk would take the space first."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self.file_size = RESERVE_FILE_SIZE_MIN
        self.in_use = False

    def __len__(self) -> int:
        return len(self._directory.having(Role.RESERVE))

    def take(self) -> File | None:
        files = self._directory.having(Role.RESERVE) if self.in_use else []
        return max(files, key=lambda file: file.size, default=None)

    def make_room_for(self, size: int) -> None:
        if not self.file_size // 4 < size <= self.file_size:
            self.file_size = max(RESERVE_FILE_SIZE_MIN, size * 3 // 2)

    def shrink(self) -> None:
        for file in self._directory.having(Role.RESERVE):
            if file.size > 2 * self.file_size:
                self._allocate(None)
                self._directory.delete(file)

    def retire(self, file: File) -> None:
        """Disposes of a file that nobody needs."""
        if len(self) < RESERVE_FILES and RESERVE_FILE_SIZE_MIN <= file.size <= 2 * self.file_size:
            self._directory.rename(file, Role.RESERVE)
        else:
            self._directory.delete(file)

    def refill(self) -> None:
        files = self._directory.having(Role.RESERVE)
        for file in files[RESERVE_FILES:]:
            self._directory.delete(file)
        for file in files[:RESERVE_FILES]:
            if file.size < self.file_size:
                self._allocate(file)
        for _ in range(RESERVE_FILES - len(files)):
            self._allocate(None)

    def prove_room(self) -> None:
        """Raises OSError unless the reserve is whole and there is space beyond it."""
        self.refill()
        self._directory.delete(self._allocate(None))

    def _allocate(self, grown: File | None) -> File:
        disk = self._directory.disk
        file, fd = self._directory.create(Role.RESERVE, grown)
        try:
            disk.allocate(fd, self.file_size)
        except OSError:
            if grown is None:
                self._directory.delete(file)
            raise
        finally:
            disk.close(fd)
        file.size = self.file_size
        return file
