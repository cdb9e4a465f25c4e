"""A disk that keeps only what it promised to: synced data, under synced names."""

import errno
import itertools
import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from broker.native._c import ffi
from broker.native.disk import Disk

SECTOR = 512
ZEROS = bytes(SECTOR)
PLUMBING = ("simulated_disk.py", "directory.py", "writer.py", "journal.py")


@dataclass(eq=False)
class Inode:
    sectors: dict = field(default_factory=dict)
    size: int = 0
    synced_sectors: dict = field(default_factory=dict)
    synced_size: int = 0
    unsynced: list = field(default_factory=list)  # (sector number, bytes), in the order written.
    unreadable: set = field(default_factory=set)  # Sector numbers.

    def content(self):
        return b"".join(self.sectors.get(number, ZEROS) for number in range(self.size // SECTOR))

    def copy(self):
        return replace(
            self,
            sectors=dict(self.sectors),
            synced_sectors=dict(self.synced_sectors),
            unsynced=list(self.unsynced),
        )

    def after_power_loss(self, random):
        """Any of the unsynced sectors may have landed, each in any of its versions."""
        chance = random.choice([0, 0.5, 0.9, 1])
        landed = [write for write in self.unsynced if random.random() < chance]
        if chance < 1:
            random.shuffle(landed)
        sectors = self.synced_sectors | dict(landed)
        size = random.choice([self.synced_size, self.size, random.randint(self.synced_size, self.size)])
        return Inode(sectors, size, dict(sectors), size)


class Faults:
    """What goes wrong, and who is told of each step. One object serves a disk and all its successors."""

    def __init__(self, random, ignored_sync=None):
        self.random = random
        self.failure_chance = 0.0
        self.capacity = None
        self.ignored_sync = ignored_sync
        self.sync_sites = set()
        self.on_step = lambda: None


class SimulatedDisk(Disk):
    def __init__(self, faults):
        self.directory = Path("/simulated")
        self.faults = faults
        self.names = {}
        self.synced_names = {}
        self.unsynced_names = []  # (name that goes, name that comes, its inode)
        self.is_in_parent = False
        self.has_lost_writes = False
        self.open_files = {}
        self.bug = None
        self._descriptors = itertools.count(3)
        self._callbacks = [
            ffi.callback(signature, self._for_c(call), error=-errno.EFAULT, onerror=self._keep_bug)
            for signature, call in [
                ("int64_t(int, void *, size_t, uint64_t)", self._read),
                ("int(int, const void *, size_t, uint64_t)", self._write),
                ("int(int)", self._sync),
            ]
        ]
        self.calls = ffi.new("disk_calls *", self._callbacks)

    def after_kill(self, faults):
        """The process dies and the kernel lives on."""
        disk = SimulatedDisk(faults)
        pending = [inode for _, _, inode in self.unsynced_names]
        copies = {
            inode: inode.copy() for inode in {*self.names.values(), *self.synced_names.values(), *pending}
        }
        disk.names = {name: copies[inode] for name, inode in self.names.items()}
        disk.synced_names = {name: copies[inode] for name, inode in self.synced_names.items()}
        disk.unsynced_names = [(old, new, copies[inode]) for old, new, inode in self.unsynced_names]
        disk.is_in_parent, disk.has_lost_writes = self.is_in_parent, self.has_lost_writes
        return disk

    def after_power_loss(self, faults):
        random, disk = self.faults.random, SimulatedDisk(faults)
        names = dict(self.synced_names)
        for _, new, inode in self.unsynced_names:
            if random.random() < 0.5:
                names = {name: other for name, other in names.items() if other is not inode}
                if new:
                    names[new] = inode
        if self.is_in_parent or random.random() < 0.5:
            disk.names = {name: inode.after_power_loss(random) for name, inode in names.items()}
            disk.synced_names = dict(disk.names)
            disk.is_in_parent = True
        return disk

    def used(self):
        return sum(inode.size for inode in self.names.values())

    def make_directory(self):
        pass

    def sizes(self):
        return {name: inode.size for name, inode in self.names.items()}

    def open_to_read(self, name):
        self._maybe_fail()
        if name not in self.names:
            raise FileNotFoundError(errno.ENOENT, name)
        return self._open(name)

    def open_to_write(self, name, *, direct):
        self._maybe_fail()
        if name not in self.names:
            self._change_name(None, name, Inode())
        return self._open(name)

    def close(self, fd):
        del self.open_files[fd]

    def allocate(self, fd, size):
        self._maybe_fail()
        self._grow(self.open_files[fd][1], size)

    def rename(self, name, new_name):
        self._maybe_fail()
        self._change_name(name, new_name, self.names[name])

    def unlink(self, name):
        self._maybe_fail()
        if name in self.names:
            self._change_name(name, None, self.names[name])

    def sync_directory(self, *, parent=False):
        self._maybe_fail()
        writer = sys._getframe(2).f_locals.get("self")
        subject = "parent" if parent else f"name of {writer.file.role}"
        if self._is_ignored(subject):
            return
        if parent:
            self.is_in_parent = True
        else:
            self.synced_names, self.unsynced_names = dict(self.names), []
        self.faults.on_step()

    def _open(self, name):
        fd = next(self._descriptors)
        self.open_files[fd] = name, self.names[name]
        return fd

    def _change_name(self, old, new, inode):
        self.names.pop(old, None)
        if new:
            self.names[new] = inode
        self.unsynced_names.append((old, new, inode))
        self.faults.on_step()

    def _grow(self, inode, size):
        capacity = self.faults.capacity
        if size > inode.size and capacity is not None and self.used() + size - inode.size > capacity:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        inode.size = max(inode.size, size)

    def _maybe_fail(self):
        if self.faults.failure_chance and self.faults.random.random() < self.faults.failure_chance:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def _read(self, fd, into, size, offset):
        self._maybe_fail()
        inode = self.open_files[fd][1]
        size = max(0, min(size, inode.size - offset))
        numbers = range(offset // SECTOR, (offset + size) // SECTOR + 1)
        if not inode.unreadable.isdisjoint(range(offset // SECTOR, -(-(offset + size) // SECTOR))):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        data = b"".join([inode.sectors.get(number, ZEROS) for number in numbers])
        ffi.memmove(into, data[offset % SECTOR :], size)
        return size

    def _write(self, fd, pointer, size, offset):
        assert offset % 4096 == size % 4096 == 0
        inode, data = self.open_files[fd][1], ffi.buffer(pointer, size)[:]
        try:
            self._maybe_fail()
            self._grow(inode, offset + size)
        except OSError:
            self._put(
                inode, data[: min(self.faults.random.randrange(size), max(0, inode.size - offset))], offset
            )
            raise
        self._put(inode, data, offset)
        self.faults.on_step()
        return 0

    @staticmethod
    def _put(inode, data, offset):
        writes = [
            ((offset + start) // SECTOR, data[start : start + SECTOR])
            for start in range(0, len(data) - SECTOR + 1, SECTOR)
        ]
        writes = [write for write in writes if write[1] != ZEROS or write[0] in inode.sectors]
        inode.sectors.update(writes)
        inode.unreadable.difference_update(range(offset // SECTOR, (offset + len(data)) // SECTOR))
        inode.unsynced += writes

    def _sync(self, fd):
        name, inode = self.open_files[fd]
        try:
            self._maybe_fail()
        except OSError:
            # As on Linux: the pages stay readable and count as clean, so no later sync writes them.
            inode.unsynced = [write for write in inode.unsynced if self.faults.random.random() < 0.5]
            self.has_lost_writes = True
            raise
        if not self._is_ignored(f"{name.partition('.')[2]} in {_deciding_function()}"):
            inode.synced_sectors.update(inode.unsynced)
            inode.synced_size, inode.unsynced = inode.size, []
            self.faults.on_step()
        return 0

    def _is_ignored(self, site):
        self.faults.sync_sites.add(site)
        return site == self.faults.ignored_sync

    @staticmethod
    def _for_c(call):
        def with_errno(*arguments):
            try:
                return call(*arguments)
            except OSError as error:
                return -error.errno

        return with_errno

    def _keep_bug(self, _kind, error, _traceback):
        """An exception cannot pass through C."""
        self.bug = self.bug or error


def _deciding_function():
    frame = sys._getframe()
    while "/broker/store/" not in (path := frame.f_code.co_filename) or path.endswith(PLUMBING):
        frame = frame.f_back
    return frame.f_code.co_qualname
