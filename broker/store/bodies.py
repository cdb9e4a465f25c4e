"""The .rdq files, which hold one copy of each large message."""

from collections.abc import Mapping

from broker.native.batch import Batch
from broker.native.stored_body import BODY_USE, BodyWindow, has_large, uses_by_file
from broker.native.stored_entry import ranges_of
from broker.store.directory import Directory, File, Role
from broker.store.reserve import Reserve
from broker.store.writer import Writer


class Bodies:
    def __init__(self, directory: Directory, reserve: Reserve, file_size_limit: int) -> None:
        self._directory = directory
        self._file_size_limit = file_size_limit
        self._window = BodyWindow()
        self.writer = Writer(directory, reserve, Role.BODIES)
        self.files_started = 0  # Since the journal was last trimmed.

    def save(self, appended: Mapping[int, Batch], size_min: int) -> Mapping[int, Batch]:
        """Writes and syncs the messages of at least `size_min`, and returns the entries with references
        in their place. What was passed in stays as it is, to be used again after an error."""
        large = [log for log, entries in appended.items() if has_large(entries, size_min)]
        if not large:
            return appended
        try:
            referring = {log: self._add(appended[log], size_min) for log in large}
            self.writer.save()
        except OSError:
            self.writer.abandon()
            self._window = BodyWindow()
            raise
        return {**appended, **referring}

    def load(self, log: int, entries: Batch) -> bytes:
        """Puts messages in place of references. Returns the ranges of the entries that were lost."""
        ranges = b""
        for number, _ in BODY_USE.iter_unpack(uses_by_file(entries)):
            fd = self._directory.descriptor(number)
            if lost := ranges_of(self._window.load(self._directory.disk, fd, number, entries)):
                self._directory.note_loss(number, Role.BODIES, log, lost)
                ranges += lost
                self._window.forget(number)  # Another replica may send the same message again.
        return ranges

    def seal(self, file: File) -> None:
        """No new entry will refer to the file."""
        self._window.forget(file.number)
        if file is self.writer.file:
            self.writer.close()

    def drop_cache(self) -> None:
        self._window.drop_cache()

    def _add(self, entries: Batch, size_min: int) -> Batch:
        referring = Batch()
        while True:
            file = self.writer.file
            appender, number = (self.writer.appender, file.number) if file else (None, 0)
            self._window.store(appender, number, self._file_size_limit, size_min, referring, entries)
            if len(referring) == len(entries):
                return referring
            self.writer.save()
            self.writer.open()
            self.files_started += 1
